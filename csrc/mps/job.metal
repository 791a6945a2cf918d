// What one dispatch is given: one tensor's buffers, bound directly. ops/runtime/mps/launch.py binds them.
#pragma once
#include "../common/pipeline.h"

enum { THREADS = 256, PER_THREAD = 8 };  // as in ops/runtime/mps/launch.py
enum { HYPER_FIELDS = sizeof(Hyper) / sizeof(Wide) };

// compile_shader packs a list of floats as float, and a list of ints as 64-bit integers.
struct Settings {
    float lr, grad_multiplier;
    float hyper[HYPER_FIELDS];
};

struct Plan {
    i64 index, first_group;  // this tensor's place among the sums, and among the partial sums
    i64 size;
    i64 step;  // 0 where the tensor has a counter
    i64 has_rate, has_control;
    i64 tensor_key, master_key;
    i64 has_ids, count, width, table_rows, team;  // where Form::ROWS
};

// A buffer that a variant or a step has no use for is bound to a placeholder, and never touched.
template <class F> struct Job {
    device typename F::Param::Stored* param;
    device const typename F::Grad::Stored* grad;
    device float* master;
    device typename F::State::Stored* state[MAX_SLOTS];
    device typename F::Grad::Stored* output;
    device const float* counter;
    device const float* rate;
    device const float* control;  // a factor for the gradients, and a flag that skips the step
    device const float* sums;     // two for each tensor
    device float* results;        // of this pass: partial sums, tile sums, or ratios
    device const int* ids;        // sorted
    device const i64* order;      // the gradient's row for each sorted position
    device const float* tile_sums;
    constant Settings* settings;
    constant Plan* plan;
    u32 group, lane;
};

// On the bits, because a NaN flag skips too.
static inline bool says_skip(device const float* control) { return (to_bits(control[1]) & 0x7fffffffu) != 0; }

template <class F> static inline bool is_skipped(Job<F> job) {
    return job.plan->has_control != 0 && says_skip(job.control);
}

template <class F> static inline float grad_factor_of(Job<F> job) {
    return job.settings->grad_multiplier * (job.plan->has_control != 0 ? job.control[0] : 1.0f);
}

// Each thread works the coefficients out for itself, which saves a dispatch for every tensor.
template <class F> static inline Prepared<F> prepared_of(Job<F> job) {
    Hyper hyper;
    thread Wide* fields = reinterpret_cast<thread Wide*>(&hyper);
    OPFORGE_UNROLL
    for (int field = 0; field < HYPER_FIELDS; ++field) fields[field] = job.settings->hyper[field];
    const float lr = job.plan->has_rate != 0 ? job.rate[0] : job.settings->lr;
    const u32 step = job.plan->step != 0 ? u32(job.plan->step) : u32(job.counter[0]);
    return Pipeline<F>::prepare(hyper, lr, step, grad_factor_of(job), u32(job.plan->tensor_key),
                                u32(job.plan->master_key));
}

// Everything but the gradient and any row state.
template <class F> static inline Packet<F> load_packet(Job<F> job, i64 at) {
    Packet<F> packet = {};
    packet.param = job.param[at];
    if (F::MASTER) packet.master = job.master[at];
    OPFORGE_UNROLL
    for (int slot = 0; slot < F::FULL_SLOTS; ++slot) packet.state[slot] = job.state[slot][at];
    return packet;
}

template <class F> static inline void store_state(Job<F> job, i64 at, Packet<F> packet) {
    OPFORGE_UNROLL
    for (int slot = 0; slot < F::FULL_SLOTS; ++slot) job.state[slot][at] = packet.state[slot];
}

template <class F> static inline void store_packet(Job<F> job, i64 at, Packet<F> packet) {
    job.param[at] = packet.param;
    if (F::MASTER) job.master[at] = packet.master;
    if (!Pipeline<F>::MEASURE_STORES_STATE) store_state(job, at, packet);
}

template <class F> static inline float load_grad(Job<F> job, i64 at) {
    return F::Grad::template decode<float>(job.grad[at]);
}
