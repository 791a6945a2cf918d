// Lion: steps by the sign of a blend of momentum and gradient.
#pragma once

template <class F> struct Lion {
    typedef typename F::Scalar Scalar;

    Average<Scalar> blend, momentum;
    Scalar lr, decay;

    static Lion prepare(Hyper h, Wide lr, u32) {
        return {Average<Scalar>::with_gain(h.gain1), Average<Scalar>::with_gain(h.gain2), Scalar(lr),
                Scalar(1 - lr * h.weight_decay)};
    }

    template <class Number> static Element<Number> update(Lion c, Element<Number> e) {
        e.param = e.param * c.decay - c.lr * sign(Average<Scalar>::of(c.blend, e.state[0], e.grad));
        e.state[0] = Average<Scalar>::of(c.momentum, e.state[0], e.grad);
        return e;
    }
};
