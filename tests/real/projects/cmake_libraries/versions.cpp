#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <curand.h>

#include <cstdio>

int main() {
  int runtime = 0, blas = 0, random = 0;
  cudaRuntimeGetVersion(&runtime);
  cublasGetProperty(MAJOR_VERSION, &blas);
  curandGetVersion(&random);
  std::printf("%d %d\n", blas, random / 1000);
}
