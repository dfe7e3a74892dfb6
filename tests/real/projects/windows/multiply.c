/* Multiplies two matrices through libtorch's C functions. It has no header, since none of Microsoft's is at hand. */
typedef long long Size;
typedef void* Tensor;
int aoti_torch_create_tensor_from_blob(void*, Size, const Size*, const Size*, Size, int, int, int, Tensor*);
int aoti_torch_mm_out(Tensor, Tensor, Tensor);
int aoti_torch_dtype_float32(void);
int aoti_torch_device_type_cpu(void);
int _fltused;

static float left[] = {1, 2, 3, 4}, right[] = {5, 6, 7, 8}, product[4];
static const Size sizes[] = {2, 2}, strides[] = {2, 1};

static Tensor matrix(float* numbers) {
  Tensor tensor = 0;
  aoti_torch_create_tensor_from_blob(
      numbers, 2, sizes, strides, 0, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &tensor);
  return tensor;
}

/* The sum of the product's numbers, which is 134. */
int main(void) {
  if (aoti_torch_mm_out(matrix(product), matrix(left), matrix(right))) return 1;
  return (int)(product[0] + product[1] + product[2] + product[3]);
}

#ifdef _MSC_VER
__declspec(dllimport) void ExitProcess(int);
void start(void) { ExitProcess(main()); }
#endif
