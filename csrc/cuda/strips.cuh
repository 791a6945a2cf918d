// The passes of a program that has columns. A chunk is a strip of columns in a band of rows. Neighbouring threads read
// neighbouring columns, and each goes down its own, with their values and sums in registers. No chunk sees a whole row,
// so what a row's elements share is found beforehand, once (common/row_values.h).
#pragma once
#include "rows.cuh"

template <int BITS, bool FIRST> struct NewRowValues { enum { MEANS = BITS, IS_FIRST = FIRST }; };

template <class F, int N> struct StripTeam : RowTeam<F, N> {
    typedef RowTeam<F, N> Base;
    typedef typename F::Scalar Scalar;
    typedef Values<Scalar> Element;
    using Base::grad, Base::member, Base::position, Base::rows, Base::shape, Base::size, Base::strip, Base::tensor, Base::threads;
    // AT_ONCE packs are loaded before any is used.
    enum { STRIP_WIDTH = 4 * THREADS, AT_ONCE = N == 4 ? 4 : 1 };

    const i64 matrix, first_row, row_count;

    StripTeam(const Job& job, i64 chunk, i64 owner)
        : Base(job, chunk, owner),
          matrix(u32(position) / u32(shape.bands)),
          first_row(matrix * shape.height + (position - matrix * shape.bands) * shape.band_rows),
          row_count(position >= shape.positions ? 0 : minimum_of(shape.band_rows, (matrix + 1) * shape.height - first_row)) {}

    static i64 minimum_of(i64 a, i64 b) { return a < b ? a : b; }
    Scalar* values_at(i64 row) const { return Base::scalars(rows.row_values) + row * ROW_VALUES; }

    Element with_row(Element v, i64 row) const {
        each_row_value<Scalar>(v, rows, row, [](Scalar& value, Scalar* kept) { value = *kept; });
        return v;
    }

    // Runs the pass on `count` packs that lie `stride` apart. shared(turn, lane) gives the values of an element's row
    // and column, and use(values, turn, lane) takes its results.
    template <class Pass, bool AGAIN, class Shared, class Use>
    void each_pack(const Prepared<F>& c, i64 first, i64 stride, i64 count, Shared shared, Use use) const {
        constexpr int READS = int(Pass::READS), WRITES = AGAIN ? 0 : int(Pass::WRITES);
        _Pragma("unroll 1") for (i64 begin = 0; begin < count; begin += AT_ONCE) {
            Packs<F, N> packs[AT_ONCE];
            Element values[AT_ONCE][N];
            OPFORGE_UNROLL
            for (int pack = 0; pack < AT_ONCE; ++pack) {
                const i64 turn = minimum_of(begin + pack, count - 1), at = first + turn * stride;
                if (has(READS, GRAD)) packs[pack].grad.load(grad, at);
                packs[pack].template load<READS>(tensor, at);
                OPFORGE_UNROLL
                for (int lane = 0; lane < N; ++lane) values[pack][lane] = shared(turn, lane);
            }
            OPFORGE_UNROLL
            for (int pack = 0; pack < AT_ONCE; ++pack) {
                const i64 turn = begin + pack, at = first + turn * stride;
                if (turn >= count) break;
                OPFORGE_UNROLL
                for (int lane = 0; lane < N; ++lane) {
                    Element& v = values[pack][lane];
                    packs[pack].template decode<READS>(v, c, lane);
                    if (has(READS, GRAD)) v.grad = F::Grad::template decode<Scalar>(packs[pack].grad[lane]) * c.grad_factor;
                    v = Pass::run(c.rule, v, AGAIN);
                    packs[pack].template encode<WRITES>(v, c, lane, u32(at) + lane);
                    use(v, turn, lane);
                }
                packs[pack].template store<WRITES>(tensor, at);
            }
        }
    }

    // The band's teams, of all its strips, take its rows in turn.
    template <class New> void find_row_values(const Prepared<F>& c) const {
        const i64 teams = threads / size, left = shape.width - member * N, packs = (left + size * N - 1) / (size * N);
        _Pragma("unroll 1") for (i64 turn = strip * teams + threadIdx.x % threads / size; turn < row_count; turn += rows.strips * teams) {
            const i64 row = first_row + turn;
            Element of_row = New::IS_FIRST ? Base::row_state(row) : with_row({}, row);
            OPFORGE_ROW_MEANS(if constexpr (has(New::MEANS, 1 << MEAN)) {
                Scalar sum = 0;
                auto shared = [&](i64 pack, int lane) {
                    return Base::template with_column<Mean::READS>(of_row, matrix, (pack * size + member) * N + lane);
                };
                each_pack<Mean, false>(c, row * shape.width + member * N, size * N, packs, shared,
                                       [&](const Element& v, i64, int) { sum += v.terms[0]; });
                of_row.row_means[MEAN] = Base::mean_over_team(sum);
                if (member == 0) values_at(row)[MEAN] = of_row.row_means[MEAN];
            });
            OPFORGE_ROW_SLOTS(if (New::IS_FIRST && member == 0) values_at(row)[ROW_MEAN_COUNT + row_slots_before(SLOT)] = of_row.state[SLOT]);
        }
    }

    template <class Visit> void each_own_column(Visit visit) const {
        const i64 end = row_count > 0 ? minimum_of((strip + 1) * STRIP_WIDTH, shape.width) : 0;
        _Pragma("unroll 1") for (i64 column = strip * STRIP_WIDTH + threadIdx.x % threads * N; column < end; column += threads * N) {
            visit(column);
        }
    }

    template <class Pass, bool AGAIN, class Use> void go_down(const Prepared<F>& c, i64 column, Use use) const {
        Element of_columns[N];
        OPFORGE_UNROLL
        for (int lane = 0; lane < N; ++lane) of_columns[lane] = Base::template with_column<Pass::READS>({}, matrix, column + lane);
        auto shared = [&](i64 turn, int lane) { return with_row(of_columns[lane], first_row + turn); };
        each_pack<Pass, AGAIN>(c, first_row * shape.width + column, shape.width, row_count, shared, use);
    }

    template <class Pass, bool AGAIN, class Use> void measure(const Prepared<F>& c, Use use) const {
        constexpr int TERMS = AGAIN ? 0 : int(Pass::COLUMN_TERMS);
        each_own_column([&](i64 column) {
            typename Base::Sums sums[at_least_1(TERMS)] = {};
            go_down<Pass, AGAIN>(c, column, [&](const Element& v, i64, int lane) {
                use(v);
                OPFORGE_UNROLL
                for (int term = 0; term < TERMS; ++term) sums[term][lane] += v.column_terms[term];
            });
            OPFORGE_UNROLL
            for (int term = 0; term < TERMS; ++term) sums[term].store(rows.partials, band_sums_at<Pass>(shape, position, term) + column);
        });
    }

    template <class Pass> void update(const Prepared<F>& c) const {
        each_own_column([&](i64 column) {
            go_down<Pass, false>(c, column, [&](const Element& v, i64 turn, int lane) {
                if (lane == 0 && column == 0) Base::template store_row_state<Pass>(c, v, first_row + turn);
            });
        });
    }
};

