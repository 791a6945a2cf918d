// LARS: momentum SGD whose rate follows each tensor's ratio of weight norm to gradient norm.
#pragma once

template <class F> struct Lars {
    typedef typename F::Scalar Scalar;
    enum { ADVANCES = 0 };

    Scalar lr, l2, momentum, coefficient, eps, adapts, ratio;

    static Lars prepare(Hyper h, Wide lr, u32) {
        return {Scalar(lr), Scalar(h.weight_decay), Scalar(h.momentum), Scalar(h.lars_coeff), Scalar(h.eps),
                Scalar(h.adapts), 1};
    }

    template <class Number> static Element<Number> advance(Lars, Element<Number> e) { return e; }

    template <class Number> static Pair<Number> measure(Lars, Element<Number> e) { return {e.param, e.grad}; }

    static Lars adapt(Lars c, Wide param_norm, Wide grad_norm) {
        if (c.adapts != 0 && param_norm > 0 && grad_norm > 0) {
            c.ratio = c.coefficient * param_norm / (grad_norm + c.l2 * param_norm + c.eps);
        }
        return c;
    }

    template <class Number> static Element<Number> update(Lars c, Element<Number> e) {
        e.state[0] = c.momentum * e.state[0] + (c.lr * c.ratio) * (e.grad + c.l2 * e.param);
        e.param = e.param - e.state[0];
        return e;
    }
};
