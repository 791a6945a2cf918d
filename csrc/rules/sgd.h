// SGD, as torch has it. Without momentum there is no slot.
#pragma once

template <class F> struct Sgd {
    typedef typename F::Scalar Scalar;

    Scalar lr, l2, momentum, gain, nesterov;

    static Sgd prepare(Hyper h, Wide lr, u32 step) {
        // The first gradient starts the buffer undamped.
        return {Scalar(lr), Scalar(h.weight_decay), Scalar(h.momentum), Scalar(step == 1 ? 1 : 1 - h.dampening),
                Scalar(h.nesterov)};
    }

    template <class Number> static Element<Number> update(Sgd c, Element<Number> e) {
        Number direction = c.l2 != 0 ? e.grad + c.l2 * e.param : e.grad;
        if (F::SLOTS == 1) {
            e.state[0] = c.momentum * e.state[0] + c.gain * direction;
            direction = c.nesterov != 0 ? direction + c.momentum * e.state[0] : e.state[0];
        }
        e.param = e.param - c.lr * direction;
        return e;
    }
};
