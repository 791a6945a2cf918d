// Calls a user's kernel from Python, many times faster than ctypes and the checks in Python would.
//
// The shim refuses no argument by itself, so each message exists once, and the checks work without a compiler. It
// digests all that the checks in op_builder/kernels/arguments.py depend on into a key. Under a key that has passed
// them, Python has left a plan for the call. Only the checks of sizes and strides, which would make too many keys, are
// repeated here. Every other call goes to Python.
//
// The shim includes no header of Python or torch and links nothing. It knows their objects only through the functions
// that it is given, so one binary serves every version of both.
#include "../kernels/numbers.h"
using namespace opforge::conversions;  // numbers.h has put the names of types.h there.
#include "dlpack.h"

// The functions and objects of Python and torch, in the order in which op_builder/kernels/shim.py lists them.
struct Python {
    Object (*call)(Object callable, const Object* arguments, u64 count, Object keywords);
    Object (*attribute)(Object, Object name);
    Object (*new_reference_to_type)(Object);
    Object (*tuple_item)(Object, i64);
    Object (*list_item)(Object, i64);
    Object (*dict_item)(Object, Object key);
    i64 (*size)(Object);
    char* (*bytes_of)(Object);
    int (*compare_text)(Object, const char*);
    double (*as_real)(Object);
    i64 (*as_signed)(Object);
    u64 (*as_unsigned)(Object);
    Object (*from_real)(double);
    Object (*from_signed)(i64);
    Object (*from_unsigned)(u64);
    Object (*from_bool)(long);
    Object (*new_list)(i64);
    int (*append)(Object list, Object item);
    void (*hold)(Object);
    void (*release)(Object);
    Object (*error)();
    void (*clear_error)();
    void* (*unlock)();
    void (*lock)(void*);
    int (*view_tensor)(Object, DLTensor* view);
    int (*current_stream)(u32 device_type, u32 device_id, void** stream);
    Object none, yes, int_type, tuple_type, list_type, tensor_type, parameter_type;
    Object requires_grad, is_grad_enabled, increment_versions;
    Object is_neg, is_conj, storage_offset, untyped_storage, storage_bytes;
    Object has_function_mode, without_modes, enter_without_modes, exit_without_modes;
};

// `category` is one of the letters of kernels/prototypes.h. For a pointer it is 'p' or 'c'. For an opforge::Tensor it is
// 't' or 'k', and `size` is the rank.
struct Type { char category; unsigned char size; };

enum { MOST_ARGUMENTS = 64, MOST_WORDS = 224, DLPACK_CUDA = 2, DLPACK_COMPLEX = 5 };

// A plan says how to repeat a checked call. The bytes that Python leaves end after the last parameter.
struct Plan {
    void (*function)();
    // The CPU uses this field, and CUDA the next four.
    void (*trampoline)(void (*)(), void* const* arguments, void* result);
    int (*launch)(void (*)(), u32, u32, u32, u32, u32, u32, u32 shared_bytes, void* stream, void** arguments, void**);
    int (*current_context)(void**);
    void* context;
    u64 most_shared_bytes;
    Type result, parameters[MOST_ARGUMENTS];
};

// The host is little-endian, so a narrower number is the start of a wider one.
union Value { u64 whole; double real; float single; opforge::bfloat16 bfloat; opforge::float16 half; };

// A tensor's geometry. `first_word` is where Call::words holds it as an opforge::Tensor, or NO_ROOM.
struct Shape { unsigned char rank, first_word; bool is_contiguous; };
enum { NO_ROOM = 255 };

// A frame stays below a page, since a larger one needs a library function on Windows.
struct Call {
    u64 key;
    u32 device;
    int word_count;
    Value values[MOST_ARGUMENTS];
    Shape shapes[MOST_ARGUMENTS];
    i64 words[MOST_WORDS];
};

struct Launch { u32 grid[3], block[3], shared_bytes; };

static const Python* python;

// The result stays valid because the object keeps its type alive.
static inline Object type_of(Object object) {
    const Object type = python->new_reference_to_type(object);
    python->release(type);
    return type;
}

static inline bool is_true(Object owned) {
    python->release(owned);
    return owned == python->yes;
}

