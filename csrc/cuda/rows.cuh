// One chunk of the sorted positions of a gradient that names rows. Each position has a team of
// neighbouring threads, a warp at most, that moves N columns a thread at a time.
#pragma once
#include "../common/runs.h"
#include "dense.cuh"

template <class F, int N> struct RowTeam {
    typedef typename F::Scalar Scalar;
    typedef Pack<Scalar, N> Sums;

    const Tensor tensor;
    const Rows rows;
    const void* const grad;
    const int size, member;
    const i64 position;

    RowTeam(const Job& job, i64 chunk, i64 owner)
        : tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          grad(job.grads[owner]),
          size(THREADS / int(rows.positions_per_chunk)),
          member(threadIdx.x % size),
          position((chunk - tensor.first_chunk) * rows.positions_per_chunk + threadIdx.x / size) {}

    Run run() const { return run_at(rows.ids, rows.count, rows.table_rows, position); }
    i64 grad_offset(i64 at) const { return (rows.order ? rows.order[at] : at) * rows.width; }
    u32 mask() const { return (~0u >> (WARP - size)) << (threadIdx.x % WARP - member); }

    template <class Visit> void each_column(Visit visit) const {
        _Pragma("unroll 1") for (i64 column = member * N; column < rows.width; column += size * N) visit(column);
    }

    // Most runs are one position long. Unrolling for them would double the registers, and halve the rows in flight.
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
            tile.load(rows.tile_sums, at / TILE * rows.width + column);
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) sums[lane] += tile[lane];
        }
        add_positions<1>(sums, run.tiles_end, run.end, column);
        return sums;
    }

    // This thread's share of the row's sum of squares.
    Scalar own_squares(const Run& run, Scalar factor) const {
        Scalar squares = 0;
        each_column([&](i64 column) {
            Sums sums = summed_grad(run, column);
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) squares += (sums[lane] * factor) * (sums[lane] * factor);
        });
        return squares;
    }

    void sum_tile() const {
        if (!tile_starts_at(rows.ids, rows.count, position)) return;
        each_column([&](i64 column) {
            Sums sums = {};
            add_positions<4>(sums, position, position + TILE, column);
            sums.store(rows.tile_sums, position / TILE * rows.width + column);
        });
    }

    void update(const Prepared<F>& c) const {
        typedef typename F::State::Stored StoredState;
        const Run own = run();
        if (own.begin == own.end) return;
        const i64 row = rows.ids ? rows.ids[position] : position, offset = row * rows.width;
        StoredState* row_state = nullptr;
        StoredState old_row_state = 0;
        Scalar mean_square = 0;
        if constexpr (F::ROW_STATE != 0) {
            row_state = static_cast<StoredState*>(tensor.state[F::FULL_SLOTS]) + row;
            old_row_state = *row_state;
            mean_square = own_squares(own, c.grad_factor);
            for (int distance = size / 2; distance > 0; distance /= 2) {
                mean_square += __shfl_xor_sync(mask(), mean_square, distance);
            }
            mean_square /= Scalar(rows.width);
            __syncwarp(mask());  // every member has read the row's state before the first overwrites it
        }
        each_column([&](i64 column) {
            Packs<F, N> packs;
            packs.load(tensor, offset + column);
            Sums sums = summed_grad(own, column);
            OPFORGE_EACH_LANE(packs) {
                Packet<F> in = packs.get(lane);
                if constexpr (F::ROW_STATE != 0) in.state[F::FULL_SLOTS] = old_row_state;
                Packet<F> out = Pipeline<F>::update(c, in, sums[lane], mean_square, u32(offset + column) + lane);
                packs.set(lane, out);
                if constexpr (F::ROW_STATE != 0) {
                    if (column + lane == 0) *row_state = out.state[F::FULL_SLOTS];
                }
            }
            packs.store(tensor, offset + column);
            for (i64 at = own.begin; F::OUTPUT && at < own.end; ++at) {
                packs.output.store(tensor.output, grad_offset(at) + column);
            }
        });
    }
};

template <class F, class Visit> static inline void with_row_team(const Job& job, i64 chunk, Visit visit) {
    const i64 owner = job.owners[chunk];
    if (job.rows[owner].width % 4 == 0 && Packs<F, 4>::fit(job.tensors[owner], job.grads[owner])) {
        visit(RowTeam<F, 4>(job, chunk, owner), owner);
    } else {
        visit(RowTeam<F, 1>(job, chunk, owner), owner);
    }
}

template <class F> static inline void sum_tiles_chunk(const Job& job, i64 chunk) {
    with_row_team<F>(job, chunk, [&](const auto& team, i64) { team.sum_tile(); });
}

template <class F> static inline void square_rows_chunk(const Job& job, i64 chunk) {
    typename F::Scalar squares = 0;
    with_row_team<F>(job, chunk, [&](const auto& team, i64 owner) {
        const Run run = team.run();
        if (run.begin != run.end) squares = team.own_squares(run, grad_factor_of(job, owner));
    });
    store_block_sums(squares, typename F::Scalar(0), job.partials + 2 * chunk);
}

template <class F> static inline void update_rows_chunk(const Job& job, i64 chunk) {
    with_row_team<F>(job, chunk, [&](const auto& team, i64 owner) {
        const Prepared<F> c = prepared_of<F>(job, owner);
        if (c.active) team.update(c);
    });
}
