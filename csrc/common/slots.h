// Reads a slot in any format, and encodes those that are kept in blocks (formats/blocks.h).
#pragma once
#include "pipeline.h"

template <bool VALUE> struct Blocked {};

template <class F, int SLOT> constexpr int partner_of() {
    return SlotOf<F, SLOT>::PARTNER < 0 ? SLOT : int(SlotOf<F, SLOT>::PARTNER);
}

// The operands that must be loaded so that those in `reads` can be decoded.
template <class F> constexpr int with_partners(int reads) {
    OPFORGE_ELEMENT_SLOTS(if (has(reads, STATE << SLOT)) reads |= STATE << partner_of<F, SLOT>());
    return reads;
}

// A Source is a driver's view of one element or vector, with raw<SLOT>() and header<SLOT>().
template <int SLOT, class Source> static inline Coded coded_in(Source source) {
    return {widen_bytes(source.template raw<SLOT>()), Bits() + source.template header<SLOT>()};
}

template <class F, int SLOT, class Source> static inline typename F::Number slot_in(Source source, Blocked<true>) {
    return convert<typename F::Number>(SlotOf<F, SLOT>::decode(coded_in<SLOT>(source), coded_in<partner_of<F, SLOT>()>(source)));
}

template <class F, int SLOT, class Source> static inline typename F::Number slot_in(Source source, Blocked<false>) {
    return SlotOf<F, SLOT>::template decode<typename F::Number>(source.template raw<SLOT>());
}

template <class F, int SLOT, class Source> static inline typename F::Number slot_in(Source source) {
    return slot_in<F, SLOT>(source, Blocked<SlotOf<F, SLOT>::BLOCKED>());
}

// One worker's elements or vectors of a block. Their new values wait here until all of the block's are known.
// Those past the tensor's end must be zero.
template <int ITEMS> struct BlockShare {
    Floats values[at_least_1(SLOT_COUNT)][ITEMS];
    Bits codes[at_least_1(SLOT_COUNT)][ITEMS];
    Bits headers[at_least_1(SLOT_COUNT)];
};

// A Team is all the workers of one block: join(extent) gives each the block's, and index(item) says which elements
// an item of this worker's share holds.
template <class F, int SLOT, int ITEMS, class Team>
static inline void encode_slot(OPFORGE_LOCAL BlockShare<ITEMS>* share, NoiseKeys keys, Team team, Blocked<true>) {
    typedef SlotOf<F, SLOT> S;
    constexpr int PARTNER = partner_of<F, SLOT>();
    Extent extent = {~Bits(), Bits()};
    OPFORGE_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
        const Coded partner = PARTNER == SLOT ? Coded() : Coded{share->codes[PARTNER][item], share->headers[PARTNER]};
        share->values[SLOT][item] = S::kept(share->values[SLOT][item], partner);
        extent = joined(extent, S::extent(share->values[SLOT][item]));
    }
    const Bits header = share->headers[SLOT] = S::header_for(team.template join<S::HAS_LOW>(extent));
    OPFORGE_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
        const Bits noise = draw_evenly(ElementNoise{keys, team.index(item), 1 + SLOT});
        share->codes[SLOT][item] = S::encode(share->values[SLOT][item], header, noise);
    }
}

template <class F, int SLOT, int ITEMS, class Team>
static inline void encode_slot(OPFORGE_LOCAL BlockShare<ITEMS>*, NoiseKeys, Team, Blocked<false>) {}

// Fills the codes and headers. Every worker of the team must call it.
template <class F, int WRITES, int ITEMS, class Team>
static inline void encode_block(OPFORGE_LOCAL BlockShare<ITEMS>* share, NoiseKeys keys, Team team) {
    OPFORGE_ELEMENT_SLOTS(typedef SlotOf<F, SLOT> S;
                          encode_slot<F, SLOT>(share, keys, team, Blocked<has(WRITES, STATE << SLOT) && S::BLOCKED && (S::PARTNER < 0)>()));
    OPFORGE_ELEMENT_SLOTS(typedef SlotOf<F, SLOT> S;
                          encode_slot<F, SLOT>(share, keys, team, Blocked<has(WRITES, STATE << SLOT) && (S::PARTNER >= 0)>()));
}

// Whether a pass stores any slot in blocks.
template <class F> constexpr bool writes_blocks(int writes) {
    bool any = false;
    OPFORGE_ELEMENT_SLOTS(any = any || (has(writes, STATE << SLOT) && SlotOf<F, SLOT>::BLOCKED));
    return any;
}
