// The head's loss on CUDA. A block takes one row, and reads it from the GPU's memory about once: the start of the
// row waits in shared memory for the second pass, and the rest is read again backwards, while L2 still holds it.
#include "cross_entropy.h"

enum { PACK = 16 / sizeof(scalar_t), LOADS_IN_FLIGHT = 4, MOST_THREADS = 1024 };

struct alignas(16) Pack {
    scalar_t values[PACK];
};

// The number of whole packs that `count` values hold, if they can be read as packs at all.
static inline long long packs_in(const scalar_t* values, long long count) {
    return (unsigned long long)values % sizeof(Pack) ? 0 : count / PACK;
}

template <int COUNT, bool IS_CAPPED> static inline void add_to(RowSums& sums, Head<IS_CAPPED> head, const scalar_t* stored) {
    real levels[COUNT], highest = levels[0] = head.level(stored[0]);
    for (int at = 1; at < COUNT; ++at) highest = fmax(highest, levels[at] = head.level(stored[at]));
    const real largest = fmax(sums.largest, highest * head.per_level);
    sums.powers *= power(sums.largest - largest);
    sums.largest = largest;
    for (real level : levels) sums.powers += power(head.exponent(level, largest)), sums.levels += level;
}

template <bool IS_CAPPED>
static real convert_row(const Head<IS_CAPPED> head, scalar_t* row, int count, int target, real weight,
                        bool wants_gradient, int cached_packs) {
    extern __shared__ Pack cache[];
    Pack* const packs = reinterpret_cast<Pack*>(row);
    const int pack_count = packs_in(row, count), threads = blockDim.x, round = LOADS_IN_FLIGHT * threads;
    const real stored_target = row[target];
    Pack loaded[LOADS_IN_FLIGHT];

    RowSums own = {LOWEST, 0, 0};
    int first = threadIdx.x;
    for (; first < pack_count; first += round) {
#pragma unroll
        for (int load = 0, at = first; load < LOADS_IN_FLIGHT; ++load, at += threads) {
            if (at < pack_count) loaded[load] = packs[at];
        }
#pragma unroll
        for (int load = 0, at = first; load < LOADS_IN_FLIGHT; ++load, at += threads) {
            if (at >= pack_count) break;
            add_to<PACK>(own, head, loaded[load].values);
            if (at < cached_packs) cache[at] = loaded[load];
        }
    }
    for (int at = pack_count * PACK + threadIdx.x; at < count; at += threads) add_to<1>(own, head, row + at);
    RowSums sums = {opforge::block_max(own.largest), 0, 0};
    sums.powers = opforge::block_sum(own.powers * power(own.largest - sums.largest));
    if (head.smoothing != 0) sums.levels = opforge::block_sum(own.levels);
    if (!wants_gradient) return head.loss(sums, stored_target);

    const RowGradient<IS_CAPPED> gradient(head, sums, weight);
    for (first -= round; first >= 0; first -= round) {
#pragma unroll
        for (int load = 0, at = first; load < LOADS_IN_FLIGHT; ++load, at += threads) {
            if (at >= pack_count) break;
            if (at < cached_packs) loaded[load] = cache[at];
            else loaded[load] = packs[at];
        }
#pragma unroll
        for (int load = 0, at = first; load < LOADS_IN_FLIGHT; ++load, at += threads) {
            if (at >= pack_count) break;
            for (scalar_t& value : loaded[load].values) value = gradient(value);
            packs[at] = loaded[load];
        }
    }
    for (int at = pack_count * PACK + threadIdx.x; at < count; at += threads) row[at] = gradient(row[at]);
    __syncthreads();
    if (threadIdx.x == 0) row[target] = gradient(stored_target, true);
    return head.loss(sums, stored_target);
}

// As in cross_entropy.cpp. The launch has a block for each row, and `cached_bytes` of shared memory.
extern "C" __global__ void __launch_bounds__(MOST_THREADS)
logits_to_gradient(opforge::Tensor<scalar_t, 2> logits, opforge::Tensor<const long long, 1> targets,
                   opforge::Tensor<const real, 1> weights, opforge::Tensor<real, 1> losses, long long ignore_index,
                   double scale, double cap, double smoothing, bool wants_gradient, int cached_bytes) {
    scalar_t* const row = &logits(blockIdx.x, 0);
    const long long target = targets(blockIdx.x);
    const int count = logits.size(1), cached = cached_bytes / sizeof(Pack);
    const real weight = weights(blockIdx.x);
    real loss;
    if (target == ignore_index || target < 0 || target >= count) {
        loss = loss_without_class(target, ignore_index);
        for (int at = threadIdx.x; at < count; at += blockDim.x) row[at] = loss;
    } else if (cap == 0) {
        loss = convert_row(Head<false>(scale, cap, smoothing, count), row, count, target, weight, wants_gradient, cached);
    } else {
        loss = convert_row(Head<true>(scale, cap, smoothing, count), row, count, target, weight, wants_gradient, cached);
    }
    if (threadIdx.x == 0) losses(blockIdx.x) = loss;
}

// The factor is mostly 1. Only the device knows that, and it then spares a pass over the head's gradient.
extern "C" __global__ void scale_unless_by_one(scalar_t* values, long long count, const real* factor) {
    const real by = *factor;
    if (by == 1) return;
    const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x, step = (long long)gridDim.x * blockDim.x;
    const long long pack_count = packs_in(values, count);
    for (long long at = first; at < pack_count; at += step) {
        Pack pack = reinterpret_cast<Pack*>(values)[at];
        for (scalar_t& value : pack.values) value *= by;
        reinterpret_cast<Pack*>(values)[at] = pack;
    }
    for (long long at = pack_count * PACK + first; at < count; at += step) values[at] *= by;
}
