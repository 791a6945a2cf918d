// Random bits for stochastic rounding. They are a hash, not a stream, so that they depend on no launch
// shape. These functions are part of the checkpoint format; opforge/rules/noise.py computes the same bits.
#pragma once

// Chris Wellons's "lowbias32" constants, with a second key between the rounds so that two streams
// are not shifted copies of each other.
template <class Word> static inline Word keyed_hash(Word x, u32 first_key, u32 second_key) {
    x = x + first_key;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = x ^ second_key;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

struct NoiseKeys {
    u32 first, second;  // of this tensor at this step
    u32 master;         // of the seed alone
};

static inline NoiseKeys noise_keys(u32 tensor_key, u32 master_key, u32 step) {
    return {keyed_hash(step, 0u, tensor_key), keyed_hash(tensor_key, 1u, step), master_key};
}

// An element's parameter is field 0, and its state field 1 + slot.
struct ElementNoise {
    NoiseKeys keys;
    Bits index;
    u32 field;
};

// 16 bits. Two fields share one hash.
static inline Bits draw(ElementNoise of) {
    Bits word = keyed_hash(of.index, of.keys.first + (of.field >> 1) * 0x9e3779b9u, of.keys.second);
    return (of.field & 1u) ? word >> 16 : word & 0xffffu;
}

// Independent of step and position, so that a parameter stays a pure function of its master.
struct MasterNoise {
    u32 key;
    Floats master;
};

static inline Bits draw(MasterNoise of) { return keyed_hash(to_bits(of.master), of.key, of.key) >> 16; }
