// Reads the address and layout of many tensors through DLPack's exchange API, several times faster than
// Python can. ops/runtime/describe.py does the same in Python.
#include "tensors.h"

#define INLINED inline __attribute__((always_inline))

enum { AHEAD = 4, WORDS_IN_A_CACHE_LINE = 8 };

static inline bool is_tensor(const Host* host, void* item) {
    void* type = static_cast<void**>(item)[host->type_word];
    return type == host->tensor_type || type == host->parameter_type || host->is_subtype(type, host->tensor_type);
}

// A list's length and then its items follow its type, as Python's own macros assume. Every list here is the step's
// own, so none changes during a call.
static inline i64 length_of(const Host* host, void* list) { return i64(word_of(list, host->type_word + 1)); }
static inline void** items_of(const Host* host, void* list) { return static_cast<void**>(word_of(list, host->type_word + 2)); }

// It reads nothing, so any address will do.
template <int LINES = 1> static INLINED void prefetch(void* record, u64 first_word) {
    _Pragma("GCC unroll 4") for (int line = 0; line < LINES; ++line) {
        __builtin_prefetch(reinterpret_cast<void*>(u64(record) + 8 * (first_word + line * WORDS_IN_A_CACHE_LINE)));
    }
}

// Whether its sizes and strides lie within its TensorImpl. With many dimensions they do not.
static inline bool holds_its_sizes(const Host* host, void* item, const DLTensor& view) {
    const i64* impl = static_cast<i64*>(word_of(item, host->impl_word));
    const auto within = [&](const i64* first) { return u64(first) > u64(impl + host->storage_word) && u64(first + view.ndim) <= u64(impl + host->keys_word); };
    return !view.ndim || (within(view.shape) && within(view.strides));
}

static inline void describe_one(const Host* host, void* item, const DLTensor& view, u64& address, u64& layout) {
    u64 hash = absorb(u64(view.device_type) << 32 | view.device_id,
                      u64(view.ndim) << 33 | u64(!view.data) << 32 | view.type_code << 8 | view.bits);
    hash = absorb(hash, oddities_of(host, item, view));
    for (int dim = 0; dim < view.ndim; ++dim) hash = absorb(absorb(hash, view.shape[dim]), view.strides[dim]);
    address = view.data ? u64(view.data) + view.byte_offset : host->no_memory;
    layout = hash | 1;
}

// Unrelated numbers, one for each word of a TensorImpl and of a storage. tensor_places() looks no further than these.
static constexpr struct Keys {
    u64 of_impl[32] = {}, of_storage[32] = {};
    constexpr Keys() {
        for (u64 at = 0; at < 32; ++at) of_impl[at] = absorb(absorb(1, at), 0), of_storage[at] = absorb(absorb(99, at), 0);
    }
} KEYS;

// A digest of the raw words that DLPack's view is made from. Sizes are among them if holds_its_sizes().
// It is the NH hash of UMAC, which takes one product for two words, and where no product waits for another.
static INLINED u64 seal_of(const Host* host, void* item) {
    void* impl = word_of(item, host->impl_word);
    void* storage = word_of(impl, host->storage_word);
    if (!storage) return 0;
    unsigned __int128 total = 0;
    const auto add = [&](void* record, const u64* keys, u64 first, u64 last) __attribute__((always_inline)) {
        const u64* words = static_cast<u64*>(record);
        // From both ends, so that a word in the middle needs no case of its own.
        for (; first <= last; ++first, --last) total += (unsigned __int128)(words[first] + keys[first]) * (words[last] + keys[last]);
    };
    add(impl, KEYS.of_impl, host->storage_word, host->keys_word);
    add(storage, KEYS.of_storage, host->data_word, host->bytes_word + 1);  // its flags follow its size
    return u64(total) ^ absorb(0, u64(total >> 64));
}

