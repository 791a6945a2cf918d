// The math of one row of the head's loss, which the CPU and CUDA kernels share.
#pragma once

using real = opforge::opmath<scalar_t>;

// A running maximum starts here and not at minus infinity, so that a masked logit less the maximum is no NaN.
constexpr real LOWEST = sizeof(real) == 8 ? -1.7976931348623157e308 : -3.4028234e38;

// A GPU counts logits in powers of two, so that a logit costs it one multiply-add and one exponential. With
// opforge::exp, the kernel would wait for arithmetic and not for memory.
#ifdef __CUDACC__
constexpr real EXPONENT_OF_E = 1.4426950408889634;
static inline real power(real exponent) { return exp2(exponent); }
static inline real multiply_add(real a, real b, real c) { return fma(a, b, c); }
#else
constexpr real EXPONENT_OF_E = 1;
static inline real power(real exponent) { return opforge::exp(exponent); }
static inline real multiply_add(real a, real b, real c) { return a * b + c; }
#endif

// What a row's logits add up to.
struct RowSums {
    real largest;  // The largest exponent.
    real powers;   // The sum of power(exponent - largest).
    real levels;
};

// A stored product has a level, which is itself or, under a cap, a tanh of it. Its exponent is a multiple of that.
// The scale must not be negative.
template <bool IS_CAPPED> struct Head {
    real into_tanh, per_level, smoothing, class_count;

    Head(real scale, real cap, real smoothing, long long class_count)
        : into_tanh(IS_CAPPED ? scale / cap : 0), per_level((IS_CAPPED ? cap : scale) * EXPONENT_OF_E),
          smoothing(smoothing), class_count(class_count) {}

    real level(real stored) const { return IS_CAPPED ? opforge::tanh(stored * into_tanh) : stored; }
    real exponent(real level, real largest) const { return multiply_add(level, per_level, -largest); }

    real loss(RowSums sums, real stored_target) const {
        const real target = level(stored_target);
        // Without smoothing, a masked logit must not bring its infinity into the loss.
        const real smoothed = smoothing == 0 ? 0 : smoothing * per_level * (target - sums.levels / class_count);
        // The largest logit's exponent may be a rounding error away from 0. Its own power cancels that.
        const real own = exponent(target, sums.largest), near = own > -1 ? own : 0;
        return opforge::log(sums.powers / power(near)) + (smoothed - (own - near)) / EXPONENT_OF_E;
    }
};

// Gives each scaled product of one row its gradient, times the row's `weight`.
template <bool IS_CAPPED> struct RowGradient {
    Head<IS_CAPPED> head;
    RowSums sums;
    real weight, per_power, of_any_class;

    RowGradient(Head<IS_CAPPED> head, RowSums sums, real weight)
        : head(head), sums(sums), weight(weight), per_power(weight / sums.powers),
          of_any_class(weight * head.smoothing / head.class_count) {}

    real operator()(real stored, bool is_target = false) const {
        const real level = head.level(stored), own = power(head.exponent(level, sums.largest));
        const real of_logit = is_target ? (own / sums.powers - (1 - head.smoothing)) * weight - of_any_class
                                        : multiply_add(own, per_power, -of_any_class);
        return IS_CAPPED ? of_logit * multiply_add(-level, level, 1) : of_logit;
    }
};

// A row whose target is no class is ignored, or else spoils the result, where the host could not look at it first.
static inline real loss_without_class(long long target, long long ignore_index) {
    return target == ignore_index ? real(0) : opforge::log(real(-1));
}
