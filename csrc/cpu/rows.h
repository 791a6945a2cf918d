// One chunk of the sorted positions of a gradient that names rows.
#pragma once
#include "../common/runs.h"
#include "memory.h"

template <class F> struct RowChunk {
    typedef typename F::Number Number;
    typedef typename F::Scalar Scalar;
    struct Sums {
        typedef Scalar Stored;
        typedef Number Raw;
    };

    const i64 owner;
    const Tensor tensor;
    const Rows rows;
    const void* const grad;
    const i64 begin, end;

    RowChunk(const Job& job, i64 chunk)
        : owner(job.owners[chunk]),
          tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          grad(job.grads[owner]),
          begin((chunk - tensor.first_chunk) * rows.positions_per_chunk),
          end(begin + rows.positions_per_chunk < rows.count ? begin + rows.positions_per_chunk : rows.count) {}

    i64 row_at(i64 position) const { return rows.ids ? rows.ids[position] : position; }
    i64 grad_offset(i64 position) const { return (rows.order ? rows.order[position] : position) * rows.width; }

    template <class Span> Number add_positions(Number sum, i64 from, i64 to, i64 column, Span span) const {
        for (; from < to; ++from) {
            sum += F::Grad::template decode<Number>(load<typename F::Grad>(grad, grad_offset(from) + column, span));
        }
        return sum;
    }

    template <class Span> Number summed_grad(const Run& run, i64 column, Span span) const {
        Number sum = add_positions(Number(), run.begin, run.tiles_begin, column, span);
        for (i64 position = run.tiles_begin; position < run.tiles_end; position += TILE) {
            sum += load<Sums>(rows.tile_sums, position / TILE * rows.width + column, span);
        }
        return add_positions(sum, run.tiles_end, run.end, column, span);
    }

    double sum_of_squares(const Run& run, Scalar factor) const {
        Number squares = {};
        each_vector(0, rows.width, [&](i64 column, auto span) {
            Number value = summed_grad(run, column, span) * factor;
            squares += without_padding(value * value, span);
        });
        return sum_lanes(squares);
    }

    template <class Visit> void each_run(Visit visit) const {
        for (i64 position = begin; position < end; ++position) {
            Run run = run_at(rows.ids, rows.count, rows.table_rows, position);
            if (run.begin != run.end) visit(run);
        }
    }

    // Rows lie far apart, where the hardware's prefetcher cannot guess them.
    void prefetch(i64 position) const {
        if (!rows.ids || position >= rows.count) return;
        i64 offset = row_at(position) * rows.width;
        prefetch_row<typename F::Grad>(grad, grad_offset(position));
        prefetch_row<typename F::Param>(tensor.param, offset);
        if (F::MASTER) prefetch_row<Storage<F32>>(tensor.master, offset);
        for (int slot = 0; slot < F::FULL_SLOTS; ++slot) prefetch_row<typename F::State>(tensor.state[slot], offset);
    }

    template <class S> void prefetch_row(const void* base, i64 offset) const {
        const u64 line = 64, most = 8 * line, size = sizeof(typename S::Stored), bytes = rows.width * size;
        for (u64 byte = 0; byte < bytes && byte < most; byte += line) {
            __builtin_prefetch(reinterpret_cast<const void*>(u64(base) + offset * size + byte));
            __asm__ volatile("");  // or GCC drops the loop as having no effect
        }
    }
};

template <class F> __attribute__((flatten)) static void sum_tiles_chunk(const Job& job, i64 chunk) {
    const RowChunk<F> r(job, chunk);
    for (i64 position = r.begin; position < r.end; ++position) {
        if (!tile_starts_at(r.rows.ids, r.rows.count, position)) continue;
        each_vector(0, r.rows.width, [&](i64 column, auto span) {
            auto sum = r.add_positions(typename F::Number(), position, position + TILE, column, span);
            store<typename RowChunk<F>::Sums>(r.rows.tile_sums, position / TILE * r.rows.width + column, sum, span);
        });
    }
}

template <class F> __attribute__((flatten)) static void square_rows_chunk(const Job& job, i64 chunk) {
    const RowChunk<F> r(job, chunk);
    const typename F::Scalar factor = grad_factor_of(job, r.owner);
    double squares = 0;
    r.each_run([&](const Run& run) { squares += r.sum_of_squares(run, factor); });
    job.partials[2 * chunk] = squares;
    job.partials[2 * chunk + 1] = 0;
}

template <class F> __attribute__((flatten)) static void update_rows_chunk(const Job& job, i64 chunk) {
    typedef typename F::State::Stored StoredState;
    const RowChunk<F> r(job, chunk);
    const Prepared<F> c = prepared_of<F>(job, r.owner);
    if (!c.active) return;
    r.each_run([&](const Run& run) {
        r.prefetch(run.end + 2);
        const i64 row = r.row_at(run.begin), offset = row * r.rows.width;
        StoredState* row_state = nullptr;
        typename F::State::Raw old_row_state = {};
        typename F::Number mean_square = {};
        if constexpr (F::ROW_STATE != 0) {
            row_state = static_cast<StoredState*>(r.tensor.state[F::FULL_SLOTS]) + row;
            old_row_state += *row_state;
            mean_square += typename F::Scalar(r.sum_of_squares(run, c.grad_factor) / r.rows.width);
        }
        each_vector(0, r.rows.width, [&](i64 column, auto span) {
            Packet<F> in = load_packet<F>(r.tensor, offset + column, span);
            if constexpr (F::ROW_STATE != 0) in.state[F::FULL_SLOTS] = old_row_state;
            Packet<F> out = Pipeline<F>::update(c, in, r.summed_grad(run, column, span), mean_square,
                                                indices_from(offset + column));
            store_packet<F>(r.tensor, offset + column, out, span);
            if constexpr (F::ROW_STATE != 0) {
                if (column == 0) *row_state = out.state[F::FULL_SLOTS][0];
            }
            for (i64 position = run.begin; F::OUTPUT && position < run.end; ++position) {
                store<typename F::Grad>(r.tensor.output, r.grad_offset(position) + column, out.output, span);
            }
        });
    });
}
