// One chunk of a dense tensor, by one block.
#pragma once
#include "memory.cuh"

template <class F> struct Tiling {
    enum { PER_THREAD = OPFORGE_CHUNK / THREADS };
    // Neighbouring threads must touch neighbouring bytes, so the widest operand sets the pack's length.
    static constexpr int larger(int a, int b) { return a > b ? a : b; }
    enum {
        WIDEST = larger(larger(sizeof(typename F::Param::Stored), sizeof(typename F::Grad::Stored)),
                        larger(sizeof(typename F::State::Stored), F::MASTER ? 4 : 0))
    };
    enum { LENGTH = 16 / WIDEST < PER_THREAD ? 16 / WIDEST : PER_THREAD, PACKS = PER_THREAD / LENGTH };
};

// Calls visit(packs, at, sums) for this thread's share of the chunk, and returns its sums. Unaligned
// tensors and tails go one element at a time, in the same order, so that sums do not depend on addresses.
template <class F, class Visit>
static inline Pair<typename F::Scalar> each_pack(const Tensor& t, const void* grad, i64 chunk, Visit visit) {
    enum { LENGTH = Tiling<F>::LENGTH, PACKS = Tiling<F>::PACKS, STRIDE = THREADS * LENGTH };
    const i64 first = (chunk - t.first_chunk) * OPFORGE_CHUNK + threadIdx.x * LENGTH;
    const i64 packed_end = Packs<F, LENGTH>::fit(t, grad) ? t.size / LENGTH * LENGTH : 0;
    Pair<typename F::Scalar> sums = {};

    Packs<F, LENGTH> packs[PACKS];
    OPFORGE_UNROLL
    for (int pack = 0; pack < PACKS; ++pack) {
        if (first + pack * STRIDE < packed_end) {
            packs[pack].grad.load(grad, first + pack * STRIDE);
            packs[pack].load(t, first + pack * STRIDE);
        }
    }
    OPFORGE_UNROLL
    for (int pack = 0; pack < PACKS; ++pack) {
        if (first + pack * STRIDE < packed_end) visit(packs[pack], first + pack * STRIDE, sums);
    }
    if (first + (PACKS - 1) * STRIDE < packed_end) return sums;

    _Pragma("unroll 1") for (int element = 0; element < PACKS * LENGTH; ++element) {
        const i64 at = first + element / LENGTH * STRIDE + element % LENGTH;
        if (at < packed_end || at >= t.size) continue;
        Packs<F, 1> single;
        single.grad.load(grad, at);
        single.load(t, at);
        visit(single, at, sums);
    }
    return sums;
}

template <class F, int N> static constexpr int length_of(const Packs<F, N>*) { return N; }
#define OPFORGE_EACH_LANE(packs) OPFORGE_UNROLL for (int lane = 0; lane < length_of(&packs); ++lane)

template <class F> static inline void update_chunk(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    if (!c.active) return;
    each_pack<F>(t, grad, chunk, [&](auto& packs, i64 at, auto&) {
        OPFORGE_EACH_LANE(packs) {
            Packet<F> in = packs.get(lane);
            packs.set(lane, Pipeline<F>::update(c, in, Pipeline<F>::grad_of(in), 0, u32(at) + lane));
        }
        packs.store(t, at);
        if (F::OUTPUT) packs.output.store(t.output, at);
    });
}

// The passes before the update go backwards, so that what they read last is still in L2 when it starts.
static inline i64 backwards(const Job& job, i64 chunk) { return job.chunk_count - 1 - chunk; }

template <class F> static inline void square_grad_chunk(const Job& job, i64 block) {
    typedef typename F::Scalar Scalar;
    const i64 chunk = backwards(job, block), owner = job.owners[chunk];
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    Pair<Scalar> squares = {};
    if (grad) {
        const Scalar factor = grad_factor_of(job, owner);
        squares = each_pack<F>(t, grad, chunk, [&](auto& packs, i64, auto& sums) {
            OPFORGE_EACH_LANE(packs) {
                Scalar value = Pipeline<F>::grad_of(packs.get(lane)) * factor;
                sums.first += value * value;
            }
        });
    }
    store_block_sums(squares.first, Scalar(0), job.partials + 2 * chunk);
}

#if OPFORGE_NEEDS_NORMS
template <class F> static inline void measure_chunk(const Job& job, i64 block) {
    const i64 chunk = backwards(job, block), owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    Pair<typename F::Scalar> squares = {};
    if (c.active) {
        squares = each_pack<F>(t, grad, chunk, [&](auto& packs, i64 at, auto& sums) {
            OPFORGE_EACH_LANE(packs) {
                Measured<F> out = Pipeline<F>::measure(c, packs.get(lane));
                sums.first += out.squares.first;
                sums.second += out.squares.second;
                packs.set(lane, out.packet);
            }
            if (Pipeline<F>::MEASURE_STORES_STATE) packs.store_state(t, at);
        });
    }
    store_block_sums(squares.first, squares.second, job.partials + 2 * chunk);
}
#endif
