// bfloat16 in integer arithmetic, for hardware without the conversion. Needs the backend's number types.
#pragma once

static inline Floats widen_bfloat_bits(Bits bits) { return from_bits(bits << 16); }

// To nearest, ties to even, in the upper half. A NaN is replaced, as rounding could carry it into infinity.
static inline Bits round_to_upper_half(Floats value) {
    Bits bits = to_bits(value);
    return OPFORGE_IS_NUMBER(value) ? bits + 0x7fffu + ((bits >> 16) & 1u) : Bits() + 0x7fc00000u;
}

static inline Bits narrow_to_bfloat_bits(Floats value) { return round_to_upper_half(value) >> 16; }
