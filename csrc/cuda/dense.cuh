// One chunk of a dense tensor, by one block.
#pragma once
#include "sums.cuh"

// Neighbouring threads must touch neighbouring bytes, so the widest operand sets the pack's length.
template <class F> constexpr int widest_operand() {
    int sizes[] = {sizeof(typename F::Param::Stored), sizeof(typename F::Grad::Stored),
                   F::MASTER ? sizeof(typename F::Master::Stored) : 0};
    int widest = 0;
    for (int size : sizes) widest = size > widest ? size : widest;
    OPFORGE_ELEMENT_SLOTS(constexpr int size = sizeof(typename SlotOf<F, SLOT>::Stored); widest = size > widest ? size : widest);
    return widest;
}

// Runs the pass on this thread's share of the chunk, and calls use(values) for each element. Unaligned tensors
// and tails go one element at a time, in the same order, so that sums do not depend on addresses.
template <class F, class Pass, bool AGAIN, class Use>
static inline void each_element(const Prepared<F>& c, const Tensor& t, const void* grad, i64 chunk, Use use) {
    typedef typename F::Scalar Scalar;
    constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
    constexpr int LENGTH = 16 / widest_operand<F>(), PACKS = OPFORGE_CHUNK / THREADS / LENGTH, STRIDE = THREADS * LENGTH;
    const i64 first = (chunk - t.first_chunk) * OPFORGE_CHUNK + threadIdx.x * LENGTH;
    const i64 packed_end = !AGAIN && Packs<F, LENGTH>::fit(t, grad) ? t.size / LENGTH * LENGTH : 0;

    auto load = [&](auto& packs, i64 at) {
        if (has(READS, GRAD)) packs.grad.load(grad, at);
        packs.template load<READS>(t, at);
    };
    auto run = [&](auto& packs, i64 at) {
        OPFORGE_UNROLL
        for (int lane = 0; lane < packs.LENGTH; ++lane) {
            Values<Scalar> v = {};
            packs.template decode<READS>(v, c, lane);
            if (has(READS, GRAD)) v.grad = F::Grad::template decode<Scalar>(packs.grad[lane]) * c.grad_factor;
            v = Pass::run(c.rule, v, AGAIN);
            use(v);
            packs.template encode<WRITES>(v, c, lane, u32(at) + lane);
        }
        packs.template store<WRITES>(t, at);
        if (F::OUTPUT && has(WRITES, PARAM)) packs.output.store(t.output, at);
    };

    if constexpr (!AGAIN) {
        Packs<F, LENGTH> packs[PACKS];
        OPFORGE_UNROLL
        for (int pack = 0; pack < PACKS; ++pack) {
            if (first + pack * STRIDE < packed_end) load(packs[pack], first + pack * STRIDE);
        }
        OPFORGE_UNROLL
        for (int pack = 0; pack < PACKS; ++pack) {
            if (first + pack * STRIDE < packed_end) run(packs[pack], first + pack * STRIDE);
        }
        if (first + (PACKS - 1) * STRIDE < packed_end) return;
    }
    _Pragma("unroll 1") for (int element = 0; element < PACKS * LENGTH; ++element) {
        const i64 at = first + element / LENGTH * STRIDE + element % LENGTH;
        if (at < packed_end || at >= t.size) continue;
        Packs<F, 1> single;
        load(single, at);
        run(single, at);
    }
}

template <class F, class Pass> static inline void update_dense(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    if (c.active) each_element<F, Pass, false>(c, t, grad, chunk, [](const auto&) {});
}

template <class F, class Pass> static inline void measure_dense(const Job& job, i64 block) {
    // Backwards, so that what this pass reads last is still in L2 when the update starts.
    const i64 chunk = job.chunk_count - 1 - block, owner = job.owners[chunk];
    const Prepared<F> c = prepared_for<F, Pass>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    store_terms<F, Pass>(job.partials + SUM_WIDTH * chunk, [&](auto again, auto use) {
        if (c.active) each_element<F, Pass, decltype(again)::VALUE>(c, t, grad, chunk, use);
    });
}
