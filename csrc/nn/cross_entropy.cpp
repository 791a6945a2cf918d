// The head's loss on the CPU. A row stays in the cache between its three passes.
#include "cross_entropy.h"

enum { LANES = 32, ELEMENTS_PER_TASK = 32768 };

// Calls visit(lane, index) for each index. Sums that are kept by lane vectorize, and their order is fixed.
template <class Visit> static inline void by_lanes(long long count, Visit visit) {
    long long first = 0;
    for (; first + LANES <= count; first += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; ++lane) visit(lane, first + lane);
    }
    for (int lane = 0; first + lane < count; ++lane) visit(lane, first + lane);
}

template <bool IS_CAPPED> static RowSums sums_of(const Head<IS_CAPPED> head, const scalar_t* row, long long count) {
    real highest[LANES], levels[LANES] = {};
    double powers[LANES] = {};
    for (real& each : highest) each = LOWEST;
    by_lanes(count, [&](int lane, long long index) {
        const real level = head.level(row[index]);
        highest[lane] = level > highest[lane] ? level : highest[lane];
        levels[lane] += level;
    });
    for (real each : highest) highest[0] = each > highest[0] ? each : highest[0];
    const real largest = highest[0] * head.per_level;
    by_lanes(count, [&](int lane, long long index) { powers[lane] += power(head.exponent(head.level(row[index]), largest)); });
    for (int lane = 1; lane < LANES; ++lane) powers[0] += powers[lane], levels[0] += levels[lane];
    return {largest, real(powers[0]), levels[0]};
}

template <bool IS_CAPPED>
static real convert_row(const Head<IS_CAPPED> head, scalar_t* row, long long count, long long target, real weight,
                        bool wants_gradient) {
    const RowSums sums = sums_of(head, row, count);
    const real stored_target = row[target];
    if (wants_gradient) {
        const RowGradient<IS_CAPPED> gradient(head, sums, weight);
        for (long long index = 0; index < count; ++index) row[index] = gradient(row[index]);
        row[target] = gradient(stored_target, true);
    }
    return head.loss(sums, stored_target);
}

// Writes each row's loss, and with `wants_gradient` replaces its logits by their gradient times its weight.
// The logits of a row must be next to each other in memory.
extern "C" void logits_to_gradient(opforge::Tensor<scalar_t, 2> logits, opforge::Tensor<const long long, 1> targets,
                                   opforge::Tensor<const real, 1> weights, opforge::Tensor<real, 1> losses,
                                   long long ignore_index, double scale, double cap, double smoothing,
                                   bool wants_gradient, int cached_bytes) {
    const long long count = logits.size(1);
    opforge::parallel_for(logits.size(0), ELEMENTS_PER_TASK / (count + 1), [=](long long at) {
        scalar_t* const row = &logits(at, 0);
        const long long target = targets(at);
        if (target == ignore_index || target < 0 || target >= count) {
            losses(at) = loss_without_class(target, ignore_index);
            for (long long index = 0; index < count; ++index) row[index] = losses(at);
        } else if (cap == 0) {
            losses(at) = convert_row(Head<false>(scale, cap, smoothing, count), row, count, target, weights(at), wants_gradient);
        } else {
            losses(at) = convert_row(Head<true>(scale, cap, smoothing, count), row, count, target, weights(at), wants_gradient);
        }
    });
}

extern "C" void scale_unless_by_one(scalar_t* values, long long count, const real* factor) {
    const real by = *factor;
    if (by != 1) opforge::parallel_for(count, ELEMENTS_PER_TASK, [=](long long index) { values[index] *= by; });
}
