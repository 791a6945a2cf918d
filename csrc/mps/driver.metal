// The Metal driver: one dispatch for each tensor and pass. A table of addresses, as on CUDA, would reach
// buffers that compile_shader has not declared to Metal as in use.
#pragma once
#include "dense.metal"
#include "rows.metal"

// Step counters advance in a dispatch of their own, as every thread of an update reads its tensor's.
// ops/runtime/mps/launch.py knows how many there are.
#define OPFORGE_EACH_COUNTER(X)                                   \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) \
    X(12) X(13) X(14) X(15) X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23)
#define OPFORGE_BIND_COUNTER(n) device float* counter##n [[buffer(n)]],
#define OPFORGE_ADVANCE_COUNTER(n) if (n < count) counter##n[0] += 1;

// One thread.
kernel void count_steps(OPFORGE_EACH_COUNTER(OPFORGE_BIND_COUNTER) device const float* control [[buffer(24)]],
                        constant i64& has_control [[buffer(25)]], constant i64& count [[buffer(26)]]) {
    if (has_control != 0 && says_skip(control)) return;
    OPFORGE_EACH_COUNTER(OPFORGE_ADVANCE_COUNTER)
}

#define OPFORGE_KERNEL(name, F, work)                                                                      \
    kernel void name(                                                                                      \
        device F::Param::Stored* param [[buffer(0)]], device const F::Grad::Stored* grad [[buffer(1)]],    \
        device float* master [[buffer(2)]], device F::State::Stored* state0 [[buffer(3)]],                 \
        device F::State::Stored* state1 [[buffer(4)]], device F::State::Stored* state2 [[buffer(5)]],      \
        device F::State::Stored* state3 [[buffer(6)]], device F::Grad::Stored* output [[buffer(7)]],       \
        device const float* counter [[buffer(8)]], device const float* rate [[buffer(9)]],                 \
        device const float* control [[buffer(10)]], device const float* sums [[buffer(11)]],               \
        device float* results [[buffer(12)]], device const int* ids [[buffer(13)]],                        \
        device const i64* order [[buffer(14)]], device const float* tile_sums [[buffer(15)]],              \
        constant Settings& settings [[buffer(16)]], constant Plan& plan [[buffer(17)]],                    \
        uint group [[threadgroup_position_in_grid]], uint lane [[thread_position_in_threadgroup]]) {       \
        threadgroup float scratch[SCRATCH];                                                                \
        const Job<F> job = {param, grad, master, {state0, state1, state2, state3}, output, counter, rate,  \
                            control, sums, results, ids, order, tile_sums, &settings, &plan, group, lane}; \
        work(job, scratch);                                                                                \
    }

#if OPFORGE_NEEDS_NORMS
#define OPFORGE_NORM_KERNELS(name) OPFORGE_KERNEL(name##_measure, name##_form, measure_dense)
#else
#define OPFORGE_NORM_KERNELS(name)
#endif

#define OPFORGE_DENSE_KERNELS(name, ...)                           \
    typedef __VA_ARGS__ name##_form;                               \
    OPFORGE_KERNEL(name##_square_grads, name##_form, square_dense) \
    OPFORGE_KERNEL(name##_update, name##_form, update_dense)       \
    OPFORGE_NORM_KERNELS(name)

#define OPFORGE_ROW_KERNELS(name, ...)                            \
    typedef __VA_ARGS__ name##_form;                              \
    OPFORGE_KERNEL(name##_sum_tiles, name##_form, sum_tiles)      \
    OPFORGE_KERNEL(name##_square_grads, name##_form, square_rows) \
    OPFORGE_KERNEL(name##_update, name##_form, update_rows)
