// Measures or updates a tensor's positions (common/rows.h). Each position has a team of neighbouring threads, which
// take its columns in turn.
#pragma once
#include "blocks.metal"
#include "sums.metal"

struct Team {
    RowShape shape;
    i64 position;
    u32 size, member;
};

template <class F> static inline Team team_of(Job<F> job) {
    constant Plan* plan = job.plan;
    const RowShape shape = {plan->count,  plan->width,     plan->table_rows, plan->positions,
                            plan->height, plan->band_rows, plan->bands};
    const u32 size = u32(plan->team);
    return {shape, i64(job.group) * (THREADS / size) + job.lane / size, size, job.lane % size};
}

template <class F> static inline i64 grad_offset(Job<F> job, i64 position) {
    return (job.plan->has_ids != 0 ? job.order[position] : position) * job.plan->width;
}

template <class F> static inline float add_positions(Job<F> job, float sum, i64 from, i64 to, i64 column) {
    for (; from < to; ++from) sum += load_grad(job, grad_offset(job, from) + column);
    return sum;
}

template <class F> static inline float summed_grad(Job<F> job, Run run, i64 column) {
    float sum = add_positions(job, 0, run.begin, run.tiles_begin, column);
    for (i64 at = run.tiles_begin; at < run.tiles_end; at += TILE) {
        sum += job.row_partials[at / TILE * job.plan->width + column];
    }
    return add_positions(job, sum, run.tiles_end, run.end, column);
}

// Here a team has a tile, not a position.
template <class F> static inline void sum_tiles(Job<F> job, threadgroup float*) {
    const Team team = team_of(job);
    const i64 begin = team.position * TILE, width = team.shape.width;
    if (!tile_starts_at(job.ids, team.shape.count, begin)) return;
    for (i64 column = team.member; column < width; column += team.size) {
        job.row_partials[team.position * width + column] = add_positions(job, 0, begin, begin + TILE, column);
    }
}

// A team without a row must still come to every barrier, so it gets a row that is marked as not existing.
template <class Pass, class F> static inline Row row_of(Job<F> job, Prepared<F> c, Team team, i64 turn) {
    device const int* ids = job.plan->has_ids != 0 ? job.ids : nullptr;
    Row row = row_at<Pass>(team.shape, ids, team.position, turn);
    row.exists = row.exists && c.active;
    return row;
}

// Runs the pass on one element, and stores all but the row's own state.
template <class Pass, class F>
static inline Values<float> run_column(Job<F> job, Prepared<F> c, Team team, Row row, Values<float> of_row, i64 column) {
    const i64 at = row.index * team.shape.width + column, in_matrix = row.matrix * team.shape.width + column;
    Values<float> v = read<Pass::READS>(job, c, at, of_row);
    if (has(Pass::READS, GRAD)) v.grad = summed_grad(job, row.run, column) * c.grad_factor;
    OPFORGE_COLUMN_SLOTS(if (has(Pass::READS, STATE << SLOT)) v.state[SLOT] = state_of<SLOT>(job)[in_matrix]);
    for (int sum = 0; sum < COLUMN_SUM_COUNT; ++sum) {
        v.column_sums[sum] = job.column_sums[column_sums_at(team.shape, row.matrix, sum) + column];
    }
    v = Pass::run(c.rule, v, false);
    write<Pass::WRITES>(job, c, at, v);
    OPFORGE_COLUMN_SLOTS(if (has(Pass::WRITES, STATE << SLOT)) state_of<SLOT>(job)[in_matrix] = v.state[SLOT]);
    return v;
}

// Returns the values that all of a row's elements share: its state and its means. Every thread of the group must call
// it.
template <class Pass, class F>
static inline Values<float> values_of(Job<F> job, Prepared<F> c, Team team, Row row, threadgroup float* scratch) {
    Values<float> of_row = {};
    OPFORGE_ROW_SLOTS(if (row.exists && !visits_matrices<Pass>()) {
        of_row.state[SLOT] = SlotOf<F, SLOT>::template decode<float>(state_of<SLOT>(job)[row.index]);
    });
    OPFORGE_ROW_MEANS(if (has(Pass::ROW_MEANS, 1 << MEAN)) {
        float sum = 0;
        for (i64 column = team.member; row.exists && column < team.shape.width; column += team.size) {
            sum += run_column<Mean>(job, c, team, row, of_row, column).terms[0];
        }
        scratch[job.lane] = sum;
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        of_row.row_means[MEAN] =
            sum_of(scratch + (job.lane - team.member), team.size, 1, Kinds{}, 0) / float(team.shape.width);
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
    });
    // Every member has read the row's state before the first overwrites it.
    if (has(Pass::WRITES, ROW_STATE)) metal::threadgroup_barrier(metal::mem_flags::mem_device);
    return of_row;
}

