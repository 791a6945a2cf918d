// Measures or updates one chunk of a tensor's positions (common/rows.h), a row at a time.
#pragma once
#include "sums.h"

template <class F> struct RowChunk {
    typedef typename F::Number Number;
    typedef typename F::Scalar Scalar;
    typedef Values<Number> Vector;
    struct Sums {
        typedef Scalar Stored;
        typedef Number Raw;
    };

    const i64 owner;
    const Tensor tensor;
    const Rows rows;
    const RowShape shape;
    const void* const grad;
    const i64 begin, end;

    RowChunk(const Job& job, i64 chunk)
        : owner(job.owners[chunk]),
          tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          shape(rows.shape),
          grad(job.grads[owner]),
          begin((chunk - tensor.first_chunk) * rows.positions_per_chunk),
          end(begin + rows.positions_per_chunk < shape.positions ? begin + rows.positions_per_chunk : shape.positions) {}

    i64 grad_offset(i64 position) const { return (rows.order ? rows.order[position] : position) * shape.width; }

    template <class Span> Number add_positions(Number sum, i64 from, i64 to, i64 column, Span span) const {
        for (; from < to; ++from) sum += load_number<F, typename F::Grad>(grad, grad_offset(from) + column, span);
        return sum;
    }

    template <class Span> Number summed_grad(const Run& run, i64 column, Span span) const {
        Number sum = add_positions(Number(), run.begin, run.tiles_begin, column, span);
        for (i64 position = run.tiles_begin; position < run.tiles_end; position += TILE) {
            sum += load<Sums>(rows.partials, position / TILE * shape.width + column, span);
        }
        return add_positions(sum, run.tiles_end, run.end, column, span);
    }

    // Runs the pass on each vector of the row, stores all but the row's own state, and calls use(values, column, span).
    template <class Pass, bool AGAIN, class Use>
    void each_vector_of(const Prepared<F>& c, const Row& row, const Vector& of_row, Use use) const {
        constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
        const i64 first = row.index * shape.width;
        // Most rows are named once, and then need none of the loops that sum. Adding to 0 keeps the sum's bits.
        const bool is_single = has(READS, GRAD) && row.run.end == row.run.begin + 1;
        const i64 single = is_single ? grad_offset(row.run.begin) : 0;
        const auto grad_at = [&](i64 column, auto span) {
            if (!__builtin_expect(is_single, 1)) return summed_grad(row.run, column, span);
            return Number() + load_number<F, typename F::Grad>(grad, single + column, span);
        };
        each_vector<AGAIN>(first, first + shape.width, [&](i64 at, auto span) {
            const i64 column = at - first, in_matrix = row.matrix * shape.width + column;
            Vector v = of_row;
            read<F, READS>(v, c, tensor, at, span);
            if constexpr (has(READS, GRAD)) v.grad = grad_at(column, span) * c.grad_factor;
            OPFORGE_COLUMN_SLOTS(if (has(READS, STATE << SLOT)) v.state[SLOT] = load<Sums>(tensor.state[SLOT], in_matrix, span));
            // A loop that is left rolled keeps all the values in memory, which makes CAME five times slower.
            OPFORGE_UNROLL
            for (int sum = 0; sum < (NeedsRule<Pass>::VALUE ? COLUMN_SUM_COUNT : 0); ++sum) {
                v.column_sums[sum] = load<Sums>(rows.column_sums, column_sums_at(shape, row.matrix, sum) + column, span);
            }
            v = Pass::run(c.rule, v, AGAIN);
            write<F, WRITES>(v, c, tensor, at, span);
            OPFORGE_COLUMN_SLOTS(if (has(WRITES, STATE << SLOT)) store<Sums>(tensor.state[SLOT], in_matrix, v.state[SLOT], span));
            use(v, column, span);
        });
    }

    // Returns the values that all of a row's elements share: its state and its means.
    template <class Pass> Vector values_of(const Prepared<F>& c, const Row& row) const {
        Vector of_row = {};
        OPFORGE_ROW_SLOTS(if (NeedsRule<Pass>::VALUE && !visits_matrices<Pass>()) {
            typedef SlotOf<F, SLOT> S;
            const auto stored = static_cast<const typename S::Stored*>(tensor.state[SLOT])[row.index];
            of_row.state[SLOT] = S::template decode<Number>(splat<typename S::Raw>(stored));
        });
        OPFORGE_ROW_MEANS(if constexpr (has(Pass::ROW_MEANS, 1 << MEAN)) {
            Number sums = {};
            each_vector_of<Mean, false>(c, row, of_row, [&](const Vector& v, i64, auto span) {
                sums += without_padding(v.terms[0], span);
            });
            of_row.row_means[MEAN] = splat<Number>(Scalar(sum_lanes(sums) / shape.width));
        });
        return of_row;
    }

    template <class Pass, class Visit> void each_row(Visit visit) const {
        for (i64 position = begin; position < end; ++position) {
            for (i64 turn = 0; turn < rows_per_position<Pass>(shape); ++turn) {
                const Row row = row_at<Pass>(shape, rows.ids, position, turn);
                if (row.exists) visit(row, position, turn);
            }
        }
    }

    // Rows lie far apart, where the hardware's prefetcher cannot guess them.
    void prefetch(i64 position) const {
        if (!rows.ids || position >= shape.count) return;
        i64 offset = rows.ids[position] * shape.width;
        prefetch_row<typename F::Grad>(grad, grad_offset(position));
        prefetch_row<typename F::Param>(tensor.param, offset);
        if (F::MASTER) prefetch_row<typename F::Master>(tensor.master, offset);
        OPFORGE_ELEMENT_SLOTS(prefetch_row<SlotOf<F, SLOT>>(tensor.state[SLOT], offset));
    }

    template <class S> void prefetch_row(const void* base, i64 offset) const {
        const u64 line = 64, most = 8 * line, size = sizeof(typename S::Stored), bytes = shape.width * size;
        for (u64 byte = 0; byte < bytes && byte < most; byte += line) {
            __builtin_prefetch(reinterpret_cast<const void*>(u64(base) + offset * size + byte));
            __asm__ volatile("");  // Without this, GCC drops the loop as having no effect.
        }
    }
};

