// What a row's elements share, for the kernels in which one worker does not have a whole row. An earlier kernel keeps
// each row's means and old state in Rows::row_values. So one worker can store the new state while others still run.
#pragma once
#include "table.h"

constexpr int row_slots_before(int slot) {
    int count = 0;
    OPFORGE_ROW_SLOTS(count += SLOT < slot);
    return count;
}

enum { ROW_VALUES = ROW_MEAN_COUNT + row_slots_before(SLOT_COUNT) };

// Calls visit(member of `v`, address) for each of the row's values.
template <class Scalar, class Number, class Visit>
static inline void each_row_value(Values<Number>& v, const Rows& rows, i64 row, Visit visit) {
    Scalar* const values = static_cast<Scalar*>(rows.row_values) + row * ROW_VALUES;
    OPFORGE_UNROLL
    for (int mean = 0; mean < ROW_MEAN_COUNT; ++mean) visit(v.row_means[mean], values + mean);
    OPFORGE_ROW_SLOTS(visit(v.state[SLOT], values + ROW_MEAN_COUNT + row_slots_before(SLOT)));
}

// Calls visit(member of `v`, address) for each of the column's values.
template <class Scalar, int READS, class Number, class Visit>
static inline void each_column_value(Values<Number>& v, const Tensor& t, const Rows& rows, i64 matrix, i64 column, Visit visit) {
    OPFORGE_COLUMN_SLOTS(if (has(READS, STATE << SLOT)) visit(v.state[SLOT], static_cast<Scalar*>(t.state[SLOT]) + matrix * rows.shape.width + column));
    OPFORGE_UNROLL
    for (int sum = 0; sum < COLUMN_SUM_COUNT; ++sum) {
        visit(v.column_sums[sum], static_cast<Scalar*>(rows.column_sums) + column_sums_at(rows.shape, matrix, sum) + column);
    }
}

// Where an element stands. A block of 8-bit state may span rows, so its update goes by elements and keeps count here.
struct Place {
    i64 row, column, matrix, row_in_matrix;

    static Place of(const RowShape& shape, i64 at) {
        const i64 row = at / shape.width, matrix = HAS_COLUMNS ? row / shape.height : 0;
        return {row, at - row * shape.width, matrix, row - matrix * shape.height};
    }

    // `count` must not reach beyond the start of the next row.
    void advance(const RowShape& shape, int count) {
        if ((column += count) < shape.width) return;
        column = 0, ++row;
        if (HAS_COLUMNS && ++row_in_matrix == shape.height) row_in_matrix = 0, ++matrix;
    }

    template <class Scalar, int READS, class Number, class Visit>
    void each_value(Values<Number>& v, const Tensor& t, const Rows& rows, Visit visit) const {
        each_row_value<Scalar>(v, rows, row, visit);
        each_column_value<Scalar, READS>(v, t, rows, matrix, column, visit);
    }

    // A row's first element stores its state, which is never rounded beside 8-bit state. own(member) picks that element.
    template <class F, int WRITES, class Number, class Own> void store_row_state(const Values<Number>& v, const Tensor& t, Own own) const {
        OPFORGE_ROW_SLOTS(static_assert(sizeof(typename SlotOf<F, SLOT>::Stored) == sizeof(typename F::Scalar), "");
                          if (has(WRITES, STATE << SLOT) && column == 0) static_cast<typename F::Scalar*>(t.state[SLOT])[row] = own(v.state[SLOT]));
    }
};
