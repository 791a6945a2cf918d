// Sums in a fixed order, whatever the width of a SIMD group.
#pragma once
#include "job.metal"

enum { FAN = 16, SCRATCH = 2 * THREADS };
static_assert(FAN * FAN == THREADS, "two rounds must sum a threadgroup");

static inline float sum_of(threadgroup const float* values, u32 count, u32 stride) {
    float sum = 0;
    for (u32 at = 0; at < count; ++at) sum += values[at * stride];
    return sum;
}

// Every thread of the group must call it. Writes the two sums to `results`.
static inline void store_group_sums(Pair<float> own, u32 lane, threadgroup float* scratch, device float* results) {
    scratch[lane] = own.first;
    scratch[THREADS + lane] = own.second;
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    if (lane < 2 * FAN) {
        threadgroup float* column = scratch + lane / FAN * THREADS + lane % FAN;
        column[0] = sum_of(column, FAN, FAN);
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    if (lane < 2) results[lane] = sum_of(scratch + lane * THREADS, FAN, 1);
}

template <class F> static inline void store_partials(Job<F> job, Pair<float> own, threadgroup float* scratch) {
    store_group_sums(own, job.lane, scratch, job.results + 2 * (job.plan->first_group + job.group));
}

// One threadgroup for each tensor, whose partial sums lie between two neighbouring `bounds`.
kernel void reduce_partials(device const float* partials [[buffer(0)]], device float* sums [[buffer(1)]],
                            constant i64* bounds [[buffer(2)]], uint group [[threadgroup_position_in_grid]],
                            uint lane [[thread_position_in_threadgroup]]) {
    threadgroup float scratch[SCRATCH];
    Pair<float> own = {};
    for (i64 at = bounds[group] + lane; at < bounds[group + 1]; at += THREADS) {
        own.first += partials[2 * at];
        own.second += partials[2 * at + 1];
    }
    store_group_sums(own, lane, scratch, sums + 2 * group);
}
