// One chunk of a dense tensor. Table entries are copied, so that stores cannot alias them.
#pragma once
#include "memory.h"

enum { STAGE = 16 * LANES };

struct Extent {
    i64 begin, end;
};

static inline Extent extent_of(const Tensor& t, i64 chunk) {
    const i64 begin = (chunk - t.first_chunk) * OPFORGE_CHUNK;
    return {begin, begin + OPFORGE_CHUNK < t.size ? begin + OPFORGE_CHUNK : t.size};
}

template <class Visit> static inline void each_vector_of_chunk(const Tensor& t, i64 chunk, Visit visit) {
    const Extent extent = extent_of(t, chunk);
    each_vector(extent.begin, extent.end, visit);
}

template <class F> __attribute__((flatten)) static void update_chunk(const Job& job, i64 chunk) {
    typedef typename F::Number Number;
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    if (!c.active) return;
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];

    auto compute = [&](i64 at, auto span) {
        prefetch_packet<F>(t, grad, at);
        Packet<F> in = load_packet<F>(t, at, span);
        in.grad = load<typename F::Grad>(grad, at, span);
        return Pipeline<F>::apply(c, in, Pipeline<F>::grad_of(in), Number());
    };
    auto write = [&](i64 at, const Element<Number>& e, auto span) {
        Packet<F> out = Pipeline<F>::close(c, e, indices_from(at));
        store_packet<F>(t, at, out, span);
        if (F::OUTPUT) store<typename F::Grad>(t.output, at, out.output, span);
    };

    auto [at, end] = extent_of(t, chunk);
    // Rounding to 16 bits waits on the rule's root and quotient. In a loop of its own, it does not clog
    // the processor's scheduler meanwhile. AVX-512 has few enough instructions without this.
    for (; LANES < 16 && sizeof(typename F::Param::Stored) == 2 && at + STAGE <= end; at += STAGE) {
        Element<Number> staged[STAGE / LANES];
        for (int index = 0; index < STAGE / LANES; ++index) {
            const Element<Number> e = compute(at + index * LANES, Whole());
            staged[index].param = e.param;
            if (F::OUTPUT) staged[index].output = e.output;
            OPFORGE_UNROLL
            for (int slot = 0; slot < F::SLOTS; ++slot) staged[index].state[slot] = e.state[slot];
        }
        for (int index = 0; index < STAGE / LANES; ++index) write(at + index * LANES, staged[index], Whole());
    }
    each_vector(at, end, [&](i64 at, auto span) { write(at, compute(at, span), span); });
}

template <class F> __attribute__((flatten)) static void square_grad_chunk(const Job& job, i64 chunk) {
    typedef typename F::Number Number;
    const i64 owner = job.owners[chunk];
    const typename F::Scalar factor = grad_factor_of(job, owner);
    Number squares = {};
    if (const void* grad = job.grads[owner]) {
        each_vector_of_chunk(job.tensors[owner], chunk, [&](i64 at, auto span) {
            prefetch<typename F::Grad>(grad, at + 2 * PREFETCH_BYTES / sizeof(typename F::Grad::Stored));
            Number value = F::Grad::template decode<Number>(load<typename F::Grad>(grad, at, span)) * factor;
            squares += without_padding(value * value, span);
        });
    }
    job.partials[2 * chunk] = sum_lanes(squares);
    job.partials[2 * chunk + 1] = 0;
}

#if OPFORGE_NEEDS_NORMS
template <class F> __attribute__((flatten)) static void measure_chunk(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const void* grad = job.grads[owner];
    Pair<typename F::Number> squares = {};
    if (c.active) {
        each_vector_of_chunk(t, chunk, [&](i64 at, auto span) {
            prefetch_packet<F>(t, grad, at);
            Packet<F> in = load_packet<F>(t, at, span);
            in.grad = load<typename F::Grad>(grad, at, span);
            Measured<F> out = Pipeline<F>::measure(c, in);
            squares.first += without_padding(out.squares.first, span);
            squares.second += without_padding(out.squares.second, span);
            if (Pipeline<F>::MEASURE_STORES_STATE) store_state<F>(t, at, out.packet, span);
        });
    }
    job.partials[2 * chunk] = sum_lanes(squares.first);
    job.partials[2 * chunk + 1] = sum_lanes(squares.second);
}
#endif
