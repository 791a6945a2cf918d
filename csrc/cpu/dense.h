// Measures or updates one chunk of a dense tensor.
#pragma once
#include "blocks.h"
#include "pairs.h"
#include "stages.h"

enum { STAGE = 32 };  // An update in stages takes this many vectors at a time.

// The table's entries are copied, so that stores cannot alias them.
template <class F, class Pass> struct DenseChunk {
    typedef Values<typename F::Number> Vector;
    // A core has few loads from memory under way at once. So a batch of blocks prefetches a part of its operands in each
    // of its loops: the gradients as it reads, the weights as it writes, and the codes as it encodes.
    static constexpr int LATE_PREFETCHES = writes_blocks<F>(Pass::WRITES) ? int(PARAM) : 0;

    const i64 owner;
    const Prepared<F> c;
    const Tensor t;
    const void* const grad;
    const i64 begin, end;

    DenseChunk(const Job& job, i64 chunk)
        : owner(job.owners[chunk]),
          c(prepared_for<F, Pass>(job, owner)),
          t(job.tensors[owner]),
          grad(job.grads[owner]),
          begin((chunk - t.first_chunk) * OPFORGE_CHUNK),
          end(begin + OPFORGE_CHUNK < t.size ? begin + OPFORGE_CHUNK : t.size) {}

    template <class Span> auto grad_at(i64 at, Span span) const { return load_number<F, typename F::Grad>(grad, at, span) * c.grad_factor; }

    template <bool AGAIN, class Span> Vector operands(i64 at, Span span) const {
        constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0);
        if constexpr (!AGAIN) prefetch_operands<F, READS & ~LATE_PREFETCHES & ~slots_in_blocks<F>(Pass::WRITES)>(t, grad, at);
        Vector v = {};
        read<F, READS>(v, c, t, at, span);
        if constexpr (has(READS, GRAD)) v.grad = grad_at(at, span);
        return v;
    }

    template <bool AGAIN, class Span> Vector compute(i64 at, Span span) const {
        return Pass::run(c.rule, operands<AGAIN>(at, span), AGAIN);
    }

    template <class Span> void store_results(const Vector& v, i64 at, Span span) const {
        prefetch_operands<F, Pass::READS & LATE_PREFETCHES>(t, grad, at);
        write<F, Pass::WRITES>(v, c, t, at, span);
        if constexpr (F::OUTPUT && has(Pass::WRITES, PARAM)) {
            store<typename F::Grad>(t.output, at, F::Grad::encode(v.output, 0), span);
        }
    }

    // Updates COUNT vectors at a time where that pays. It calls use(at, span, results), except on the path of pairs.h.
    template <int COUNT, class Use> void update(i64 at, i64 until, Use use) const {
        const auto finish = [&](i64 at, auto span, const Vector& v) { store_results(v, at, span), use(at, span, v); };
        if constexpr (goes_in_pairs<F>()) {
            for (; at + COUNT * LANES <= until; at += COUNT * LANES) update_pairs<F, Pass, COUNT>(c, t, grad, at);
        } else if constexpr ((GOES_IN_STAGES || F::BLOCKED) && sizeof(typename F::Param::Stored) == 2) {
            for (; at + COUNT * LANES <= until; at += COUNT * LANES) {
                Staged<F, Pass, COUNT> staged;
                staged.compute(c, [&](int index) { return operands<false>(at + index * LANES, Whole()); }, [](int, auto) {});
                for (int index = 0; index < COUNT; ++index) {
                    Vector v = staged.result(index);
                    // corrections.h reads the gradient.
                    if constexpr (F::BLOCKED) v.grad = grad_at(at + index * LANES, Whole());
                    finish(at + index * LANES, Whole(), v);
                }
            }
        }
        each_vector(at, until, [&](i64 at, auto span) { finish(at, span, compute<false>(at, span)); });
    }
};

template <class F, class Pass> __attribute__((flatten)) static void update_dense(const Job& job, i64 chunk) {
    const DenseChunk<F, Pass> d(job, chunk);
    if (!d.c.active) return;
    if constexpr (writes_blocks<F>(Pass::WRITES)) {
        update_blocks<F, Pass::WRITES>(d.c, d.t, d.begin, d.end, [&](i64 at, i64 until, auto use) {
            d.template update<BATCH / LANES>(at, until, use);
        });
    } else {
        d.template update<STAGE>(d.begin, d.end, [](i64, auto, const auto&) {});
    }
}

template <class F, class Pass> __attribute__((flatten)) static void measure_dense(const Job& job, i64 chunk) {
    double* totals = cleared_partials<Pass>(job, chunk);
    const DenseChunk<F, Pass> d(job, chunk);
    if (!d.c.active) return;
    add_terms<F, Pass>(totals, [&](auto again, auto use) {
        constexpr bool AGAIN = decltype(again)::VALUE;
        each_vector<AGAIN>(d.begin, d.end, [&](i64 at, auto span) {
            const auto v = d.template compute<AGAIN>(at, span);
            use(v, span);
            if constexpr (!AGAIN && Pass::WRITES != 0) d.store_results(v, at, span);
        });
    });
}
