/* The error checks that a program written for NCCL has. */

#include <cuda_runtime.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void fail(int line, const char *call, const char *why) {
    fprintf(stderr, "line %d: %s: %s\n", line, call, why);
    exit(1);
}

#define CUDA(call) do { \
    cudaError_t code = (call); \
    if (code != cudaSuccess) fail(__LINE__, #call, cudaGetErrorString(code)); \
} while (0)

#define NCCL(call) do { \
    ncclResult_t code = (call); \
    if (code != ncclSuccess) fail(__LINE__, #call, ncclGetErrorString(code)); \
} while (0)

#define EXPECT(condition) do { \
    if (!(condition)) fail(__LINE__, #condition, "is false"); \
} while (0)
