// Random bits for stochastic rounding. They are a hash, not a stream, so that they depend on no launch
// shape. These functions are part of the checkpoint format; fallback/rounding.py computes the same bits.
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

// 16 bits for an element's parameter (field 0) or state (field 1 + slot). Two fields share one hash.
static inline Bits element_noise(NoiseKeys keys, Bits index, u32 field) {
    Bits word = keyed_hash(index, keys.first + (field >> 1) * 0x9e3779b9u, keys.second);
    return (field & 1u) ? word >> 16 : word & 0xffffu;
}

// Independent of step and position, so that a parameter stays a pure function of its master.
static inline Bits master_noise(NoiseKeys keys, Floats master) {
    return keyed_hash(to_bits(master), keys.master, keys.master) >> 16;
}
