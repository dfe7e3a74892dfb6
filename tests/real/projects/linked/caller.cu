__device__ int seven();

__global__ void store(int* value) { *value = seven(); }
