// Stores the slots that are kept in blocks. One thread has whole blocks, each as BLOCK / LANES vectors.
#pragma once
#include "memory.h"

template <class F> struct LaneTeam {
    const Tensor& t;
    i64 first, count;

    Bits first_index() const { return indices_from(first); }
    static u32 offset(int item) { return item * LANES; }

    template <bool HAS_LOW> static Extent join(Extent own) {
        u32 lows[LANES], highs[LANES], low = ~0u, high = 0;
        __builtin_memcpy(lows, &own.low, sizeof lows);
        __builtin_memcpy(highs, &own.high, sizeof highs);
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; ++lane) {
            if (HAS_LOW) low = lows[lane] < low ? lows[lane] : low;
            high = highs[lane] > high ? highs[lane] : high;
        }
        return {Bits() + low, Bits() + high};
    }

    template <class S> static bool is_usual(Extent block) { return S::is_usual(block.low[0], block.high[0]); }

    static bool has_zero(const Floats (&values)[BLOCK / LANES]) {
        Bits least = ~Bits();
        _Pragma("GCC unroll 16") for (const Floats& each : values) least = smaller_of(least, to_bits(each) << 1);
        return join<true>({least, Bits()}).low[0] == 0;
    }

    static Floats seldom_grad(BlockShare<BLOCK / LANES>* share, int item) { return share->grads[item]; }

    template <int SLOT, bool SELDOM> void recall(BlockShare<BLOCK / LANES>* share) const {
        share->headers[SLOT] = Bits() + t.headers[SLOT][u64(first) / BLOCK];
        if (count < BLOCK) __builtin_memset(share->codes[SLOT], 0, sizeof share->codes[SLOT]);
        each_vector(0, count, [&](i64 at, auto span) {
            share->codes[SLOT][u64(at) / LANES] = widen_bytes(load<SlotOf<F, SLOT>>(t.state[SLOT], first + at, span));
        });
    }

    template <int SLOT> void store_slot(const BlockShare<BLOCK / LANES>* share) const {
        const auto store_codes = [&](i64 at, auto span) {
            store<SlotOf<F, SLOT>>(t.state[SLOT], first + at, low_bytes(share->codes[SLOT][u64(at) / LANES]), span);
        };
        t.headers[SLOT][u64(first) / BLOCK] = share->headers[SLOT][0];
        if (count < BLOCK) return each_vector<true>(0, count, store_codes);
        _Pragma("GCC unroll 16") for (int at = 0; at < BLOCK; at += LANES) store_codes(at, Whole());
    }
};

enum { BLOCKS_AT_ONCE = 4, BATCH = BLOCKS_AT_ONCE * BLOCK };
static_assert(int(BLOCKS_AT_ONCE) <= int(LANES), "one vector holds the headers of a batch");

// Encoding a block is a long chain of steps that wait for each other. A processor overlaps the chains of several blocks
// only if all take one step before any takes the next. One block at a time, compact AdamW takes up to 1.3 times as long.
template <class F> struct BlockBatch {
    typedef BlockShare<BLOCK / LANES> Share;

    const Tensor& t;
    const i64 begin, end;
    Share shares[BLOCKS_AT_ONCE];

    BlockBatch(const Tensor& tensor, i64 first, i64 until) : t(tensor), begin(first), end(until) {
        if (end % BLOCK != 0) __builtin_memset(shares + (end - begin) / BLOCK, 0, sizeof(Share));
    }

    template <class Span> void keep(i64 at, Span span, const Values<typename F::Number>& v) {
        Share& share = shares[u64(at - begin) / BLOCK];
        const u64 item = u64(at) % BLOCK / LANES;
        share.grads[item] = convert<Floats>(v.grad);
        OPFORGE_ELEMENT_SLOTS(share.values[SLOT][item] = without_padding(convert<Floats>(v.state[SLOT]), span));
    }

    template <class Visit> void each_block(Visit visit) {
        u32 index = 0;
        for (i64 first = begin; first < end; first += BLOCK, ++index) {
            visit(index, shares + index, LaneTeam<F>{t, first, end - first < BLOCK ? end - first : i64(BLOCK)});
        }
    }

    // This is encode_slot of common/slots.h for all the blocks, which also stores them.
    template <int SLOT> void encode(NoiseKeys keys) {
        typedef SlotOf<F, SLOT> S;
        constexpr int PARTNER = partner_of<F, SLOT>();
        Floats kept[BLOCKS_AT_ONCE][BLOCK / LANES];
        Extent extents = {};
        each_block([&](u32 index, Share* share, LaneTeam<F> team) {
            for (int line = 0; line < BLOCK; line += CACHE_LINE) prefetch<S>(t.state[SLOT], team.first + 2 * BATCH + line);
            const Extent own = measure_slot<F, SLOT, true>(share, kept[index], team);
            share->is_usual[SLOT] = (PARTNER == SLOT || share->is_usual[PARTNER]) && team.template is_usual<S>(own);
            const auto is_own = lane_numbers() == index;
            extents = {is_own ? own.low : extents.low, is_own ? own.high : extents.high};
        });
        const Bits headers = S::header_for(extents);
        each_block([&](u32 index, Share* share, LaneTeam<F> team) {
            if (__builtin_expect(share->is_usual[SLOT], 1)) {
                fill_codes<F, SLOT, true>(share, kept[index], Bits() + headers[index], keys, team);
            } else {
                try_to_encode<F, SLOT, false>(share, keys, team);
            }
            team.template store_slot<SLOT>(share);
        });
    }
};

// `begin` must start a block. For each batch, compute(first, end, use) calls use(at, span, results), and this function
// stores the slots of those results. It also prefetches those slots.
template <class F, int WRITES, class Compute>
static inline void update_blocks(const Prepared<F>& c, const Tensor& t, i64 begin, i64 end, Compute compute) {
    for (; begin < end; begin += BATCH) {
        BlockBatch<F> batch(t, begin, end - begin < BATCH ? end : begin + BATCH);
        compute(batch.begin, batch.end, [&](i64 at, auto span, const auto& v) { batch.keep(at, span, v); });
        batch.each_block([&](u32, auto* share, LaneTeam<F> team) { OPFORGE_CORRECT(share, team, c.rule); });
        OPFORGE_IN_ENCODING_ORDER(if constexpr (IS_DUE) batch.template encode<SLOT>(c.keys));
    }
}
