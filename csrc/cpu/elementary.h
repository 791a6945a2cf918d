// The CPU's exp, log and tanh, for rules and for users' kernels. They have no branch, table or call, so they work on
// SIMD vectors as they do on one number, and a compiler can vectorize a loop around them.
#pragma once

#define OPFORGE_ALWAYS_INLINE __attribute__((always_inline)) static inline

// The first part of ln 2 is so short that its product with any exponent is exact. Each series ends where its next term
// is about a tenth of the last place, or less.
template <class Real> struct FloatingFormat;
template <> struct FloatingFormat<float> {
    typedef unsigned Word;
    enum : int { FRACTION_BITS = 23, EXPONENT_BIAS = 127, EXP_TERMS = 6, LOG_TERMS = 4, TANH_TERMS = 4 };
    static constexpr float ln2_first = 0x1.62e4p-1f, ln2_rest = 0x1.7f7d1cp-20f;
    static constexpr float exp_is_zero_below = -104, exp_is_infinite_at = 89;
};
template <> struct FloatingFormat<double> {
    typedef unsigned long long Word;
    enum : int { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, EXP_TERMS = 12, LOG_TERMS = 10, TANH_TERMS = 8 };
    static constexpr double ln2_first = 0x1.62e42feep-1, ln2_rest = 0x1.a39ef35793c76p-33;
    static constexpr double exp_is_zero_below = -746, exp_is_infinite_at = 710;
};

// Reals is Real or a vector of it, and Words is the unsigned type of the same shape.
template <class Real, class Reals = Real, class Words = typename FloatingFormat<Real>::Word> class Elementary {
    typedef FloatingFormat<Real> Format;
    typedef typename Format::Word Word;

    static constexpr int fraction_bits = Format::FRACTION_BITS;
    static constexpr Word bias = Format::EXPONENT_BIAS, implicit_bit = Word(1) << fraction_bits;
    static constexpr Word sign_bit = Word(1) << (8 * sizeof(Word) - 1), bits_of_one = bias << fraction_bits;
    static constexpr Word bits_of_infinity = (2 * bias + 1) << fraction_bits;
    // The last place of a number near this one is 1, so a sum with it holds an integer in its low bits. That converts
    // both ways without the 64-bit conversions that AVX2 lacks.
    static constexpr Real rounder = Real(implicit_bit + implicit_bit / 2);
    static constexpr Word bits_of_rounder = (bias + fraction_bits) << fraction_bits | implicit_bit / 2;

    template <class To, class From> OPFORGE_ALWAYS_INLINE To with_bits_of(From value) {
        To result;
        __builtin_memcpy(&result, &value, sizeof result);
        return result;
    }
    OPFORGE_ALWAYS_INLINE Words bits_of(Reals value) { return with_bits_of<Words>(value); }
    OPFORGE_ALWAYS_INLINE Reals real_of(Words bits) { return with_bits_of<Reals>(bits); }
    OPFORGE_ALWAYS_INLINE Reals magnitude_of(Reals value) { return real_of(bits_of(value) & ~sign_bit); }

    static constexpr double factorial(int whole) { return whole < 2 ? 1 : whole * factorial(whole - 1); }
    struct ExpSeries { static constexpr double term(int place) { return 1 / factorial(place + 2); } };
    struct LogSeries { static constexpr double term(int place) { return 2.0 / (2 * place + 3); } };
    struct CoshSeries { static constexpr double term(int place) { return 1 / factorial(2 * place); } };
    struct GapSeries { static constexpr double term(int place) { return (2 * place + 2) / factorial(2 * place + 3); } };

    template <class Series, int TermCount, int Place = 0> OPFORGE_ALWAYS_INLINE Reals series(Reals variable) {
        constexpr Real term = Real(Series::term(Place));
        if constexpr (Place + 1 == TermCount) return Reals() + term;
        else return term + variable * series<Series, TermCount, Place + 1>(variable);
    }

public:
    // With value = exponent * ln 2 + rest, the result is 2^exponent * exp(rest).
    OPFORGE_ALWAYS_INLINE Reals exp(Reals value) {
        const Reals capped = value > Format::exp_is_infinite_at ? Reals() + Format::exp_is_infinite_at : value;
        const Reals rounded = capped * Real(1.4426950408889634) + rounder;
        // `rounded` is positive wherever it counts. Taking its magnitude keeps -ffast-math from cancelling the rounder.
        const Reals exponent = magnitude_of(rounded) - rounder;
        const Reals rest = (capped - exponent * Format::ln2_first) - exponent * Format::ln2_rest;
        const Reals of_rest = 1 + (rest + rest * rest * series<ExpSeries, Format::EXP_TERMS>(rest));
        // The power of two comes in two halves, each a normal number, so the product overflows and underflows rightly.
        const Words both = bits_of(rounded) - bits_of_rounder + 2 * bias, first = both >> 1;
        const Reals result = of_rest * real_of(first << fraction_bits) * real_of((both - first) << fraction_bits);
        return value < Format::exp_is_zero_below ? Reals() : result;
    }

    // With value = 2^exponent * (1 + rest), and 1 + rest within a factor of sqrt(2) from 1, log(1 + rest) is twice the
    // atanh of rest / (2 + rest). The sum is arranged so that its largest term, `rest`, is exact.
    OPFORGE_ALWAYS_INLINE Reals log(Reals value) {
        constexpr Word bits_of_root_half = bits_of_one - Word((2 - 1.4142135623730951) * implicit_bit);
        const auto is_subnormal = value < real_of(Words() + implicit_bit);
        const Reals normal = value * (is_subnormal ? Reals() + Real(implicit_bit) : Reals() + 1);
        const Words shifted = bits_of(normal) + (bits_of_one - bits_of_root_half);
        const Reals biased = real_of((shifted >> fraction_bits) + bits_of_rounder);
        const Reals exponent = biased - (is_subnormal ? Reals() + (rounder + bias + fraction_bits) : Reals() + (rounder + bias));
        const Reals rest = real_of((shifted & (implicit_bit - 1)) + bits_of_root_half) - 1;
        const Reals ratio = rest / (2 + rest), squared = ratio * ratio, half_square = rest * rest / 2;
        const Reals tail = ratio * (half_square + squared * series<LogSeries, Format::LOG_TERMS>(squared));
        const Reals result = exponent * Format::ln2_first + (rest - (half_square - (tail + exponent * Format::ln2_rest)));
        const Reals infinity = real_of(Words() + bits_of_infinity);
        const Reals not_a_number = real_of(Words() + (bits_of_infinity | implicit_bit / 2));
        const Reals unless_positive = value == 0 ? -infinity : not_a_number;
        const Reals if_positive = value == infinity ? infinity : result;
        return value > 0 ? if_positive : unless_positive;
    }

    // tanh x is 1 - 2 / (exp 2x + 1), which cancels near 0. There it is x - (x cosh x - sinh x) / cosh x.
    OPFORGE_ALWAYS_INLINE Reals tanh(Reals value) {
        const Reals magnitude = magnitude_of(value), squared = magnitude * magnitude;
        const Reals gap = magnitude * squared * series<GapSeries, Format::TANH_TERMS>(squared);
        const Reals hyperbolic_cosine = series<CoshSeries, Format::TANH_TERMS + 1>(squared), far = exp(2 * magnitude) + 1;
        const auto is_near = magnitude < Real(0.625);
        const Reals taken = (is_near ? gap : Reals() + 2) / (is_near ? hyperbolic_cosine : far);
        return real_of(bits_of((is_near ? magnitude : Reals() + 1) - taken) | (bits_of(value) & sign_bit));
    }
};
