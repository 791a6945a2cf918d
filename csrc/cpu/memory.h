// Moves vectors to and from tensors, at any alignment. A tail of fewer than LANES elements is padded
// with zeros, and goes through the same arithmetic as the body.
#pragma once
#include "../common/table.h"

struct Whole {};
struct Tail {
    int lanes;
};

static inline int lanes_in(Whole) { return LANES; }
static inline int lanes_in(Tail tail) { return tail.lanes; }

template <class S> static inline typename S::Raw load(const void* base, i64 at, Whole) {
    typename S::Raw raw;
    __builtin_memcpy(&raw, static_cast<const typename S::Stored*>(base) + at, sizeof raw);
    return raw;
}

template <class S> static inline void store(void* base, i64 at, typename S::Raw raw, Whole) {
    __builtin_memcpy(static_cast<typename S::Stored*>(base) + at, &raw, sizeof raw);
}

template <class S> static inline typename S::Raw load(const void* base, i64 at, Tail tail) {
    typename S::Raw raw = {};
    load_first(raw, static_cast<const typename S::Stored*>(base) + at, tail.lanes, 0);
    return raw;
}

template <class S> static inline void store(void* base, i64 at, typename S::Raw raw, Tail tail) {
    store_first(static_cast<typename S::Stored*>(base) + at, raw, tail.lanes, 0);
}

// Clears the lanes in which `mask` is 0. Its other lanes have every bit set.
static inline Floats only_where(Bits mask, Floats value) { return from_bits(to_bits(value) & mask); }

static inline Doubles only_where(Bits mask, Doubles value) {
    for (int lane = 0; lane < LANES; ++lane) value[lane] = mask[lane] ? value[lane] : 0;
    return value;
}

template <class Number> static inline Number without_padding(Number value, Whole) { return value; }

template <class Number> static inline Number without_padding(Number value, Tail tail) {
    return only_where((Bits)(lane_numbers() < u32(tail.lanes)), value);
}

// In code that runs SELDOM, such as a pass that is repeated, all vectors go the way of tails. That spares compiling it twice.
template <bool SELDOM = false, class Visit> static inline void each_vector(i64 begin, i64 end, Visit visit) {
    if constexpr (SELDOM) {
        for (; begin < end; begin += LANES) visit(begin, Tail{int(end - begin < LANES ? end - begin : i64(LANES))});
    } else {
        for (; begin + LANES <= end; begin += LANES) visit(begin, Whole());
        if (begin < end) visit(begin, Tail{int(end - begin)});
    }
}

static inline Bits indices_from(i64 first) { return lane_numbers() + u32(first); }

enum { CACHE_LINE = 64 };
enum { PREFETCH_BYTES = 2048 };  // This is far enough to cross into the next page before the hardware would.

// A prefetch must be inlined early, or GCC drops the call as having no effect.
#define OPFORGE_HINT __attribute__((always_inline)) static inline

// The address may lie past the tensor's end, which a prefetch ignores.
template <class S> OPFORGE_HINT void prefetch(const void* base, i64 at) {
    __builtin_prefetch(static_cast<const typename S::Stored*>(base) + at);
}

template <class F, int READS> OPFORGE_HINT void prefetch_operands(const Tensor& t, const void* grad, i64 at) {
    at += READS == GRAD ? 2 * PREFETCH_BYTES / sizeof(typename F::Grad::Stored)  // A lone stream moves faster.
                        : PREFETCH_BYTES / sizeof(typename F::Param::Stored);
    if (has(READS, PARAM)) prefetch<typename F::Param>(t.param, at);
    if (has(READS, GRAD)) prefetch<typename F::Grad>(grad, at);
    if (has(READS, PARAM) && F::MASTER) prefetch<typename F::Master>(t.master, at);
    OPFORGE_ELEMENT_SLOTS(if (has(READS, STATE << SLOT)) prefetch<SlotOf<F, SLOT>>(t.state[SLOT], at));
}

template <class F, class S, class Span> static inline typename F::Number load_number(const void* base, i64 at, Span span) {
    return S::template decode<typename F::Number>(load<S>(base, at, span));
}

template <class F, class Span> struct SlotSource {
    const Tensor& t;
    i64 at;
    Span span;

    template <int SLOT> auto raw() const { return load<SlotOf<F, SLOT>>(t.state[SLOT], at, span); }
    template <int SLOT> auto header() const {
        const u32* headers = t.headers[SLOT];
        if constexpr (F::ROWS) {  // A row starts anywhere, so its vectors may reach into a second block.
            const u64 last = u64(at + lanes_in(span) - 1) / BLOCK;
            return lane_numbers() < u32(last * BLOCK - at) ? Bits() + headers[u64(at) / BLOCK] : Bits() + headers[last];
        } else {
            return headers[u64(at) / BLOCK];
        }
    }
};

// Reads the weights and the elements' state.
template <class F, int READS, class Span>
static inline void read(Values<typename F::Number>& v, const Prepared<F>& c, const Tensor& t, i64 at, Span span) {
    if constexpr (has(READS, PARAM)) {
        typename F::Weights::Raw raw = {load<typename F::Param>(t.param, at, span), {}};
        if constexpr (F::MASTER != 0) raw.master = load<typename F::Master>(t.master, at, span);
        v.param = F::Weights::decode(raw, c.keys);
    }
    OPFORGE_ELEMENT_SLOTS(if constexpr (has(READS, STATE << SLOT)) {
        v.state[SLOT] = slot_in<F, SLOT>(SlotSource<F, Span>{t, at, span});
    });
}

// Writes the weights and the elements' state, except for the slots in blocks, which blocks.h stores.
template <class F, int WRITES, class Span>
static inline void write(const Values<typename F::Number>& v, const Prepared<F>& c, const Tensor& t, i64 at, Span span) {
    const Bits index = indices_from(at);
    typename F::Weights::Raw raw = {};
    if constexpr (has(WRITES, PARAM)) {
        raw = F::Weights::encode(v.param, {c.keys, index, 0});
        store<typename F::Param>(t.param, at, raw.param, span);
        if constexpr (F::MASTER != 0) store<typename F::Master>(t.master, at, raw.master, span);
    }
    OPFORGE_ELEMENT_SLOTS(if constexpr (has(WRITES, STATE << SLOT) && !SlotOf<F, SLOT>::BLOCKED) {
        typedef SlotOf<F, SLOT> S;
        const typename F::Number value = value_to_store<SLOT>(v.state[SLOT], raw, c);
        store<S>(t.state[SLOT], at, S::encode(value, ElementNoise{c.keys, index, 1 + SLOT}), span);
    });
}
