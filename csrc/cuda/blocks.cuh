// Encodes the slots that are kept in blocks. Neighbouring threads share a block: each has PACKS packs of LENGTH.
#pragma once
#include "memory.cuh"

template <class F, int LENGTH, int PACKS> struct BlockTeam {
    enum { SIZE = BLOCK / (LENGTH * PACKS), STRIDE = SIZE * LENGTH };

    const i64 first;  // This is the thread's first element.
    BlockShare<LENGTH * PACKS> share;

    explicit BlockTeam(i64 first) : first(first) {}

    struct Workers {
        i64 first;
        Packs<F, LENGTH>* packs;
        const Tensor& t;
        const void* grad;
        typename F::Scalar grad_factor;

        u32 first_index() const { return u32(first); }
        static u32 offset(int item) { return item / LENGTH * STRIDE + item % LENGTH; }

        template <bool HAS_LOW> static Extent join(Extent own) {
            OPFORGE_UNROLL
            for (int distance = SIZE / 2; distance > 0; distance /= 2) {
                own = joined(own, {HAS_LOW ? __shfl_xor_sync(~0u, own.low, distance) : 0, __shfl_xor_sync(~0u, own.high, distance)});
            }
            return own;
        }

        // The answer covers the warp's other blocks too, because they take part in the same shuffles.
        template <class S> static bool is_usual(Extent block) { return __all_sync(~0u, S::is_usual(block.low, block.high)); }

        // Code that seldom runs reads its inputs from memory again, so that the usual path need not keep them in registers.
        template <class T> T reread(const void* base, int item) const {
            return first + offset(item) < t.size ? static_cast<const T*>(base)[first + offset(item)] : T();
        }

        static bool has_zero(const float (&values)[LENGTH * PACKS]) {
            bool found = false;
            OPFORGE_UNROLL
            for (int item = 0; item < LENGTH * PACKS; ++item) found |= values[item] == 0.0f;
            return found;
        }

        template <int SLOT, bool SELDOM> void recall(BlockShare<LENGTH * PACKS>* share) const {
            share->headers[SLOT] = packs[0].headers[SLOT];
            OPFORGE_UNROLL
            for (int item = 0; item < LENGTH * PACKS; ++item) {
                share->codes[SLOT][item] = SELDOM ? reread<u8>(t.state[SLOT], item) : packs[item / LENGTH].template state<SLOT>()[item % LENGTH];
            }
        }

        float seldom_grad(BlockShare<LENGTH * PACKS>*, int item) const {
            return float(F::Grad::template decode<typename F::Scalar>(reread<typename F::Grad::Stored>(grad, item)) * grad_factor);
        }
    };

    void keep(const Values<typename F::Scalar>& v, int item) {
        share.grads[item] = float(v.grad);
        OPFORGE_ELEMENT_SLOTS(share.values[SLOT][item] = float(v.state[SLOT]));
    }

    void forget_from(i64 end) {
        OPFORGE_UNROLL
        for (int item = 0; item < LENGTH * PACKS; ++item) {
            if (first + Workers::offset(item) >= end) keep({}, item);
        }
    }

    // Stores the headers, and leaves the codes in the packs. Every thread of the warp must call it.
    template <int WRITES> void encode(Packs<F, LENGTH>* packs, const Prepared<F>& c, const Tensor& t, const void* grad) {
        encode_block<F, WRITES>(&share, c, Workers{first, packs, t, grad, c.grad_factor});
        __syncwarp();  // After this, every member has read the old headers.
        OPFORGE_ELEMENT_SLOTS(if constexpr (has(WRITES, STATE << SLOT) && SlotOf<F, SLOT>::BLOCKED) {
            if (threadIdx.x % SIZE == 0 && first < t.size) t.headers[SLOT][u64(first) / BLOCK] = share.headers[SLOT];
            OPFORGE_UNROLL
            for (int item = 0; item < LENGTH * PACKS; ++item) {
                packs[item / LENGTH].template state<SLOT>()[item % LENGTH] = low_bytes(share.codes[SLOT][item]);
            }
        });
    }
};
