// The Metal driver: one dispatch for each tensor and pass. A table of addresses, as on CUDA, would reach
// buffers that compile_shader has not declared to Metal as in use.
#pragma once

namespace opforge {
#include "dense.metal"
#include "rows.metal"
}  // namespace opforge

// Step counters advance in a dispatch of their own, since every thread of an update reads its tensor's counter.
// ops/drivers/mps/launch.py has the same number of counters.
#define OPFORGE_EACH_COUNTER(X)                                   \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) \
    X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define OPFORGE_BIND_COUNTER(n) device float* counter##n [[buffer(n)]],
#define OPFORGE_ADVANCE_COUNTER(n) if (n < count) counter##n[0] = opforge::next_count(counter##n[0]);

// This kernel runs on one thread.
kernel void count_steps(OPFORGE_EACH_COUNTER(OPFORGE_BIND_COUNTER) device const float* control [[buffer(24)]],
                        constant i64& has_control [[buffer(25)]], constant i64& count [[buffer(26)]]) {
    if (has_control != 0 && opforge::says_skip(control)) return;
    OPFORGE_EACH_COUNTER(OPFORGE_ADVANCE_COUNTER)
}

// This kernel has one threadgroup for each tensor, whose partial sums lie between two neighbouring `bounds`.
kernel void reduce(device const float* partials [[buffer(0)]], device float* sums [[buffer(1)]],
                   constant i64* bounds [[buffer(2)]], constant i64& norms [[buffer(3)]],
                   constant i64& maxima [[buffer(4)]],
                   uint group [[threadgroup_position_in_grid]], uint lane [[thread_position_in_threadgroup]]) {
    threadgroup float scratch[opforge::THREADS];
    opforge::reduce_tensor(partials, bounds[group], bounds[group + 1], opforge::Kinds{int(norms), int(maxima)},
                           lane, scratch, sums + opforge::SUM_WIDTH * group);
}

#define OPFORGE_BIND_SLOT(F, slot, index) device F::Slot<slot>::Stored* state##slot [[buffer(index)]],
#define OPFORGE_PASS_SLOT(F, slot, index) state##slot,
#define OPFORGE_BIND_HEADERS(slot, index) device u32* headers##slot [[buffer(index)]],
#define OPFORGE_PASS_HEADERS(slot, index) job.headers[slot] = headers##slot;

#define OPFORGE_CHUNK_KERNEL(name, F, ...)                                                                   \
    kernel void name(                                                                                        \
        device F::Param::Stored* param [[buffer(0)]], device const F::Grad::Stored* grad [[buffer(1)]],      \
        device F::Master::Stored* master [[buffer(2)]], device F::Grad::Stored* output [[buffer(3)]],        \
        device const float* counter [[buffer(4)]], device const float* rate [[buffer(5)]],                   \
        device const float* control [[buffer(6)]], device const float* sums [[buffer(7)]],                   \
        device float* results [[buffer(8)]], device const int* ids [[buffer(9)]],                            \
        device const i64* order [[buffer(10)]], device float* row_partials [[buffer(11)]],                   \
        device float* column_sums [[buffer(12)]], constant opforge::Settings& settings [[buffer(13)]],       \
        constant opforge::Plan& plan [[buffer(14)]], OPFORGE_EACH_SLOT_BUFFER(OPFORGE_BIND_SLOT, F)          \
        F##_EACH_HEADER_BUFFER(OPFORGE_BIND_HEADERS)                                                         \
        uint group [[threadgroup_position_in_grid]], uint lane [[thread_position_in_threadgroup]]) {         \
        threadgroup float scratch[opforge::THREADS];                                                         \
        opforge::Job<F> job = {param, grad, master, output, counter, rate, control, sums, results,           \
                               ids, order, row_partials, column_sums, &settings, &plan, group, lane,         \
                               {OPFORGE_EACH_SLOT_BUFFER(OPFORGE_PASS_SLOT, F)}, {}};                        \
        F##_EACH_HEADER_BUFFER(OPFORGE_PASS_HEADERS)                                                         \
        opforge::__VA_ARGS__(job, scratch);                                                                  \
    }
#define OPFORGE_TENSOR_KERNEL OPFORGE_CHUNK_KERNEL
