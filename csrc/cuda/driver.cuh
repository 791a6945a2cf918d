// The CUDA driver: one block for each chunk of any number of tensors, found through a table on the device.
#pragma once

namespace opforge {
#include "row_blocks.cuh"
#include "strips.cuh"

static inline i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

static inline void reduce_tensor(const Job& job, i64 tensor) {
    const i64 end = end_chunk_of(job, tensor);
    const double2* partials = reinterpret_cast<const double2*>(job.partials);
    const int maxima = maxima_in(int(job.pass));
    double sums[SUM_WIDTH];
    OPFORGE_UNROLL
    for (int term = 0; term < SUM_WIDTH; ++term) sums[term] = before_any_term<double>(has(maxima, 1 << term));
    _Pragma("unroll 16") for (i64 chunk = job.tensors[tensor].first_chunk + threadIdx.x; chunk < end; chunk += THREADS) {
        OPFORGE_UNROLL
        for (int pair = 0; pair < SUM_WIDTH / 2; ++pair) {
            const double2 partial = partials[chunk * (SUM_WIDTH / 2) + pair];
            sums[2 * pair] = with_term(sums[2 * pair], partial.x, has(maxima, 1 << 2 * pair));
            sums[2 * pair + 1] = with_term(sums[2 * pair + 1], partial.y, has(maxima, 2 << 2 * pair));
        }
    }
    int unused = 0;
    const double total = sum_over_block<SUM_WIDTH>(sums, unused, maxima);
    if (threadIdx.x < SUM_WIDTH) sums_of(job, job.pass, tensor)[threadIdx.x] = total;
}

// One block adds the measures, in a fixed order, and applies the limit.
static inline void clip_by(const Clipping& it) {
    __shared__ double lane_sums[THREADS];
    double sum = 0;
    for (i64 at = threadIdx.x; at < it.count; at += THREADS) sum += it.measures[at * it.stride];
    lane_sums[threadIdx.x] = sum;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (int(threadIdx.x) < half) lane_sums[threadIdx.x] += lane_sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) apply_limit(it, square_root(lane_sums[0]));
}

// The argument of the kernel that is `narrowed` in ops/tensors/rows.py.
struct Narrowing {
    const i64* ids;
    int* result;
    i64 count, table_rows;
    int* has_seen_strays;  // This flag lies in the host's memory. The pointer may be null.
};

static inline void narrow_id(const Narrowing& it, i64 at) {
    const i64 id = it.ids[at];
    it.result[at] = int(id < 0 ? -1 : id < it.table_rows ? id : it.table_rows);
    if (u64(id) >= u64(it.table_rows) && it.has_seen_strays) *it.has_seen_strays = 1;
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
// A kernel that encodes blocks gets at most 128 registers, so that 16 warps are in flight. With fewer it spills.
#define OPFORGE_CHUNK_KERNEL(name, F, ...) \
    OPFORGE_BOUNDED_KERNEL(name, opforge::THREADS, F::BLOCKED ? 2 : 0) { opforge::__VA_ARGS__(job, blockIdx.x); }
#define OPFORGE_TENSOR_KERNEL(name, F, ...)                                                            \
    OPFORGE_KERNEL(name) {                                                                             \
        if (opforge::thread_index() < job.tensor_count) opforge::__VA_ARGS__(job, opforge::thread_index()); \
    }

OPFORGE_KERNEL(find_owners) {
    if (opforge::thread_index() < job.chunk_count) opforge::find_owner(job, opforge::thread_index());
}

// This kernel has one block for each tensor.
OPFORGE_KERNEL(reduce) { opforge::reduce_tensor(job, blockIdx.x); }

extern "C" __global__ void clip(const opforge::Clipping clipping) { opforge::clip_by(clipping); }

extern "C" __global__ void narrow(const opforge::Narrowing narrowing) {
    if (opforge::thread_index() < narrowing.count) opforge::narrow_id(narrowing, opforge::thread_index());
}

extern "C" __global__ void write_small(const __grid_constant__ opforge::Parcel<500> parcel) { write_parcel(parcel); }
extern "C" __global__ void write_large(const __grid_constant__ opforge::Parcel<4090> parcel) { write_parcel(parcel); }
