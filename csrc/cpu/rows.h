// Measures or updates one chunk of a tensor's rows.
#pragma once
#include "row_chunk.h"

template <class F> __attribute__((flatten)) static void sum_tiles(const Job& job, i64 chunk) {
    const RowChunk<F> r(job, chunk);
    for (i64 position = r.begin; position < r.end; ++position) {
        if (!tile_starts_at(r.rows.ids, r.shape.count, position)) continue;
        each_vector(0, r.shape.width, [&](i64 column, auto span) {
            auto sum = r.add_positions(typename F::Number(), position, position + TILE, column, span);
            store<SumsOf<F>>(r.rows.partials, position / TILE * r.shape.width + column, sum, span);
        });
    }
}

// The column sums of narrow rows stay in registers until the band ends.
template <class Pass, class F, class Lanes>
static inline void measure_position(const RowChunk<F, Lanes>& r, const Prepared<F>& c, i64 position, double* totals) {
    typedef typename F::Number Number;
    typedef SumsOf<F> Sums;
    Number narrow_sums[at_least_1(Pass::COLUMN_TERMS)] = {};
    bool has_rows_above = false;
    const auto add_to_columns = [&](const Values<Number>& v, i64 column, auto span) {
        OPFORGE_UNROLL
        for (int term = 0; term < Pass::COLUMN_TERMS; ++term) {
            if constexpr (Lanes::NARROW) {
                narrow_sums[term] += without_padding(v.column_terms[term], span);
            } else {
                const i64 at = band_sums_at<Pass>(r.shape, position, term) + column;
                const Number above = has_rows_above ? load<Sums>(r.rows.partials, at, span) : Number();
                store<Sums>(r.rows.partials, at, above + v.column_terms[term], span);
            }
        }
    };
    r.template each_batch_at<Pass>(c, position, [&](const auto& batch) {
        add_terms<F, Pass>(totals, [&](auto again, auto use) {
            constexpr bool AGAIN = decltype(again)::VALUE;
            batch.each_row([&](const RowGroup& row, const auto& of_row) {
                r.template each_vector_of<Pass, AGAIN>(c, row, of_row, [&](const auto& v, i64 column, auto span) {
                    use(v, span);
                    if constexpr (!AGAIN) add_to_columns(v, column, span);
                });
            });
        });
        has_rows_above = true;
    });
    if constexpr (Lanes::NARROW) {
        OPFORGE_UNROLL
        for (int term = 0; term < Pass::COLUMN_TERMS; ++term) {
            store<Sums>(r.rows.partials, band_sums_at<Pass>(r.shape, position, term), r.lanes.column_sums(narrow_sums[term]), Tail{r.lanes.width});
        }
    }
}

template <class F, class Pass> __attribute__((flatten)) static void measure_rows(const Job& job, i64 chunk) {
    double* totals = cleared_partials<Pass>(job, chunk);
    const Prepared<F> c = prepared_for<F, Pass>(job, job.owners[chunk]);
    if (!c.active) return;
    with_row_chunk<F>(job, chunk, [&](const auto& r) {
        for (i64 position = r.begin; position < r.end; ++position) measure_position<Pass>(r, c, position, totals);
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
    each_active_row<F, Pass>(job, chunk, [](const auto& r, const Prepared<F>& c, const RowGroup& row, const auto& of_row) {
        r.prefetch(row.run.end + 2);
        r.template each_vector_of<Pass, false>(c, row, of_row, [&](const auto& v, i64 column, auto span) {
            // A row's state takes the noise of its first element.
            OPFORGE_ROW_SLOTS(if (has(Pass::WRITES, STATE << SLOT) && column == 0) {
                const ElementNoise noise = {c.keys, indices_from(row.index) * u32(r.shape.width), 1 + SLOT};
                r.lanes.template store_rows<SlotOf<F, SLOT>>(r.tensor.state[SLOT], row.index, row.count, v.state[SLOT], noise);
            });
            for (i64 position = row.run.begin; F::OUTPUT && position < row.run.end; ++position) {
                store<typename F::Grad>(r.tensor.output, r.grad_offset(position) + column, F::Grad::encode(v.output, 0), span);
            }
        });
    });
}
