// Sums a pass's terms, in an order that depends only on the number of lanes.
#pragma once
#include "memory.h"

template <bool Value> struct Again { static constexpr bool VALUE = Value; };

template <int COUNT> struct SomeDoubles { typedef double Type __attribute__((vector_size(8 * COUNT))); };

template <int COUNT> static inline double sum_by_halves(typename SomeDoubles<COUNT>::Type value) {
    if constexpr (COUNT == 2) {
        return value[0] + value[1];
    } else {
        typename SomeDoubles<COUNT / 2>::Type halves[2];
        __builtin_memcpy(halves, &value, sizeof value);
        return sum_by_halves<COUNT / 2>(halves[0] + halves[1]);
    }
}

// A program with columns sums lanes several times for each row, and halving takes four steps in place of sixteen.
// The other programs go lane by lane, in the order that the releases have fixed.
template <class Number> static inline double sum_lanes(Number value, bool is_maximum = false) {
    if (HAS_COLUMNS && !is_maximum) return sum_by_halves<LANES>(convert<Doubles>(value));
    double sum = before_any_term<double>(is_maximum);
    for (int lane = 0; lane < LANES; ++lane) sum = with_term<double>(sum, value[lane], is_maximum);
    return sum;
}

// The first lane always holds an element, and repeating it changes no maximum.
template <class Number> static inline Number padded_with_first(Number value, Whole) { return value; }

template <class Number> static inline Number padded_with_first(Number value, Tail tail) {
    for (int lane = tail.lanes; lane < LANES; ++lane) value[lane] = value[0];
    return value;
}

static inline bool any_but_zero(Bits bits) {
    u32 any = 0;
    for (int lane = 0; lane < LANES; ++lane) any |= bits[lane];
    return any << 1 != 0;
}

// Adds to `totals` the terms that walk(again, use) passes to use(values, span).
template <class F, class Pass, class Walk> static inline void add_terms(double* totals, Walk walk) {
    typedef typename F::Number Number;
    constexpr bool IN_FLOAT = sizeof(typename F::Scalar) == 4;
    Number sums[SUM_WIDTH] = {};
    OPFORGE_UNROLL
    for (int term = 0; term < Pass::TERMS; ++term) {
        if (has(Pass::MAXIMA, 1 << term)) sums[term] = splat<Number>(before_any_term<typename F::Scalar>(true));
    }
    Bits seen[SUM_WIDTH] = {};  // These bits tell zeros, which are common, from values whose squares vanished.
    walk(Again<false>(), [&](const Values<Number>& v, auto span) {
        OPFORGE_UNROLL
        for (int term = 0; term < Pass::TERMS; ++term) {
            if (has(Pass::MAXIMA, 1 << term)) {
                sums[term] = maximum(sums[term], padded_with_first(v.terms[term], span));
                continue;
            }
            const Number value = without_padding(v.terms[term], span);
            sums[term] += has(Pass::NORMS, 1 << term) ? value * value : value;
            if constexpr (IN_FLOAT) seen[term] |= to_bits(value);
        }
    });
    double results[SUM_WIDTH] = {};
    int unfit = 0;
    OPFORGE_UNROLL
    for (int term = 0; term < Pass::TERMS; ++term) {
        results[term] = sum_lanes(sums[term], has(Pass::MAXIMA, 1 << term));
        if (has(Pass::NORMS, 1 << term) && !fits_float(results[term]) && any_but_zero(seen[term])) {
            unfit |= 1 << term;
            results[term] = 0;
        }
    }
    if constexpr (IN_FLOAT && Pass::NORMS != 0) {
        if (__builtin_expect(unfit, 0)) walk(Again<true>(), [&](const Values<Number>& v, Tail tail) {
            OPFORGE_UNROLL
            for (int term = 0; term < Pass::TERMS; ++term) {
                const Number value = v.terms[term];
                for (int lane = 0; lane < tail.lanes && has(unfit, 1 << term); ++lane) {
                    results[term] += double(value[lane]) * value[lane];
                }
            }
        });
    }
    for (int term = 0; term < Pass::TERMS; ++term) {
        totals[term] = with_term(totals[term], results[term], has(Pass::MAXIMA, 1 << term));
    }
}

template <class Pass> static inline double* cleared_partials(const Job& job, i64 chunk) {
    for (int term = 0; term < SUM_WIDTH; ++term) {
        job.partials[SUM_WIDTH * chunk + term] = before_any_term<double>(has(Pass::MAXIMA, 1 << term));
    }
    return job.partials + SUM_WIDTH * chunk;
}
