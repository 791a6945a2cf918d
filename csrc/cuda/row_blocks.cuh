// The update of a program that has both rows and state in blocks. It is the dense update, in which each element also
// looks up the values of its row and column. A tensor's chunks take its pieces in turn.
#pragma once
#include "dense.cuh"
#include "rows.cuh"

// A program with columns has kept these values already (strips.cuh).
template <class F, class Pass> static inline void keep_row_values(const Job& job, i64 chunk) {
    with_team<RowTeam, F>(job, chunk, [&](const auto& team, i64 owner) {
        const Prepared<F> c = prepared_of<F>(job, owner);
        if (!c.active) return;
        team.template on_own_row<Pass>(c, [&](const Row& row, Values<typename F::Scalar> of_row) {
            if (team.member == 0) each_row_value<typename F::Scalar>(of_row, team.rows, row.index, [](auto value, auto* kept) { *kept = value; });
        });
    });
}

// Follows the elements of one pack. Those past the tensor's end get no values, and store none.
template <class F, class Pass> struct InRows {
    typedef typename F::Scalar Scalar;

    const Tensor& t;
    const Rows& rows;
    Place place;

    bool exists() const { return place.row < rows.shape.table_rows; }
    void start_at(i64 at) { place = Place::of(rows.shape, at); }

    Values<Scalar> shared_values() const {
        Values<Scalar> v = {};
        if (exists()) place.template each_value<Scalar, Pass::READS>(v, t, rows, [](Scalar& value, Scalar* kept) { value = *kept; });
        return v;
    }

    void finish(const Values<Scalar>& v) {
        if (exists()) place.template store_row_state<F, Pass::WRITES>(v, t, [](Scalar value) { return value; });
        place.advance(rows.shape, 1);
    }
};

template <class F, class Pass> static inline void update_row_blocks(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_of<F>(job, owner);
    const Tensor t = job.tensors[owner];
    const Rows rows = job.rows[owner];
    const i64 stride = (end_chunk_of(job, owner) - t.first_chunk) * OPFORGE_CHUNK;
    if (!c.active) return;
    _Pragma("unroll 1") for (i64 start = (chunk - t.first_chunk) * OPFORGE_CHUNK; start < t.size; start += stride) {
        update_blocks<F, Pass>(c, t, job.grads[owner], start, start + stride, InRows<F, Pass>{t, rows, {}});
    }
}
