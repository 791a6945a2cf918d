// LAMB: Adam whose step follows each tensor's ratio of weight norm to update norm.
// DeepSpeed corrects bias in the step size and clamps the ratio; apex corrects it inside the update.
#pragma once

template <class F> struct Lamb {
    typedef typename F::Scalar Scalar;
    enum { ADVANCES = 1 };

    Average<Scalar> first, second;
    Scalar first_scale, root_scale, inner_eps, outer_eps, decay, step_size;
    Scalar min_ratio, max_ratio, adapts, ratio;

    static Lamb prepare(Hyper h, Wide lr, u32 step) {
        Wide correction1 = h.bias_correction != 0 ? bias_correction(h.gain1, step) : 1;
        Wide root2 = h.bias_correction != 0 ? square_root(bias_correction(h.gain2, step)) : 1;
        bool apex = h.apex != 0;
        Lamb c;
        c.first = Average<Scalar>::with_gain(h.gain1);
        c.second = Average<Scalar>::with_gain(h.gain2);
        c.first_scale = apex ? 1 / correction1 : 1;
        c.root_scale = apex ? 1 / root2 : 1;
        c.inner_eps = h.eps_inside_sqrt != 0 ? h.eps : 0;
        c.outer_eps = h.eps_inside_sqrt != 0 ? 0 : h.eps;
        c.decay = h.weight_decay;
        c.step_size = apex ? lr : lr * root2 / correction1;
        c.min_ratio = h.min_coeff;
        c.max_ratio = h.max_coeff;
        c.adapts = !apex || h.weight_decay != 0;
        c.ratio = 1;
        return c;
    }

    template <class Number> static Element<Number> advance(Lamb c, Element<Number> e) {
        e.state[0] = Average<Scalar>::of(c.first, e.state[0], e.grad);
        e.state[1] = Average<Scalar>::of(c.second, e.state[1], e.grad * e.grad);
        return e;
    }

    template <class Number> static Number direction(Lamb c, Element<Number> e) {
        Number root = square_root(e.state[1] + c.inner_eps) * c.root_scale + c.outer_eps;
        return c.first_scale * e.state[0] / root + c.decay * e.param;
    }

    template <class Number> static Pair<Number> measure(Lamb c, Element<Number> e) {
        return {e.param, direction(c, e)};
    }

    static Lamb adapt(Lamb c, Wide param_norm, Wide direction_norm) {
        if (c.adapts != 0 && param_norm != 0 && direction_norm != 0) {
            Scalar ratio = param_norm / direction_norm;
            c.ratio = ratio > c.max_ratio ? c.max_ratio : (ratio < c.min_ratio ? c.min_ratio : ratio);
        }
        return c;
    }

    template <class Number> static Element<Number> update(Lamb c, Element<Number> e) {
        e.param = e.param - (c.step_size * c.ratio) * direction(c, e);
        return e;
    }
};
