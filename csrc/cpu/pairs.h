// Where every tensor is bfloat16, one load serves two vectors: that of the even elements and that of the odd ones.
// Widening them in order would need shuffles between lanes, of which AVX2 can do few. A rule does not mind which
// element a lane holds.
#pragma once
#include "stages.h"

template <class Format> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<Plain<BF16>> = true;
template <> constexpr bool IS_BFLOAT<Stochastic<BF16>> = true;

template <class F> constexpr bool goes_in_pairs() {
    bool all = GOES_IN_STAGES && IS_BFLOAT<typename F::Param> && IS_BFLOAT<typename F::Grad>;
    OPFORGE_ELEMENT_SLOTS(all = all && IS_BFLOAT<SlotOf<F, SLOT>>);
    return all && !F::MASTER && !F::OUTPUT && AVERAGE_STATE == 0;
}

struct Pair {
    typedef u16 Stored;
    typedef Bits Raw;

    static Floats read(const void* base, i64 at, bool odd) {
        const Bits both = load<Pair>(base, at, Whole());
        return from_bits(odd ? both & 0xffff0000u : both << 16);
    }

    static Bits joined(Bits even, Bits odd) {
#ifdef OPFORGE_ISA_AVX2
        return blend_halves(even >> 16, odd);
#else
        return even >> 16 | (odd & 0xffff0000u);
#endif
    }

    // `hasty` leaves out the test for NaN.
    template <class S> static void write(void* base, i64 at, const Floats* both, bool hasty, NoiseKeys keys, u32 field) {
        if constexpr (S::STOCHASTIC) {
            const auto rounded = [&](u32 odd) {
                const Bits noise = draw(ElementNoise{keys, lane_numbers() * 2u + u32(at), field, odd});
                return hasty ? to_bits(both[odd]) + noise : to_bits(round_with_noise(BF16(), both[odd], noise));
            };
            return store<Pair>(base, at, joined(rounded(0), rounded(1)), Whole());
        }
#ifdef OPFORGE_ISA_AVX2
        if (hasty) return store<Pair>(base, at, round_numbers_to_pairs(both[0], both[1]), Whole());
#endif
        const Bits low = hasty ? round_number_to_upper_half(both[0]) : round_to_upper_half(both[0]);
        const Bits high = hasty ? round_number_to_upper_half(both[1]) : round_to_upper_half(both[1]);
        store<Pair>(base, at, joined(low, high), Whole());
    }
};

// Updates the COUNT vectors that start at `begin`.
template <class F, class Pass, int COUNT>
static inline void update_pairs(const Prepared<F>& c, const Tensor& t, const void* grad, i64 begin) {
    constexpr int READS = Pass::READS, WRITES = Pass::WRITES;
    const auto read = [&](int index) {
        const bool odd = index & 1;
        const i64 at = begin + LANES * (index - odd);
        if (!odd) prefetch_operands<F, READS>(t, grad, at);
        Values<Floats> v = {};
        if (has(READS, PARAM)) v.param = Pair::read(t.param, at, odd);
        if (has(READS, GRAD)) v.grad = Pair::read(grad, at, odd) * c.grad_factor;
        OPFORGE_ELEMENT_SLOTS(if (has(READS, STATE << SLOT)) v.state[SLOT] = Pair::read(t.state[SLOT], at, odd));
        return v;
    };
    Staged<F, Pass, COUNT> staged;
    Floats totals[SLOT_COUNT + 1] = {}, total = {};  // A NaN among the results shows in these sums.
    staged.compute(c, read, [&](int slot, Floats result) { totals[slot] += result; });
    OPFORGE_UNROLL
    for (Floats each : totals) total += each;
    const auto write_all = [&](bool hasty) {
        for (int index = 0; index < COUNT; index += 2) {
            const i64 at = begin + LANES * index;
            if (has(WRITES, PARAM)) Pair::write<typename F::Param>(t.param, at, staged.param + index, hasty, c.keys, 0);
            OPFORGE_ELEMENT_SLOTS(if (has(WRITES, STATE << SLOT)) {
                Pair::write<SlotOf<F, SLOT>>(t.state[SLOT], at, staged.state[SLOT] + index, hasty, c.keys, 1 + SLOT);
            });
        }
    };
    if (__builtin_expect(any_but_zero((Bits)(total != total)), 0)) return write_all(false);
    write_all(true);
}
