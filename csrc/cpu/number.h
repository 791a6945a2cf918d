// The CPU's numbers: SIMD vectors in the vector extension of GCC and clang. Only square roots and
// changes of width need anything of a particular instruction set.
#pragma once
#include "../common/types.h"

#define OPFORGE_HAS_DOUBLE 1
#define OPFORGE_GLOBAL
#define OPFORGE_LOCAL
#define OPFORGE_UNROLL _Pragma("GCC unroll 8")

// The kernels ask for `flatten`, which in clang reaches only one call deep. Without these pragmas the rule's
// coefficients would stay in memory.
#ifdef __clang__
#define OPFORGE_INLINE_FROM_HERE _Pragma("clang attribute push(__attribute__((always_inline)), apply_to = function)")
#define OPFORGE_INLINE_TO_HERE _Pragma("clang attribute pop")
#else
#define OPFORGE_INLINE_TO_HERE
#endif

#if defined(OPFORGE_ISA_AVX512)
enum { LANES = 16 };
#elif defined(OPFORGE_ISA_AVX2)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

typedef double Wide;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef u32 Bits __attribute__((vector_size(4 * LANES)));
typedef u16 Halves __attribute__((vector_size(2 * LANES)));

template <class To, class From> static inline To convert(From value) { return __builtin_convertvector(value, To); }
static inline Bits to_bits(Floats value) { return (Bits)value; }
static inline Floats from_bits(Bits bits) { return (Floats)bits; }
static inline float infinite_float() { return __builtin_inff(); }
static inline Bits shifted_left(Bits value, Bits shift) { return value << shift; }

static inline Bits lane_numbers() {
    Bits lanes;
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
    return lanes;
}

static inline Floats reciprocal(Floats value) { return 1.0f / value; }
static inline double square_root(double value) { return __builtin_sqrt(value); }

static inline Doubles square_root(Doubles value) {
    for (int lane = 0; lane < LANES; ++lane) value[lane] = __builtin_sqrt(value[lane]);
    return value;
}

// This function is kept out of line, since tails are rare and inlining it would lengthen the build.
__attribute__((noinline, unused)) static void copy_bytes(void* to, const void* from, u64 count) {
    __builtin_memcpy(to, from, count);
}

// Each lane takes the lane that `sources` names, modulo LANES.
template <class Number> static inline Number permuted(Number value, Bits sources) {
    Number result;
    for (int lane = 0; lane < LANES; ++lane) result[lane] = value[sources[lane] % LANES];
    return result;
}

// These two functions move the first `count` elements of a vector. Callers pass an int last, so an instruction set's
// own overload, which takes an int, is preferred.
template <class Raw, class Stored> static inline void load_first(Raw& raw, const Stored* from, int count, long) {
    if (count == LANES) return void(__builtin_memcpy(&raw, from, sizeof raw));
    copy_bytes(&raw, from, count * sizeof(Stored));
}

template <class Raw, class Stored> static inline void store_first(Stored* to, Raw raw, int count, long) {
    if (count == LANES) return void(__builtin_memcpy(to, &raw, sizeof raw));
    copy_bytes(to, &raw, count * sizeof(Stored));
}

#if defined(OPFORGE_ISA_AVX512) || defined(OPFORGE_ISA_AVX2)
#include "isa_x86.h"
#else
typedef u8 Bytes __attribute__((vector_size(LANES)));
static inline Bits widen_bytes(Bytes raw) { return convert<Bits>(raw); }
static inline Bytes low_bytes(Bits bits) { return convert<Bytes>(bits); }
#if defined(OPFORGE_ISA_NEON)
#include "isa_neon.h"
#else
#include "isa_baseline.h"
#endif
#endif

#include "../common/bfloat.h"

static inline Floats widen(BF16, Halves raw) { return from_bits(as_upper_halves(raw)); }
static inline Halves narrow(BF16, Floats value) { return upper_halves(round_to_upper_half(value)); }
static inline Halves narrow_exact(BF16, Floats value) { return upper_halves(to_bits(value)); }
static inline Halves narrow_exact(F16, Floats value) { return narrow(F16(), value); }

#include "elementary.h"

// Doubles fill two registers, and GCC would compare them one lane at a time. So they are taken in halves.
typedef double HalfOfDoubles __attribute__((vector_size(4 * LANES)));
typedef u64 HalfOfDoubleBits __attribute__((vector_size(4 * LANES)));

// A lone double is computed once for a tensor, and so is left to the C library, whose bits the releases have fixed.
#define OPFORGE_FUNCTION_OF_1(name, c)                                                                    \
    static inline double name(double x) { return __builtin_##c(x); }                                      \
    static inline Floats name(Floats x) { return Elementary<float, Floats, Bits>::c(x); }                 \
    static inline Doubles name(Doubles x) {                                                               \
        HalfOfDoubles halves[2];                                                                          \
        __builtin_memcpy(halves, &x, sizeof x);                                                           \
        halves[0] = Elementary<double, HalfOfDoubles, HalfOfDoubleBits>::c(halves[0]);                    \
        halves[1] = Elementary<double, HalfOfDoubles, HalfOfDoubleBits>::c(halves[1]);                    \
        __builtin_memcpy(&x, halves, sizeof x);                                                           \
        return x;                                                                                         \
    }

#define OPFORGE_EACH_LANE_OF(x, value) for (int lane = 0; lane < LANES; ++lane) x[lane] = value; return x
#define OPFORGE_FUNCTION_OF_2(name, c)                                                                               \
    static inline double name(double x, double y) { return __builtin_##c(x, y); }                                    \
    static inline Floats name(Floats x, Floats y) { OPFORGE_EACH_LANE_OF(x, __builtin_##c##f(x[lane], y[lane])); }   \
    static inline Doubles name(Doubles x, Doubles y) { OPFORGE_EACH_LANE_OF(x, __builtin_##c(x[lane], y[lane])); }
