#include "shim.h"

#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>

float shim_sum(float* numbers, long count) { return at::from_blob(numbers, {count}).sum().item<float>(); }

int shim_has_cuda(void) { return at::detail::getCUDAHooks().hasCUDART(); }
