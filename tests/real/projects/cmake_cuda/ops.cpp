#include <c10/core/Device.h>

extern "C" int device_index(const char* name) { return c10::Device(name).index(); }
