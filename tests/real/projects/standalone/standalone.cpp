#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <pybind11/pybind11.h>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("sum_of_squares", [](int count) { return at::arange(count).square().sum().item<int64_t>(); });
}
