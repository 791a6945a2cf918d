// Reads the address and layout of many tensors through DLPack's exchange API, several times faster than
// Python can. It needs no header and links nothing: the caller passes the functions that it uses.
// ops/runtime/describe.py does the same in Python.
#include "../common/types.h"

struct DLTensor {
    void* data;
    u32 device_type, device_id;
    int ndim;
    unsigned char type_code, bits;
    u16 lanes;
    const i64* shape;
    const i64* strides;
    u64 byte_offset;
};

struct Host {
    void* (*list_item)(void* list, i64 index);
    void* (*dict_item)(void* dict, void* key);
    int (*view_tensor)(void* object, DLTensor* view);
    void* none;
    void* tensor_type;
    void* parameter_type;
    int (*is_subtype)(void* type, void* base);
    u64 no_memory;
    u64 type_word;  // of a Python object
    // What DLPack does not tell is read from torch's own records. These are the TensorPlaces of opforge/torch_private.py.
    u64 impl_word, storage_word, offset_word, keys_word, odd_keys, bytes_word;
};

enum { BATCH = 32, CACHE_LINE = 64, IMPL_LINES = 4, STORAGE_LINES = 2 };

// Each round is a bijection of the word, so layouts that differ in one word never collide.
static inline u64 absorb(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ul;
    return hash ^ (hash >> 29);
}

static inline bool is_tensor(const Host* host, void* item) {
    void* type = static_cast<void**>(item)[host->type_word];
    return type == host->tensor_type || type == host->parameter_type || host->is_subtype(type, host->tensor_type);
}

static inline void* word_of(void* object, u64 word) { return object ? static_cast<void**>(object)[word] : nullptr; }

static inline void prefetch(void* start, int lines) {
    for (int line = 0; line < lines; ++line) __builtin_prefetch(reinterpret_cast<void*>(u64(start) + line * CACHE_LINE));
}

// Lazy negation, a dispatch in Python and the like; and in the lowest bit, whether the storage is too small.
static inline u64 oddities_of(const Host* host, void* item, const DLTensor& view) {
    void* impl = word_of(item, host->impl_word);
    u64 last = u64(word_of(impl, host->offset_word));
    bool is_empty = false;
    for (int dim = 0; dim < view.ndim; ++dim) {
        last += (view.shape[dim] - 1) * view.strides[dim];
        is_empty |= view.shape[dim] == 0;
    }
    const u64 needed = (last + 1) * view.bits / 8, held = u64(word_of(word_of(impl, host->storage_word), host->bytes_word));
    return (u64(word_of(impl, host->keys_word)) & host->odd_keys) << 1 | (!is_empty && needed > held);
}

// By the time of a step, the tensors' records have left the cache. Following one link for a whole batch
// overlaps the misses.
static bool describe_batch(const Host* host, void** items, i64 count, u64* addresses, u64* layouts) {
    for (i64 at = 0; at < count; ++at) {
        if (items[at] == host->none) {
            items[at] = nullptr;
        } else if (!items[at] || !is_tensor(host, items[at])) {
            return false;
        } else {
            prefetch(word_of(items[at], host->impl_word), IMPL_LINES);
        }
    }
    for (i64 at = 0; at < count; ++at) {
        prefetch(word_of(word_of(items[at], host->impl_word), host->storage_word), STORAGE_LINES);
    }
    for (i64 at = 0; at < count; ++at) {
        if (!items[at]) continue;
        DLTensor view;
        if (host->view_tensor(items[at], &view) != 0) return false;
        u64 hash = absorb(u64(view.device_type) << 32 | view.device_id,
                          u64(view.ndim) << 33 | u64(!view.data) << 32 | view.type_code << 8 | view.bits);
        hash = absorb(hash, oddities_of(host, items[at], view));
        for (int dim = 0; dim < view.ndim; ++dim) hash = absorb(absorb(hash, view.shape[dim]), view.strides[dim]);
        addresses[at] = view.data ? u64(view.data) + view.byte_offset : host->no_memory;
        layouts[at] = hash | 1;
    }
    return true;
}

// Describes `tensors`, and then the entries of `dicts` under each of `keys` in turn, into zeroed arrays.
// Returns 0, or -1 if an item is missing, is no tensor or, with a Python error set, has no plain memory.
extern "C" int describe(const Host* host, void* tensors, void* dicts, void* keys, i64 count, i64 key_count,
                        u64* addresses, u64* layouts) {
    void* items[BATCH];
    for (i64 first = 0; first < count; first += BATCH) {
        const i64 size = count - first < BATCH ? count - first : i64(BATCH);
        for (i64 column = 0; column <= key_count; ++column) {
            void* key = column ? host->list_item(keys, column - 1) : nullptr;
            for (i64 at = 0; at < size; ++at) {
                void* item = host->list_item(column ? dicts : tensors, first + at);
                items[at] = item && column ? host->dict_item(item, key) : item;
                prefetch(items[at], 1);
            }
            const i64 offset = column * count + first;
            if (!describe_batch(host, items, size, addresses + offset, layouts + offset)) return -1;
        }
    }
    return 0;
}
