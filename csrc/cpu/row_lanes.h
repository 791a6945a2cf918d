// The two ways in which rows lie in the lanes of vectors. Both give row_chunk.h the same members.
#pragma once
#include "sums.h"

// Each row takes vectors of its own.
struct WideRows {
    enum { NARROW = 0, BATCH_GROUPS = 1 };
    static constexpr int rows = 1;
    const i64 width;

    explicit WideRows(i64 row_width) : width(row_width) {}

    template <bool SELDOM, class Visit> void each_vector_of(i64 first, int, Visit visit) const {
        each_vector<SELDOM>(first * width, (first + 1) * width, visit);
    }

    template <class S, class Number> Number load_rows(const void* base, i64 first, int) const {
        return S::template decode<Number>(splat<typename S::Raw>(static_cast<const typename S::Stored*>(base)[first]));
    }

    template <class S, class Number> void store_rows(void* base, i64 first, int, Number value, const ElementNoise& noise) const {
        static_cast<typename S::Stored*>(base)[first] = S::encode(value, noise)[0];
    }

    template <class S, class Span> auto load_columns(const void* base, i64 at, Span span) const { return load<S>(base, at, span); }

    template <class Scalar, class Number> Number row_means(Number sums) const { return splat<Number>(Scalar(sum_lanes(sums) / width)); }
};

// One vector takes a group of neighbouring rows of a matrix. LoRA's second matrices have rows this narrow, and so has
// a bias, which counts as one column.
struct NarrowRows {
    // A row's mean ends a long chain of instructions that wait for each other. The processor overlaps the chains of a batch.
    enum { NARROW = 1, BATCH_GROUPS = 8 };
    const int width, rows;  // A full group has this many rows.
    const Bits row, column;  // These say which element each lane holds.

    explicit NarrowRows(i64 row_width)
        : width(int(row_width)), rows(LANES / width), row(lane_numbers() / u32(width)), column(lane_numbers() - row * u32(width)) {}

    template <bool, class Visit> void each_vector_of(i64 first, int count, Visit visit) const { visit(first * width, Tail{count * width}); }

    // Gives each lane the value of its row.
    template <class S, class Number> Number load_rows(const void* base, i64 first, int count) const {
        prefetch<S>(base, first + PREFETCH_BYTES / sizeof(typename S::Stored));
        return permuted(S::template decode<Number>(load<S>(base, first, Tail{count})), row);
    }

    template <class S, class Number> void store_rows(void* base, i64 first, int count, Number value, const ElementNoise& noise) const {
        store<S>(base, first, S::encode(permuted(value, lane_numbers() * u32(width)), noise), Tail{count});
    }

    // Gives each lane the value of its column.
    template <class S> auto load_columns(const void* base, i64 at, Tail) const { return permuted(load<S>(base, at, Tail{width}), column); }

    // Each round doubles how many of the following lanes of its row a lane has summed, until the first has them all.
    template <class Scalar, class Number> Number row_means(Number sums) const {
        OPFORGE_UNROLL
        for (u32 reach = 1; reach < LANES; reach *= 2) {
            sums += only_where((Bits)(column + reach < u32(width)), permuted(sums, lane_numbers() + reach));
        }
        return permuted(sums, lane_numbers() - column) / Scalar(width);
    }

    // Adds up each column, into the lanes of the first row.
    template <class Number> Number column_sums(Number sums) const {
        for (u32 reach = 1; reach < u32(rows); reach *= 2) {
            sums += only_where((Bits)(row + reach < u32(rows)), permuted(sums, lane_numbers() + reach * width));
        }
        return sums;
    }
};
