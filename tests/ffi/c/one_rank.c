/* Rank 1 of 2. Reads the id's bytes, contributes the square of each index, and prints the sums. */

#include "check.h"

enum { COUNT = 1001 };

int main(void) {
    ncclUniqueId id;
    EXPECT(fread(&id, sizeof id, 1, stdin) == 1);

    static int host[COUNT];
    for (int i = 0; i < COUNT; i++) host[i] = i * i;
    int *data;
    cudaStream_t stream;
    CUDA(cudaSetDevice(1));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc((void **)&data, sizeof host));
    CUDA(cudaMemcpyAsync(data, host, sizeof host, cudaMemcpyHostToDevice, stream));

    ncclComm_t comm = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    NCCL(ncclCommInitRankConfig(&comm, 2, id, 1, &config));
    NCCL(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, stream));
    CUDA(cudaMemcpyAsync(host, data, sizeof host, cudaMemcpyDeviceToHost, stream));
    CUDA(cudaStreamSynchronize(stream));
    for (int i = 0; i < COUNT; i++) printf("%d\n", host[i]);

    NCCL(ncclCommFinalize(comm));
    NCCL(ncclCommDestroy(comm));
    CUDA(cudaFree(data));
    CUDA(cudaStreamDestroy(stream));
    return 0;
}
