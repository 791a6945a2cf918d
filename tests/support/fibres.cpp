// Runs a GPU kernel on one OS thread. Each thread of a group is a fibre that runs until it must wait for others.
// The kernel is compiled with a hook on each load and store, so that a stray access is an error, not a crash.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

typedef void (*Entry)(void** buffers, const unsigned* positions);
struct Region {
    uintptr_t begin, size, writable;
};

// A stack holds up to 32 KB of arguments. Its odd size keeps the fibres' frames out of each other's cache sets.
enum { MOST_THREADS = 1024, WARP = 32, STACK = (1 << 17) + 320 };
enum State { FRESH, READY, AT_BARRIER, IN_WARP, DONE };

// swapcontext makes a system call at each switch, so it only starts the fibres.
struct Fibre {
    jmp_buf start, resume;
    unsigned positions[4];
    State state;
    unsigned site;          // the source line at which it waits
    unsigned mask, source;  // the lanes of its warp that it waits for, and the one whose value it wants
    uint64_t given, taken;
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
        current->state = DONE;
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

__attribute__((noinline)) static void enter(Fibre* fibre) {
    current = fibre;
    if (!_setjmp(scheduler)) _longjmp(fibre->state == FRESH ? fibre->start : fibre->resume, 1);
}

[[noreturn]] static void fail(const char* reason) {
    fault = reason;
    _longjmp(scheduler, 1);
}

static uint64_t wait(State state, unsigned site, uint64_t value) {
    current->state = state, current->site = site, current->given = value;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
    return current->taken;
}

extern "C" unsigned stand_in_position(unsigned which) { return current->positions[which]; }

// Returns how many threads of the group voted.
extern "C" unsigned stand_in_vote(bool vote, unsigned site) { return wait(AT_BARRIER, site, vote); }

extern "C" void stand_in_barrier() { stand_in_vote(false, 0); }

// Waits for the lanes in `mask`, and returns the value that the lane `source` brought.
extern "C" uint64_t stand_in_exchange(unsigned mask, unsigned source, uint64_t value) {
    if (!(mask >> current->positions[1] % WARP & 1)) fail("a thread is missing from its own mask");
    current->mask = mask, current->source = source;
    return wait(IN_WARP, 0, value);
}

// Frees each set of lanes that has gathered in full. A lane outside the mask gives an undefined value: here, NaN.
static bool release_lanes(Fibre* warp, unsigned size) {
    bool released = false;
    for (unsigned first = 0; first < size; ++first) {
        if (warp[first].state != IN_WARP) continue;
        const unsigned mask = warp[first].mask;
        unsigned gathered = 0;
        for (unsigned lane = first; lane < size; ++lane) {
            gathered |= unsigned(warp[lane].state == IN_WARP && warp[lane].mask == mask) << lane;
        }
        if (gathered != mask) continue;
        for (unsigned lane = first; lane < size; ++lane) {
            if (!(mask >> lane & 1)) continue;
            warp[lane].taken = mask >> warp[lane].source & 1 ? warp[warp[lane].source].given : ~0ul;
            warp[lane].state = READY;
        }
        released = true;
    }
    return released;
}

// A warp runs as far ahead of the others as it may, so that a missing barrier shows.
static void run_warp(Fibre* warp, unsigned size, bool backwards) {
    do {
        for (unsigned turn = 0; turn < size && !fault; ++turn) {
            Fibre* fibre = warp + (backwards ? size - 1 - turn : turn);
            if (fibre->state == FRESH || fibre->state == READY) enter(fibre);
        }
    } while (!fault && release_lanes(warp, size));
    for (unsigned lane = 0; lane < size && !fault; ++lane) {
        if (warp[lane].state == IN_WARP) fault = "only some threads of a mask reached a shuffle or a warp's barrier";
    }
}

static void run_group(unsigned size, bool backwards) {
    const unsigned warps = (size + WARP - 1) / WARP;
    for (;;) {
        for (unsigned turn = 0; turn < warps && !fault; ++turn) {
            const unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
            run_warp(fibres + first, size - first < WARP ? size - first : WARP, backwards);
        }
        unsigned done = 0, together = 0, votes = 0;
        for (Fibre* fibre = fibres; fibre != fibres + size; ++fibre) {
            done += fibre->state == DONE;
            together += fibre->state == AT_BARRIER && fibre->site == fibres->site;
            votes += fibre->given;
        }
        if (!fault && done != size && together != size) fault = "only some threads of a group reached a barrier";
        if (fault || done == size) return;
        for (Fibre* fibre = fibres; fibre != fibres + size; ++fibre) fibre->state = READY, fibre->taken = votes;
    }
}

// Returns what went wrong, or null. A kernel without races gives the same result forwards and backwards.
// With no regions, every access is allowed.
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
            fibres[lane].state = FRESH;
        }
        run_group(size, backwards);
    }
    return fault;
}

static inline void touch(uintptr_t address, uintptr_t size, bool writes) {
    if (regions == regions_end || address - uintptr_t(stacks) < MOST_THREADS * STACK) return;
    for (const Region* region = regions; region != regions_end; ++region) {
        const uintptr_t offset = address - region->begin;
        if (offset < region->size && offset + size <= region->size && (region->writable || !writes)) return;
    }
    fail(writes ? "a store outside the writable buffers" : "a load outside the buffers");
}

#define HOOKS(size)                                                                                 \
    extern "C" void __sanitizer_cov_load##size(uintptr_t address) { touch(address, size, false); } \
    extern "C" void __sanitizer_cov_store##size(uintptr_t address) { touch(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

// The hook of -fsanitize=alignment.
extern "C" void __ubsan_handle_type_mismatch_minimal_abort() { fail("a misaligned access"); }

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
