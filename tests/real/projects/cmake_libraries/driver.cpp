#include <cuda.h>

int start() { return cuInit(0); }
