// Its state changes before the norms are measured.
template <class F> struct Trusted {
    typedef typename F::Scalar Scalar;
    enum { ADVANCES = 1 };

    Average<Scalar> first;
    Scalar lr, decay, limit, ratio;

    static Trusted prepare(Hyper h, Wide lr, u32) {
        return {Average<Scalar>::with_gain(h.gain), Scalar(lr), Scalar(h.weight_decay), Scalar(h.limit), 1};
    }

    template <class Number> static Element<Number> advance(Trusted c, Element<Number> e) {
        e.state[0] = Average<Scalar>::of(c.first, e.state[0], e.grad);
        return e;
    }

    template <class Number> static Pair<Number> measure(Trusted, Element<Number> e) { return {e.param, e.state[0]}; }

    static Trusted adapt(Trusted c, Wide param_norm, Wide average_norm) {
        Scalar ratio = param_norm / average_norm;
        c.ratio = ratio < c.limit ? ratio : c.limit;
        return c;
    }

    template <class Number> static Element<Number> update(Trusted c, Element<Number> e) {
        e.param = e.param - c.lr * (c.ratio * e.state[0] + c.decay * e.param);
        return e;
    }
};
