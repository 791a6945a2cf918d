// Moves vectors to and from tensors, at any alignment. A tail of fewer than LANES elements is padded
// with zeros, and goes through the same arithmetic as the body.
#pragma once
#include "../common/table.h"

struct Whole {};
struct Tail {
    int lanes;
};

template <class S> static inline typename S::Raw load(const void* base, i64 at, Whole) {
    typename S::Raw raw;
    __builtin_memcpy(&raw, static_cast<const typename S::Stored*>(base) + at, sizeof raw);
    return raw;
}

template <class S> static inline void store(void* base, i64 at, typename S::Raw raw, Whole) {
    __builtin_memcpy(static_cast<typename S::Stored*>(base) + at, &raw, sizeof raw);
}

// Out of line, since tails are rare and compile time is not free.
__attribute__((noinline)) static void copy_bytes(void* to, const void* from, u64 count) {
    __builtin_memcpy(to, from, count);
}

template <class S> static inline typename S::Raw load(const void* base, i64 at, Tail tail) {
    typename S::Raw raw = {};
    copy_bytes(&raw, static_cast<const typename S::Stored*>(base) + at, tail.lanes * sizeof(typename S::Stored));
    return raw;
}

template <class S> static inline void store(void* base, i64 at, typename S::Raw raw, Tail tail) {
    copy_bytes(static_cast<typename S::Stored*>(base) + at, &raw, tail.lanes * sizeof(typename S::Stored));
}

template <class Number> static inline Number without_padding(Number value, Whole) { return value; }

template <class Number> static inline Number without_padding(Number value, Tail tail) {
    for (int lane = tail.lanes; lane < LANES; ++lane) value[lane] = 0;
    return value;
}

template <class Visit> static inline void each_vector(i64 begin, i64 end, Visit visit) {
    for (; begin + LANES <= end; begin += LANES) visit(begin, Whole());
    if (begin < end) visit(begin, Tail{int(end - begin)});
}

static inline Bits indices_from(i64 first) {
    Bits lanes;
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
    return lanes + u32(first);
}

template <class Number> static inline double sum_lanes(Number value) {
    double sum = 0;
    for (int lane = 0; lane < LANES; ++lane) sum += value[lane];
    return sum;
}

enum { PREFETCH_BYTES = 2048 };  // far enough to cross into the next page before the hardware would

// Inlined early, or GCC drops the call as having no effect.
#define OPFORGE_HINT __attribute__((always_inline)) static inline

// The address may lie past the tensor's end, which a prefetch ignores.
template <class S> OPFORGE_HINT void prefetch(const void* base, i64 at) {
    __builtin_prefetch(reinterpret_cast<const void*>(u64(base) + at * sizeof(typename S::Stored)));
}

template <class F> OPFORGE_HINT void prefetch_packet(const Tensor& t, const void* grad, i64 at) {
    at += PREFETCH_BYTES / sizeof(typename F::Param::Stored);
    prefetch<typename F::Param>(t.param, at);
    prefetch<typename F::Grad>(grad, at);
    if (F::MASTER) prefetch<Storage<F32>>(t.master, at);
    OPFORGE_UNROLL
    for (int slot = 0; slot < F::FULL_SLOTS; ++slot) prefetch<typename F::State>(t.state[slot], at);
}

// Everything but the gradient and any row state.
template <class F, class Span> static inline Packet<F> load_packet(const Tensor& t, i64 at, Span span) {
    Packet<F> packet = {};
    packet.param = load<typename F::Param>(t.param, at, span);
    if (F::MASTER) packet.master = load<Storage<F32>>(t.master, at, span);
    OPFORGE_UNROLL
    for (int slot = 0; slot < F::FULL_SLOTS; ++slot) packet.state[slot] = load<typename F::State>(t.state[slot], at, span);
    return packet;
}

template <class F, class Span> static inline void store_state(const Tensor& t, i64 at, const Packet<F>& packet, Span span) {
    OPFORGE_UNROLL
    for (int slot = 0; slot < F::FULL_SLOTS; ++slot) store<typename F::State>(t.state[slot], at, packet.state[slot], span);
}

template <class F, class Span> static inline void store_packet(const Tensor& t, i64 at, const Packet<F>& packet, Span span) {
    store<typename F::Param>(t.param, at, packet.param, span);
    if (F::MASTER) store<Storage<F32>>(t.master, at, packet.master, span);
    if (!Pipeline<F>::MEASURE_STORES_STATE) store_state<F>(t, at, packet, span);
}
