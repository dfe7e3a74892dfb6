__global__ void fill(int* value) { *value = 1; }

int main() {}
