// SGD on a gradient that is cut off at a bound, with decay towards zero by a fixed amount.
template <class F> struct Shrinking {
    typedef typename F::Scalar Scalar;

    Scalar step_size, bound, shrink;

    static Shrinking prepare(Hyper h, Wide lr, u32 step) {
        return {Scalar(lr / square_root(Wide(step))), Scalar(h.bound), Scalar(lr * h.weight_decay)};
    }

    template <class Number> static Element<Number> update(Shrinking c, Element<Number> e) {
        Number bounded = e.grad * sign(e.grad) > c.bound ? sign(e.grad) * c.bound : e.grad;
        e.param = e.param - c.step_size * bounded - c.shrink * sign(e.param);
        return e;
    }
};
