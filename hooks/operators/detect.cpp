// Usage: detect model.pt 0.5 -1 2. Nothing here knows of torchvision: linking registers its operators.
#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdio>
#include <string>
#include <vector>

int main(int count, char** arguments) {
  if (count < 3) return std::fprintf(stderr, "usage: detect MODEL NUMBER...\n"), 2;
  const at::Device device = at::hasCUDA() ? at::kCUDA : at::kCPU;
  std::vector<float> numbers;
  for (int i = 2; i < count; ++i) numbers.push_back(std::stof(arguments[i]));

  const at::NoGradGuard no_gradients;
  auto model = torch::jit::load(arguments[1], device);
  const at::Tensor boxes = model.forward({at::tensor(numbers).to(device)}).toTensor().cpu();
  for (int64_t i = 0; i < boxes.numel(); ++i) std::printf("%s%.9g", i ? ", " : "[", boxes[i].item<float>());
  std::printf("]\non %s\n", device.str().c_str());
}
