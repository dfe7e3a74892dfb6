#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(halve, module) {
  module.def("halve", [](const at::Tensor& x) { return x.div(2); });
}
