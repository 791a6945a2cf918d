// An update is one long chain of instructions that wait for each other: moments, a root, a quotient, rounding. A
// processor looks ahead too little to overlap the chains of many vectors. So a 16-bit update runs as three loops: up to
// its first roots, after them, and rounding. In one loop, AdamW in bf16 takes 1.4 times as long. AVX-512 has few enough
// instructions without this, unless it also decodes 8-bit state.
#pragma once
#include "sums.h"

constexpr bool GOES_IN_STAGES = LANES < 16;

// Computes COUNT vectors from what read(index) returns. It stores no result, but shows each to
// seen(slot, number), where the weights follow the slots.
template <class F, class Pass, int COUNT> struct Staged {
    typedef typename F::Number Number;

    Number param[COUNT], output[F::OUTPUT ? COUNT : 1], state[at_least_1(SLOT_COUNT)][COUNT];

    template <class Read, class Seen> void compute(const Prepared<F>& c, Read read, Seen seen) {
        if constexpr (HANDED_COUNT == 0) {
            each([&](int index) { keep<Pass::WRITES>(Pass::run(c.rule, read(index), false), index, seen); });
        } else {
            constexpr int LATE = AfterRoots<F>::WRITES;
            Number handed[HANDED_COUNT][COUNT];
            each([&](int index) {
                const Halfway<Number> v = UpToRoots<F>::run(c.rule, {read(index), {}}, false);
                keep<Pass::WRITES & ~LATE>(v, index, seen);
                OPFORGE_UNROLL
                for (int at = 0; at < HANDED_COUNT; ++at) handed[at][index] = v.handed[at];
            });
            each([&](int index) {
                Halfway<Number> v = {result<Pass::WRITES & ~LATE>(index), {}};
                OPFORGE_UNROLL
                for (int at = 0; at < HANDED_COUNT; ++at) v.handed[at] = handed[at][index];
                keep<LATE>(AfterRoots<F>::run(c.rule, v, false), index, seen);
            });
        }
    }

    template <int PARTS = Pass::WRITES> Values<Number> result(int index) const {
        Values<Number> v = {};
        if (has(PARTS, PARAM)) v.param = param[index];
        if (has(PARTS, PARAM) && F::OUTPUT) v.output = output[index];
        OPFORGE_ELEMENT_SLOTS(if (has(PARTS, STATE << SLOT)) v.state[SLOT] = state[SLOT][index]);
        return v;
    }

  private:
    // Visits two vectors at a time, because in pairs.h those share their loads.
    template <class Visit> static void each(Visit visit) {
        for (int index = 0; index < COUNT; index += 2) visit(index), visit(index + 1);
    }

    template <int PARTS, class Seen> void keep(const Values<Number>& v, int index, Seen seen) {
        if (has(PARTS, PARAM)) seen(SLOT_COUNT, param[index] = v.param);
        if (has(PARTS, PARAM) && F::OUTPUT) output[index] = v.output;
        OPFORGE_ELEMENT_SLOTS(if (has(PARTS, STATE << SLOT)) seen(SLOT, state[SLOT][index] = v.state[SLOT]));
    }
};
