// opforge::exp, log and tanh, for users' kernels. Each is within 2 units in the last place.
#pragma once

namespace opforge {
namespace implementation {
#ifdef __CUDACC__
#define OPFORGE_ELEMENTARY(name)                                                           \
    template <class = void> static inline float name(float value) { return ::name##f(value); } \
    template <class = void> static inline double name(double value) { return ::name(value); }
#else
#include "../cpu/elementary.h"
#define OPFORGE_ELEMENTARY(name)                                                                            \
    template <class = void> OPFORGE_ALWAYS_INLINE float name(float value) { return implementation::Elementary<float>::name(value); } \
    template <class = void> OPFORGE_ALWAYS_INLINE double name(double value) { return implementation::Elementary<double>::name(value); }
#endif
}  // namespace implementation

// An argument's namespace is searched without its using-directives. So a plain exp() of an opforge::bfloat16 still
// means the standard function, and is not ambiguous. These are templates so that it also wins under `using namespace opforge`.
namespace functions {
#define OPFORGE_ALSO_OF_INTEGERS(name) \
    OPFORGE_ELEMENTARY(name)           \
    template <class Integer, class = decltype(Integer() % 2)> double name(Integer value) { return name(double(value)); }
OPFORGE_ALSO_OF_INTEGERS(exp)
OPFORGE_ALSO_OF_INTEGERS(log)
OPFORGE_ALSO_OF_INTEGERS(tanh)
}  // namespace functions
using namespace functions;
}  // namespace opforge
