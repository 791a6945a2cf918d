// Moves N neighbouring elements in one access, of up to 16 bytes.
#pragma once
#include "../common/table.h"

enum { THREADS = 256, WARP = 32 };  // as in ops/runtime/drivers/cuda.py

template <int BYTES> struct Word { typedef uint4 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<2> { typedef u16 Type; };

template <class T, int N> struct Pack {
    typedef typename Word<sizeof(T) * N>::Type Unit;
    enum { UNITS = sizeof(T) * N / sizeof(Unit) };

    // Held as whole words: unpacking 16-bit lanes right away would wait for each load in turn.
    union {
        Unit units[UNITS];
        T lanes[N];
    };

    static bool fits(const void* base) { return reinterpret_cast<u64>(base) % sizeof(Unit) == 0; }

    void load(const void* base, i64 at) {
        const Unit* from = reinterpret_cast<const Unit*>(static_cast<const T*>(base) + at);
        __builtin_assume(__isGlobal(from));
        OPFORGE_UNROLL
        for (int unit = 0; unit < UNITS; ++unit) units[unit] = from[unit];
    }

    void store(void* base, i64 at) const {
        Unit* to = reinterpret_cast<Unit*>(static_cast<T*>(base) + at);
        OPFORGE_UNROLL
        for (int unit = 0; unit < UNITS; ++unit) __stwb(to + unit, units[unit]);
    }

    T& operator[](int lane) { return lanes[lane]; }
};

// A pack for each of the first COUNT slots, in that slot's own format.
template <class F, int N, int COUNT> struct SlotPacks : SlotPacks<F, N, COUNT - 1> {
    Pack<typename SlotOf<F, COUNT - 1>::Stored, N> pack;
};
template <class F, int N> struct SlotPacks<F, N, 0> {};

// N neighbouring elements of every operand, as they are in memory.
template <class F, int N> struct Packs {
    typedef typename F::Scalar Scalar;
    typedef Pack<typename F::Param::Stored, N> ParamPack;
    typedef Pack<typename F::Master::Stored, N> MasterPack;
    typedef Pack<typename F::Grad::Stored, N> GradPack;
    enum { LENGTH = N };

    ParamPack param;
    MasterPack master;
    GradPack grad, output;
    SlotPacks<F, N, SLOT_COUNT> slots;

    template <int SLOT> auto& state() { return static_cast<SlotPacks<F, N, SLOT + 1>&>(slots).pack; }

    static bool fit(const Tensor& t, const void* grad) {
        bool aligned = ParamPack::fits(t.param) & GradPack::fits(grad);
        if (F::MASTER) aligned &= MasterPack::fits(t.master);
        if (F::OUTPUT) aligned &= GradPack::fits(t.output);
        OPFORGE_ELEMENT_SLOTS(aligned &= Pack<typename SlotOf<F, SLOT>::Stored, N>::fits(t.state[SLOT]));
        return aligned;
    }

    // These four deal with the weights and the elements' state.
    template <int READS> void load(const Tensor& t, i64 at) {
        if (has(READS, PARAM)) param.load(t.param, at);
        if (has(READS, PARAM) && F::MASTER) master.load(t.master, at);
        OPFORGE_ELEMENT_SLOTS(if (has(READS, STATE << SLOT)) state<SLOT>().load(t.state[SLOT], at));
    }

    template <int WRITES> void store(const Tensor& t, i64 at) {
        if (has(WRITES, PARAM)) param.store(t.param, at);
        if (has(WRITES, PARAM) && F::MASTER) master.store(t.master, at);
        OPFORGE_ELEMENT_SLOTS(if (has(WRITES, STATE << SLOT)) state<SLOT>().store(t.state[SLOT], at));
    }

    template <int READS> void decode(Values<Scalar>& v, const Prepared<F>& c, int lane) {
        if (has(READS, PARAM)) v.param = F::Weights::decode({param[lane], F::MASTER ? master[lane] : 0}, c.keys);
        OPFORGE_ELEMENT_SLOTS(if (has(READS, STATE << SLOT)) {
            v.state[SLOT] = SlotOf<F, SLOT>::template decode<Scalar>(state<SLOT>()[lane]);
        });
    }

    template <int WRITES> void encode(const Values<Scalar>& v, const Prepared<F>& c, int lane, u32 index) {
        if (has(WRITES, PARAM)) {
            const typename F::Weights::Raw raw = F::Weights::encode(v.param, {c.keys, index, 0});
            param[lane] = raw.param;
            if (F::MASTER) master[lane] = raw.master;
            if (F::OUTPUT) output[lane] = F::Grad::encode(v.output, 0);
        }
        OPFORGE_ELEMENT_SLOTS(if (has(WRITES, STATE << SLOT)) {
            state<SLOT>()[lane] = SlotOf<F, SLOT>::encode(v.state[SLOT], ElementNoise{c.keys, index, 1 + SLOT});
        });
    }
};
