// opforge::bfloat16 and opforge::float16, for users' kernels. Each converts to and from float, which does the arithmetic.
#pragma once

namespace opforge {
namespace conversions {
#ifdef __CUDACC__
#include "../cuda/number.cuh"
#else
#include "../common/types.h"

typedef float Floats;
typedef u32 Bits;
typedef u16 Halves;

template <class To, class From> static inline To convert(From value) { return To(value); }
template <class To, class From> static inline To same_bits(From value) {
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}
static inline Bits to_bits(Floats value) { return same_bits<Bits>(value); }
static inline Floats from_bits(Bits bits) { return same_bits<Floats>(bits); }

#include "../common/bfloat.h"
static inline Floats widen(BF16, Halves raw) { return widen_bfloat_bits(raw); }
static inline Halves narrow(BF16, Floats value) { return Halves(narrow_to_bfloat_bits(value)); }

// GCC vectorizes no loop that has the hardware's conversion in it. Around opforge::exp and its kin, which functions.h has
// declared by now if the source uses them, that costs more than the conversion saves.
#if defined(__FLT16_MAX__) && defined(__F16C__) && (defined(__clang__) || !defined(OPFORGE_ELEMENTARY))
__extension__ typedef _Float16 HardwareHalf;
static inline Floats widen(F16, Halves raw) { return Floats(same_bits<HardwareHalf>(raw)); }
static inline Halves narrow(F16, Floats value) { return same_bits<Halves>(HardwareHalf(value)); }
#else
#include "../common/float16.h"
#endif
#endif
}  // namespace conversions

template <class Format> struct Float16Bits {
    unsigned short bits;

    Float16Bits() = default;
    Float16Bits(float value) : bits(conversions::narrow(Format(), value)) {}
    // This constructor converts one 16-bit type to the other, which would otherwise need two conversions in a row.
    template <class Other> Float16Bits(Float16Bits<Other> value) : Float16Bits(float(value)) {}
    operator float() const { return conversions::widen(Format(), bits); }

    Float16Bits& operator+=(float other) { return *this = float(*this) + other; }
    Float16Bits& operator-=(float other) { return *this = float(*this) - other; }
    Float16Bits& operator*=(float other) { return *this = float(*this) * other; }
    Float16Bits& operator/=(float other) { return *this = float(*this) / other; }
};

typedef Float16Bits<conversions::BF16> bfloat16;
typedef Float16Bits<conversions::F16> float16;

// The type to compute and to sum in: double for double, and float for the others.
template <class Stored> using opmath = decltype(Stored() + 0.0f);
}  // namespace opforge

#ifdef OPFORGE_DESCRIBE
namespace opforge_prototypes {
template <> struct Classified<opforge::bfloat16> : Category<'g', 2> {};
template <> struct Classified<opforge::float16> : Category<'f', 2> {};
}  // namespace opforge_prototypes
#endif

#ifdef __CUDACC__
template <class Format>
static inline opforge::Float16Bits<Format> atomicAdd(opforge::Float16Bits<Format>* address, float value) {
    opforge::Float16Bits<Format> before = *address;
    for (;;) {
        const unsigned short expected = before.bits;
        before.bits = atomicCAS(&address->bits, expected, opforge::Float16Bits<Format>(before + value).bits);
        if (before.bits == expected) return before;
    }
}
#endif