// Whatever went wrong will go wrong again in Python, which says why.
static inline bool has_failed() { return python->error() && (python->clear_error(), true); }

// Calls a method that returns a count or a bool. The result is negative if the method raises.
static inline i64 ask(Object method, Object self) {
    const Object answer = self ? python->call(method, &self, 1, nullptr) : nullptr;
    const i64 number = answer ? python->as_signed(answer) : -1;
    python->release(answer);
    return number;
}

// Returns where the words of an opforge::Tensor of this rank may go (kernels/tensor.h), or NO_ROOM.
static inline unsigned char reserve_words(Call& call, int rank) {
    const int first = call.word_count, count = 1 + 2 * (rank ? rank : 1);
    return first + count > MOST_WORDS ? +NO_ROOM : (call.word_count += count, first);
}

// Copies the tensor's geometry. Returns the number of elements from its first to its last, with the gaps between them.
static i64 note_shape(const DLTensor& view, u64 address, Call& call, Shape& shape) {
    shape = {static_cast<unsigned char>(view.ndim), reserve_words(call, view.ndim), true};
    i64 elements = 1, span = 1, *words = shape.first_word == NO_ROOM ? nullptr : call.words + shape.first_word;
    if (words) words[0] = address;
    for (int dim = view.ndim - 1; dim >= 0; elements *= view.shape[dim--]) {
        shape.is_contiguous &= view.shape[dim] == 1 || view.strides[dim] == elements;
        span += (view.shape[dim] - 1) * view.strides[dim];
        if (words) words[1 + dim] = view.shape[dim], words[1 + view.ndim + dim] = view.strides[dim];
    }
    shape.is_contiguous |= elements == 0;
    return elements ? span : 0;
}

// Whether the tensor's storage holds all of its values as they are. DLPack tells nothing of the storage or of lazy
// negation and conjugation, so torch is asked. That lets other threads run, which could free the view's shape.
static bool is_plain_memory(Object tensor, const DLTensor& view, i64 span) {
    if (ask(python->is_neg, tensor) || (view.type_code == DLPACK_COMPLEX && ask(python->is_conj, tensor))) return false;
    if (span == 0) return true;
    const i64 element_bytes = view.bits * view.lanes / 8, start = ask(python->storage_offset, tensor) * element_bytes;
    if (!element_bytes || start < 0 || u64(view.data) + view.byte_offset <= u64(start)) return false;
    const Object storage = python->call(python->untyped_storage, &tensor, 1, nullptr);
    const i64 held = ask(python->storage_bytes, storage);
    python->release(storage);
    return start + span * element_bytes <= held;
}

// This function repeats may_overlap_itself of op_builder/kernels/tensors.py.
static bool may_overlap_itself(const i64* sizes, const i64* strides, int rank) {
    for (int dim = 0; dim < rank; ++dim) {
        i64 reach = 0;
        for (int other = 0; other < rank; ++other) {
            if (other != dim && strides[other] <= strides[dim]) reach += (sizes[other] - 1) * strides[other];
        }
        if (sizes[dim] > 1 && strides[dim] <= reach) return true;
    }
    return false;
}

// Returns the opforge::Tensor for an argument, or null if the argument does not fit the parameter.
static void* as_tensor(Call& call, i64 at, bool is_none, Type type) {
    const Shape shape = is_none ? Shape{type.size, reserve_words(call, type.size), true} : call.shapes[at];
    if (shape.rank != type.size || shape.first_word == NO_ROOM) return nullptr;
    i64* words = call.words + shape.first_word;
    // The access is volatile so that the loop does not become a call of memset, which is not linked.
    for (int word = 0; is_none && word < 1 + 2 * shape.rank; ++word) static_cast<volatile i64*>(words)[word] = 0;
    const bool is_refused = type.category == 't' && !shape.is_contiguous && may_overlap_itself(words + 1, words + 1 + shape.rank, shape.rank);
    return is_refused ? nullptr : words;
}

