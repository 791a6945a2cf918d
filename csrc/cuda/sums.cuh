// Sums a pass's terms over a block, in a fixed order.
#pragma once
#include "memory.cuh"

template <bool Value> struct Again { static constexpr bool VALUE = Value; };

// Thread i gets the total of term i, or 0 from COUNT on. `flag` becomes true in all threads if it was in any.
template <int COUNT, class T> static inline T sum_over_block(T (&own)[SUM_WIDTH], int& flag, int maxima) {
    __shared__ T warp_sums[SUM_WIDTH][THREADS / WARP];
    OPFORGE_UNROLL
    for (int term = 0; term < COUNT; ++term) {
        OPFORGE_UNROLL
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            own[term] = with_term(own[term], __shfl_down_sync(~0u, own[term], distance), has(maxima, 1 << term));
        }
        if (threadIdx.x % WARP == 0) warp_sums[term][threadIdx.x / WARP] = own[term];
    }
    flag = __syncthreads_or(flag);
    T sum = 0;
    if (int(threadIdx.x) < COUNT) {
        const bool is_maximum = has(maxima, 1 << threadIdx.x);
        sum = before_any_term<T>(is_maximum);
        OPFORGE_UNROLL
        for (int warp = 0; warp < THREADS / WARP; ++warp) sum = with_term(sum, warp_sums[threadIdx.x][warp], is_maximum);
    }
    return sum;
}

// Writes the block's totals of the terms that walk(again, use) passes to use(values). Every thread must call it.
template <class F, class Pass, class Walk> static inline void store_terms(double* totals, Walk walk) {
    typedef typename F::Scalar Scalar;
    constexpr bool MAY_NOT_FIT = sizeof(Scalar) == 4 && Pass::NORMS != 0;
    Scalar own[SUM_WIDTH] = {};
    OPFORGE_UNROLL
    for (int term = 0; term < Pass::TERMS; ++term) own[term] = before_any_term<Scalar>(has(Pass::MAXIMA, 1 << term));
    u32 seen[SUM_WIDTH] = {};  // These bits tell zeros, which are common, from values whose squares vanished.
    walk(Again<false>(), [&](const Values<Scalar>& v) {
        OPFORGE_UNROLL
        for (int term = 0; term < Pass::TERMS; ++term) {
            const Scalar value = has(Pass::NORMS, 1 << term) ? v.terms[term] * v.terms[term] : v.terms[term];
            own[term] = with_term(own[term], value, has(Pass::MAXIMA, 1 << term));
            if constexpr (MAY_NOT_FIT) seen[term] |= to_bits(v.terms[term]);
        }
    });
    int in_doubt = 0;  // If a total does not fit a float, some thread's share is very large or very small.
    OPFORGE_UNROLL
    for (int term = 0; term < Pass::TERMS; ++term) {
        in_doubt |= has(Pass::NORMS, 1 << term) && seen[term] << 1 != 0 && (own[term] < 1e-30f || own[term] > 1e36f);
    }
    double total = sum_over_block<Pass::TERMS>(own, in_doubt, Pass::MAXIMA);
    if constexpr (MAY_NOT_FIT) {
        if (in_doubt) {
            double wide[SUM_WIDTH] = {};
            walk(Again<true>(), [&](const Values<Scalar>& v) {
                OPFORGE_UNROLL
                for (int term = 0; term < Pass::TERMS; ++term) wide[term] += double(v.terms[term]) * v.terms[term];
            });
            const double squares = sum_over_block<Pass::TERMS>(wide, in_doubt, 0);
            if (threadIdx.x < SUM_WIDTH && has(Pass::NORMS, 1 << threadIdx.x) && !fits_float(total)) total = squares;
        }
    }
    if (threadIdx.x < SUM_WIDTH) totals[threadIdx.x] = total;
}
