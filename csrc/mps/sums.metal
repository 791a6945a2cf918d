// Sums a pass's terms in a fixed order, whatever the width of a SIMD group.
#pragma once
#include "memory.metal"

enum { FAN = 16 };
static_assert(FAN * FAN == THREADS, "two rounds must sum a threadgroup");

// These hold a bit for each term that is a norm, and for each of which the largest is kept.
struct Kinds {
    int norms, maxima;
};

// Joins two shares of a term. Metal has no double, so norms are scaled first where their squares would leave float's
// range.
static inline float join(float a, float b, Kinds kinds, int term) {
    if (!has(kinds.norms, 1 << term)) return with_term(a, b, has(kinds.maxima, 1 << term));
    const float larger = maximum(absolute(a), absolute(b));
    const float scale = larger > 1e18f ? 1e-21f : (larger < 1e-18f ? 1e27f : 1.0f);
    return square_root((a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale;
}

static inline float sum_of(threadgroup const float* values, u32 count, u32 stride, Kinds kinds, int term) {
    float sum = before_any_term<float>(has(kinds.maxima, 1 << term));
    for (u32 at = 0; at < count; ++at) sum = join(sum, values[at * stride], kinds, term);
    return sum;
}

struct Terms {
    float sums[SUM_WIDTH];
};

static inline Terms no_terms(int maxima) {
    Terms none = {};
    for (int term = 0; term < SUM_WIDTH; ++term) none.sums[term] = before_any_term<float>(has(maxima, 1 << term));
    return none;
}

template <class Pass> static inline Terms with_terms(Terms own, Values<float> v) {
    for (int term = 0; term < Pass::TERMS; ++term) {
        own.sums[term] = join(own.sums[term], v.terms[term], Kinds{Pass::NORMS, Pass::MAXIMA}, term);
    }
    return own;
}

// Every thread of the group must call this function.
static inline void store_group_sums(Terms own, Kinds kinds, u32 lane, threadgroup float* scratch, device float* results) {
    for (int term = 0; term < SUM_WIDTH; ++term) {
        scratch[lane] = own.sums[term];
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        if (lane < FAN) scratch[lane] = sum_of(scratch + lane, FAN, FAN, kinds, term);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        if (lane == 0) results[term] = sum_of(scratch, FAN, 1, kinds, term);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    }
}

template <class Pass, class F> static inline void store_partials(Job<F> job, Terms own, threadgroup float* scratch) {
    store_group_sums(own, Kinds{Pass::NORMS, Pass::MAXIMA}, job.lane, scratch,
                     job.results + SUM_WIDTH * (job.plan->first_group + job.group));
}

static inline void reduce_tensor(device const float* partials, i64 begin, i64 end, Kinds kinds, u32 lane,
                                 threadgroup float* scratch, device float* sums) {
    Terms own = no_terms(kinds.maxima);
    for (i64 at = begin + lane; at < end; at += THREADS) {
        for (int term = 0; term < SUM_WIDTH; ++term) {
            own.sums[term] = join(own.sums[term], partials[SUM_WIDTH * at + term], kinds, term);
        }
    }
    store_group_sums(own, kinds, lane, scratch, sums);
}
