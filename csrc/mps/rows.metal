// The sorted positions of a gradient that names rows. Each position has a team of neighbouring threads,
// which take its columns in turn.
#pragma once
#include "../common/runs.h"
#include "sums.metal"

struct Team {
    i64 position;
    u32 size, member;
};

template <class F> static inline Team team_of(Job<F> job) {
    const u32 size = u32(job.plan->team);
    return {i64(job.group) * (THREADS / size) + job.lane / size, size, job.lane % size};
}

template <class F> static inline Run run_of(Job<F> job, Team team) {
    device const int* ids = job.plan->has_ids != 0 ? job.ids : nullptr;
    return run_at(ids, job.plan->count, job.plan->table_rows, team.position);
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
        sum += job.tile_sums[at / TILE * job.plan->width + column];
    }
    return add_positions(job, sum, run.tiles_end, run.end, column);
}

// This thread's share of the row's sum of squares.
template <class F> static inline float own_squares(Job<F> job, Team team, Run run) {
    const float factor = grad_factor_of(job);
    float squares = 0;
    for (i64 column = team.member; run.begin != run.end && column < job.plan->width; column += team.size) {
        const float value = summed_grad(job, run, column) * factor;
        squares += value * value;
    }
    return squares;
}

// Here a team has a tile, not a position.
template <class F> static inline void sum_tiles(Job<F> job, threadgroup float*) {
    const Team team = team_of(job);
    const i64 begin = team.position * TILE, width = job.plan->width;
    if (!tile_starts_at(job.ids, job.plan->count, begin)) return;
    for (i64 column = team.member; column < width; column += team.size) {
        job.results[team.position * width + column] = add_positions(job, 0, begin, begin + TILE, column);
    }
}

template <class F> static inline void square_rows(Job<F> job, threadgroup float* scratch) {
    const Team team = team_of(job);
    const Pair<float> squares = {own_squares(job, team, run_of(job, team)), 0};
    store_partials(job, squares, scratch);
}

template <class F> static inline void update_rows(Job<F> job, threadgroup float* scratch) {
    const Team team = team_of(job);
    const Run run = run_of(job, team);
    const bool has_work = run.begin != run.end && !is_skipped(job);
    const i64 width = job.plan->width;
    const i64 row = has_work && job.plan->has_ids != 0 ? i64(job.ids[team.position]) : team.position;
    typename F::State::Stored old_row_state = 0;
    float mean_square = 0;
    if (F::ROW_STATE) {
        if (has_work) old_row_state = job.state[F::FULL_SLOTS][row];
        scratch[job.lane] = own_squares(job, team, run);
        // Idle threads come here too. Every member has read the row's state before the first overwrites it.
        metal::threadgroup_barrier(metal::mem_flags::mem_device | metal::mem_flags::mem_threadgroup);
        mean_square = sum_of(scratch + (job.lane - team.member), team.size, 1) / float(width);
    }
    if (!has_work) return;
    const Prepared<F> c = prepared_of(job);
    for (i64 column = team.member; column < width; column += team.size) {
        const i64 at = row * width + column;
        Packet<F> in = load_packet(job, at);
        if (F::ROW_STATE) in.state[F::FULL_SLOTS] = old_row_state;
        const Packet<F> out = Pipeline<F>::update(c, in, summed_grad(job, run, column), mean_square, u32(at));
        store_packet(job, at, out);
        if (F::ROW_STATE && column == 0) job.state[F::FULL_SLOTS][row] = out.state[F::FULL_SLOTS];
        for (i64 position = run.begin; F::OUTPUT && position < run.end; ++position) {
            job.output[grad_offset(job, position) + column] = out.output;
        }
    }
}
