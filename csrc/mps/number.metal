// A Metal thread's numbers: scalars, and no double. The namespace metal stays closed, since it has a sign() too.
#pragma once
#include <metal_stdlib>

// PYTORCH_MPS_FAST_MATH lets the compiler assume that there is no NaN.
#define OPFORGE_IS_NUMBER(value) ((to_bits(value) & 0x7fffffffu) <= 0x7f800000u)
#include "../common/types.h"

#define OPFORGE_HAS_DOUBLE 0
#define OPFORGE_GLOBAL device
#define OPFORGE_LOCAL thread
#define OPFORGE_UNROLL _Pragma("clang loop unroll(full)")

typedef float Wide;
typedef float Floats;
typedef u32 Bits;
typedef u16 Halves;
typedef u8 Bytes;

template <class To, class From> static inline To convert(From value) { return To(value); }
static inline Bits to_bits(Floats value) { return as_type<Bits>(value); }
static inline Floats from_bits(Bits bits) { return as_type<Floats>(bits); }
static inline float infinite_float() { return from_bits(0x7f800000u); }
static inline float square_root(float value) { return metal::precise::sqrt(value); }
static inline float reciprocal(float value) { return 1.0f / value; }
static inline Bits shifted_left(Bits value, Bits shift) { return value << shift; }
static inline Bits widen_bytes(Bytes raw) { return raw; }
static inline Bytes low_bytes(Bits bits) { return Bytes(bits); }
static inline Halves upper_halves(Bits bits) { return Halves(bits >> 16); }

// bfloat16 is converted in integer arithmetic, so that the shader does not need the bfloat type of Metal 3.1.
#include "../common/bfloat.h"

static inline Floats widen(BF16, Halves raw) { return widen_bfloat_bits(raw); }
static inline Halves narrow(BF16, Floats value) { return Halves(narrow_to_bfloat_bits(value)); }
static inline Floats widen(F16, Halves raw) { return Floats(as_type<half>(raw)); }
static inline Halves narrow(F16, Floats value) { return as_type<Halves>(half(value)); }
template <class Type> static inline Halves narrow_exact(Type type, Floats value) { return narrow(type, value); }

#define OPFORGE_FUNCTION_OF_1(name, c) static inline float name(float x) { return metal::precise::c(x); }
#define OPFORGE_FUNCTION_OF_2(name, c) static inline float name(float x, float y) { return metal::precise::c(x, y); }