template <class F> __attribute__((flatten)) static void sum_tiles(const Job& job, i64 chunk) {
    const RowChunk<F> r(job, chunk);
    for (i64 position = r.begin; position < r.end; ++position) {
        if (!tile_starts_at(r.rows.ids, r.shape.count, position)) continue;
        each_vector(0, r.shape.width, [&](i64 column, auto span) {
            auto sum = r.add_positions(typename F::Number(), position, position + TILE, column, span);
            store<typename RowChunk<F>::Sums>(r.rows.partials, position / TILE * r.shape.width + column, sum, span);
        });
    }
}

template <class F, class Pass> __attribute__((flatten)) static void measure_rows(const Job& job, i64 chunk) {
    typedef typename RowChunk<F>::Sums Sums;
    double* totals = cleared_partials<Pass>(job, chunk);
    const RowChunk<F> r(job, chunk);
    const Prepared<F> c = prepared_for<F, Pass>(job, r.owner);
    if (!c.active) return;
    r.template each_row<Pass>([&](const Row& row, i64 position, i64 turn) {
        const auto of_row = r.template values_of<Pass>(c, row);
        add_terms<F, Pass>(totals, [&](auto again, auto use) {
            constexpr bool AGAIN = decltype(again)::VALUE;
            r.template each_vector_of<Pass, AGAIN>(c, row, of_row, [&](const auto& v, i64 column, auto span) {
                use(v, span);
                OPFORGE_UNROLL
                for (int term = 0; term < (AGAIN ? 0 : Pass::COLUMN_TERMS); ++term) {
                    const i64 at = band_sums_at<Pass>(r.shape, position, term) + column;
                    const auto above = turn > 0 ? load<Sums>(r.rows.partials, at, span) : typename F::Number();
                    store<Sums>(r.rows.partials, at, above + v.column_terms[term], span);
                }
            });
        });
    });
}

template <class F, class Pass> static void sum_bands(const Job& job, i64 chunk) {
    typedef typename F::Scalar Scalar;
    const RowChunk<F> r(job, chunk);
    for (i64 position = r.begin; position < r.end && prepared_of<F>(job, r.owner).active; ++position) {
        add_bands<Pass>(r.shape, static_cast<const Scalar*>(r.rows.partials), static_cast<Scalar*>(r.rows.column_sums),
                        position, 0, 1);
    }
}

template <class F, class Pass> __attribute__((flatten)) static void update_rows(const Job& job, i64 chunk) {
    const RowChunk<F> r(job, chunk);
    const Prepared<F> c = prepared_of<F>(job, r.owner);
    if (!c.active) return;
    r.template each_row<Pass>([&](const Row& row, i64, i64) {
        r.prefetch(row.run.end + 2);
        const auto of_row = r.template values_of<Pass>(c, row);
        r.template each_vector_of<Pass, false>(c, row, of_row, [&](const auto& v, i64 column, auto span) {
            // A row's state takes the noise of its first element.
            OPFORGE_ROW_SLOTS(if (has(Pass::WRITES, STATE << SLOT) && column == 0) {
                typedef SlotOf<F, SLOT> S;
                const ElementNoise noise = {c.keys, indices_from(row.index * r.shape.width), 1 + SLOT};
                static_cast<typename S::Stored*>(r.tensor.state[SLOT])[row.index] = S::encode(v.state[SLOT], noise)[0];
            });
            for (i64 position = row.run.begin; F::OUTPUT && position < row.run.end; ++position) {
                store<typename F::Grad>(r.tensor.output, r.grad_offset(position) + column, F::Grad::encode(v.output, 0), span);
            }
        });
    });
}
