// Square roots, permutations and changes of width for AVX2 and AVX-512. They are in assembly, because immintrin.h takes
// longer to parse than all our kernels take to compile.
#pragma once

#define OPFORGE_INSTRUCTION(text, Result, input)   \
    Result result;                                 \
    __asm__(text " %1, %0" : "=v"(result) : "v"(input)); \
    return result

static inline Floats square_root(Floats value) { OPFORGE_INSTRUCTION("vsqrtps", Floats, value); }
static inline Floats widen(F16, Halves raw) { OPFORGE_INSTRUCTION("vcvtph2ps", Floats, raw); }
static inline Halves narrow(F16, Floats value) { OPFORGE_INSTRUCTION("vcvtps2ph $0,", Halves, value); }

static inline Floats permuted(Floats value, Bits sources) {
    Floats result;
    __asm__("vpermps %1, %2, %0" : "=v"(result) : "v"(value), "v"(sources));
    return result;
}

#if defined(OPFORGE_ISA_AVX512)

typedef u8 Bytes __attribute__((vector_size(16)));
static inline Bytes low_bytes(Bits bits) { OPFORGE_INSTRUCTION("vpmovdb", Bytes, bits); }

// Each of the next two functions is one permutation of 16-bit words. An operand that %g widens has the constraint "x",
// which means one of the first 16 registers, because clang misnames the others.
static inline Bits as_upper_halves(Halves raw) {
    const Bits sources = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    Bits result;
    __asm__("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(result) : "x"(raw), "v"(sources), "Yk"(0xaaaaaaaau));
    return result;
}

static inline Halves upper_halves(Bits bits) {
    const Halves sources = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    Halves result;
    __asm__("vpermw %1, %g2, %g0" : "=x"(result) : "v"(bits), "x"(sources));
    return result;
}

// A sanitizer cannot see into assembly, so under one the tails are copied instead.
#ifndef __SANITIZE_ADDRESS__
#define OPFORGE_MASKED_MOVES(Raw, Stored, move)                                                                  \
    static inline void load_first(Raw& raw, const Stored* from, int count, int) {                                \
        __asm__(move " %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*(const Stored(*)[LANES])from), "Yk"(u16((1 << count) - 1))); \
    }                                                                                                            \
    static inline void store_first(Stored* to, Raw raw, int count, int) {                                        \
        __asm__(move " %1, %0%{%2%}" : "+m"(*(Stored(*)[LANES])to) : "v"(raw), "Yk"(u16((1 << count) - 1)));     \
    }

OPFORGE_MASKED_MOVES(Floats, float, "vmovups")
OPFORGE_MASKED_MOVES(Halves, u16, "vmovdqu16")
OPFORGE_MASKED_MOVES(Bytes, u8, "vmovdqu8")
#endif

#else

static inline Bits zero_extend(Halves raw) { OPFORGE_INSTRUCTION("vpmovzxwd", Bits, raw); }
static inline Bits as_upper_halves(Halves raw) { return zero_extend(raw) << 16; }

// In a narrow matrix, such as the 3x3 of a convolution, every vector is a tail.
#ifndef __SANITIZE_ADDRESS__
static inline Bits first_lanes(int count) { return (Bits)(lane_numbers() < u32(count)); }

static inline void load_first(Floats& raw, const float* from, int count, int) {
    __asm__("vmaskmovps %1, %2, %0" : "=x"(raw) : "m"(*(const float(*)[LANES])from), "x"(first_lanes(count)));
}

static inline void store_first(float* to, Floats raw, int count, int) {
    __asm__("vmaskmovps %1, %2, %0" : "+m"(*(float(*)[LANES])to) : "x"(raw), "x"(first_lanes(count)));
}
#endif

// Gathers the bytes within each 128-bit lane, then joins the lanes.
static inline Halves upper_halves(Bits bits) {
    const Bits sources = {0x07060302, 0x0f0e0b0a, 0, 0, 0x07060302, 0x0f0e0b0a, 0, 0};
    Halves result;
    __asm__("vpshufb %2, %1, %t0\n\tvpermq $8, %t0, %t0" : "=x"(result) : "x"(bits), "x"(sources));
    return result;
}

// Takes the lower half of each lane from `low`, and the upper half from `high`.
static inline Bits blend_halves(Bits low, Bits high) {
    Bits result;
    __asm__("vpblendw $0xaa, %2, %1, %0" : "=x"(result) : "x"(low), "x"(high));
    return result;
}

// Rounds 16 numbers at once to the nearest bfloat16, with ties to even. It takes 8 instructions in place of 11.
static inline Bits round_numbers_to_pairs(Floats even, Floats odd) {
    typedef short Words __attribute__((vector_size(32)));
    const Words kept = (Words)blend_halves((Bits)even >> 16, (Bits)odd), dropped = (Words)blend_halves((Bits)even, (Bits)odd << 16);
    Words rest;
    // The top bit of `rest` says whether to round up. Taking 1 off, but not below 0, sends an even number's tie down.
    __asm__("vpsubusw %2, %1, %0" : "=x"(rest) : "x"(dropped), "x"(~kept & 1));
    return (Bits)(kept - (rest >> 15));
}

typedef double Bytes;  // It holds eight bytes. No other type of that size stays in a vector register.

static inline Bytes low_bytes(Bits bits) {
    const Bits sources = {0x0c080400, 0, 0, 0, 0x0c080400, 0, 0, 0}, words = {0, 4};
    Bytes result;
    __asm__("vpshufb %2, %1, %t0\n\tvpermd %t0, %3, %t0" : "=&x"(result) : "x"(bits), "x"(sources), "x"(words));
    return result;
}

#endif

static inline Bits widen_bytes(Bytes raw) { OPFORGE_INSTRUCTION("vpmovzxbd", Bits, raw); }