template <class F, class New> static inline void find_row_values(const Job& job, i64 chunk) {
    with_team<StripTeam, F>(job, chunk, [&](const auto& team, i64 owner) {
        const Prepared<F> c = prepared_of<F>(job, owner);
        if (c.active) team.template find_row_values<New>(c);
    });
}

template <class F, class Pass> static inline void measure_strip(const Job& job, i64 chunk) { measure_by<StripTeam, F, Pass>(job, chunk); }
template <class F, class Pass> static inline void update_strip(const Job& job, i64 chunk) { update_by<StripTeam, F, Pass>(job, chunk); }

template <class F, class Pass> static inline void sum_bands(const Job& job, i64 chunk) {
    const RowTeam<F, 1> team(job, chunk, job.owners[chunk]);
    if (!prepared_of<F>(job, job.owners[chunk]).active) return;
    add_bands<Pass, typename F::Scalar>(team.shape, team.scalars(team.rows.partials), team.scalars(team.rows.column_sums),
                                        team.position, team.strip * team.threads + threadIdx.x % team.threads,
                                        team.rows.strips * team.threads);
}

// Column state may need a mean over all columns, so one team takes the whole matrix.
template <class F, class Pass> static inline void update_columns(const Job& job, i64 chunk) {
    const RowTeam<F, 1> team(job, chunk, job.owners[chunk]);
    if (team.strip == 0 && threadIdx.x % team.threads < team.size) update_rows<F, Pass>(job, chunk);
}