static bool find_key(const Object* arguments, i64 count, Call& call) {
    const bool records = is_true(python->call(python->is_grad_enabled, nullptr, 0, nullptr));
    bool loses_gradient = false;
    call.key = count;
    call.word_count = 0;
    for (i64 at = 0; at < count; ++at) {
        const Object argument = arguments[at], type = type_of(argument);
        call.key = absorb(call.key, u64(type));
        call.values[at].whole = 0;
        if (type != python->tensor_type && type != python->parameter_type) continue;
        DLTensor view;
        if (python->view_tensor(argument, &view) != 0 || view.ndim > 64) return false;
        call.values[at].whole = view.data ? u64(view.data) + view.byte_offset : 0;
        if (!is_plain_memory(argument, view, note_shape(view, call.values[at].whole, call, call.shapes[at]))) return false;
        call.key = absorb(call.key, u64(view.device_id) << 32 | view.device_type << 24 | view.lanes << 16 | view.type_code << 8 | view.bits);
        call.device = view.device_id;
        if (records && !loses_gradient) loses_gradient = is_true(python->attribute(argument, python->requires_grad));
        if (python->error()) return false;
    }
    call.key = absorb(call.key, loses_gradient);
    return true;
}

// Finds the key and the tensors' addresses. It returns false if the call has no key, and a Python error may then be
// set.
static bool look_at(const Object* arguments, i64 count, Call& call) {
    if (count > MOST_ARGUMENTS) return false;
    // A mode, such as that of torch.set_default_device, would be called in Python for each question to a tensor.
    Object context = nullptr;
    if (is_true(python->call(python->has_function_mode, nullptr, 0, nullptr))) {
        if (!(context = python->call(python->without_modes, nullptr, 0, nullptr))) return false;
        python->release(python->call(python->enter_without_modes, &context, 1, nullptr));
    }
    const bool is_found = find_key(arguments, count, call);
    if (!is_found) python->clear_error();
    if (context) {
        const Object no_exception[] = {context, python->none, python->none, python->none};
        python->release(python->call(python->exit_without_modes, no_exception, 4, nullptr));
        python->release(context);
    }
    return is_found;
}

static inline i64 sign_extended(u64 whole, int size) { return i64(whole << (64 - 8 * size)) >> (64 - 8 * size); }

static bool read_number(Object number, Type type, Value& value) {
    if (type.category == 'i') {
        value.whole = python->as_signed(number);
        return !has_failed() && sign_extended(value.whole, type.size) == i64(value.whole);
    }
    if (type.category == 'u' || type.category == 'b') {
        value.whole = python->as_unsigned(number);
        return !has_failed() && value.whole <= (type.category == 'b' ? 1 : ~u64(0) >> (64 - 8 * type.size));
    }
    const double real = python->as_real(number);
    if (type.category == 'g') value.bfloat = float(real);
    else if (type.size == 2) value.half = float(real);
    else if (type.size == 4) value.single = float(real);
    else value.real = real;
    return !has_failed();
}

static Object as_object(Type type, Value value) {
    switch (type.category) {
        case 'v': return python->hold(python->none), python->none;
        case 'b': return python->from_bool(long(value.whole));
        case 'i': return python->from_signed(sign_extended(value.whole, type.size));
        case 'u': return python->from_unsigned(value.whole);
        case 'g': return python->from_real(value.bfloat);
        default: return python->from_real(type.size == 8 ? value.real : type.size == 4 ? value.single : float(value.half));
    }
}

static bool read_size(Object number, u32 least, u32& size) {
    if (type_of(number) != python->int_type) return false;
    const i64 whole = python->as_signed(number);
    size = u32(whole);
    return !has_failed() && whole >= least && whole < 0x7fffffff;
}

static bool read_sizes(Object given, u32* sizes) {
    const bool is_tuple = type_of(given) == python->tuple_type;
    sizes[1] = sizes[2] = 1;
    if (!is_tuple && type_of(given) != python->list_type) return read_size(given, 1, sizes[0]);
    const i64 count = python->size(given);
    for (i64 at = 0; at < count && count <= 3; ++at) {
        if (!read_size((is_tuple ? python->tuple_item : python->list_item)(given, at), 1, sizes[at])) return false;
    }
    return count >= 1 && count <= 3;
}

