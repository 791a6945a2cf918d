// The launch table of the CPU and CUDA drivers, and their work that is done once a tensor.
// ops/runtime/table.py writes these structures.
#pragma once
#include "pipeline.h"

struct Tensor {
    void* param;
    float* master;
    void* state[MAX_SLOTS];
    void* output;
    float* step;  // null where the caller counts steps, in Job::step
    i64 size;
    i64 first_chunk;
    u32 group;
    u32 exempt_from_decay;
    u32 tensor_key, master_key;
};

// What a Form with ROWS adds to a Tensor.
struct Rows {
    const int* ids;    // sorted; null for a dense gradient
    const i64* order;  // the gradient's row for each sorted position
    void* tile_sums;
    i64 count, width, table_rows, positions_per_chunk;
};

struct Rate {
    double value;
    const void* tensor;  // if not null, the learning rate is read from here
    i64 tensor_is_double;
};

struct Group {
    double grad_multiplier;
    Hyper hyper;
};

struct Control {
    double grad_factor;
    double skip;
};

struct Job {
    const Tensor* tensors;
    const Rows* rows;
    const void* const* grads;  // null for a tensor that sits this step out
    const Rate* rates;
    const Group* groups;
    int* owners;       // each chunk's tensor
    char* prepared;    // a Prepared for each tensor
    double* partials;  // two sums of squares for each chunk
    double* sums;      // two for each tensor
    double* ratios;    // one for each tensor
    i64 tensor_count, chunk_count;
    const Control* control;  // may be null
    i64 step;
};

template <class F> static inline Prepared<F>& prepared_of(const Job& job, i64 tensor) {
    enum { STRIDE = 16 + 16 * sizeof(typename F::Scalar) };
    static_assert(sizeof(Prepared<F>) <= STRIDE, "a rule may keep at most 15 Scalars");
    return *reinterpret_cast<Prepared<F>*>(job.prepared + tensor * STRIDE);
}

static inline double grad_factor_of(const Job& job, i64 tensor) {
    return job.groups[job.tensors[tensor].group].grad_multiplier * (job.control ? job.control->grad_factor : 1.0);
}

static inline i64 end_chunk_of(const Job& job, i64 tensor) {
    return tensor + 1 < job.tensor_count ? job.tensors[tensor + 1].first_chunk : job.chunk_count;
}

// The last tensor that starts at or before the chunk; empty tensors before it own nothing.
static inline void find_owner(const Job& job, i64 chunk) {
    i64 low = 0, high = job.tensor_count;
    while (high - low > 1) {
        i64 middle = (low + high) / 2;
        (job.tensors[middle].first_chunk <= chunk ? low : high) = middle;
    }
    job.owners[chunk] = int(low);
}

template <class F> static inline void prepare_tensor(const Job& job, i64 index) {
    Prepared<F>& prepared = prepared_of<F>(job, index);
    if (!job.grads[index] || (job.control && job.control->skip != 0)) {
        prepared.active = 0;
        return;
    }
    const Tensor& tensor = job.tensors[index];
    u32 step = tensor.step ? u32(*tensor.step += 1) : u32(job.step);
    Rate rate = job.rates[tensor.group];
    if (rate.tensor) {
        rate.value = rate.tensor_is_double ? *static_cast<const double*>(rate.tensor)
                                           : *static_cast<const float*>(rate.tensor);
    }
    Hyper hyper = job.groups[tensor.group].hyper;
    if (tensor.exempt_from_decay) hyper.weight_decay = 0;
    prepared = Pipeline<F>::prepare(hyper, rate.value, step, grad_factor_of(job, index), tensor.tensor_key,
                                    tensor.master_key);
}

#if OPFORGE_NEEDS_NORMS
template <class F> static inline void adapt_tensor(const Job& job, i64 index) {
    Prepared<F>& prepared = prepared_of<F>(job, index);
    if (!prepared.active) return;
    prepared = Pipeline<F>::adapt(prepared, job.sums[2 * index], job.sums[2 * index + 1]);
    job.ratios[index] = prepared.rule.ratio;
}
#endif
