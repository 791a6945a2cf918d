// Runs a dispatch on one OS thread. Each thread of a group is a fibre that runs until it meets a barrier.
// The shader is compiled with a hook on each load and store, so that a stray access is an error, not a crash.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

typedef void (*Entry)(void** buffers, const unsigned* positions);
struct Region {
    uintptr_t begin, size, writable;
};

enum { MOST_THREADS = 1024, STACK = 1 << 16 };

// swapcontext makes a system call at each switch, so it only starts the fibres.
struct Fibre {
    jmp_buf start, resume;
    unsigned positions[4];
    bool waiting;
};

static Fibre fibres[MOST_THREADS], *current;
static unsigned fibre_count;
static char* stacks;
static jmp_buf scheduler;
static Entry entry;
static void** buffers;
static const Region *regions, *regions_end;
static const char* fault;

static void fibre_main() {
    if (_setjmp(current->start)) {
        entry(buffers, current->positions);
        current->waiting = false;
    }
    _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void make_fibre(unsigned index) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + uintptr_t(index) * STACK, 0, STACK};
    makecontext(&context, fibre_main, 0);
    current = fibres + index;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) static void enter(Fibre* fibre, bool fresh) {
    current = fibre;
    if (!_setjmp(scheduler)) _longjmp(fresh ? fibre->start : fibre->resume, 1);
}

extern "C" void stand_in_barrier() {
    current->waiting = true;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

static void run_group(unsigned size, bool backwards) {
    for (bool fresh = true;; fresh = false) {
        unsigned waiting = 0;
        for (unsigned turn = 0; turn < size; ++turn) {
            Fibre* fibre = fibres + (backwards ? size - 1 - turn : turn);
            enter(fibre, fresh);
            if (fault) return;
            waiting += fibre->waiting;
        }
        if (waiting != 0 && waiting != size) fault = "only some threads of a group reached a barrier";
        if (waiting != size) return;
    }
}

// Returns what went wrong, or null. A kernel without races gives the same result forwards and backwards.
extern "C" const char* stand_in_dispatch(Entry kernel, void** bound, const Region* allowed, unsigned allowed_count,
                                         unsigned threads, unsigned group_size, bool backwards) {
    if (!stacks) {
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        stacks = static_cast<char*>(mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, flags, -1, 0));
    }
    while (fibre_count < group_size) make_fibre(fibre_count++);
    entry = kernel, buffers = bound, regions = allowed, regions_end = allowed + allowed_count, fault = nullptr;
    const unsigned groups = (uint64_t(threads) + group_size - 1) / group_size;
    for (unsigned turn = 0; turn < groups && !fault; ++turn) {
        const unsigned group = backwards ? groups - 1 - turn : turn, first = group * group_size;
        const unsigned size = threads - first < group_size ? threads - first : group_size;
        for (unsigned lane = 0; lane < size; ++lane) {
            unsigned* positions = fibres[lane].positions;
            positions[0] = first + lane, positions[1] = lane, positions[2] = group, positions[3] = size;
        }
        run_group(size, backwards);
    }
    return fault;
}

static inline void touch(uintptr_t address, uintptr_t size, bool writes) {
    if (address - uintptr_t(stacks) < MOST_THREADS * STACK) return;
    for (const Region* region = regions; region != regions_end; ++region) {
        const uintptr_t offset = address - region->begin;
        if (offset < region->size && offset + size <= region->size && (region->writable || !writes)) return;
    }
    fault = writes ? "a store outside the writable buffers" : "a load outside the buffers";
    _longjmp(scheduler, 1);
}

#define HOOKS(size)                                                                                 \
    extern "C" void __sanitizer_cov_load##size(uintptr_t address) { touch(address, size, false); } \
    extern "C" void __sanitizer_cov_store##size(uintptr_t address) { touch(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

// half, from its definition: 10 bits of fraction, exponents from -14 to 15, ties to even.
extern "C" uint16_t stand_in_narrow(float value) {
    const unsigned sign = signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (isnan(value)) return sign | 0x7e00;
    if (magnitude >= 65520) return sign | 0x7c00;
    const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
    return sign | (((exponent + 14) << 10) + lrintf(ldexpf(magnitude, 10 - exponent)));
}

extern "C" float stand_in_widen(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float finite = exponent == 0 ? ldexpf(fraction, -24) : ldexpf(1024 + fraction, exponent - 25);
    const float magnitude = exponent < 31 ? finite : (fraction ? NAN : INFINITY);
    return bits & 0x8000 ? -magnitude : magnitude;
}
