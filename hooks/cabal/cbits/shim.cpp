// The few calls that app/Torch.hs binds. Tensors and optimisers cross as owning pointers.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/optim/adamw.h>
#include <torch/serialize.h>
#include <torch/types.h>

using torch::Tensor;
using torch::optim::AdamW;
using torch::optim::AdamWOptions;

static Tensor* own(Tensor tensor) { return new Tensor(std::move(tensor)); }

static std::vector<Tensor> gather(Tensor** tensors, int count) {
  std::vector<Tensor> result;
  for (int i = 0; i < count; ++i) result.push_back(*tensors[i]);
  return result;
}

extern "C" {

void shim_seed(int seed) { torch::manual_seed(seed); }
int shim_has_cuda() { return at::detail::getCUDAHooks().hasCUDART(); }
void shim_free(Tensor* tensor) { delete tensor; }

Tensor* shim_random(int rows, int columns, int is_bfloat16, int is_parameter) {
  const auto type = is_bfloat16 ? torch::kBFloat16 : torch::kFloat;
  return own((torch::randn({rows, columns}) / 2).to(type).requires_grad_(is_parameter));
}
Tensor* shim_linear(Tensor* x, Tensor* weight, Tensor* bias) { return own(x->matmul(*weight) + *bias); }
Tensor* shim_tanh(Tensor* x) { return own(x->tanh()); }
Tensor* shim_mse(Tensor* x, Tensor* y) { return own((*x - *y).square().mean()); }
Tensor* shim_rows(Tensor* x, int* rows, int count) {
  return own(x->index_select(0, torch::tensor(at::ArrayRef<int>(rows, count), torch::kLong)));
}
double shim_item(Tensor* x) { return x->item<double>(); }
int shim_same(Tensor* x, Tensor* y) { return x->dtype() == y->dtype() && x->equal(*y); }

AdamW* shim_adamw(Tensor** decayed, int decayed_count, Tensor** plain, int plain_count, double rate, double decay) {
  const auto options = [&](double weight_decay) {
    return std::make_unique<AdamWOptions>(AdamWOptions(rate).weight_decay(weight_decay));
  };
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(gather(decayed, decayed_count), options(decay));
  groups.emplace_back(gather(plain, plain_count), options(0));
  return new AdamW(groups, AdamWOptions(rate));
}
void shim_step(AdamW* optimiser, Tensor* loss) {
  optimiser->zero_grad();
  loss->backward();
  optimiser->step();
}
void shim_free_adamw(AdamW* optimiser) { delete optimiser; }

void shim_save(const char* path, Tensor** tensors, int count) { torch::save(gather(tensors, count), path); }
void shim_load(const char* path, Tensor** tensors, int count) {
  std::vector<Tensor> loaded;
  torch::load(loaded, path);
  for (int i = 0; i < count; ++i) tensors[i] = own(loaded.at(i));
}
}
