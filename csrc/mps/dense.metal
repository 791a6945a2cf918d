// THREADS * PER_THREAD elements of a dense tensor, by one threadgroup. Neighbouring threads take neighbouring elements.
#pragma once
#include "sums.metal"

struct Share {
    i64 begin, end;  // in steps of THREADS
};

template <class F> static inline Share share_of(Job<F> job) {
    const i64 start = i64(job.group) * (THREADS * PER_THREAD), end = start + THREADS * PER_THREAD;
    const i64 size = job.plan->size;
    return {start + job.lane, end < size ? end : size};
}

template <class F> static inline void update_dense(Job<F> job, threadgroup float*) {
    const Share share = share_of(job);
    if (share.begin >= share.end || is_skipped(job)) return;
    Prepared<F> c = prepared_of(job);
#if OPFORGE_NEEDS_NORMS
    const i64 index = job.plan->index;
    c = Pipeline<F>::adapt(c, job.sums[2 * index], job.sums[2 * index + 1]);
    if (share.begin == 0) job.results[index] = c.rule.ratio;
#endif
    for (i64 at = share.begin; at < share.end; at += THREADS) {
        const Packet<F> out = Pipeline<F>::update(c, load_packet(job, at), load_grad(job, at), 0, u32(at));
        store_packet(job, at, out);
        if (F::OUTPUT) job.output[at] = out.output;
    }
}

template <class F> static inline void square_dense(Job<F> job, threadgroup float* scratch) {
    const Share share = share_of(job);
    const float factor = grad_factor_of(job);
    Pair<float> squares = {};
    for (i64 at = share.begin; at < share.end; at += THREADS) {
        const float value = load_grad(job, at) * factor;
        squares.first += value * value;
    }
    store_partials(job, squares, scratch);
}

#if OPFORGE_NEEDS_NORMS
template <class F> static inline void measure_dense(Job<F> job, threadgroup float* scratch) {
    const Share share = share_of(job);
    Pair<float> squares = {};
    if (share.begin < share.end && !is_skipped(job)) {
        const Prepared<F> c = prepared_of(job);
        for (i64 at = share.begin; at < share.end; at += THREADS) {
            Packet<F> in = load_packet(job, at);
            in.grad = job.grad[at];
            const Measured<F> out = Pipeline<F>::measure(c, in);
            squares.first += out.squares.first;
            squares.second += out.squares.second;
            if (Pipeline<F>::MEASURE_STORES_STATE) store_state(job, at, out.packet);
        }
    }
    store_partials(job, squares, scratch);
}
#endif
