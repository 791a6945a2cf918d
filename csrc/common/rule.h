// What a rule sees. A rule is a class template over a Form (formats.h) whose fields are one tensor's
// coefficients for one step:
//
//   static Rule prepare(Hyper, Wide lr, u32 step)                     once a tensor; step counts from 1
//   static Element<Number> update(Rule, Element<Number>)              for every element
//
// A rule that needs norms also has a field `ratio`, and:
//
//   enum { ADVANCES = 0 or 1 }                                        whether advance() alone changes the state
//   static Element<Number> advance(Rule, Element<Number>)             runs before measure() and update()
//   static Pair<Number> measure(Rule, Element<Number>)                the two tensors whose L2 norms it wants
//   static Rule adapt(Rule, Wide first_norm, Wide second_norm)        once a tensor, before update()
//
// Rules are written in the C++14 that Metal accepts: values in and out, no references, no double.
#pragma once

enum { MAX_SLOTS = 4 };

struct Hyper {
    Wide OPFORGE_HYPERPARAMETERS;
};

template <class Number> struct Element {
    Number param;
    Number grad;
    Number state[MAX_SLOTS];
    Number row_mean_square;  // of the gradient, where Form::ROW_STATE
    Number output;           // stored where Form::OUTPUT
};

template <class Number> struct Pair {
    Number first, second;
};

// Like torch.maximum, it passes a NaN on.
template <class Number> static inline Number maximum(Number a, Number b) {
    Number larger = a > b ? a : b;
    return OPFORGE_IS_NUMBER(a) ? larger : a;
}

// 0 at 0, and NaN at NaN.
template <class Number> static inline Number sign(Number x) {
    Number zero = Number();
    return x > zero ? zero + 1 : (x < zero ? zero - 1 : x);
}

// 1 - (1 - gain)^step by squaring, kept in this form because 1 - 0.999^step cancels badly in float.
static inline Wide bias_correction(Wide gain, u32 step) {
    Wide result = 0;
    for (; step != 0; step >>= 1) {
        if (step & 1u) result = result + gain * (1 - result);
        gain = gain * (2 - gain);
    }
    return result;
}

// An exponential moving average; gain is 1 - beta.
template <class Scalar> struct Average {
    Scalar beta, gain;

    static Average with_gain(Wide gain) { return {Scalar(1 - gain), Scalar(gain)}; }

    template <class Number> static Number of(Average a, Number old, Number fresh) {
        return a.beta * old + a.gain * fresh;
    }
};
