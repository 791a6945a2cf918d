// The arguments of one dispatch: one tensor's buffers, bound directly. ops/drivers/mps/launch.py binds them.
#pragma once
#include "../common/rows.h"
#include "../common/slots.h"

enum { THREADS = 256, PER_THREAD = 8 };  // ops/drivers/mps/launch.py has the same numbers.

// compile_shader packs a list of floats as float, and a list of ints as 64-bit integers.
struct Settings {
    float lr, grad_multiplier;
    float whole_size, whole_height, whole_width;
    float numbers[at_least_1(NUMBER_COUNT)];
};

struct Plan {
    i64 index, tensor_count;  // These give the tensor's place among the sums.
    i64 first_group, ratio_index;
    i64 size;
    i64 step;  // This is 0 where the tensor has a counter.
    i64 pass;
    i64 has_rate, has_control;
    i64 tensor_key, master_key;
    i64 has_ids, team;  // Only a Form with ROWS uses these and the shape below.
    i64 count, width, table_rows, positions, height, band_rows, bands;
};

// A buffer that a variant or a step has no use for is bound to a placeholder, and never touched.
template <class F> struct Job {
    device typename F::Param::Stored* param;
    device const typename F::Grad::Stored* grad;
    device typename F::Master::Stored* master;
    device typename F::Grad::Stored* output;
    device const float* counter;
    device const float* rate;
    device const float* control;  // This holds a factor for the gradients, and a flag that skips the step.
    device const float* sums;     // Each measure has SUM_WIDTH sums for each tensor. The optimizer's slots follow.
    device float* results;        // The pass writes its partial sums, its ratios or the optimizer's slots here.
    device const int* ids;        // The ids are sorted.
    device const i64* order;      // This gives the gradient's row for each sorted position.
    device float* row_partials;   // These are the sums of tiles or of bands.
    device float* column_sums;
    constant Settings* settings;
    constant Plan* plan;
    u32 group, lane;
    device void* state[at_least_1(SLOT_COUNT)];
    device u32* headers[at_least_1(SLOT_COUNT)];  // Only the slots that are kept in blocks have headers.
};

template <int SLOT, class F> static inline device typename SlotOf<F, SLOT>::Stored* state_of(Job<F> job) {
    return static_cast<device typename SlotOf<F, SLOT>::Stored*>(job.state[SLOT]);
}

// The test is on the flag's bits, because a NaN flag skips too.
static inline bool says_skip(device const float* control) { return (to_bits(control[1]) & 0x7fffffffu) != 0; }

template <class F> static inline bool is_skipped(Job<F> job) {
    return job.plan->has_control != 0 && says_skip(job.control);
}

template <class F> static inline u32 step_of(Job<F> job) {
    return job.plan->step != 0 ? u32(job.plan->step) : step_from(job.counter[0]);
}

// Each thread works the coefficients out for itself, which saves a dispatch for every tensor.
template <class F> static inline TensorResults<Rule<F>> results_of(Job<F> job) {
    TensorInputs in = {};
    for (int at = 0; at < NUMBER_COUNT; ++at) in.numbers[at] = job.settings->numbers[at];
    for (int pass = 0; pass < MEASURE_COUNT && pass < job.plan->pass; ++pass) {
        const i64 first = (pass * job.plan->tensor_count + job.plan->index) * SUM_WIDTH;
        for (int term = 0; term < SUM_WIDTH; ++term) in.sums[pass][term] = job.sums[first + term];
    }
    OPFORGE_TENSOR_SLOTS(in.state[SLOT] = state_of<SLOT>(job)[0]);
    const i64 commons = MEASURE_COUNT * job.plan->tensor_count * SUM_WIDTH + job.plan->index * COMMON_COUNT;
    for (int at = 0; at < COMMON_COUNT; ++at) in.commons[at] = job.sums[commons + at];
    in.lr = job.plan->has_rate != 0 ? job.rate[0] : job.settings->lr;
    in.size = job.settings->whole_size, in.height = job.settings->whole_height, in.width = job.settings->whole_width;
    in.step = step_of(job);
    in.pass = u32(job.plan->pass);
    return Rule<F>::prepare(in);
}

template <class Pass, class F> static inline Prepared<F> prepared_for(Job<F> job) {
    Prepared<F> c = {};
    c.grad_factor = job.settings->grad_multiplier * (job.plan->has_control != 0 ? job.control[0] : 1.0f);
    c.active = !(NeedsRule<Pass>::VALUE && is_skipped(job));
    if (NeedsRule<Pass>::VALUE && c.active) {
        c.rule = results_of(job).rule;
        c.keys = noise_keys(u32(job.plan->tensor_key), u32(job.plan->master_key), step_of(job));
        c.average_gain = job.settings->numbers[at_least_1(NUMBER_COUNT) - 1];
    }
    return c;
}

// One thread runs this after the update, because all of the update's threads read the old values.
template <class F> static inline void store_tensor_state(Job<F> job, threadgroup float*) {
    if (is_skipped(job)) return;
    const TensorResults<Rule<F>> out = results_of(job);
    OPFORGE_TENSOR_SLOTS(state_of<SLOT>(job)[0] = out.state[SLOT]);
    for (int at = 0; at < COMMON_COUNT; ++at) job.results[job.plan->index * COMMON_COUNT + at] = out.commons[at];
}

template <class F> struct SlotSource {
    Job<F> job;
    i64 at;

    template <int SLOT> typename SlotOf<F, SLOT>::Stored raw() const { return state_of<SLOT>(job)[at]; }
    template <int SLOT> u32 header() const { return job.headers[SLOT][at / BLOCK]; }
};

// `read` and `write` deal with the weights and the elements' state. Slots in blocks are stored by blocks.metal.
template <int READS, class F> static inline Values<float> read(Job<F> job, Prepared<F> c, i64 at, Values<float> v) {
    typedef typename F::Master::Raw Master;
    if (has(READS, PARAM)) v.param = F::Weights::decode({job.param[at], F::MASTER ? job.master[at] : Master()}, c.keys);
    OPFORGE_ELEMENT_SLOTS(if (has(READS, STATE << SLOT)) v.state[SLOT] = slot_in<F, SLOT>(SlotSource<F>{job, at}));
    return v;
}

template <int SLOT, class F> static inline void write_slot(Job<F>, Prepared<F>, i64, float, Blocked<true>) {}

template <int SLOT, class F> static inline void write_slot(Job<F> job, Prepared<F> c, i64 at, float value, Blocked<false>) {
    state_of<SLOT>(job)[at] = SlotOf<F, SLOT>::encode(value, ElementNoise{c.keys, u32(at), 1 + SLOT});
}

template <int WRITES, class F> static inline void write(Job<F> job, Prepared<F> c, i64 at, Values<float> v) {
    typename F::Weights::Raw raw = {};
    if (has(WRITES, PARAM)) {
        raw = F::Weights::encode(v.param, {c.keys, u32(at), 0});
        job.param[at] = raw.param;
        if (F::MASTER) job.master[at] = raw.master;
    }
    OPFORGE_ELEMENT_SLOTS(if (has(WRITES, STATE << SLOT)) {
        write_slot<SLOT>(job, c, at, value_to_store<SLOT>(v.state[SLOT], raw, c), Blocked<SlotOf<F, SLOT>::BLOCKED>());
    });
}

template <class F> static inline float load_grad(Job<F> job, i64 at) {
    return F::Grad::template decode<float>(job.grad[at]);
}
