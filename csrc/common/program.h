// The contract between a program's text and the drivers. opforge/rules/cpp.py writes that text,
// which defines these class templates over a Form (pipeline.h):
//
//   Rule                  one tensor's coefficients; prepare() computes them before each pass
//   Measure0, Measure1..  the passes that sum: run() fills `terms` and `column_terms`
//   RowMean0, RowMean1..  what is averaged over a row: run() fills terms[0]
//   Update                the last pass over the elements
//   UpdateColumns         stores column state, once no row needs the old values
//
// All but Rule say which operands they READS and WRITES, and which ROW_MEANS they need, as bits. run() is told
// `again` when it repeats a pass that has stored state already.
//
// op_builder/optimizers/codegen.py defines the counts below, and macros such as OPFORGE_ELEMENT_SLOTS(statement), which
// repeat a statement with SLOT set to each index: slots differ in type, and Metal has no generic lambdas.
#pragma once

#ifdef OPFORGE_INLINE_FROM_HERE
OPFORGE_INLINE_FROM_HERE
#endif

enum { PARAM = 1, GRAD = 2, STATE = 4 };  // The bit of slot i is STATE << i.

constexpr int at_least_1(int count) { return count > 0 ? count : 1; }  // C++ has no empty arrays.

struct TensorInputs {
    Wide numbers[at_least_1(NUMBER_COUNT)];  // The host computes these from the group's keywords.
    Wide lr;
    Wide size, height, width;  // These describe the whole tensor and its matrices, however it is sharded.
    Wide sums[at_least_1(MEASURE_COUNT)][SUM_WIDTH];
    Wide state[at_least_1(SLOT_COUNT)];  // These are the slots that hold one value for the tensor.
    Wide commons[at_least_1(COMMON_COUNT)];  // These are the slots that hold one value for the optimizer.
    u32 step, pass;
};

template <class Rule> struct TensorResults {
    Rule rule;
    Wide state[at_least_1(SLOT_COUNT)];
    Wide commons[at_least_1(COMMON_COUNT)];
    Wide ratio;
};

// A pass's operands. A Number is one element on a GPU, and a SIMD vector of elements on the CPU.
template <class Number> struct Values {
    Number param, grad, output;
    Number state[at_least_1(SLOT_COUNT)];
    Number row_means[at_least_1(ROW_MEAN_COUNT)], column_sums[at_least_1(COLUMN_SUM_COUNT)];
    Number terms[SUM_WIDTH], column_terms[at_least_1(COLUMN_SUM_COUNT)];
};

// Subtracting 0 keeps the sign of a zero, where adding it would not.
template <class Number, class Scalar> static inline Number splat(Scalar value) { return value - Number(); }

template <class Number> static inline Number absolute(Number x) { return x > Number() ? x : Number() - x; }

// A pass sums each of its terms, but for those among its MAXIMA, of which it keeps the largest.
template <class Scalar> static inline Scalar before_any_term(bool is_maximum) {
    return is_maximum ? Scalar(-infinite_float()) : Scalar(0);
}

template <class Number> static inline Number with_term(Number so_far, Number term, bool is_maximum) {
    return is_maximum ? maximum(so_far, term) : so_far + term;
}

template <class Number> static inline Number minimum(Number a, Number b) {
    Number smaller = a < b ? a : b;
    return OPFORGE_IS_NUMBER(a) ? smaller : a;
}

// Beside 8-bit state the last bits do not matter, and exact ones would keep a GPU from its memory's speed.
template <class F, class Number> static inline Number quotient(Number a, Number b) {
#ifdef OPFORGE_APPROXIMATES
    if constexpr (F::BLOCKED && sizeof(Number) == 4) return quick_quotient(a, b);
#endif
    return a / b;
}

template <class F, class Number> static inline Number root(Number x) {
#ifdef OPFORGE_APPROXIMATES
    if constexpr (F::BLOCKED && sizeof(Number) == 4) return quick_root(x);
#endif
    return square_root(x);
}

OPFORGE_FUNCTION_OF_1(exponential, exp)
OPFORGE_FUNCTION_OF_1(logarithm, log)
OPFORGE_FUNCTION_OF_1(hyperbolic_tangent, tanh)
OPFORGE_FUNCTION_OF_2(arc_tangent, atan2)
OPFORGE_FUNCTION_OF_2(power, pow)

// A norm travels as its square in a double. A float cannot hold every square, so there it travels as itself.
#if OPFORGE_HAS_DOUBLE
static inline Wide norm_from(Wide squares) { return square_root(squares); }
static inline Wide largest(double) { return 1.7976931348623157e308; }
#else
static inline Wide norm_from(Wide norm) { return norm; }
#endif
static inline Wide largest(float) { return 3.40282347e38f; }

template <class Scalar> static inline Wide in_precision_of(Wide x) {
    return x > largest(Scalar()) ? largest(Scalar()) : Wide(Scalar(x));
}
