// AdaBelief: Adam, with the variance of the gradient around its average in place of its square.
template <class F> struct AdaBelief {
    typedef typename F::Scalar Scalar;
    Average<Scalar> first, second;
    Scalar eps, decay, step_size, root_scale;

    static AdaBelief prepare(Hyper h, Wide lr, u32 step) {
        return {Average<Scalar>::with_gain(h.gain1), Average<Scalar>::with_gain(h.gain2), Scalar(h.eps),
                Scalar(1 - lr * h.weight_decay), Scalar(lr / bias_correction(h.gain1, step)),
                Scalar(1 / square_root(bias_correction(h.gain2, step)))};
    }

    template <class Number> static Element<Number> update(AdaBelief c, Element<Number> e) {
        e.state[0] = Average<Scalar>::of(c.first, e.state[0], e.grad);
        Number surprise = e.grad - e.state[0];
        e.state[1] = Average<Scalar>::of(c.second, e.state[1], surprise * surprise) + c.eps;
        e.param = e.param * c.decay - c.step_size * e.state[0] / (square_root(e.state[1]) * c.root_scale + c.eps);
        return e;
    }
};
