// A bfloat16 parameter that is the upper half of its master, rounded. The optimizer keeps only the next BITS bits,
// as a signed remainder.
#pragma once
#include "blocks.h"
#include "weights.h"

template <int BITS> struct Remainder {
    typedef u16 Stored;
    typedef Halves Raw;

    static Bits placed(Raw raw) { return to_bits(widen(BF16(), raw)) >> 16; }
    static Raw of(Bits master) { return upper_halves(master << 16); }
};

template <> struct Remainder<8> {
    typedef u8 Stored;
    typedef Bytes Raw;

    static Bits placed(Raw raw) { return widen_bytes(raw) << 8; }
    static Raw of(Bits master) { return low_bytes(master >> 8); }
};

template <int BITS> struct Split {
    typedef Plain<BF16> Param;
    typedef Remainder<BITS> Master;
    typedef RawWeights<Param, Master> Raw;
    enum { HAS_MASTER = 1 };

    // A weight that was written from outside has a stale remainder, which would make NaN of a zero or an infinity.
    static Floats decode(Raw raw, NoiseKeys) {
        const Bits weight = to_bits(widen(BF16(), raw.param));
        const Bits master = weight + (Master::placed(raw.master) ^ 0x8000u) - 0x8000u;
        return from_bits((weight << 1) - 1u < (u32(INFINITY_BITS) << 1) - 1u ? master : weight);
    }

    static Raw encode(Floats value, const OPFORGE_LOCAL ElementNoise& noise) {
        const Bits rounded = BITS == 8 ? to_bits(value) + (draw_evenly(noise) >> 24) : to_bits(value);
        const Bits master = OPFORGE_IS_NUMBER(value) ? rounded : Bits() + 0x7fc00000u;
        return {upper_halves(master + 0x8000u), Master::of(master)};
    }
};
