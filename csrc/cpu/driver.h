// The CPU driver: walks the chunks of many tensors in one parallel region.
#pragma once

namespace opforge {
#include "dense.h"
#include "row_blocks.h"
OPFORGE_INLINE_TO_HERE

// The caller passes torch_parallel_for, of torch's stable C interface. So the driver shares torch's threads on every
// system, and needs no OpenMP from the compiler.
typedef int (*ParallelRegion)(i64 begin, i64 end, i64 grain, void (*body)(i64, i64, void*), void* argument);
typedef void (*Task)(const Job&, i64);

struct Queue {
    const Job* job;
    Task task;
    i64 chunks_per_turn;
    alignas(64) i64 next;
};

// Each thread gets one index of torch's range, and ignores it: the queue hands out the work.
static void drain(i64, i64, void* argument) {
    Queue& queue = *static_cast<Queue*>(argument);
    const i64 count = queue.job->chunk_count, turn = queue.chunks_per_turn;
    for (i64 begin; (begin = __atomic_fetch_add(&queue.next, turn, __ATOMIC_RELAXED)) < count;) {
        for (i64 chunk = begin; chunk < begin + turn && chunk < count; ++chunk) queue.task(*queue.job, chunk);
    }
}

// Each chunk has its own partial sums, so results do not depend on which thread takes it.
__attribute__((noinline)) static void each_chunk(const Job& job, Task task, ParallelRegion parallel, int threads) {
    // Long turns keep the streams sequential; many turns even out threads that are held up.
    const i64 turn = job.chunk_count / (threads * 16);
    Queue queue = {&job, task, turn < 1 ? 1 : (turn > 64 ? 64 : turn), 0};
    if (!parallel || threads <= 1 || parallel(0, threads, 1, drain, &queue) != 0) drain(0, 1, &queue);
}

static inline void each_tensor(const Job& job, Task task, ParallelRegion, int) {
    for (i64 tensor = 0; tensor < job.tensor_count; ++tensor) task(job, tensor);
}

static void reduce_tensor(const Job& job, i64 tensor) {
    for (int term = 0; term < SUM_WIDTH; ++term) {
        const bool is_maximum = has(maxima_in(int(job.pass)), 1 << term);
        double sum = before_any_term<double>(is_maximum);
        for (i64 chunk = job.tensors[tensor].first_chunk; chunk < end_chunk_of(job, tensor); ++chunk) {
            sum = with_term(sum, job.partials[SUM_WIDTH * chunk + term], is_maximum);
        }
        sums_of(job, job.pass, tensor)[term] = sum;
    }
}
}  // namespace opforge

#define OPFORGE_KERNEL(name, walk, ...)                                                             \
    extern "C" void name(const opforge::Job* job, opforge::ParallelRegion parallel, int threads) { \
        opforge::walk(*job, opforge::__VA_ARGS__, parallel, threads);                               \
    }
#define OPFORGE_TENSOR_KERNEL(name, F, ...) OPFORGE_KERNEL(name, each_tensor, __VA_ARGS__)
#define OPFORGE_CHUNK_KERNEL(name, F, ...) OPFORGE_KERNEL(name, each_chunk, __VA_ARGS__)

OPFORGE_KERNEL(find_owners, each_chunk, find_owner)
OPFORGE_KERNEL(reduce, each_tensor, reduce_tensor)

extern "C" void clip(const opforge::Clipping* clipping, opforge::ParallelRegion, int) {
    double sum = 0;
    for (i64 at = 0; at < clipping->count; ++at) sum += clipping->measures[at * clipping->stride];
    opforge::apply_limit(*clipping, square_root(sum));
}
