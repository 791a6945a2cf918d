// opforge::Tensor, a parameter that takes a tensor with its sizes and strides. Its members are filled in, in this
// order, by op_builder/kernels/tensors.py and by csrc/host/call_shim.cpp.
#pragma once

namespace opforge {
#ifdef OPFORGE_INDICES_ARE_CHECKED
// A call's first stray index is noted here, and Python raises once the kernel has ended. Nothing is thrown and nothing
// traps, since the first would not leave torch's threads and the second would kill a CUDA context.
struct StrayIndex {
    // A stray access goes to one of these in place of the tensor. No dtype has more than 16 bytes.
    alignas(16) long long zeros[2], discarded[2];
    long long argument, dimension, index, is_claimed;

    void note(long long of_argument, long long in_dimension, long long stray_index) {
#ifdef __CUDACC__
        if (atomicExch(reinterpret_cast<unsigned long long*>(&is_claimed), 1ull)) return;
#else
        if (__atomic_exchange_n(&is_claimed, 1, __ATOMIC_RELAXED)) return;
#endif
        argument = of_argument, dimension = in_dimension, index = stray_index;
    }
    template <class Element> Element& in_place_of(Element*) { return *reinterpret_cast<Element*>(discarded); }
    template <class Element> const Element& in_place_of(const Element*) { return *reinterpret_cast<Element*>(zeros); }
};
#endif

template <class Element, int Rank> class Tensor {
    static_assert(Rank >= 0 && Rank <= 64, "a tensor has 0 to 64 dimensions");

public:
    // The address of the first element. It is null for None, whose sizes are all 0.
    Element* data() const { return start; }
    // A negative dimension counts from the last, as in torch.
    long long size(int dimension) const { return has(dimension) ? sizes[(dimension + Rank) % (Rank ? Rank : 1)] : 0; }
    // Strides count elements, as torch's do.
    long long stride(int dimension) const { return has(dimension) ? strides[(dimension + Rank) % (Rank ? Rank : 1)] : 0; }

    template <class... Indices> __attribute__((always_inline)) Element& operator()(Indices... indices) const {
        static_assert(sizeof...(Indices) == Rank, "an opforge::Tensor takes one index for each of its dimensions");
#ifdef OPFORGE_INDICES_ARE_CHECKED
        if (!holds<0>(indices...)) return stray->in_place_of(start);
#endif
        return start[offset_of<0>(indices...)];
    }

private:
    Element* start;
    long long sizes[Rank ? Rank : 1], strides[Rank ? Rank : 1];

    // These functions recurse, since a loop over the dimensions could outlast the compiler's search for unit strides.
    template <int Dimension> long long offset_of() const { return 0; }
    template <int Dimension, class... Others> long long offset_of(long long index, Others... others) const {
        return index * strides[Dimension] + offset_of<Dimension + 1>(others...);
    }

#ifdef OPFORGE_INDICES_ARE_CHECKED
    StrayIndex* stray;
    long long argument;

    bool noted(long long dimension, long long index) const { return stray->note(argument, dimension, index), false; }
    bool has(int dimension) const { return (dimension >= -Rank && dimension < Rank) || noted(dimension, 0); }
    template <int Dimension> bool holds() const { return start || noted(0, 0); }
    template <int Dimension, class... Others> bool holds(long long index, Others... others) const {
        return index >= 0 && index < sizes[Dimension] ? holds<Dimension + 1>(others...) : noted(Dimension, index);
    }
#else
    bool has(int) const { return true; }
#endif
};
}  // namespace opforge

// 't' is a Tensor that is written and 'k' one that is kept. The upper digits of the byte count hold the rank.
namespace opforge_prototypes {
template <char Letter, class Element, int Rank>
using Strided = Coded<Letter, Classified<Element>::category, Rank << 8 | (sizeof(Element) > 255 ? 255 : sizeof(Element))>;
template <class Element, int Rank> struct Passed<opforge::Tensor<Element, Rank>> : Strided<'t', Element, Rank> {};
template <class Element, int Rank> struct Passed<opforge::Tensor<const Element, Rank>> : Strided<'k', Element, Rank> {};
// A pointer to a Tensor would be given the elements' address, so it is refused as a reference is.
template <class Element, int Rank> struct Passed<opforge::Tensor<Element, Rank>*> : Coded<'r', 'o', 0> {};
template <class Element, int Rank> struct Passed<const opforge::Tensor<Element, Rank>*> : Coded<'r', 'o', 0> {};
#ifndef __CUDACC__
template <class Element, int Rank> struct Plain<opforge::Tensor<Element, Rank>, 'o'> {
    typedef opforge::Tensor<Element, Rank> type;
};
#endif
}  // namespace opforge_prototypes
