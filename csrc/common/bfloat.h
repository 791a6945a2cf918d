// bfloat16 in integer arithmetic, for hardware without the conversion. Needs the backend's number types.
#pragma once

static inline Floats widen_bfloat_bits(Bits bits) { return from_bits(bits << 16); }

// To nearest, ties to even. A NaN is replaced, as rounding could carry its payload into infinity.
static inline Bits narrow_to_bfloat_bits(Floats value) {
    Bits bits = to_bits(value);
    Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return OPFORGE_IS_NUMBER(value) ? rounded : Bits() + 0x7fc0u;
}
