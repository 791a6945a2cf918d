// Narrow headers compile several times faster than torch/extension.h.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "squared_relu.h"

static at::Tensor squared_relu(const at::Tensor& input) {
    at::Tensor x = input.contiguous(), y = at::empty_like(x);
    const float* from = x.const_data_ptr<float>();  // raises for any other dtype
    float* to = y.mutable_data_ptr<float>();
    for (int64_t i = 0, count = x.numel(); i < count; ++i) to[i] = squared_relu_of(from[i]);
    return y;
}

TORCH_LIBRARY(example_ops, m) { m.def("squared_relu(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(example_ops, CPU, m) { m.impl("squared_relu", squared_relu); }
