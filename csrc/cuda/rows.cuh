// One chunk of a tensor's positions (common/rows.h). Each position has a team of neighbouring threads, a warp at
// most, that moves N columns a thread at a time.
#pragma once
#include "blocks.cuh"
#include "sums.cuh"

template <class F, int N, bool ALIGNED = true> struct RowTeam {
    typedef typename F::Scalar Scalar;
    typedef Pack<Scalar, N> Sums;

    const Tensor tensor;
    const Rows rows;
    const RowShape shape;
    const void* const grad;
    const int size, member;
    const i64 position;

    RowTeam(const Job& job, i64 chunk, i64 owner)
        : tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          shape(rows.shape),
          grad(job.grads[owner]),
          size(THREADS / int(rows.positions_per_chunk)),
          member(threadIdx.x % size),
          position((chunk - tensor.first_chunk) * rows.positions_per_chunk + threadIdx.x / size) {}

    i64 grad_offset(i64 at) const { return (rows.order ? rows.order[at] : at) * shape.width; }
    u32 mask() const { return (~0u >> (WARP - size)) << (threadIdx.x % WARP - member); }
    static Scalar* scalars(void* base) { return static_cast<Scalar*>(base); }

    // Calls `move` with what a Pack's load or store takes after the place.
    template <class Move> static void moving(Move move) { ALIGNED ? move() : move(N); }

    template <class Visit> void each_column(Visit visit) const {
        _Pragma("unroll 1") for (i64 column = member * N; column < shape.width; column += size * N) visit(column);
    }

    // Most runs are one position long. Unrolling for them would double the registers, and halve the rows in flight.
    template <int UNROLL> void add_positions(Sums& sums, i64 from, i64 to, i64 column) const {
        _Pragma("unroll UNROLL") for (; from < to; ++from) {
            typename Packs<F, N>::GradPack pack;
            moving([&](auto... count) { pack.load(grad, grad_offset(from) + column, count...); });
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

    void sum_tile() const {
        if (!tile_starts_at(rows.ids, shape.count, position)) return;
        each_column([&](i64 column) {
            Sums sums = {};
            add_positions<4>(sums, position, position + TILE, column);
            sums.store(rows.partials, position / TILE * shape.width + column);
        });
    }

    // Runs the pass on this thread's elements of the row, stores all but the row's own state, and calls
    // use(values, column).
    template <class Pass, bool AGAIN, class Use>
    void each_element_of(const Prepared<F>& c, const Row& row, const Values<Scalar>& of_row, Use use) const {
        constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
        each_column([&](i64 column) {
            const i64 at = row.index * shape.width + column;
            Packs<F, N> packs;
            BlockTeam<F, 4, 1> block(at);
            moving([&](auto... count) { packs.template load<READS>(tensor, at, count...); });
            Sums grads = has(READS, GRAD) ? summed_grad(row.run, column) : Sums{};
            OPFORGE_UNROLL
            for (int lane = 0; lane < N; ++lane) {
                const i64 in_matrix = row.matrix * shape.width + column + lane;
                Values<Scalar> v = of_row;
                packs.template decode<READS>(v, c, lane);
                v.grad = grads[lane] * c.grad_factor;
                OPFORGE_COLUMN_SLOTS(if (has(READS, STATE << SLOT)) v.state[SLOT] = scalars(tensor.state[SLOT])[in_matrix]);
                OPFORGE_UNROLL
                for (int sum = 0; sum < COLUMN_SUM_COUNT; ++sum) {
                    v.column_sums[sum] = scalars(rows.column_sums)[column_sums_at(shape, row.matrix, sum) + column + lane];
                }
                v = Pass::run(c.rule, v, AGAIN);
                packs.template encode<WRITES>(v, c, lane, u32(at) + lane);
                OPFORGE_COLUMN_SLOTS(if (has(WRITES, STATE << SLOT)) scalars(tensor.state[SLOT])[in_matrix] = v.state[SLOT]);
                use(v, column + lane);
                block.keep(v, lane);
            }
            if constexpr (writes_blocks<F>(WRITES)) block.template encode<WRITES>(&packs, c, tensor);
            moving([&](auto... count) { packs.template store<WRITES>(tensor, at, count...); });
            for (i64 named = row.run.begin; F::OUTPUT && has(WRITES, PARAM) && named < row.run.end; ++named) {
                packs.output.store(tensor.output, grad_offset(named) + column);
            }
        });
    }

    // What all of a row's elements share: its state and its means.
    template <class Pass> Values<Scalar> values_of(const Prepared<F>& c, const Row& row) const {
        Values<Scalar> of_row = {};
        OPFORGE_ROW_SLOTS(if (!visits_matrices<Pass>()) {
            typedef SlotOf<F, SLOT> S;
            of_row.state[SLOT] = S::template decode<Scalar>(static_cast<typename S::Stored*>(tensor.state[SLOT])[row.index]);
        });
        OPFORGE_ROW_MEANS(if constexpr (has(Pass::ROW_MEANS, 1 << MEAN)) {
            Scalar sum = 0;
            each_element_of<Mean, false>(c, row, of_row, [&](const Values<Scalar>& v, i64) { sum += v.terms[0]; });
            for (int distance = size / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(mask(), sum, distance);
            of_row.row_means[MEAN] = sum / Scalar(shape.width);
        });
        // Every member has read the row's state before the first overwrites it.
        if (has(Pass::WRITES, ROW_STATE)) __syncwarp(mask());
        return of_row;
    }

    template <class Pass, class Visit> void each_row(const Prepared<F>& c, Visit visit) const {
        _Pragma("unroll 1") for (i64 turn = 0; turn < rows_per_position<Pass>(shape); ++turn) {
            const Row row = row_at<Pass>(shape, rows.ids, position, turn);
            if (row.exists) visit(row, values_of<Pass>(c, row), turn);
        }
    }

    template <class Pass, bool AGAIN, class Use> void measure(const Prepared<F>& c, Use use) const {
        each_row<Pass>(c, [&](const Row& row, const Values<Scalar>& of_row, i64 turn) {
            each_element_of<Pass, AGAIN>(c, row, of_row, [&](const Values<Scalar>& v, i64 column) {
                use(v);
                OPFORGE_UNROLL
                for (int term = 0; term < (AGAIN ? 0 : Pass::COLUMN_TERMS); ++term) {
                    Scalar& sum = scalars(rows.partials)[band_sums_at<Pass>(shape, position, term) + column];
                    sum = (turn > 0 ? sum : 0) + v.column_terms[term];
                }
            });
        });
    }

    template <class Pass> void update(const Prepared<F>& c) const {
        each_row<Pass>(c, [&](const Row& row, const Values<Scalar>& of_row, i64) {
            each_element_of<Pass, false>(c, row, of_row, [&](const Values<Scalar>& v, i64 column) {
                // A row's state takes the noise of its first element.
                OPFORGE_ROW_SLOTS(if (has(Pass::WRITES, STATE << SLOT) && column == 0) {
                    typedef SlotOf<F, SLOT> S;
                    const ElementNoise noise = {c.keys, u32(row.index * shape.width), 1 + SLOT};
                    static_cast<typename S::Stored*>(tensor.state[SLOT])[row.index] = S::encode(v.state[SLOT], noise);
                });
            });
        });
    }
};

template <class F, class Visit> static inline void with_row_team(const Job& job, i64 chunk, Visit visit) {
    const i64 owner = job.owners[chunk];
    if (job.rows[owner].shape.width % 4 == 0 && Packs<F, 4>::fit(job.tensors[owner], job.grads[owner])) {
        visit(RowTeam<F, 4>(job, chunk, owner), owner);
    } else if constexpr (F::BLOCKED) {
        // The host sends only tensors whose rows are whole blocks, so a warp has one block at a time.
        visit(RowTeam<F, 4, false>(job, chunk, owner), owner);
    } else {
        visit(RowTeam<F, 1>(job, chunk, owner), owner);
    }
}

template <class F> static inline void sum_tiles(const Job& job, i64 chunk) {
    with_row_team<F>(job, chunk, [&](const auto& team, i64) { team.sum_tile(); });
}

template <class F, class Pass> static inline void measure_rows(const Job& job, i64 chunk) {
    const i64 owner = job.owners[chunk];
    const Prepared<F> c = prepared_for<F, Pass>(job, owner);
    store_terms<F, Pass>(job.partials + SUM_WIDTH * chunk, [&](auto again, auto use) {
        if (!c.active) return;
        // A repeated pass reads back what each thread stored, which the barrier of the sums has made visible to all.
        if constexpr (decltype(again)::VALUE) {
            RowTeam<F, 1>(job, chunk, owner).template measure<Pass, true>(c, use);
        } else {
            with_row_team<F>(job, chunk, [&](const auto& team, i64) { team.template measure<Pass, false>(c, use); });
        }
    });
}

template <class F, class Pass> static inline void sum_bands(const Job& job, i64 chunk) {
    const RowTeam<F, 1> team(job, chunk, job.owners[chunk]);
    if (!prepared_of<F>(job, job.owners[chunk]).active) return;
    add_bands<Pass, typename F::Scalar>(team.shape, team.scalars(team.rows.partials), team.scalars(team.rows.column_sums),
                                        team.position, team.member, team.size);
}

template <class F, class Pass> static inline void update_rows(const Job& job, i64 chunk) {
    with_row_team<F>(job, chunk, [&](const auto& team, i64 owner) {
        const Prepared<F> c = prepared_of<F>(job, owner);
        if (c.active) team.template update<Pass>(c);
    });
}
