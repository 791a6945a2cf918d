// How values are stored, and rounded on the way there.
#pragma once

// Stochastic rounding adds noise below the format's last bit and truncates. The result is exact in the
// format, so the conversion that follows changes nothing.
static inline Floats round_with_noise(BF16, Floats value, Bits noise) {
    Floats rounded = from_bits((to_bits(value) + noise) & 0xffff0000u);
    return OPFORGE_IS_NUMBER(value) ? rounded : value;
}

static inline Floats round_with_noise(F16, Floats value, Bits noise) {
    Bits sign_bit = to_bits(value) & 0x80000000u;
    Floats magnitude = from_bits(to_bits(value) & 0x7fffffffu);
    // Subnormals have the spacing of the first normal binade: round them there.
    float smallest_normal = 6.103515625e-05f;
    Floats lift = magnitude < smallest_normal ? Floats() + smallest_normal : Floats();
    Floats rounded = from_bits((to_bits(magnitude + lift) + (noise >> 3)) & 0xffffe000u) - lift;
    return OPFORGE_IS_NUMBER(value) ? from_bits(to_bits(rounded) | sign_bit) : value;
}

// For a value that the format holds exactly. A backend may overload it with something cheaper.
template <class Format> static inline Halves narrow_exact(Format format, Floats value) { return narrow(format, value); }

// Stored is one element in memory, and Raw is a lane or vector of them.
template <class Format> struct Storage {
    typedef u16 Stored;
    typedef Halves Raw;
    typedef float Scalar;
    typedef Floats Number;

    template <class To> static To decode(Raw raw) { return convert<To>(widen(Format(), raw)); }
    template <class From> static Raw encode(From value) { return narrow(Format(), convert<Floats>(value)); }
    template <class From> static Raw encode(From value, Bits noise) {
        return narrow_exact(Format(), round_with_noise(Format(), convert<Floats>(value), noise));
    }
};

#define OPFORGE_EXACT_STORAGE(Format, ScalarType, NumberType)                                      \
    template <> struct Storage<Format> {                                                           \
        typedef ScalarType Stored;                                                                 \
        typedef NumberType Raw;                                                                    \
        typedef ScalarType Scalar;                                                                 \
        typedef NumberType Number;                                                                 \
                                                                                                   \
        template <class To> static To decode(Raw raw) { return convert<To>(raw); }                 \
        template <class From> static Raw encode(From value) { return convert<Raw>(value); }        \
        template <class From> static Raw encode(From value, Bits) { return convert<Raw>(value); }  \
    };

OPFORGE_EXACT_STORAGE(F32, float, Floats)
#if OPFORGE_HAS_DOUBLE
OPFORGE_EXACT_STORAGE(F64, double, Doubles)
#endif

// One variant of a kernel. The arguments are the fields of Variant in op_builder/variants.py.
template <class P, class G, class S, int N, bool Master, bool Stochastic, bool Rows, bool RowState, bool Output>
struct Form {
    typedef Storage<P> Param;
    typedef Storage<G> Grad;
    typedef Storage<S> State;
    typedef typename Param::Scalar Scalar;
    typedef typename Param::Number Number;
    enum { SLOTS = N, MASTER = Master, STOCHASTIC = Stochastic, ROWS = Rows, ROW_STATE = RowState, OUTPUT = Output };
    // The slots that hold a value for every element.
    enum { FULL_SLOTS = RowState ? N - 1 : N };
};
