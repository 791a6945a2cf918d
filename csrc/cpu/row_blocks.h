// The update of a program that has both rows and state in blocks. Its chunks are equal shares of a tensor's blocks.
#pragma once
#include "../common/row_values.h"
#include "blocks.h"
#include "rows.h"

template <class F, class Pass> __attribute__((flatten)) static void keep_row_values(const Job& job, i64 chunk) {
    each_active_row<F, Pass>(job, chunk, [](const auto& r, const Prepared<F>&, const RowGroup& row, auto of_row) {
        each_row_value<typename F::Scalar>(of_row, r.rows, row.index, [&](auto value, auto* kept) {
            for (int below = 0; below < row.count; ++below) kept[below * ROW_VALUES] = value[below * r.shape.width];
        });
    });
}

template <class F, class Pass> __attribute__((flatten)) static void update_row_blocks(const Job& job, i64 chunk) {
    typedef typename F::Scalar Scalar;
    typedef typename F::Number Number;
    const RowChunk<F> r(job, chunk);
    const Prepared<F> c = prepared_of<F>(job, r.owner);
    const Tensor& t = r.tensor;
    const i64 blocks = (t.size + BLOCK - 1) / BLOCK, shares = end_chunk_of(job, r.owner) - t.first_chunk;
    const i64 share = (blocks + shares - 1) / shares * BLOCK, begin = (chunk - t.first_chunk) * share;
    if (!c.active || begin >= t.size) return;
    Place place = Place::of(r.shape, begin);
    update_blocks<F, Pass::WRITES>(c, t, begin, begin + share < t.size ? begin + share : t.size, [&](i64 from, i64 to, auto keep) {
        each_vector(from, to, [&](i64 at, auto span) {
            const int lanes = lanes_in(span);
            const bool is_in_one_row = lanes == LANES && place.column + LANES <= r.shape.width;
            Values<Number> v = {};
            if (is_in_one_row) {
                each_row_value<Scalar>(v, r.rows, place.row, [](Number& value, Scalar* kept) { value = splat<Number>(*kept); });
                each_column_value<Scalar, Pass::READS>(v, t, r.rows, place.matrix, place.column, [](Number& value, Scalar* kept) {
                    value = load<SumsOf<F>>(kept, 0, Whole());
                });
            } else {
                Values<Number> gathered = {};  // Setting single lanes keeps it in memory, which `v` must not be.
                Place own = place;
                for (int lane = 0; lane < lanes; own.advance(r.shape, 1), ++lane) {
                    own.each_value<Scalar, Pass::READS>(gathered, t, r.rows, [&](Number& value, Scalar* kept) { value[lane] = *kept; });
                }
                v = gathered;
            }
            read<F, Pass::READS>(v, c, t, at, span);
            if constexpr (has(Pass::READS, GRAD)) v.grad = load_number<F, typename F::Grad>(r.grad, at, span) * c.grad_factor;
            v = Pass::run(c.rule, v, false);
            write<F, Pass::WRITES>(v, c, t, at, span);
            keep(at, span, v);
            for (int lane = 0, stride = is_in_one_row ? int(LANES) : 1; lane < lanes; lane += stride) {
                place.store_row_state<F, Pass::WRITES>(v, t, [&](Number value) { return value[lane]; });
                place.advance(r.shape, stride);
            }
        });
    });
}
