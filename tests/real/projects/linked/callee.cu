#include <c10/macros/Macros.h>

__device__ int seven() { return 7; }
