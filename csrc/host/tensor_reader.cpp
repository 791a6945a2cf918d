// Reads the address and layout of many tensors through DLPack's exchange API, several times faster than
// Python can. It needs no header and links nothing: the caller passes the functions that it uses.
// ops/runtime/describe.py does the same in Python.
#include "../common/types.h"

struct DLTensor {
    void* data;
    u32 device_type, device_id;
    int ndim;
    u32 dtype;
    const i64* shape;
    const i64* strides;
    u64 byte_offset;
};

struct Host {
    void* (*list_item)(void* list, i64 index);
    int (*view_tensor)(void* object, DLTensor* view);
    void* none;
    void* tensor_type;
    void* parameter_type;
    void* (*type_of)(void* object);
    void (*release)(void* object);
    int (*is_subtype)(void* type, void* base);
};

// Each round is a bijection of the word, so layouts that differ in one word never collide.
static inline u64 absorb(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ul;
    return hash ^ (hash >> 29);
}

// Returns 0, or -1 if an item is no tensor or, with a Python error set, has no plain memory.
extern "C" int describe(const Host* host, void* list, i64 count, u64 no_memory, u64* addresses, u64* layouts) {
    for (i64 index = 0; index < count; ++index) {
        void* item = host->list_item(list, index);
        if (!item) return -1;
        if (item == host->none) {
            addresses[index] = layouts[index] = 0;
            continue;
        }
        void* type = host->type_of(item);
        bool is_tensor = type == host->tensor_type || type == host->parameter_type ||
                         host->is_subtype(type, host->tensor_type);
        host->release(type);
        DLTensor view;
        if (!is_tensor || host->view_tensor(item, &view) != 0) return -1;

        u64 address = u64(view.data) + view.byte_offset;
        u64 hash = absorb(u64(view.device_type) << 32 | view.device_id, u64(view.ndim) << 33 | u64(!view.data) << 32);
        hash = absorb(hash, view.dtype);
        for (int dim = 0; dim < view.ndim; ++dim) hash = absorb(absorb(hash, view.shape[dim]), view.strides[dim]);
        addresses[index] = view.data ? address : no_memory;
        layouts[index] = hash | 1;
    }
    return 0;
}
