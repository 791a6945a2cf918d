// The CUDA driver: one block for each chunk of any number of tensors, found through a table on the device.
#pragma once
#include "dense.cuh"
#include "rows.cuh"

static inline i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

#define OPFORGE_KERNEL(name, walk, ...) \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Job job) { walk(job, __VA_ARGS__); }
#define each_chunk(job, ...) __VA_ARGS__(job, blockIdx.x)
#define each_tensor(job, ...) \
    if (thread_index() < job.tensor_count) __VA_ARGS__(job, thread_index())

extern "C" __global__ void __launch_bounds__(THREADS) find_owners(const Job job) {
    if (thread_index() < job.chunk_count) find_owner(job, thread_index());
}

// One block for each tensor.
extern "C" __global__ void __launch_bounds__(THREADS) reduce(const Job job) {
    const i64 tensor = blockIdx.x, end = end_chunk_of(job, tensor);
    const double2* partials = reinterpret_cast<const double2*>(job.partials);
    double first = 0, second = 0;
    _Pragma("unroll 16") for (i64 chunk = job.tensors[tensor].first_chunk + threadIdx.x; chunk < end; chunk += THREADS) {
        const double2 partial = partials[chunk];
        first += partial.x;
        second += partial.y;
    }
    store_block_sums(first, second, job.sums + 2 * tensor);
}

// The table travels as kernel arguments. They are copied at launch, so no host buffer has to outlive the
// call, and a captured graph carries its own table.
template <int CAPACITY> struct Parcel {
    u64* destination;
    i64 count;
    u64 words[CAPACITY];
};

#define OPFORGE_WRITE_KERNEL(name, capacity)                                                    \
    extern "C" __global__ void name(const __grid_constant__ Parcel<capacity> parcel) {          \
        if (thread_index() < parcel.count) parcel.destination[thread_index()] = parcel.words[thread_index()]; \
    }

OPFORGE_WRITE_KERNEL(write_small, 500)
OPFORGE_WRITE_KERNEL(write_large, 4090)

#include "../common/kernels.h"
