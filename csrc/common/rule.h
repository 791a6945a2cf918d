// What a rule written in C++ sees. It is a class template over a Form (pipeline.h) whose fields are one tensor's
// coefficients for one step:
//
//   static Rule prepare(Hyper, Wide lr, u32 step)                     once a tensor; step counts from 1
//   static Element<Number> update(Rule, Element<Number>)              for every element
//
// A rule that needs norms also has a field `ratio`, and:
//
//   static Element<Number> advance(Rule, Element<Number>)             runs before measure() and update()
//   static Pair<Number> measure(Rule, Element<Number>)                the two tensors whose L2 norms it wants
//   static Rule adapt(Rule, Wide first_norm, Wide second_norm)        once a tensor, before update()
//
// Rules are written in the C++14 that Metal accepts: values in and out, no references, no double.
#pragma once
#include "math.h"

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

// An exponential moving average; gain is 1 - beta.
template <class Scalar> struct Average {
    Scalar beta, gain;

    static Average with_gain(Wide gain) { return {Scalar(1 - gain), Scalar(gain)}; }

    template <class Number> static Number of(Average a, Number old, Number fresh) {
        return a.beta * old + a.gain * fresh;
    }
};