// Calls visit(item, index) for `tensors`, and for the entries of `dicts` under each of `keys`, which are numbered in that
// order. It leaves out None. False if an item is missing or is no tensor, or if a visit returns false.
//
// By the time of a step, the tensors' records have left the cache. So each link, from the Python object to its
// TensorImpl and on to its storage, is fetched some tensors before it is needed.
template <class Visit> static INLINED bool each_tensor(const Host* host, void* tensors, void* dicts, void* keys, Visit visit) {
    const i64 count = length_of(host, tensors), key_count = length_of(host, keys), total = count * (1 + key_count);
    if (key_count && length_of(host, dicts) != count) return false;
    void **own = items_of(host, tensors), **states = items_of(host, dicts), **names = items_of(host, keys);
    enum { RING = 4 * AHEAD };
    void* waiting[RING] = {};
    i64 indices[RING] = {};
    for (i64 turn = 0, row = 0, column = 0; turn < total + 3 * AHEAD; ++turn) {
        const auto slot = [&](int links) { return u64(turn - links * AHEAD) % RING; };
        void* item = nullptr;
        if (turn < total) {
            item = column ? host->dict_item(states[row], names[column - 1]) : own[row];
            if (!item) return false;
            if (!column && key_count && row + AHEAD < count) prefetch(states[row + AHEAD], host->type_word);
            prefetch(item, host->impl_word);
            indices[slot(0)] = column * count + row;
            if (++column > key_count) column = 0, ++row;
        }
        waiting[slot(0)] = item == host->none ? nullptr : item;
        if ((item = waiting[slot(1)])) {
            if (!is_tensor(host, item)) return false;
            prefetch<4>(word_of(item, host->impl_word), host->storage_word);
        }
        if ((item = waiting[slot(2)])) prefetch<2>(word_of(word_of(item, host->impl_word), host->storage_word), host->data_word);
        if ((item = waiting[slot(3)]) && !visit(item, indices[slot(3)])) return false;
    }
    return true;
}

// Fills zeroed arrays, and writes what seal() would give, unless that could miss a change. Returns 0, or -1 if an
// item is missing, is no tensor or, with a Python error set, has no plain memory.
extern "C" int describe(const Host* host, void* tensors, void* dicts, void* keys, u64* addresses, u64* layouts, u64* seal) {
    u64 joined = 0;
    bool can_seal = seal;
    const bool is_done = each_tensor(host, tensors, dicts, keys, [&](void* item, i64 at) {
        DLTensor view;
        if (host->view_tensor(item, &view) != 0) return false;
        describe_one(host, item, view, addresses[at], layouts[at]);
        if ((can_seal = can_seal && holds_its_sizes(host, item, view))) joined = absorb(joined + at, seal_of(host, item));
        return true;
    });
    if (can_seal) *seal = joined | 1;
    return is_done ? 0 : -1;
}

// While this stays the same, so does what describe() would find, and it costs less than half as much. 0 if it fails.
extern "C" u64 seal(const Host* host, void* tensors, void* dicts, void* keys) {
    u64 joined = 0;
    const auto join = [&](void* item, i64 at) { return joined = absorb(joined + at, seal_of(host, item)), true; };
    return each_tensor(host, tensors, dicts, keys, join) ? joined | 1 : 0;
}

// Calls visit(index) for each of `tensors` until it returns false, with the record that a word of its TensorImpl points
// to in the cache.
template <class Visit> static INLINED bool each_with_record(const Host* host, void* tensors, u64 word, Visit visit) {
    const i64 count = length_of(host, tensors);
    void** items = items_of(host, tensors);
    const auto impl_at = [&](i64 at) { return at < count && is_tensor(host, items[at]) ? word_of(items[at], host->impl_word) : nullptr; };
    for (i64 at = 0; at < count; ++at) {
        if (at + 6 * AHEAD < count) prefetch(items[at + 6 * AHEAD], host->impl_word);
        prefetch(impl_at(at + 4 * AHEAD), word);
        prefetch<2>(word_of(impl_at(at + 2 * AHEAD), word), 0);
        if (!visit(at)) return false;
    }
    return true;
}

// Advances the version of each of `tensors` that has a gradient. All those must have been described, and so be tensors.
extern "C" void count_changes(const Host* host, void* tensors, void* grads) {
    each_with_record(host, tensors, host->counter_word, [&](i64 at) {
        if (items_of(host, grads)[at] == host->none) return true;
        // A tensor that was made in inference mode has no counter.
        void* counter = word_of(word_of(items_of(host, tensors)[at], host->impl_word), host->counter_word);
        if (counter) __atomic_fetch_add(static_cast<u32*>(counter) + host->version_half_word, 1, __ATOMIC_RELAXED);
        return true;
    });
}

// Appends each tensor's attribute `name` to `found`. It stops at a Python error.
extern "C" void find_grads(const Host* host, void* tensors, void* name, void* found) {
    // Autograd's record, which holds the gradient, follows the storage. If it moves, the prefetch is merely wasted.
    each_with_record(host, tensors, host->storage_word + 1, [&](i64 at) {
        void* grad = host->attribute(items_of(host, tensors)[at], name);
        const bool is_kept = grad && host->append(found, grad) == 0;
        if (grad) host->release(grad);
        return is_kept;
    });
}

// Appends the values of `dict` to `found`, for as long as its keys are the very objects in `keys`.
extern "C" void find_in_order(const Host* host, void* dict, void* keys, void* found) {
    void *key, *value;
    i64 place = 0;
    for (i64 at = 0; at < length_of(host, keys) && host->dict_next(dict, &place, &key, &value); ++at) {
        if (key != items_of(host, keys)[at] || host->append(found, value) != 0) return;
    }
}
