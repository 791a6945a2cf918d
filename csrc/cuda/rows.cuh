// Measures or updates one chunk of a tensor's positions (common/rows.h). Each position has a team of neighbouring
// threads, a warp at most, in which each thread moves N columns at a time.
#pragma once
#include "../common/row_values.h"
#include "sums.cuh"

template <class F, int N> struct RowTeam {
    typedef typename F::Scalar Scalar;
    typedef Pack<Scalar, N> Sums;

    const Tensor tensor;
    const Rows rows;
    const RowShape shape;
    const void* const grad;
    // The chunk has this many threads for one position. Only in strips.cuh is that more than a team.
    const int threads;
    const int size, member;
    const i64 strip, position;

    RowTeam(const Job& job, i64 chunk, i64 owner)
        : tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          shape(rows.shape),
          grad(job.grads[owner]),
          threads(THREADS / int(rows.positions_per_chunk)),
          size(HAS_COLUMNS && threads > WARP ? int(WARP) : threads),
          member(threadIdx.x % size),
          strip(HAS_COLUMNS ? u32(chunk - tensor.first_chunk) % u32(rows.strips) : 0),
          position((HAS_COLUMNS ? u32(chunk - tensor.first_chunk) / u32(rows.strips) : chunk - tensor.first_chunk) *
                       rows.positions_per_chunk +
                   threadIdx.x / threads) {}

    i64 grad_offset(i64 at) const { return (rows.order ? rows.order[at] : at) * shape.width; }
    u32 mask() const { return (~0u >> (WARP - size)) << (threadIdx.x % WARP - member); }
    static Scalar* scalars(void* base) { return static_cast<Scalar*>(base); }

    template <class Visit> void each_column(Visit visit) const {
        _Pragma("unroll 1") for (i64 column = member * N; column < shape.width; column += size * N) visit(column);
    }

    // Most runs are one position long, so their sums are not unrolled. Unrolled, the kernel needs 106 registers, has
    // half as many rows in flight, and is 38% slower.
    template <int UNROLL> void add_positions(Sums& sums, i64 from, i64 to, i64 column) const {
        _Pragma("unroll UNROLL") for (; from < to; ++from) {
            typename Packs<F, N>::GradPack pack;
            pack.load(grad, grad_offset(from) + column);
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) sums[lane] += F::Grad::template decode<Scalar>(pack[lane]);
        }
    }

    Sums summed_grad(const Run& run, i64 column) const {
        Sums sums = {};
        add_positions<1>(sums, run.begin, run.tiles_begin, column);
        _Pragma("unroll 1") for (i64 at = run.tiles_begin; at < run.tiles_end; at += TILE) {
            Sums tile;
            tile.load(rows.partials, at / TILE * shape.width + column);
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) sums[lane] += tile[lane];
        }
        add_positions<1>(sums, run.tiles_end, run.end, column);
        return sums;
    }

    // Tiles start at few positions. So one warp takes the whole chunk, and each of its teams takes one such position.
    void sum_tile() const {
        const i64 first = position - threadIdx.x / threads, start = ((first + TILE - 1) / TILE + threadIdx.x % WARP / size) * TILE;
        if (start >= first + rows.positions_per_chunk || !tile_starts_at(rows.ids, shape.count, start)) return;
        each_column([&](i64 column) {
            Sums sums = {};
            add_positions<4>(sums, start, start + TILE, column);
            sums.store(rows.partials, start / TILE * shape.width + column);
        });
    }

    // A row's loads wait for its id, which waits for the table, and memory would idle meanwhile. So each team starts
    // the first loads of a row that will run a little later. That gains 7% to 12%.
    template <int READS> void prefetch_later_row(i64 chunks_ahead) const {
        const i64 later = position + chunks_ahead * rows.positions_per_chunk, column = member * N;
        if (!rows.ids || later >= shape.count || column >= shape.width) return;
        const i64 id = rows.ids[later], offset = grad_offset(later);
        const bool starts_a_run = id != rows.ids[later - 1] && u64(id) < u64(shape.table_rows);
        if (has(READS, GRAD)) Packs<F, N>::GradPack::prefetch(grad, offset + column);
        if (starts_a_run) Packs<F, N>::template prefetch<READS & ~GRAD>(tensor, nullptr, id * shape.width + column);
    }

    template <int READS> Values<Scalar> with_column(Values<Scalar> v, i64 matrix, i64 column) const {
        each_column_value<Scalar, READS>(v, tensor, rows, matrix, column, [](Scalar& value, Scalar* kept) { value = *kept; });
        return v;
    }

    Values<Scalar> row_state(i64 row) const {
        Values<Scalar> v = {};
        OPFORGE_ROW_SLOTS(typedef SlotOf<F, SLOT> S;
                          v.state[SLOT] = S::template decode<Scalar>(static_cast<typename S::Stored*>(tensor.state[SLOT])[row]));
        return v;
    }

    Scalar mean_over_team(Scalar sum) const {
        for (int distance = size / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask(), sum, distance);
        return sum / Scalar(shape.width);
    }

    // Runs the pass on this thread's elements of the row, stores all but the row's own state, and calls
    // use(values, column).
    template <class Pass, bool AGAIN, class Use>
    void each_element_of(const Prepared<F>& c, const Row& row, const Values<Scalar>& of_row, Use use) const {
        constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
        each_column([&](i64 column) {
            const i64 at = row.index * shape.width + column;
            Packs<F, N> packs;
            packs.template load<READS>(tensor, at);
            Sums grads = has(READS, GRAD) ? summed_grad(row.run, column) : Sums{};
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) {
                const i64 in_matrix = row.matrix * shape.width + column + lane;
                Values<Scalar> v = with_column<READS>(of_row, row.matrix, column + lane);
                packs.template decode<READS>(v, c, lane);
                v.grad = grads[lane] * c.grad_factor;
                v = Pass::run(c.rule, v, AGAIN);
                packs.template encode<WRITES>(v, c, lane, u32(at) + lane);
                OPFORGE_COLUMN_SLOTS(if (has(WRITES, STATE << SLOT)) scalars(tensor.state[SLOT])[in_matrix] = v.state[SLOT]);
                use(v, column + lane);
            }
            packs.template store<WRITES>(tensor, at);
            for (i64 named = row.run.begin; F::OUTPUT && has(WRITES, PARAM) && named < row.run.end; ++named) {
                packs.output.store(tensor.output, grad_offset(named) + column);
            }
        });
    }

    // Returns the values that all of a row's elements share: its state and its means.
    template <class Pass> Values<Scalar> values_of(const Prepared<F>& c, const Row& row) const {
        Values<Scalar> of_row = visits_matrices<Pass>() ? Values<Scalar>{} : row_state(row.index);
        OPFORGE_ROW_MEANS(if constexpr (has(Pass::ROW_MEANS, 1 << MEAN)) {
            Scalar sum = 0;
            each_element_of<Mean, false>(c, row, of_row, [&](const Values<Scalar>& v, i64) { sum += v.terms[0]; });
            of_row.row_means[MEAN] = mean_over_team(sum);
        });
        // Every member has read the row's state before the first overwrites it.
        if (has(Pass::WRITES, ROW_STATE)) __syncwarp(mask());
        return of_row;
    }

    template <class Pass, class Use> void on_own_row(const Prepared<F>& c, Use use) const {
        const Row row = row_at<Pass>(shape, rows.ids, position, 0);
        if (row.exists) use(row, values_of<Pass>(c, row));
    }

    template <class Pass, bool AGAIN, class Use> void measure(const Prepared<F>& c, Use use) const {
        on_own_row<Pass>(c, [&](const Row& row, const Values<Scalar>& of_row) {
            each_element_of<Pass, AGAIN>(c, row, of_row, [&](const Values<Scalar>& v, i64) { use(v); });
        });
    }

    // A row's state takes the noise of its first element.
    template <class Pass> void store_row_state(const Prepared<F>& c, const Values<Scalar>& v, i64 row) const {
        OPFORGE_ROW_SLOTS(if (has(Pass::WRITES, STATE << SLOT)) {
            typedef SlotOf<F, SLOT> S;
            const ElementNoise noise = {c.keys, u32(row * shape.width), 1 + SLOT};
            static_cast<typename S::Stored*>(tensor.state[SLOT])[row] = S::encode(v.state[SLOT], noise);
        });
    }

    template <class Pass> void update(const Prepared<F>& c) const {
        on_own_row<Pass>(c, [&](const Row& row, const Values<Scalar>& of_row) {
            each_element_of<Pass, false>(c, row, of_row, [&](const Values<Scalar>& v, i64 column) {
                if (column == 0) store_row_state<Pass>(c, v, row.index);
            });
        });
    }
};

