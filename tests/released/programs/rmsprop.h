// A second slot adds momentum. With all four, the root is that of the peak square, and the gradient is centred.
template <class F> struct RmsProp {
    typedef typename F::Scalar Scalar;

    Average<Scalar> average;
    Scalar lr, momentum, eps;

    static RmsProp prepare(Hyper h, Wide lr, u32) {
        return {Average<Scalar>::with_gain(h.gain), Scalar(lr), Scalar(h.momentum), Scalar(h.eps)};
    }

    template <class Number> static Element<Number> update(RmsProp c, Element<Number> e) {
        Number grad = e.grad;
        Number square = e.state[0] = Average<Scalar>::of(c.average, e.state[0], grad * grad);
        if (F::SLOTS == 4) {
            square = e.state[2] = maximum(e.state[2], square);
            e.state[3] = Average<Scalar>::of(c.average, e.state[3], grad);
            grad = grad - e.state[3];
        }
        Number direction = grad / (square_root(square) + c.eps);
        if (F::SLOTS > 1) direction = e.state[1] = c.momentum * e.state[1] + direction;
        e.param = e.param - c.lr * direction;
        return e;
    }
};
