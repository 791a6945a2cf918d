// Walks the rows of one chunk of a tensor's positions (common/rows.h).
#pragma once
#include "row_lanes.h"

// A row, and the neighbours that share its vector.
struct RowGroup : Row {
    int count;
};

// Sums are kept as they are computed.
template <class F> struct SumsOf {
    typedef typename F::Scalar Stored;
    typedef typename F::Number Raw;
};

template <class F, class Lanes, class Pass> class RowBatch;

template <class F, class Lanes = WideRows> struct RowChunk {
    typedef typename F::Number Number;
    typedef Values<Number> Vector;
    typedef SumsOf<F> Sums;

    const i64 owner;
    const Tensor tensor;
    const Rows rows;
    const RowShape shape;
    const Lanes lanes;
    const void* const grad;
    const i64 begin, end;
    const i64 column_sum_stride;  // Finding this takes a division, which no row should pay.

    RowChunk(const Job& job, i64 chunk)
        : owner(job.owners[chunk]),
          tensor(job.tensors[owner]),
          rows(job.rows[owner]),
          shape(rows.shape),
          lanes(shape.width),
          grad(job.grads[owner]),
          begin((chunk - tensor.first_chunk) * rows.positions_per_chunk),
          end(begin + rows.positions_per_chunk < shape.positions ? begin + rows.positions_per_chunk : shape.positions),
          column_sum_stride(column_sums_at(shape, 0, 1)) {}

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
    void each_vector_of(const Prepared<F>& c, const RowGroup& row, const Vector& of_row, Use use) const {
        constexpr int READS = int(Pass::READS) | (AGAIN ? int(Pass::WRITES) : 0), WRITES = AGAIN ? 0 : int(Pass::WRITES);
        const i64 first = row.index * shape.width;
        // Most rows are named once, and then need none of the loops that sum. Adding to 0 keeps the sum's bits.
        const bool is_single = has(READS, GRAD) && row.run.end == row.run.begin + 1;
        const i64 single = is_single ? grad_offset(row.run.begin) : 0;
        const auto grad_at = [&](i64 column, auto span) {
            if (!__builtin_expect(is_single, 1)) return summed_grad(row.run, column, span);
            return Number() + load_number<F, typename F::Grad>(grad, single + column, span);
        };
        lanes.template each_vector_of<AGAIN>(row.index, row.count, [&](i64 at, auto span) {
            const i64 column = at - first, in_matrix = row.matrix * shape.width + column;
            // Some processors do not prefetch for loads that are masked, as all those of narrow rows are.
            if constexpr (Lanes::NARROW && !AGAIN) prefetch_operands<F, READS>(tensor, grad, at);
            Vector v = of_row;
            read<F, READS>(v, c, tensor, at, span);
            if constexpr (has(READS, GRAD)) v.grad = grad_at(column, span) * c.grad_factor;
            OPFORGE_COLUMN_SLOTS(if (has(READS, STATE << SLOT)) v.state[SLOT] = lanes.template load_columns<Sums>(tensor.state[SLOT], in_matrix, span));
            // A loop that is left rolled keeps all the values in memory, which makes CAME five times slower.
            OPFORGE_UNROLL
            for (int sum = 0; sum < (NeedsRule<Pass>::VALUE ? COLUMN_SUM_COUNT : 0); ++sum) {
                v.column_sums[sum] = lanes.template load_columns<Sums>(rows.column_sums, sum * column_sum_stride + in_matrix, span);
            }
            v = Pass::run(c.rule, v, AGAIN);
            write<F, WRITES>(v, c, tensor, at, span);
            OPFORGE_COLUMN_SLOTS(if (has(WRITES, STATE << SLOT)) store<Sums>(tensor.state[SLOT], in_matrix, v.state[SLOT], span));
            use(v, column, span);
        });
    }

    // Calls visit(batch) for the rows of one position.
    template <class Pass, class Visit> void each_batch_at(const Prepared<F>& c, i64 position, Visit visit) const {
        Row first = row_at<Pass>(shape, rows.ids, position, 0);
        if (!first.exists) return;
        const i64 band_end = first.index + rows_per_position<Pass>(shape), matrix_end = (first.matrix + 1) * shape.height;
        const i64 until = HAS_COLUMNS && !visits_matrices<Pass>() && matrix_end < band_end ? matrix_end : band_end;
        for (const i64 most = Lanes::BATCH_GROUPS * lanes.rows; first.index < until; first.index += most) {
            visit(RowBatch<F, Lanes, Pass>(*this, c, first, int(until - first.index < most ? until - first.index : most)));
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

// Some neighbouring rows, with the values that all the elements of each share: its state and its means.
template <class F, class Lanes, class Pass> class RowBatch {
    typedef typename F::Number Number;

    const RowChunk<F, Lanes>& r;
    const Row first;
    const int count;
    Number state[Lanes::BATCH_GROUPS][at_least_1(SLOT_COUNT)], means[Lanes::BATCH_GROUPS][at_least_1(ROW_MEAN_COUNT)];

    static bool reads_state() { return NeedsRule<Pass>::VALUE && !visits_matrices<Pass>(); }

    template <class Visit> void each_group(Visit visit) const {
        for (int group = 0, done = 0; group < Lanes::BATCH_GROUPS && done < count; ++group, done += r.lanes.rows) {
            const i64 index = first.index + done, next = index + 1;
            const Run run = HAS_COLUMNS ? Run{index, next, next, next} : first.run;
            visit(RowGroup{{run, index, first.matrix, true}, count - done < r.lanes.rows ? count - done : r.lanes.rows}, group);
        }
    }

    // MEANS has a bit for each mean that is taken already.
    template <int MEANS> Values<Number> values_of(int group) const {
        Values<Number> v = {};
        OPFORGE_ROW_SLOTS(if (reads_state()) v.state[SLOT] = state[group][SLOT]);
        OPFORGE_ROW_MEANS(if (has(MEANS, 1 << MEAN)) v.row_means[MEAN] = means[group][MEAN]);
        return v;
    }

  public:
    RowBatch(const RowChunk<F, Lanes>& chunk, const Prepared<F>& c, const Row& first_row, int rows) : r(chunk), first(first_row), count(rows) {
        OPFORGE_ROW_SLOTS(if (reads_state()) each_group([&](const RowGroup& row, int group) {
            state[group][SLOT] = r.lanes.template load_rows<SlotOf<F, SLOT>, Number>(r.tensor.state[SLOT], row.index, row.count);
        }));
        OPFORGE_ROW_MEANS(if constexpr (has(Pass::ROW_MEANS, 1 << MEAN)) each_group([&](const RowGroup& row, int group) {
            Number sums = {};
            r.template each_vector_of<Mean, false>(c, row, values_of<Pass::ROW_MEANS & ((1 << MEAN) - 1)>(group), [&](const auto& v, i64, auto span) {
                sums += without_padding(v.terms[0], span);
            });
            means[group][MEAN] = r.lanes.template row_means<typename F::Scalar>(sums);
        }));
    }

    // Calls visit(row, values).
    template <class Visit> void each_row(Visit visit) const {
        each_group([&](const RowGroup& row, int group) { visit(row, values_of<Pass::ROW_MEANS>(group)); });
    }
};

// Calls work(RowChunk). Only in a program with columns are the rows sure to be neighbours, and so can share a vector.
template <class F, class Work> static inline void with_row_chunk(const Job& job, i64 chunk, Work work) {
    if constexpr (HAS_COLUMNS) {
        const i64 width = job.rows[job.owners[chunk]].shape.width;
        if (width > 0 && width <= LANES) return work(RowChunk<F, NarrowRows>(job, chunk));
    }
    work(RowChunk<F>(job, chunk));
}

// Calls visit(RowChunk, Prepared, row, values) for each row of the chunk, unless its tensor sits this step out.
template <class F, class Pass, class Visit> static inline void each_active_row(const Job& job, i64 chunk, Visit visit) {
    const Prepared<F> c = prepared_of<F>(job, job.owners[chunk]);
    if (!c.active) return;
    with_row_chunk<F>(job, chunk, [&](const auto& r) {
        for (i64 position = r.begin; position < r.end; ++position) {
            r.template each_batch_at<Pass>(c, position, [&](const auto& batch) {
                batch.each_row([&](const RowGroup& row, const auto& of_row) { visit(r, c, row, of_row); });
            });
        }
    });
}
