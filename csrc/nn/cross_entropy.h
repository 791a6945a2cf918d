// The math of one row of the head's loss, which the CPU and CUDA kernels share.
#pragma once

using real = opforge::opmath<scalar_t>;

// A running maximum starts here and not at minus infinity, so that a masked logit less the maximum is no NaN.
constexpr real LOWEST = sizeof(real) == 8 ? real(-1.7976931348623157e308) : real(-3.4028234e38f);

static inline real exponential(real x) {
#ifdef __CUDACC__
    // This is one instruction of the GPU. With opforge::exp, the kernel would wait for arithmetic and not for memory.
    if (sizeof(real) == 4) return exp2f(float(x) * 1.44269504f);
#endif
    return opforge::exp(x);
}

// What a row's logits add up to.
struct RowSums {
    real largest;
    real exponentials;  // The sum of exp(logit - largest).
    real logits;
};

template <bool IS_CAPPED> struct Head {
    real scale, cap, smoothing, class_count;

    Head(double scale, double cap, double smoothing, long long class_count)
        : scale(IS_CAPPED ? real(scale) / real(cap) : real(scale)), cap(cap), smoothing(smoothing),
          class_count(class_count) {}

    // The logit that the softmax sees, and its slope in the scaled product.
    real logit(real stored) const { return IS_CAPPED ? cap * opforge::tanh(stored * scale) : stored * scale; }
    real slope(real stored) const {
        const real capped = IS_CAPPED ? opforge::tanh(stored * scale) : 0;
        return 1 - capped * capped;
    }

    real loss(RowSums sums, real stored_target) const {
        const real target = logit(stored_target), plain = (sums.largest - target) + opforge::log(sums.exponentials);
        // Without smoothing, a masked logit must not bring its infinity into the loss.
        return smoothing == 0 ? plain : plain + smoothing * (target - sums.logits / class_count);
    }
};

// Gives each stored logit of one row its gradient, times the row's `weight`.
template <bool IS_CAPPED> struct RowGradient {
    Head<IS_CAPPED> head;
    real largest, per_exponential, of_any_class, of_the_target;

    RowGradient(Head<IS_CAPPED> head, RowSums sums, real weight)
        : head(head), largest(sums.largest), per_exponential(weight / sums.exponentials),
          of_any_class(weight * head.smoothing / head.class_count),
          of_the_target(of_any_class + weight * (1 - head.smoothing)) {}

    real operator()(real stored, bool is_target = false) const {
        const real expected = is_target ? of_the_target : of_any_class;
        return (exponential(head.logit(stored) - largest) * per_exponential - expected) * head.slope(stored);
    }
};

// A row whose target is no class is ignored, or else spoils the result, where the host could not look at it first.
static inline real loss_without_class(long long target, long long ignore_index) {
    return target == ignore_index ? real(0) : opforge::log(real(-1));
}
