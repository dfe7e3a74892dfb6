// Fits y = a x + b to ten points by least squares.
#include <ATen/ATen.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <cstdio>

int main() {
  const at::Tensor x = at::arange(10, at::kDouble);
  const at::Tensor y = 3 * x - 2;
  const at::Tensor design = at::stack({x, at::ones_like(x)}, 1);
  const at::Tensor line = at::linalg_solve(design.t().matmul(design), design.t().matmul(y));
  std::printf("y = %.3f x %+.3f\n", line[0].item<double>(), line[1].item<double>());
  std::printf("CUDA is %s\n", at::detail::getCUDAHooks().hasCUDART() ? "linked" : "not linked");
}