static bool read_launch(const Object* values, Object keywords, Launch& launch) {
    launch = Launch();
    for (i64 at = 0, count = keywords ? python->size(keywords) : 0; at < count; ++at) {
        const Object name = python->tuple_item(keywords, at);
        const bool is_read = !python->compare_text(name, "grid")    ? read_sizes(values[at], launch.grid)
                             : !python->compare_text(name, "block") ? read_sizes(values[at], launch.block)
                             : !python->compare_text(name, "shared_bytes") && read_size(values[at], 0, launch.shared_bytes);
        if (!is_read) return false;
    }
    return launch.grid[0] && launch.block[0];
}

static bool mark_written(const Plan& plan, const Object* arguments, i64 count) {
    Object written = nullptr;
    for (i64 at = 0; at < count; ++at) {
        const char category = plan.parameters[at].category;
        if ((category != 'p' && category != 't') || arguments[at] == python->none) continue;
        if (!written && !(written = python->new_list(0))) return false;
        if (python->append(written, arguments[at]) != 0) break;
    }
    if (written && !python->error()) python->release(python->call(python->increment_versions, &written, 1, nullptr));
    python->release(written);
    return !python->error();
}

// Makes the call by its plan. It returns null if the plan does not serve this call after all, or with a Python error
// set.
static Object follow(const Plan& plan, Call& call, const Object* arguments, i64 count, Object keywords) {
    void* pointers[MOST_ARGUMENTS];
    for (i64 at = 0; at < count; ++at) {
        const Type type = plan.parameters[at];
        const bool is_none = arguments[at] == python->none;
        pointers[at] = &call.values[at];
        if (type.category == 'p' || type.category == 'c') {
            if (!is_none && !call.shapes[at].is_contiguous) return nullptr;
        } else if (type.category == 't' || type.category == 'k') {
            if (!(pointers[at] = as_tensor(call, at, is_none, type))) return nullptr;
        } else if (!read_number(arguments[at], type, call.values[at])) {
            return nullptr;
        }
    }
    Launch launch = {};
    void *context = nullptr, *stream = nullptr;
    if (plan.launch) {
        if (!read_launch(arguments + count, keywords, launch) || launch.shared_bytes > plan.most_shared_bytes) return nullptr;
        if (plan.current_context(&context) != 0 || context != plan.context) return nullptr;
        if (python->current_stream(DLPACK_CUDA, call.device, &stream) != 0) return nullptr;
    } else if (keywords && python->size(keywords)) {
        return nullptr;
    }
    if (!mark_written(plan, arguments, count)) return nullptr;

    Value result = {0};
    int refusal = 0;
    void* thread = python->unlock();
    if (plan.launch) {
        const u32 *grid = launch.grid, *block = launch.block;
        refusal = plan.launch(plan.function, grid[0], grid[1], grid[2], block[0], block[1], block[2], launch.shared_bytes,
                              stream, pointers, nullptr);
    } else {
        plan.trampoline(plan.function, pointers, &result);
    }
    python->lock(thread);
    return refusal ? nullptr : as_object(plan.result, result);
}

extern "C" void set_up(const Python* given) { python = given; }

// key_of and call_kernel are Python functions, in the convention METH_FASTCALL | METH_KEYWORDS.

extern "C" Object key_of(Object, const Object* arguments, i64 count, Object) {
    Call call;
    if (look_at(arguments, count, call)) return python->from_unsigned(call.key);
    return python->error() ? nullptr : (python->hold(python->none), python->none);
}

// `self` is a tuple: the plans, as bytes by their keys, and the Python function that serves any call.
extern "C" Object call_kernel(Object self, const Object* arguments, i64 count, Object keywords) {
    Call call;
    if (look_at(arguments, count, call)) {
        const Object key = python->from_unsigned(call.key);
        const Object plan = key ? python->dict_item(python->tuple_item(self, 0), key) : nullptr;
        python->release(key);
        if (plan) {
            python->hold(plan);  // Another thread may replace the plan while the kernel runs.
            const Object result = follow(*reinterpret_cast<const Plan*>(python->bytes_of(plan)), call, arguments, count, keywords);
            python->release(plan);
            if (result) return result;
        }
    }
    return python->error() ? nullptr : python->call(python->tuple_item(self, 1), arguments, count, keywords);
}
