// The launch table of the CPU and CUDA drivers, and the work that they do once for each tensor. ops/drivers/table.py
// writes these structures.
#pragma once
#include "rows.h"
#include "slots.h"

struct Tensor {
    void* param;
    void* master;
    void* output;
    float* step;  // This is null where the caller counts steps, in Job::step.
    void* state[at_least_1(SLOT_COUNT)];
    u32* headers[at_least_1(SLOT_COUNT)];  // Only the slots that are kept in blocks have headers.
    i64 size;
    i64 first_chunk;
    double whole_size, whole_height, whole_width;
    u32 group;
    u32 ratio_index;
    u32 tensor_key, master_key;
};

// The further fields that a Tensor needs under a Form with ROWS.
struct Rows {
    const int* ids;    // The ids are sorted. A dense gradient has none.
    const i64* order;  // This gives the gradient's row for each sorted position.
    void* partials;    // These are the sums of tiles or of bands.
    void* column_sums;
    RowShape shape;
    i64 positions_per_chunk;
    i64 strips;        // CUDA cuts the columns of a program that has any into this many strips. Otherwise it is 1.
    void* row_values;  // The strips share these values of each row (cuda/strips.cuh).
};

struct Rate {
    double value;
    const void* tensor;  // Unless this is null, the learning rate is read from here.
    i64 tensor_is_double;
};

struct Group {
    double grad_multiplier;
    double numbers[at_least_1(NUMBER_COUNT)];
};

struct Control {
    double grad_factor;
    double skip;
};

// The argument of the kernel that is `clip` in ops/drivers/base.py.
struct Clipping {
    const double* measures;  // There are `count` measures, which lie `stride` apart.
    i64 count, stride;
    const Control* scaling;  // This is null without loss scaling.
    double* record;          // The record holds the norm, and the count of skipped steps.
    Control* result;
    double limit, eps;
};

static inline void apply_limit(const Clipping& it, double norm) {
    const Control before = it.scaling ? *it.scaling : Control{1, 0};
    // torch too divides a number by a tensor through the reciprocal.
    const double share = 1 / (norm + it.eps) * it.limit;
    const bool skip = before.skip != 0 || norm - norm != 0;
    *it.result = {before.grad_factor * (share > 1 ? 1 : share), double(skip)};
    it.record[0] = norm;
    it.record[1] += skip;
}

struct Job {
    const Tensor* tensors;
    const Rows* rows;
    const void* const* grads;  // An entry is null for a tensor that sits this step out.
    const Rate* rates;
    const Group* groups;
    int* owners;       // This gives each chunk's tensor.
    char* prepared;    // Each tensor has a Prepared here.
    double* partials;  // Each chunk has SUM_WIDTH partial sums.
    double* sums;      // Each tensor has SUM_WIDTH sums for the gradients' norm, and then for each measure.
                       // After all those, each has its own copy of the optimizer's slots.
    double* ratios;
    i64 tensor_count, chunk_count;
    const Control* control;  // This is null in a step that is neither clipped nor scaled.
    i64 step;
    i64 pass;          // Passes count from 0. The gradients' norm is pass -1.
    i64 chunks_ahead;  // A CUDA kernel prefetches this many chunks ahead.
};

template <class F> static inline Prepared<F>& prepared_of(const Job& job, i64 tensor) {
    enum { STRIDE = 32 + (COEFFICIENT_COUNT + 4) / 4 * 4 * sizeof(typename F::Scalar) };
    static_assert(sizeof(Prepared<F>) <= STRIDE, "the host leaves too little room for the coefficients");
    return *reinterpret_cast<Prepared<F>*>(job.prepared + tensor * STRIDE);
}

static inline double* sums_of(const Job& job, i64 pass, i64 tensor) {
    return job.sums + ((pass + 1) * job.tensor_count + tensor) * SUM_WIDTH;
}

static inline double* commons_of(const Job& job, i64 tensor) { return sums_of(job, MEASURE_COUNT, 0) + tensor * COMMON_COUNT; }

static inline double grad_factor_of(const Job& job, i64 tensor) {
    return job.groups[job.tensors[tensor].group].grad_multiplier * (job.control ? job.control->grad_factor : 1.0);
}

template <class F, class Pass> static inline Prepared<F> prepared_for(const Job& job, i64 tensor) {
    if (NeedsRule<Pass>::VALUE) return prepared_of<F>(job, tensor);
    Prepared<F> prepared = {};
    prepared.grad_factor = grad_factor_of(job, tensor);
    prepared.active = job.grads[tensor] != nullptr;
    return prepared;
}

static inline i64 end_chunk_of(const Job& job, i64 tensor) {
    return tensor + 1 < job.tensor_count ? job.tensors[tensor + 1].first_chunk : job.chunk_count;
}

// A chunk belongs to the last tensor that starts at or before it. Empty tensors before that one own nothing.
static inline void find_owner(const Job& job, i64 chunk) {
    i64 low = 0, high = job.tensor_count;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        (job.tensors[middle].first_chunk <= chunk ? low : high) = middle;
    }
    job.owners[chunk] = int(low);
}

static inline double learning_rate(Rate rate) {
    if (!rate.tensor) return rate.value;
    return rate.tensor_is_double ? *static_cast<const double*>(rate.tensor) : *static_cast<const float*>(rate.tensor);
}

// This runs before each pass. It counts the step before the first, and stores the tensor's own state before the last.
template <class F> static inline void prepare_tensor(const Job& job, i64 index) {
    typedef typename F::Scalar Scalar;
    Prepared<F>& prepared = prepared_of<F>(job, index);
    if (!job.grads[index] || (job.control && job.control->skip != 0)) {
        prepared.active = 0;
        return;
    }
    const Tensor& t = job.tensors[index];
    TensorInputs in = {};
    for (int at = 0; at < NUMBER_COUNT; ++at) in.numbers[at] = job.groups[t.group].numbers[at];
    for (int pass = 0; pass < MEASURE_COUNT && pass < job.pass; ++pass) {
        for (int term = 0; term < SUM_WIDTH; ++term) in.sums[pass][term] = sums_of(job, pass, index)[term];
    }
    OPFORGE_TENSOR_SLOTS(in.state[SLOT] = *static_cast<const Scalar*>(t.state[SLOT]));
    for (int at = 0; at < COMMON_COUNT; ++at) in.commons[at] = commons_of(job, index)[at];
    in.lr = learning_rate(job.rates[t.group]);
    in.size = t.whole_size, in.height = t.whole_height, in.width = t.whole_width;
    if (!CONTINUES_A_STEP && t.step && job.pass == 0) *t.step = next_count(*t.step);
    in.step = t.step ? step_from(*t.step) : u32(job.step);
    in.pass = u32(job.pass);

    const TensorResults<Rule<F>> out = Rule<F>::prepare(in);
    prepared = {out.rule, Scalar(grad_factor_of(job, index)), noise_keys(t.tensor_key, t.master_key, in.step), 1u,
                Scalar(in.numbers[at_least_1(NUMBER_COUNT) - 1])};
    if (job.pass < MEASURE_COUNT) return;
    OPFORGE_TENSOR_SLOTS(*static_cast<Scalar*>(t.state[SLOT]) = Scalar(out.state[SLOT]));
    for (int at = 0; at < COMMON_COUNT; ++at) commons_of(job, index)[at] = out.commons[at];
    if (HAS_RATIO) job.ratios[t.ratio_index] = out.ratio;
}
