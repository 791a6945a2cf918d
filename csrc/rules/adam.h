// Adam in all its modes. A third slot makes it AMSGrad, and one second moment a row makes it row-wise.
#pragma once

template <class F> struct Adam {
    typedef typename F::Scalar Scalar;
    enum { DECAY_GRADIENT, DECAY_BEFORE, DECAY_AFTER };  // as DecayMode in ops/runtime/hyperparameters.py

    Average<Scalar> first, second;
    Scalar l2, decay_before, decay_after;
    Scalar root_scale, eps, direction_scale, step_size;

    static Adam prepare(Hyper h, Wide lr, u32 step) {
        Wide correction1 = h.bias_correction != 0 ? bias_correction(h.gain1, step) : 1;
        Wide root2 = h.bias_correction != 0 ? square_root(bias_correction(h.gain2, step)) : 1;
        Wide decay = 1 - lr * h.weight_decay;
        // Correcting the whole quotient corrects eps too; torch's Adam corrects the root alone.
        Wide direction_scale = h.corrects_eps != 0 ? root2 / correction1 : 1 / correction1;
        Adam c;
        c.first = Average<Scalar>::with_gain(h.gain1);
        c.second = Average<Scalar>::with_gain(h.gain2);
        c.l2 = int(h.decay_mode) == DECAY_GRADIENT ? h.weight_decay : 0;
        c.decay_before = int(h.decay_mode) == DECAY_BEFORE ? decay : 1;
        c.decay_after = int(h.decay_mode) == DECAY_AFTER ? decay : 1;
        c.root_scale = h.corrects_eps != 0 ? 1 : 1 / root2;
        c.eps = h.eps;
        c.direction_scale = direction_scale;
        c.step_size = lr * direction_scale;
        return c;
    }

    template <class Number> static Element<Number> update(Adam c, Element<Number> e) {
        Number grad = c.l2 != 0 ? e.grad + c.l2 * e.param : e.grad;
        e.state[0] = Average<Scalar>::of(c.first, e.state[0], grad);
        e.state[1] = Average<Scalar>::of(c.second, e.state[1], F::ROW_STATE ? e.row_mean_square : grad * grad);
        if (F::SLOTS == 3) e.state[2] = maximum(e.state[2], e.state[1]);
        Number quotient = e.state[0] / (square_root(e.state[F::SLOTS - 1]) * c.root_scale + c.eps);
        e.output = c.direction_scale * quotient;
        e.param = (e.param * c.decay_before - c.step_size * quotient) * c.decay_after;
        return e;
    }
};
