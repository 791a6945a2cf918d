// The functions that traced rules and rules in C++ both call.
#pragma once

// Like torch.maximum, it passes a NaN on.
template <class Number> static inline Number maximum(Number a, Number b) {
    Number larger = a > b ? a : b;
    return OPFORGE_IS_NUMBER(a) ? larger : a;
}

// 0 at 0, and NaN at NaN.
template <class Number> static inline Number sign(Number x) {
    Number zero = Number();
    return x > zero ? zero + 1 : (x < zero ? zero - 1 : x);
}

// 1 - (1 - gain)^step by squaring, kept in this form because 1 - 0.999^step cancels badly in float.
static inline Wide bias_correction(Wide gain, u32 step) {
    Wide result = 0;
    for (; step != 0; step >>= 1) {
        if (step & 1u) result = result + gain * (1 - result);
        gain = gain * (2 - gain);
    }
    return result;
}
