// Computes a tensor, tries CUDA's libraries as far as that needs no GPU, and prints what is loaded.
#include <ATen/ATen.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include <fstream>
#include <iostream>

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAContext.h>
#include <cudnn.h>
#include <nvrtc.h>

static void try_cuda() {
  cudnnHandle_t handle;
  cudnnCreate(&handle);  // Fails without a GPU, but only after it has opened its parts.

  nvrtcProgram program;
  nvrtcCreateProgram(&program, "__global__ void one(float* x) { *x = 1; }", "one.cu", 0, nullptr, nullptr);
  size_t size = 0;
  if (nvrtcCompileProgram(program, 0, nullptr) == NVRTC_SUCCESS) nvrtcGetPTXSize(program, &size);
  std::string ptx(size, '\0');
  if (size) nvrtcGetPTX(program, &ptx[0]);
  std::cout << "ptx " << (ptx.find(".entry") != std::string::npos) << "\n";
}
#else
static void try_cuda() {}
#endif

int main() {
  at::Tensor square = at::arange(4, at::kFloat).reshape({2, 2});
  std::cout << "sum " << square.matmul(square).sum().item<float>() << "\n";
  std::cout << "type " << square.toString() << "\n";  // A std::string crosses the ABI here.
  std::cout << "cudart " << at::detail::getCUDAHooks().hasCUDART() << "\n";
  try_cuda();
  std::cout << std::ifstream("/proc/self/maps").rdbuf();
}
