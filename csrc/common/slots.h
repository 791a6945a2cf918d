// Reads a slot in any format, and encodes those that are kept in blocks (formats/blocks.h).
#pragma once
#include "corrections.h"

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

// A Team is all the workers of one block. join(extent) gives each the block's, is_usual<S>(extent) gives all the same
// answer, and an item of this worker's share holds the elements first_index() + offset(item). has_zero(values) must be
// true if any of this worker's values is zero, and recall<SLOT, SELDOM>(share) fetches the old codes and header, for
// code that runs seldom or always. seldom_grad(share, item) is share->grads[item], for code that runs seldom.
//
// This function fills `kept` with the numbers to quantize, and returns the extent of the whole block's.
template <class F, int SLOT, bool HASTY, int ITEMS, class Team>
static inline Extent measure_slot(OPFORGE_LOCAL BlockShare<ITEMS>* share, OPFORGE_LOCAL Floats* kept, Team team) {
    typedef SlotOf<F, SLOT> S;
    constexpr int PARTNER = partner_of<F, SLOT>();
    Extent extent = {~Bits(), Bits()};
    OPFORGE_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
        const Coded partner = PARTNER == SLOT ? Coded() : Coded{share->codes[PARTNER][item], share->headers[PARTNER]};
        kept[item] = S::kept(share->values[SLOT][item], partner, HASTY);
        const Extent own = S::extent(kept[item], HASTY);
        extent = joined(extent, {S::HAS_NEEDS ? share->needs[SLOT][item] : own.low, own.high});
    }
    return team.template join<S::HAS_LOW>(extent);
}

template <class F, int SLOT, bool HASTY, int ITEMS, class Team>
static inline void fill_codes(OPFORGE_LOCAL BlockShare<ITEMS>* share, const OPFORGE_LOCAL Floats* kept, Bits header,
                              NoiseKeys keys, Team team) {
    share->headers[SLOT] = header;
    OPFORGE_UNROLL
    for (int item = 0; item < ITEMS; ++item) {
        const Bits noise = draw_evenly(ElementNoise{keys, team.first_index(), 1 + SLOT, team.offset(item)});
        share->codes[SLOT][item] = SlotOf<F, SLOT>::encode(kept[item], header, noise, HASTY);
    }
}

// A block is first encoded hastily, as if it had no zero, infinity or NaN. A block that has one is encoded again.
template <class F, int SLOT, bool HASTY, int ITEMS, class Team>
static inline bool try_to_encode(OPFORGE_LOCAL BlockShare<ITEMS>* share, NoiseKeys keys, Team team) {
    typedef SlotOf<F, SLOT> S;
    Floats kept[ITEMS];
    const Extent extent = measure_slot<F, SLOT, HASTY>(share, kept, team);
    if (HASTY && !team.template is_usual<S>(extent)) return false;
    fill_codes<F, SLOT, HASTY>(share, kept, S::header_for(extent), keys, team);
    return true;
}

template <class F, int SLOT, int ITEMS, class Team>
static inline void encode_slot(OPFORGE_LOCAL BlockShare<ITEMS>* share, NoiseKeys keys, Team team, Blocked<true>) {
    constexpr int PARTNER = partner_of<F, SLOT>();
    share->is_usual[SLOT] = (PARTNER == SLOT || share->is_usual[PARTNER]) && try_to_encode<F, SLOT, true>(share, keys, team);
    if (!share->is_usual[SLOT]) try_to_encode<F, SLOT, false>(share, keys, team);
}

template <class F, int SLOT, int ITEMS, class Team>
static inline void encode_slot(OPFORGE_LOCAL BlockShare<ITEMS>*, NoiseKeys, Team, Blocked<false>) {}

template <class F, int WRITES, int SLOT> constexpr bool is_encoded(bool with_partner) {
    return has(WRITES, STATE << SLOT) && SlotOf<F, SLOT>::BLOCKED && (SlotOf<F, SLOT>::PARTNER >= 0) == with_partner;
}

// Runs a statement twice for each SLOT. IS_DUE is true once for a slot that the pass stores in blocks: the first time
// if it has no partner, and otherwise the second time, when its partner has its new codes.
#define OPFORGE_IN_ENCODING_ORDER(...)                                                            \
    OPFORGE_ELEMENT_SLOTS(constexpr bool IS_DUE = is_encoded<F, WRITES, SLOT>(false); __VA_ARGS__); \
    OPFORGE_ELEMENT_SLOTS(constexpr bool IS_DUE = is_encoded<F, WRITES, SLOT>(true); __VA_ARGS__)

// Fills the codes and headers. Every worker of the team must call it.
template <class F, int WRITES, int ITEMS, class Team>
static inline void encode_block(OPFORGE_LOCAL BlockShare<ITEMS>* share, const OPFORGE_LOCAL Prepared<F>& c, Team team) {
    OPFORGE_CORRECT(share, team, c.rule);
    OPFORGE_IN_ENCODING_ORDER(encode_slot<F, SLOT>(share, c.keys, team, Blocked<IS_DUE>()));
}

// The slots that a pass stores in blocks.
template <class F> constexpr int slots_in_blocks(int writes) {
    int slots = 0;
    OPFORGE_ELEMENT_SLOTS(if (SlotOf<F, SLOT>::BLOCKED) slots |= STATE << SLOT);
    return slots & writes;
}

template <class F> constexpr bool writes_blocks(int writes) { return slots_in_blocks<F>(writes) != 0; }
