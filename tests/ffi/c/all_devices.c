/* One thread sums a buffer over every device, with the plain calls of a first NCCL program. */

#include "check.h"

enum { COUNT = 1001, MOST = 64, GUARD = 0x5a };

/* The struct and the symbol differ between CUDA 12 and 13, so check both ends of it. */
static void check_properties(int device) {
    struct {
        struct cudaDeviceProp it;
        unsigned char after[64];
    } properties;
    memset(&properties, GUARD, sizeof properties);
    CUDA(cudaGetDeviceProperties(&properties.it, device));
    for (size_t i = 0; i < sizeof properties.after; i++) EXPECT(properties.after[i] == GUARD);
    EXPECT(((unsigned char *)&properties)[sizeof properties.it - 1] != GUARD);
    EXPECT(properties.it.name[0] && memchr(properties.it.name, 0, sizeof properties.it.name));

    size_t available, total;
    CUDA(cudaMemGetInfo(&available, &total));
    EXPECT(properties.it.totalGlobalMem == total);

    int value;
#define SAME(field, attribute) \
    CUDA(cudaDeviceGetAttribute(&value, attribute, device)); \
    EXPECT(properties.it.field == value)
    SAME(major, cudaDevAttrComputeCapabilityMajor);
    SAME(minor, cudaDevAttrComputeCapabilityMinor);
    SAME(warpSize, cudaDevAttrWarpSize);
    SAME(multiProcessorCount, cudaDevAttrMultiProcessorCount);
    SAME(pciBusID, cudaDevAttrPciBusId);
}

int main(void) {
    static float host[COUNT];
    float *input[MOST], *output[MOST];
    cudaStream_t streams[MOST];
    ncclComm_t comms[MOST];
    int devices;
    CUDA(cudaGetDeviceCount(&devices));
    EXPECT(devices <= MOST);

    for (int d = 0; d < devices; d++) {
        CUDA(cudaSetDevice(d));
        check_properties(d);
        for (int i = 0; i < COUNT; i++) host[i] = (float)((d + 1) * i);
        CUDA(cudaMalloc((void **)&input[d], sizeof host));
        CUDA(cudaMalloc((void **)&output[d], sizeof host));
        CUDA(cudaMemcpy(input[d], host, sizeof host, cudaMemcpyHostToDevice));
        CUDA(cudaMemset(output[d], 0xff, sizeof host));
        CUDA(cudaStreamCreate(&streams[d]));
    }

    NCCL(ncclCommInitAll(comms, devices, NULL));
    NCCL(ncclGroupStart());
    for (int d = 0; d < devices; d++)
        NCCL(ncclAllReduce(input[d], output[d], COUNT, ncclFloat, ncclSum, comms[d], streams[d]));
    NCCL(ncclGroupEnd());

    for (int d = 0; d < devices; d++) {
        CUDA(cudaSetDevice(d));
        CUDA(d % 2 ? cudaDeviceSynchronize() : cudaStreamSynchronize(streams[d]));
        CUDA(cudaMemcpy(host, output[d], sizeof host, cudaMemcpyDeviceToHost));
        for (int i = 0; i < COUNT; i++) EXPECT(host[i] == (float)(devices * (devices + 1) / 2 * i));
    }
    for (int d = 0; d < devices; d++) {
        CUDA(cudaSetDevice(d));
        CUDA(cudaFree(input[d]));
        CUDA(cudaFree(output[d]));
        CUDA(cudaStreamDestroy(streams[d]));
        NCCL(ncclCommDestroy(comms[d]));
    }
    printf("ok on %d devices\n", devices);
    return 0;
}
