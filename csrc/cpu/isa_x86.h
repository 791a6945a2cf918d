// AVX2 and AVX-512. Assembly, because immintrin.h takes longer to parse than all our kernels to compile.
#pragma once

#define OPFORGE_INSTRUCTION(text, Result, input)   \
    Result result;                                 \
    __asm__(text " %1, %0" : "=v"(result) : "v"(input)); \
    return result

static inline Floats square_root(Floats value) { OPFORGE_INSTRUCTION("vsqrtps", Floats, value); }
static inline Bits zero_extend(Halves raw) { OPFORGE_INSTRUCTION("vpmovzxwd", Bits, raw); }
static inline Floats widen(F16, Halves raw) { OPFORGE_INSTRUCTION("vcvtph2ps", Floats, raw); }
static inline Halves narrow(F16, Floats value) { OPFORGE_INSTRUCTION("vcvtps2ph $0,", Halves, value); }

// Each lane must be below 65,536.
static inline Halves low_halves(Bits bits) {
#if defined(OPFORGE_ISA_AVX512)
    OPFORGE_INSTRUCTION("vpmovdw", Halves, bits);
#else
    Halves result;
    __asm__("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(result) : "x"(bits));
    return result;
#endif
}
