// Doubles a tensor: with its own kernel where there is a GPU, and with ATen where there is none.
#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAException.h>

#include <iostream>

__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

int main() {
  const bool has_gpu = at::cuda::is_available();
  at::Tensor values = at::arange(8, at::device(has_gpu ? at::kCUDA : at::kCPU).dtype(at::kFloat));
  if (has_gpu) {
    twice<<<1, 8, 0, at::cuda::getCurrentCUDAStream()>>>(values.data_ptr<float>());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  } else {
    values.mul_(2);
  }
  std::cout << "sum " << values.sum().item<float>() << " on " << values.device() << "\n";
}
