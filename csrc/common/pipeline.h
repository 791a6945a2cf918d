// From stored values, through the rule, to stored values. Drivers only move Packets to and from memory.
#pragma once
#include "formats.h"
#include "noise.h"

template <class F> struct Packet {
    typename F::Param::Raw param;
    typename F::Grad::Raw grad;
    typename F::State::Raw state[MAX_SLOTS];
    Floats master;
    typename F::Grad::Raw output;
};

// One tensor's values for one step.
template <class F> struct Prepared {
    OPFORGE_RULE<F> rule;
    typename F::Scalar grad_factor;
    NoiseKeys keys;
    u32 active;  // 0 where the step is skipped or the tensor has no gradient
};

template <class F> struct Measured {
    Packet<F> packet;
    Pair<typename F::Number> squares;
};

template <class F> struct Pipeline {
    typedef OPFORGE_RULE<F> Rule;
    typedef typename F::Scalar Scalar;
    typedef typename F::Number Number;
    typedef typename F::Param Param;
    typedef typename F::State State;

#if OPFORGE_NEEDS_NORMS
    // State that is stored exactly can be written by the measuring pass, which spares the updating pass
    // the gradient. Rounded state cannot: the update must see the values that were measured.
    enum { MEASURE_STORES_STATE = Rule::ADVANCES && sizeof(typename State::Stored) >= sizeof(Scalar) };
#else
    enum { MEASURE_STORES_STATE = 0 };
#endif

    static Prepared<F> prepare(Hyper hyper, Wide lr, u32 step, Wide grad_factor, u32 tensor_key, u32 master_key) {
        return {Rule::prepare(hyper, lr, step), Scalar(grad_factor), noise_keys(tensor_key, master_key, step), 1u};
    }

    static Number grad_of(Packet<F> in) { return F::Grad::template decode<Number>(in.grad); }

    static typename Param::Raw param_of_master(NoiseKeys keys, Floats master) {
        return F::STOCHASTIC ? Param::encode(master, master_noise(keys, master)) : Param::encode(master);
    }

    // The gradient comes apart from the packet, because a row's is a sum of several.
    static Element<Number> open(Prepared<F> c, Packet<F> in, Number grad) {
        Element<Number> e = {};
        e.param = Param::template decode<Number>(in.param);
        if (F::MASTER) {
            // A parameter that its master does not explain was written from outside, and wins.
            Number expected = Param::template decode<Number>(param_of_master(c.keys, in.master));
            e.param = expected == e.param ? convert<Number>(in.master) : e.param;
        }
        e.grad = grad * c.grad_factor;
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::SLOTS; ++slot) e.state[slot] = State::template decode<Number>(in.state[slot]);
        return e;
    }

    static Packet<F> close(Prepared<F> c, Element<Number> e, Bits index) {
        Packet<F> out = {};
        if (F::MASTER) {
            out.master = convert<Floats>(e.param);
            out.param = param_of_master(c.keys, out.master);
        } else {
            out.param = F::STOCHASTIC ? Param::encode(e.param, element_noise(c.keys, index, 0)) : Param::encode(e.param);
        }
        OPFORGE_UNROLL
        for (int slot = 0; slot < F::SLOTS; ++slot) {
            out.state[slot] = F::STOCHASTIC ? State::encode(e.state[slot], element_noise(c.keys, index, 1 + slot))
                                            : State::encode(e.state[slot]);
        }
        if (F::OUTPUT) out.output = F::Grad::encode(e.output);
        return out;
    }

    static Element<Number> apply(Prepared<F> c, Packet<F> in, Number grad, Number row_mean_square) {
        Element<Number> e = open(c, in, grad);
        e.row_mean_square = row_mean_square;
#if OPFORGE_NEEDS_NORMS
        if (!MEASURE_STORES_STATE) e = Rule::advance(c.rule, e);
#endif
        return Rule::update(c.rule, e);
    }

    static Packet<F> update(Prepared<F> c, Packet<F> in, Number grad, Number row_mean_square, Bits index) {
        return close(c, apply(c, in, grad, row_mean_square), index);
    }

#if OPFORGE_NEEDS_NORMS
    static Measured<F> measure(Prepared<F> c, Packet<F> in) {
        Element<Number> e = Rule::advance(c.rule, open(c, in, grad_of(in)));
        Pair<Number> values = Rule::measure(c.rule, e);
        return {close(c, e, Bits()), {values.first * values.first, values.second * values.second}};
    }

    static Prepared<F> adapt(Prepared<F> c, Wide first_squares, Wide second_squares) {
        c.rule = Rule::adapt(c.rule, square_root(first_squares), square_root(second_squares));
        return c;
    }
#endif
};
