// The CUDA driver: one block for each chunk of any number of tensors, found through a table on the device.
#pragma once

namespace opforge {
#include "dense.cuh"
#include "strips.cuh"

static inline i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// On one multiprocessor, which limits a kernel's registers; 0 leaves them to the compiler. A kernel that encodes blocks
// gets 128, and with fewer it spills. Scattered rows need many warps to hide their latency, and a small rule fits in 64.
template <class F> constexpr int least_blocks_in_flight() {
    return F::BLOCKED ? 2 : F::ROWS && !HAS_COLUMNS && SLOT_COUNT <= 2 && sizeof(typename F::Scalar) == 4 ? 4 : 0;
}

static inline void reduce_tensor(const Job& job, i64 tensor) {
    const i64 end = end_chunk_of(job, tensor);
    const double2* partials = reinterpret_cast<const double2*>(job.partials);
    double sums[SUM_WIDTH] = {};
    _Pragma("unroll 16") for (i64 chunk = job.tensors[tensor].first_chunk + threadIdx.x; chunk < end; chunk += THREADS) {
        OPFORGE_UNROLL
        for (int pair = 0; pair < SUM_WIDTH / 2; ++pair) {
            const double2 partial = partials[chunk * (SUM_WIDTH / 2) + pair];
            sums[2 * pair] += partial.x;
            sums[2 * pair + 1] += partial.y;
        }
    }
    int unused = 0;
    const double total = sum_over_block<SUM_WIDTH>(sums, unused);
    if (threadIdx.x < SUM_WIDTH) sums_of(job, job.pass, tensor)[threadIdx.x] = total;
}

// One block adds the measures and applies the limit. It adds in the order of torch's sum on a GPU, which the fallback
// and sharded tensors use, so that all find the same norm: a power of two of lanes that each deal their share to four
// sums in turn, and then a tree over the lanes.
static inline void clip_by(const Clipping& it) {
    __shared__ double lane_sums[2 * THREADS];
    int lanes = 2 * THREADS;
    while (lanes > it.count) lanes /= 2;
    for (int lane = threadIdx.x; lane < 2 * THREADS; lane += THREADS) {
        double sums[4] = {};
        for (i64 at = lane; lane < lanes && at < it.count;) {
            OPFORGE_UNROLL
            for (int turn = 0; turn < 4; ++turn, at += lanes) sums[turn] += at < it.count ? it.measures[at * it.stride] : 0;
        }
        lane_sums[lane] = sums[0] + sums[1] + sums[2] + sums[3];
    }
    for (int half = THREADS; half > 0; half /= 2) {
        __syncthreads();
        if (int(threadIdx.x) < half) lane_sums[threadIdx.x] += lane_sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) apply_limit(it, square_root(lane_sums[0]));
}

// The table travels as kernel arguments. They are copied at launch, so no host buffer has to outlive the
// call, and a captured graph carries its own table.
template <int CAPACITY> struct Parcel {
    u64* destination;
    i64 count;
    u64 words[CAPACITY];
};

template <int CAPACITY> static inline void write_parcel(const Parcel<CAPACITY>& parcel) {
    if (thread_index() < parcel.count) parcel.destination[thread_index()] = parcel.words[thread_index()];
}
}  // namespace opforge

#define OPFORGE_BOUNDED_KERNEL(name, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const opforge::Job job)
#define OPFORGE_KERNEL(name) OPFORGE_BOUNDED_KERNEL(name, opforge::THREADS)
#define OPFORGE_CHUNK_KERNEL(name, F, ...) \
    OPFORGE_BOUNDED_KERNEL(name, opforge::THREADS, opforge::least_blocks_in_flight<F>()) { opforge::__VA_ARGS__(job, blockIdx.x); }
#define OPFORGE_TENSOR_KERNEL(name, F, ...)                                                            \
    OPFORGE_KERNEL(name) {                                                                             \
        if (opforge::thread_index() < job.tensor_count) opforge::__VA_ARGS__(job, opforge::thread_index()); \
    }

OPFORGE_KERNEL(find_owners) {
    if (opforge::thread_index() < job.chunk_count) opforge::find_owner(job, opforge::thread_index());
}

// One block for each tensor.
OPFORGE_KERNEL(reduce) { opforge::reduce_tensor(job, blockIdx.x); }

extern "C" __global__ void clip(const opforge::Clipping clipping) { opforge::clip_by(clipping); }

extern "C" __global__ void write_small(const __grid_constant__ opforge::Parcel<500> parcel) { write_parcel(parcel); }
extern "C" __global__ void write_large(const __grid_constant__ opforge::Parcel<4090> parcel) { write_parcel(parcel); }
