// Go calls C, so libtorch's C++ stays behind these functions.
#ifdef __cplusplus
extern "C" {
#endif

float shim_sum(float* numbers, long count);
int shim_has_cuda(void);

#ifdef __cplusplus
}
#endif
