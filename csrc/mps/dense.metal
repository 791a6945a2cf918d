// One threadgroup measures or updates THREADS * PER_THREAD elements of a dense tensor. Neighbouring threads take
// neighbouring elements.
#pragma once
#include "blocks.metal"
#include "sums.metal"

struct Share {
    i64 begin, end;  // A thread walks this range in steps of THREADS.
};

template <class F> static inline Share share_of(Job<F> job) {
    const i64 start = i64(job.group) * (THREADS * PER_THREAD), end = start + THREADS * PER_THREAD;
    const i64 size = job.plan->size;
    return {start + job.lane, end < size ? end : size};
}

template <class Pass, class F> static inline Values<float> run_element(Job<F> job, Prepared<F> c, i64 at) {
    Values<float> v = read<Pass::READS>(job, c, at, Values<float>());
    if (has(Pass::READS, GRAD)) v.grad = load_grad(job, at) * c.grad_factor;
    v = Pass::run(c.rule, v, false);
    write<Pass::WRITES>(job, c, at, v);
    return v;
}

template <class F, class Pass>
static inline void update_blocks(Job<F> job, Prepared<F> c, Share share, threadgroup float* scratch) {
    for (i64 start = share.begin - job.lane; start < share.end; start += THREADS * BLOCK_ITEMS) {
        const i64 first = start + job.lane / BLOCK_TEAM * BLOCK + job.lane % BLOCK_TEAM;
        BlockShare<BLOCK_ITEMS> own = {};
        for (int item = 0; item < BLOCK_ITEMS && first + item * BLOCK_TEAM < share.end; ++item) {
            keep(&own, item, run_element<Pass>(job, c, first + item * BLOCK_TEAM));
        }
        store_block<Pass::WRITES>(job, c, &own, first, share.end, scratch);
    }
}

template <class F, class Pass> static inline void update_dense(Job<F> job, threadgroup float* scratch) {
    constexpr bool IN_BLOCKS = writes_blocks<F>(Pass::WRITES);
    const Share share = share_of(job);
    if ((share.begin >= share.end && !IN_BLOCKS) || is_skipped(job)) return;
    const Prepared<F> c = prepared_for<Pass>(job);
    if (HAS_RATIO && share.begin == 0) job.results[job.plan->ratio_index] = results_of(job).ratio;
    if (IN_BLOCKS) return update_blocks<F, Pass>(job, c, share, scratch);
    for (i64 at = share.begin; at < share.end; at += THREADS) {
        const Values<float> v = run_element<Pass>(job, c, at);
        if (F::OUTPUT) job.output[at] = F::Grad::encode(v.output, 0);
    }
}

template <class F, class Pass> static inline void measure_dense(Job<F> job, threadgroup float* scratch) {
    const Share share = share_of(job);
    Terms own = no_terms(Pass::MAXIMA);
    if (share.begin < share.end) {
        const Prepared<F> c = prepared_for<Pass>(job);
        for (i64 at = share.begin; c.active && at < share.end; at += THREADS) {
            own = with_terms<Pass>(own, run_element<Pass>(job, c, at));
        }
    }
    store_partials<Pass>(job, own, scratch);
}
