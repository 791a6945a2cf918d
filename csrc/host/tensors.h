// How the host libraries look at a Python tensor. They need no header and link nothing: op_builder/tensor_reader.py
// passes the functions that they use.
#pragma once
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
    int (*dict_next)(void* dict, i64* place, void** key, void** value);
    void* (*attribute)(void* object, void* name);
    int (*append)(void* list, void* item);
    void (*release)(void* object);
    int (*view_tensor)(void* object, DLTensor* view);
    void* none;
    void* tensor_type;
    void* parameter_type;
    int (*is_subtype)(void* type, void* base);
    int (*current_stream)(u32 device_type, u32 device_id, void** stream);
    u64 no_memory;
    u64 type_word;  // of a Python object
    // What DLPack does not tell is read from torch's own records. These are the TensorPlaces of opforge/torch_private.py.
    u64 impl_word, storage_word, offset_word, keys_word, counter_word, odd_keys, data_word, bytes_word, version_half_word;
};

// Each round is a bijection of the word, so layouts that differ in one word never collide.
static constexpr u64 absorb(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 29);
}

static inline void* word_of(void* object, u64 word) { return object ? static_cast<void**>(object)[word] : nullptr; }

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
