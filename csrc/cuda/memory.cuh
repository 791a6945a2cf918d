// Moves N neighbouring elements in one access, of up to 16 bytes.
#pragma once
#include "../common/table.h"

enum { THREADS = 256, WARP = 32 };  // as in ops/runtime/cuda.py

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

// N Packets, laid out as they are in memory.
template <class F, int N> struct Packs {
    typedef Pack<typename F::Param::Stored, N> ParamPack;
    typedef Pack<typename F::Grad::Stored, N> GradPack;
    typedef Pack<typename F::State::Stored, N> StatePack;

    ParamPack param;
    GradPack grad, output;
    Pack<float, N> master;
    StatePack state[MAX_SLOTS];

    static bool fit(const Tensor& t, const void* grad) {
        bool aligned = ParamPack::fits(t.param) & GradPack::fits(grad);
        if (F::MASTER) aligned &= Pack<float, N>::fits(t.master);
        if (F::OUTPUT) aligned &= GradPack::fits(t.output);
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) aligned &= StatePack::fits(t.state[slot]);
        return aligned;
    }

    // Everything but the gradient and any row state.
    void load(const Tensor& t, i64 at) {
        param.load(t.param, at);
        if (F::MASTER) master.load(t.master, at);
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) state[slot].load(t.state[slot], at);
    }

    void store_state(const Tensor& t, i64 at) const {
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) state[slot].store(t.state[slot], at);
    }

    void store(const Tensor& t, i64 at) const {
        param.store(t.param, at);
        if (F::MASTER) master.store(t.master, at);
        if (!Pipeline<F>::MEASURE_STORES_STATE) store_state(t, at);
    }

    Packet<F> get(int lane) {
        Packet<F> packet = {};
        packet.param = param[lane];
        if (!F::ROWS) packet.grad = grad[lane];
        if (F::MASTER) packet.master = master[lane];
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) packet.state[slot] = state[slot][lane];
        return packet;
    }

    void set(int lane, const Packet<F>& packet) {
        param[lane] = packet.param;
        if (F::MASTER) master[lane] = packet.master;
        if (F::OUTPUT) output[lane] = packet.output;
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) state[slot][lane] = packet.state[slot];
    }
};

// Sums over the block in a fixed order, and has its first thread write the two results.
template <class T> static inline void store_block_sums(T first, T second, double* results) {
    __shared__ T warp_sums[2][THREADS / WARP];
    OPFORGE_UNROLL
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        first += __shfl_down_sync(~0u, first, distance);
        second += __shfl_down_sync(~0u, second, distance);
    }
    if (threadIdx.x % WARP == 0) {
        warp_sums[0][threadIdx.x / WARP] = first;
        warp_sums[1][threadIdx.x / WARP] = second;
    }
    __syncthreads();
    if (threadIdx.x < 2) {
        T sum = 0;
        OPFORGE_UNROLL
        for (int warp = 0; warp < THREADS / WARP; ++warp) sum += warp_sums[threadIdx.x][warp];
        results[threadIdx.x] = sum;
    }
}