template <template <class, int> class Team, class F, class Visit>
static inline void with_team(const Job& job, i64 chunk, Visit visit) {
    const i64 owner = job.owners[chunk];
    if (job.rows[owner].shape.width % 4 == 0 && Packs<F, 4>::fit(job.tensors[owner], job.grads[owner])) {
        visit(Team<F, 4>(job, chunk, owner), owner);
    } else {
        visit(Team<F, 1>(job, chunk, owner), owner);
    }
}

template <class F> static inline void sum_tiles(const Job& job, i64 block) {
    const i64 chunk = (block * THREADS + threadIdx.x) / WARP;
    if (chunk < job.chunk_count) with_team<RowTeam, F>(job, chunk, [&](const auto& team, i64) { team.sum_tile(); });
}

template <template <class, int> class Team, class F, class Pass> static inline void measure_by(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_for<F, Pass>(job, owner);
    store_terms<F, Pass>(job.partials + SUM_WIDTH * chunk, [&](auto again, auto use) {
        if (!c.active) return;
        // A repeated pass reads back what each thread stored, which the barrier of the sums has made visible to all.
        if constexpr (decltype(again)::VALUE) {
            Team<F, 1>(job, chunk, owner).template measure<Pass, true>(c, use);
        } else {
            with_team<Team, F>(job, chunk, [&](const auto& team, i64) { team.template measure<Pass, false>(c, use); });
        }
    });
}

template <template <class, int> class Team, class F, class Pass> static inline void update_by(const Job& job, i64 chunk) {
    with_team<Team, F>(job, chunk, [&](const auto& team, i64 owner) {
        const Prepared<F> c = prepared_of<F>(job, owner);
        if (!c.active) return;
        if constexpr (!HAS_COLUMNS) team.template prefetch_later_row<Pass::READS>(job.chunks_ahead);
        team.template update<Pass>(c);
    });
}

template <class F, class Pass> static inline void measure_rows(const Job& job, i64 chunk) { measure_by<RowTeam, F, Pass>(job, chunk); }
template <class F, class Pass> static inline void update_rows(const Job& job, i64 chunk) { update_by<RowTeam, F, Pass>(job, chunk); }
