// A C interface to TorchScript. No exception may cross it, so calls return an error text or null.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <sstream>

struct Model {
  torch::jit::Module module;
  at::Tensor input, output;
};

template <typename Action>
static const char* guarded(Action action) {
  thread_local std::string problem;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    problem = error.what();
    return problem.c_str();
  }
}

extern "C" {

const char* model_load(const char* bytes, size_t size, Model** model) {
  return guarded([&] {
    std::istringstream stream(std::string(bytes, size));
    *model = new Model{torch::jit::load(stream), {}, at::empty({0}, at::kFloat)};
  });
}

const char* model_set_input(Model* model, const float* values, size_t count) {
  return guarded([&] { model->input = at::tensor(at::ArrayRef<float>(values, count)); });
}

const char* model_compute(Model* model) {
  return guarded([&] {
    const at::NoGradGuard inference;
    model->output = model->module.forward({model->input}).toTensor().to(at::kFloat).contiguous();
  });
}

const float* model_output(const Model* model, size_t* count) {
  *count = model->output.numel();
  return model->output.data_ptr<float>();
}

void model_free(Model* model) { delete model; }

bool torch_has_cuda() { return at::detail::getCUDAHooks().hasCUDART(); }
}
