// Reads what write_checkpoint.py saved with torch.save, and checks every value.
#include <ATen/ATen.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/serialize.h>

#include <fstream>
#include <iostream>
#include <iterator>

static int wrong = 0;

static void check(const std::string& name, const c10::IValue& value, const at::Tensor& expected) {
  const bool same = value.toTensor().equal(expected);
  std::cout << name << " " << value.toTensor().sizes() << (same ? " ok" : " WRONG") << "\n";
  wrong += !same;
}

int main(int argc, char** argv) {
  std::ifstream file(argc == 2 ? argv[1] : "", std::ios::binary);
  if (!file) {
    std::cerr << "usage: read_checkpoint checkpoint.pt\n";
    return 2;
  }
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  const auto checkpoint = torch::pickle_load(bytes).toGenericDict();

  const auto layers = checkpoint.at("layers").toList();
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto layer = layers.get(i).toGenericDict();
    const std::string name = "layers[" + std::to_string(i) + "]";
    const double n = i + 1.0;
    check(name + ".weight", layer.at("weight"), at::arange(6, at::kFloat).reshape({2, 3}) * n);
    check(name + ".bias", layer.at("bias"), at::full({2}, -n, at::kFloat));
  }
  const auto steps = checkpoint.at("steps").toList();
  check("steps[0]", steps.get(0), at::tensor({10, 20}, at::kLong));
  check("steps[1]", steps.get(1), at::tensor({30}, at::kLong));

  std::cout << "CUDA is " << (at::detail::getCUDAHooks().hasCUDART() ? "linked" : "not linked") << "\n";
  return wrong ? 1 : 0;
}
