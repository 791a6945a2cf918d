// A GPU thread's numbers: scalars, with the 16-bit conversions in PTX so that no CUDA header is needed.
#pragma once
#define OPFORGE_UNROLL_SOME _Pragma("unroll 16")
#include "../common/types.h"

#define OPFORGE_HAS_DOUBLE 1
#define OPFORGE_APPROXIMATES
#define OPFORGE_GLOBAL
#define OPFORGE_LOCAL
#define OPFORGE_UNROLL _Pragma("unroll")

typedef double Wide;
typedef float Floats;
typedef double Doubles;
typedef u32 Bits;
typedef u16 Halves;
typedef u8 Bytes;

template <class To, class From> static inline To convert(From value) { return To(value); }
static inline Bits to_bits(Floats value) { return __float_as_uint(value); }
static inline Floats from_bits(Bits bits) { return __uint_as_float(bits); }
static inline float infinite_float() { return from_bits(0x7f800000u); }
static inline float square_root(float value) { return sqrtf(value); }
static inline double square_root(double value) { return sqrt(value); }
static inline Bits widen_bytes(Bytes raw) { return raw; }
static inline Bytes low_bytes(Bits bits) { return Bytes(bits); }
static inline Halves upper_halves(Bits bits) { return Halves(bits >> 16); }

// The shift is a product, because a GPU has more units that multiply than that shift. The assembly hides that from the
// compiler.
static inline Bits shifted_left(Bits value, Bits shift) {
    Bits factor;
    asm("shl.b32 %0, %1, %2;" : "=r"(factor) : "r"(1u), "r"(shift));
    return value * factor;
}

static inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Both `value` and its reciprocal must be normal numbers.
static inline float reciprocal(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

static inline float quick_root(float value) {
    float result;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

static inline float quick_quotient(float a, float b) {
    float result;
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

#include "../common/bfloat.h"

static inline Floats widen(BF16, Halves raw) { return widen_bfloat_bits(raw); }

static inline Halves narrow(BF16, Floats value) {
#if __CUDA_ARCH__ >= 800
    Halves raw;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(raw) : "f"(value));
    return raw;
#else
    return narrow_to_bfloat_bits(value);
#endif
}

static inline Floats widen(F16, Halves raw) {
    Floats value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(raw));
    return value;
}

static inline Halves narrow(F16, Floats value) {
    Halves raw;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(raw) : "f"(value));
    return raw;
}

template <class Type> static inline Halves narrow_exact(Type type, Floats value) { return narrow(type, value); }

#define OPFORGE_FUNCTION_OF_1(name, c)                    \
    static inline float name(float x) { return c##f(x); } \
    static inline double name(double x) { return c(x); }
#define OPFORGE_FUNCTION_OF_2(name, c)                                \
    static inline float name(float x, float y) { return c##f(x, y); } \
    static inline double name(double x, double y) { return c(x, y); }
