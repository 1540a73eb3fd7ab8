/* Follows the mock of the CUDA runtime: the addresses of driver.c, and events that can stay pending. */

#include <stdio.h>

#ifndef EVENT_STATE
#define EVENT_STATE 0
#endif

API(cudaDeviceGetPCIBusId, (char *id, int size, int device), snprintf(id, size, "0000:F%d:00.0", device))

int cudaEventQuery(void *event) { return EVENT_STATE; }
