/* The driver's library, and an NVML in which the first two of three GPUs have NVLink. */

#include <stdint.h>
#include <stdio.h>

#ifndef RESULT
#define RESULT 0
#endif

int cuDriverGetVersion(int *version) {
  *version = 12040;
  return RESULT;
}

/* What compiling a module gives, and what the doctor's kernel then writes. */
#ifndef LOAD_RESULT
#define LOAD_RESULT 0
#endif

#ifndef ANSWER
#define ANSWER 42
#endif

int cuModuleLoadDataEx(void **module, const char *ptx, unsigned count, int *options, void **values) {
  return LOAD_RESULT;
}

int cuModuleGetFunction(void **function, void *module, const char *name) { return 0; }

int cuLaunchKernel(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **parameters, void **extra) {
  **(uint32_t **)parameters[0] = ANSWER;
  return 0;
}

int cuGetErrorString(int code, const char **text) {
  *text = "the mock's refusal";
  return 0;
}

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = 3;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  *device = index;
  return 0;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t device, char *info) {
  snprintf(info, 16, "0000:F%d:00.0", (int)(device % 8));
  return 0;
}

int nvmlDeviceGetP2PStatus(uintptr_t first, uintptr_t second, int capability, int *status) {
  *status = capability == 2 && first + second == 1 ? 0 : 5;
  return 0;
}
