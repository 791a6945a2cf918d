// Adagrad, as torch has it.
#pragma once

template <class F> struct Adagrad {
    typedef typename F::Scalar Scalar;

    Scalar lr, l2, eps;

    static Adagrad prepare(Hyper h, Wide lr, u32 step) {
        return {Scalar(lr / (1 + (step - 1) * h.lr_decay)), Scalar(h.weight_decay), Scalar(h.eps)};
    }

    template <class Number> static Element<Number> update(Adagrad c, Element<Number> e) {
        Number grad = c.l2 != 0 ? e.grad + c.l2 * e.param : e.grad;
        e.state[0] = e.state[0] + grad * grad;
        e.param = e.param - c.lr * (grad / (square_root(e.state[0]) + c.eps));
        return e;
    }
};
