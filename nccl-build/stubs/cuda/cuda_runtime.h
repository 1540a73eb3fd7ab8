/* All that nccl.h uses of CUDA, so that NCCL's bindings need no toolkit. */
#include <stddef.h>
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
/* Older headers declare ncclBfloat16 only after CUDA's C++ header has defined this. */
#define __CUDA_BF16_TYPES_EXIST__
