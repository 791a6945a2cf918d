// It needs norms, and keeps no state.
template <class F> struct Normalized {
    typedef typename F::Scalar Scalar;
    enum { ADVANCES = 0 };

    Scalar lr, ratio;

    static Normalized prepare(Hyper, Wide lr, u32) { return {Scalar(lr), 1}; }

    template <class Number> static Element<Number> advance(Normalized, Element<Number> e) { return e; }

    template <class Number> static Pair<Number> measure(Normalized, Element<Number> e) { return {e.grad, e.param}; }

    static Normalized adapt(Normalized c, Wide grad_norm, Wide param_norm) {
        c.ratio = (1 + param_norm) / (1 + grad_norm);
        return c;
    }

    template <class Number> static Element<Number> update(Normalized c, Element<Number> e) {
        e.param = e.param - (c.lr * c.ratio) * e.grad;
        return e;
    }
};
