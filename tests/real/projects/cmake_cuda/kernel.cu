__global__ void fill(float* out) { out[threadIdx.x] = 1; }