template <class F, class Pass> static inline void measure_rows(Job<F> job, threadgroup float* scratch) {
    const Team team = team_of(job);
    const Prepared<F> c = prepared_for<Pass>(job);
    Terms own = no_terms(Pass::MAXIMA);
    for (i64 turn = 0; turn < rows_per_position<Pass>(team.shape); ++turn) {
        const Row row = row_of<Pass>(job, c, team, turn);
        const Values<float> of_row = values_of<Pass>(job, c, team, row, scratch);
        for (i64 column = team.member; row.exists && column < team.shape.width; column += team.size) {
            const Values<float> v = run_column<Pass>(job, c, team, row, of_row, column);
            own = with_terms<Pass>(own, v);
            for (int term = 0; term < Pass::COLUMN_TERMS; ++term) {
                const i64 at = band_sums_at<Pass>(team.shape, team.position, term) + column;
                job.row_partials[at] = (turn > 0 ? job.row_partials[at] : 0) + v.column_terms[term];
            }
        }
    }
    store_partials<Pass>(job, own, scratch);
}

template <class F, class Pass> static inline void sum_bands(Job<F> job, threadgroup float*) {
    const Team team = team_of(job);
    if (is_skipped(job)) return;
    add_bands<Pass, float>(team.shape, job.row_partials, job.column_sums, team.position, team.member, team.size);
}

template <class Pass, class F>
static inline Values<float> update_column(Job<F> job, Prepared<F> c, Team team, Row row, Values<float> of_row, i64 column) {
    const Values<float> v = run_column<Pass>(job, c, team, row, of_row, column);
    // A row's state takes the noise of its first element.
    OPFORGE_ROW_SLOTS(if (has(Pass::WRITES, STATE << SLOT) && column == 0) {
        const ElementNoise noise = {c.keys, u32(row.index * team.shape.width), 1 + SLOT};
        state_of<SLOT>(job)[row.index] = SlotOf<F, SLOT>::encode(v.state[SLOT], noise);
    });
    for (i64 position = row.run.begin; F::OUTPUT && position < row.run.end; ++position) {
        job.output[grad_offset(job, position) + column] = F::Grad::encode(v.output, 0);
    }
    return v;
}

template <class F, class Pass> static inline void update_rows(Job<F> job, threadgroup float* scratch) {
    constexpr bool IN_BLOCKS = writes_blocks<F>(Pass::WRITES);
    const Team team = team_of(job);
    const Prepared<F> c = prepared_for<Pass>(job);
    for (i64 turn = 0; turn < rows_per_position<Pass>(team.shape); ++turn) {
        const Row row = row_of<Pass>(job, c, team, turn);
        const Values<float> of_row = values_of<Pass>(job, c, team, row, scratch);
        for (i64 column = team.member; !IN_BLOCKS && row.exists && column < team.shape.width; column += team.size) {
            update_column<Pass>(job, c, team, row, of_row, column);
        }
        // The host sends only tensors whose rows are whole blocks, so the team has BLOCK_TEAM threads.
        for (i64 column = team.member; IN_BLOCKS && column < team.shape.width; column += BLOCK) {
            BlockShare<BLOCK_ITEMS> own = {};
            for (int item = 0; row.exists && item < BLOCK_ITEMS; ++item) {
                keep(&own, item, update_column<Pass>(job, c, team, row, of_row, column + item * BLOCK_TEAM));
            }
            const i64 first = row.index * team.shape.width + column;
            store_block<Pass::WRITES>(job, c, &own, first, row.exists ? job.plan->size : 0, scratch);
        }
    }
}
