// As much of CUDA as our kernels use, on top of support/fibres.cpp.
// Like NVRTC, it offers no standard library.
#pragma once

// Inlined into its caller, a kernel would lose the hooks on its loads and stores.
#define __global__ __attribute__((annotate("kernel"), noinline, visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

extern "C" {
__attribute__((const)) unsigned stand_in_position(unsigned which);
unsigned stand_in_vote(bool vote, unsigned site);
unsigned long stand_in_exchange(unsigned mask, unsigned source, unsigned long value);
unsigned short stand_in_narrow(float value);
float stand_in_widen(unsigned short bits);
}

#ifdef __CUDACC__  // Only users' kernels are compiled with this macro. The optimizers' have one dimension, which is quicker.
struct StandInIndex {
    unsigned x, y, z;
};
extern "C" { StandInIndex stand_in_sizes[2]; }  // driver.py sets the sizes of the grid and of a block.
extern "C" { alignas(16) char stand_in_shared[232448]; }  // This is dynamic shared memory, as much as an H100 has.
static inline StandInIndex stand_in_index(unsigned flat, StandInIndex sizes) {
    return {flat % sizes.x, flat / sizes.x % sizes.y, flat / sizes.x / sizes.y};
}
#define gridDim (stand_in_sizes[0])
#define blockDim (stand_in_sizes[1])
#define blockIdx stand_in_index(stand_in_position(2), gridDim)
#define threadIdx stand_in_index(stand_in_position(1), blockDim)
#else
struct StandInIndex {
    unsigned x;
};
#define threadIdx (StandInIndex{stand_in_position(1)})
#define blockIdx (StandInIndex{stand_in_position(2)})
#define blockDim (StandInIndex{stand_in_position(3)})
#endif

// Vectors and not structs: a struct is copied with memcpy, whose alignment and bounds nothing checks.
typedef unsigned uint2 __attribute__((ext_vector_type(2)));
typedef unsigned uint4 __attribute__((ext_vector_type(4)));
typedef float float2 __attribute__((ext_vector_type(2)));
typedef float float4 __attribute__((ext_vector_type(4)));
typedef double double2 __attribute__((ext_vector_type(2)));

template <class T> static inline T __ldg(const T* from) { return *from; }
template <class T> static inline void __stwb(T* to, T value) { *to = value; }
#define __isGlobal(address) true

// Barriers and shuffles.

static inline void __syncthreads(unsigned site = __builtin_LINE()) { stand_in_vote(false, site); }
static inline int __syncthreads_or(int vote, unsigned site = __builtin_LINE()) { return stand_in_vote(vote, site) != 0; }
static inline void __syncwarp(unsigned mask = ~0u) { stand_in_exchange(mask, 0, 0); }

template <class T> static inline T __shfl_sync(unsigned mask, T value, int lane) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "a shuffle moves one or two registers");
    unsigned long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    bits = stand_in_exchange(mask, unsigned(lane) % 32, bits);
    __builtin_memcpy(&value, &bits, sizeof(T));
    return value;
}

template <class T> static inline T __shfl_down_sync(unsigned mask, T value, unsigned distance) {
    const unsigned lane = stand_in_position(1) % 32;
    return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane);
}

template <class T> static inline T __shfl_xor_sync(unsigned mask, T value, int flipped) {
    return __shfl_sync(mask, value, stand_in_position(1) ^ flipped);
}

static inline int __all_sync(unsigned mask, int vote) {
    for (int flipped = 1; flipped < 32; flipped *= 2) vote = __shfl_xor_sync(mask, vote, flipped) && vote;
    return vote;
}

// A fibre is never interrupted, so plain code is atomic.

template <class T> static inline T atomicExch(T* address, T value) {
    const T before = *address;
    return *address = value, before;
}
template <class T> static inline T atomicCAS(T* address, T expected, T value) {
    return atomicExch(address, *address == expected ? value : *address);
}
#define STAND_IN_ATOMIC_ADD(T) static inline T atomicAdd(T* address, T value) { return atomicExch(address, *address + value); }
STAND_IN_ATOMIC_ADD(float) STAND_IN_ATOMIC_ADD(double) STAND_IN_ATOMIC_ADD(int) STAND_IN_ATOMIC_ADD(unsigned long long)

// Numbers. The functions from exp2 on are the C library's, whose last bit may differ from a GPU's.

#define STAND_IN_CAST(name, To, From) \
    static inline To name(From value) { return __builtin_bit_cast(To, value); }
STAND_IN_CAST(__float_as_uint, unsigned, float)
STAND_IN_CAST(__uint_as_float, float, unsigned)
STAND_IN_CAST(__float_as_int, int, float)
STAND_IN_CAST(__int_as_float, float, int)
STAND_IN_CAST(__double_as_longlong, long long, double)
STAND_IN_CAST(__longlong_as_double, double, long long)

#define STAND_IN_UNARY(name)                                              \
    static inline float name##f(float x) { return __builtin_##name##f(x); } \
    static inline float name(float x) { return __builtin_##name##f(x); }    \
    static inline double name(double x) { return __builtin_##name(x); }
#define STAND_IN_BINARY(name)                                                         \
    static inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
STAND_IN_UNARY(sqrt) STAND_IN_UNARY(fabs) STAND_IN_UNARY(rint) STAND_IN_UNARY(floor)
STAND_IN_BINARY(fmin) STAND_IN_BINARY(fmax) STAND_IN_BINARY(copysign)
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
STAND_IN_UNARY(exp2) STAND_IN_UNARY(log2)
STAND_IN_UNARY(exp) STAND_IN_UNARY(log) STAND_IN_UNARY(tanh) STAND_IN_BINARY(atan2) STAND_IN_BINARY(pow)
static inline float rsqrt(float x) { return 1 / sqrt(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

// Each PTX instruction, under the name that compiler.py gives it. A NaN narrows to 0x7fff.

static inline float ptx_cvt_f32_f16(unsigned short bits) { return stand_in_widen(bits); }
static inline unsigned short ptx_cvt_rn_f16_f32(float value) { return value != value ? 0x7fff : stand_in_narrow(value); }

static inline unsigned ptx_shl_b32(unsigned value, unsigned shift) { return value << shift; }

// These are exact here, and within two units in the last place on a GPU.
static inline float ptx_rcp_approx_ftz_f32(float value) { return 1 / value; }
static inline float ptx_sqrt_approx_f32(float value) { return sqrtf(value); }
static inline float ptx_div_full_f32(float a, float b) { return a / b; }

#if __CUDA_ARCH__ >= 800
static inline unsigned short ptx_cvt_rn_bf16_f32(float value) {
    const unsigned kept = __float_as_uint(value) >> 16, dropped = __float_as_uint(value) & 0xffff;
    return value != value ? 0x7fff : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2));
}
#endif

// Calls a kernel with the arguments that cuLaunchKernel was pointed to, which need not be aligned.

template <class T>
__attribute__((no_sanitize("coverage", "alignment"))) static inline T stand_in_read(const void* from) {
    struct __attribute__((packed)) Unaligned { T value; };
    return static_cast<const Unaligned*>(from)->value;
}

template <class... T>
__attribute__((no_sanitize("coverage"))) static inline void stand_in_call(void (*kernel)(T...), void** arguments) {
    kernel(stand_in_read<T>(*arguments++)...);  // clang evaluates arguments from left to right
}
