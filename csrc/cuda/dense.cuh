// Measures or updates one chunk of a dense tensor, with one block of threads.
#pragma once
#include "blocks.cuh"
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

// The elements of a program without rows share no values. row_blocks.cuh has the other walk.
template <class Scalar> struct Unrelated {
    static void start_at(i64) {}
    static Values<Scalar> shared_values() { return {}; }
    static void finish(const Values<Scalar>&) {}
};

// Runs the pass on a pack's elements, and calls use(values, lane) for each.
template <class F, class Pass, bool AGAIN, int LENGTH, class Use, class Walk = Unrelated<typename F::Scalar>>
static inline void run_pack(const Prepared<F>& c, Packs<F, LENGTH>& packs, i64 at, Use use, Walk walk = {}) {
    typedef typename F::Scalar Scalar;
    constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
    walk.start_at(at);
    OPFORGE_UNROLL
    for (int lane = 0; lane < LENGTH; ++lane) {
        Values<Scalar> v = walk.shared_values();
        packs.template decode<READS>(v, c, lane);
        if (has(READS, GRAD)) v.grad = F::Grad::template decode<Scalar>(packs.grad[lane]) * c.grad_factor;
        v = Pass::run(c.rule, v, AGAIN);
        use(v, lane);
        walk.finish(v);
        packs.template encode<WRITES>(v, c, lane, u32(at) + lane);
    }
}

// Runs the pass on this thread's share of the chunk, and calls use(values) for each element. Unaligned tensors
// and tails go one element at a time, in the same order, so that sums do not depend on addresses.
template <class F, class Pass, bool AGAIN, class Use>
static inline void each_element(const Prepared<F>& c, const Tensor& t, const void* grad, i64 chunk, Use use) {
    constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
    constexpr int LENGTH = 16 / widest_operand<F>(), PACKS = OPFORGE_CHUNK / THREADS / LENGTH, STRIDE = THREADS * LENGTH;
    const i64 first = (chunk - t.first_chunk) * OPFORGE_CHUNK + threadIdx.x * LENGTH;
    const i64 packed_end = !AGAIN && Packs<F, LENGTH>::fit(t, grad) ? t.size / LENGTH * LENGTH : 0;

    auto load = [&](auto& packs, i64 at) {
        if (has(READS, GRAD)) packs.grad.load(grad, at);
        packs.template load<READS>(t, at);
    };
    auto run = [&](auto& packs, i64 at) {
        run_pack<F, Pass, AGAIN>(c, packs, at, [&](const auto& v, int) { use(v); });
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

// Updates a chunk's length of elements whose state is in 8 bits, from `start` on. No thread can finish alone here, so
// tails and unaligned tensors differ only in how they are loaded and stored.
template <class F, class Pass, class Walk>
static inline void update_blocks(const Prepared<F>& c, const Tensor& t, const void* grad, i64 start, i64 ahead, Walk walk) {
    constexpr int LENGTH = 16 / widest_operand<F>(), PACKS = OPFORGE_CHUNK / THREADS_FOR_BLOCKS / LENGTH;
    typedef BlockTeam<F, LENGTH, PACKS> Team;
    const bool whole = start + OPFORGE_CHUNK <= t.size && Packs<F, LENGTH>::fit(t, grad);
    Team team(start + threadIdx.x / Team::SIZE * BLOCK + threadIdx.x % Team::SIZE * LENGTH);
    Packs<F, LENGTH> packs[PACKS];

    auto each_pack = [&](auto move) {
        OPFORGE_UNROLL
        for (int pack = 0; pack < PACKS; ++pack) {
            const i64 at = team.first + pack * Team::STRIDE;
            whole ? move(packs[pack], at) : move(packs[pack], at, int(t.size - at < LENGTH ? t.size - at : LENGTH));
        }
    };
    each_pack([&](auto& pack, i64 at, auto... count) {
        if (has(Pass::READS, GRAD)) pack.grad.load(grad, at, count...);
        pack.template load<Pass::READS>(t, at, count...);
    });
    // Few warps fit beside this kernel's registers, and they compute for long. So that memory does not idle meanwhile,
    // each block starts the loads at `ahead`, which will be updated a little later.
    if (ahead + OPFORGE_CHUNK <= t.size) {
        Packs<F, LENGTH>::template prefetch<Pass::READS>(t, grad, ahead + threadIdx.x * LENGTH * PACKS);
    }
    OPFORGE_UNROLL
    for (int pack = 0; pack < PACKS; ++pack) {
        run_pack<F, Pass, false>(c, packs[pack], team.first + pack * Team::STRIDE,
                                 [&](const auto& v, int lane) { team.keep(v, pack * LENGTH + lane); }, walk);
    }
    if (!whole) team.forget_from(t.size);
    team.template encode<Pass::WRITES>(packs, c, t, grad);
    each_pack([&](auto& pack, i64 at, auto... count) { pack.template store<Pass::WRITES>(t, at, count...); });
}

template <class F, class Pass> static inline void update_dense(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    if (!c.active) return;
    if constexpr (F::BLOCKED) {
        const i64 start = (chunk - t.first_chunk) * OPFORGE_CHUNK, ahead = start + u32(job.chunks_ahead) * OPFORGE_CHUNK;
        update_blocks<F, Pass>(c, t, grad, start, ahead, Unrelated<typename F::Scalar>());
    } else {
        each_element<F, Pass, false>(c, t, grad, chunk, [](const auto&) {});
    }
}

template <class F, class Pass> static inline void measure_dense(const Job& job, i64 block) {
    // The chunks are taken backwards, so that what this pass reads last is still in L2 when the update starts. That
    // gains LARS 4%.
    const i64 chunk = job.chunk_count - 1 - block, owner = job.owners[chunk];
    const Prepared<F> c = prepared_for<F, Pass>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    store_terms<F, Pass>(job.partials + SUM_WIDTH * chunk, [&](auto again, auto use) {
        if (c.active) each_element<F, Pass, decltype(again)::VALUE>(c, t, grad, chunk, use);
    });
}
