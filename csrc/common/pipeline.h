// Describes a variant's formats to the drivers, and holds the values that they keep for each tensor.
#pragma once
#include "../formats/mastered.h"
#include "../formats/split.h"
#include "../formats/stochastic.h"

template <int INDEX, class First, class... Others> struct Nth { typedef typename Nth<INDEX - 1, Others...>::Type Type; };
template <class First, class... Others> struct Nth<0, First, Others...> { typedef First Type; };

#define OPFORGE_AND_IS_EXACT(slot) &&sizeof(typename Slot<slot>::Stored) >= sizeof(Scalar)
#define OPFORGE_OR_IS_BLOCKED(slot) || Slot<slot>::BLOCKED
#define OPFORGE_PLUS_IS_STOCHASTIC(slot) +Slot<slot>::STOCHASTIC

// A Form is one variant of a kernel. It mirrors Variant in op_builder/optimizers/variants.py.
template <class W, class G, bool WalksRows, bool HasOutput, class... Slots> struct Form {
    typedef W Weights;
    typedef typename W::Param Param;
    typedef typename W::Master Master;
    typedef G Grad;
    template <int SLOT> using Slot = typename Nth<SLOT, Slots..., void>::Type;
    typedef typename Param::Scalar Scalar;
    typedef typename Param::Number Number;

    enum { MASTER = W::HAS_MASTER, ROWS = WalksRows, OUTPUT = HasOutput };
    // Whether the elements' state is stored without rounding, so that a later pass may read it back.
    enum { EXACT_STATE = 1 OPFORGE_EACH_ELEMENT_SLOT(OPFORGE_AND_IS_EXACT) };
    enum { BLOCKED = false OPFORGE_EACH_ELEMENT_SLOT(OPFORGE_OR_IS_BLOCKED) };
    enum { STOCHASTIC = +Param::STOCHASTIC OPFORGE_EACH_ELEMENT_SLOT(OPFORGE_PLUS_IS_STOCHASTIC) > 0 };
};

template <class F, int SLOT> using SlotOf = typename F::template Slot<SLOT>;

// One tensor's values for one pass.
template <class F> struct Prepared {
    Rule<F> rule;
    typename F::Scalar grad_factor;
    NoiseKeys keys;
    u32 active;  // This is 0 where the step is skipped or the tensor has no gradient.
    typename F::Scalar average_gain;
};

// The update of a program that also keeps an average of the weights, which the drivers advance with value_to_store().
template <class Pass> struct Averaging {
    enum { READS = int(Pass::READS) | int(AVERAGE_STATE), WRITES = int(Pass::WRITES) | int(AVERAGE_STATE) };
    enum { ROW_MEANS = Pass::ROW_MEANS };

    template <class Rule, class Values> static Values run(Rule c, Values v, bool again) { return Pass::run(c, v, again); }
};

// The average follows the weights as they were stored, and not as they were before rounding.
template <int SLOT, class F, class Number>
static inline Number value_to_store(Number value, typename F::Weights::Raw stored, const OPFORGE_LOCAL Prepared<F>& c) {
    if (int(AVERAGE_STATE) != STATE << SLOT) return value;
    return value + splat<Number>(c.average_gain) * (F::Weights::decode(stored, c.keys) - value);
}

// The pass that clipping adds. It runs before the rule is prepared, and needs only `grad_factor`.
template <class F> struct GradientNorm {
    enum { READS = GRAD, WRITES = 0, ROW_MEANS = 0, TERMS = 1, NORMS = 1, MAXIMA = 0, COLUMN_TERMS = 0, FIRST_COLUMN_SUM = 0 };

    template <class Number> static Values<Number> run(Rule<F>, Values<Number> v, bool) {
        v.terms[0] = v.grad;
        return v;
    }
};

template <class Pass> struct NeedsRule { enum { VALUE = 1 }; };
template <class F> struct NeedsRule<GradientNorm<F>> { enum { VALUE = 0 }; };

constexpr bool has(int bits, int bit) { return (bits & bit) != 0; }

// A count is kept in a float, which the user may have set to more than a u32 holds.
static inline u32 step_from(float count) { return count < 4e9f ? u32(count) : 4000000000u; }

#if OPFORGE_HAS_DOUBLE
// Squares are summed in float, so the usual case pays nothing for range. A sum outside this range is taken again in
// double.
static inline bool fits_float(double squares) { return !(squares < 1e-30 || squares > 3.4028235e38); }
#endif
