// Encodes the slots that are kept in blocks. Neighbouring threads share a block: each has PACKS packs of LENGTH.
#pragma once
#include "memory.cuh"

template <class F, int LENGTH, int PACKS> struct BlockTeam {
    enum { SIZE = BLOCK / (LENGTH * PACKS), STRIDE = SIZE * LENGTH };

    const i64 first;  // this thread's first element
    BlockShare<LENGTH * PACKS> share;

    explicit BlockTeam(i64 first) : first(first) {}

    struct Workers {
        u32 first;

        u32 first_index() const { return first; }
        static u32 offset(int item) { return item / LENGTH * STRIDE + item % LENGTH; }

        template <bool HAS_LOW> static Extent join(Extent own) {
            OPFORGE_UNROLL
            for (int distance = SIZE / 2; distance > 0; distance /= 2) {
                own = joined(own, {HAS_LOW ? __shfl_xor_sync(~0u, own.low, distance) : 0, __shfl_xor_sync(~0u, own.high, distance)});
            }
            return own;
        }

        // For the warp's other blocks too, which take part in the same shuffles.
        template <class S> static bool is_usual(Extent block) { return __all_sync(~0u, S::is_usual(block.low, block.high)); }
    };

    void keep(const Values<typename F::Scalar>& v, int item) {
        OPFORGE_ELEMENT_SLOTS(share.values[SLOT][item] = float(v.state[SLOT]));
    }

    void forget_from(i64 end) {
        OPFORGE_UNROLL
        for (int item = 0; item < LENGTH * PACKS; ++item) {
            if (first + Workers::offset(item) >= end) keep({}, item);
        }
    }

    // Stores the headers, and leaves the codes in the packs. Every thread of the warp must call it.
    template <int WRITES> void encode(Packs<F, LENGTH>* packs, const Prepared<F>& c, const Tensor& t) {
        encode_block<F, WRITES>(&share, c.keys, Workers{u32(first)});
        __syncwarp();  // every member has read the old headers
        OPFORGE_ELEMENT_SLOTS(if constexpr (has(WRITES, STATE << SLOT) && SlotOf<F, SLOT>::BLOCKED) {
            if (threadIdx.x % SIZE == 0 && first < t.size) t.headers[SLOT][u64(first) / BLOCK] = share.headers[SLOT];
            OPFORGE_UNROLL
            for (int item = 0; item < LENGTH * PACKS; ++item) {
                packs[item / LENGTH].template state<SLOT>()[item % LENGTH] = low_bytes(share.codes[SLOT][item]);
            }
        });
    }
};
