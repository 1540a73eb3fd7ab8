/* Follows the idle mock of NCCL, and says on standard error how it was called. */

#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static const void *sent;

static int compare(const void *src, const void *dst) {
  fputs(src == dst ? "one buffer\n" : "two buffers\n", stderr);
  return SUCCESS;
}

int ncclAlltoAll(const void *src, void *dst, size_t count, int type, void *comm, void *stream) {
  return compare(src, dst);
}

int ncclSend(const void *src, size_t count, int type, int peer, void *comm, void *stream) {
  sent = src;
  return SUCCESS;
}

int ncclRecv(void *dst, size_t count, int type, int peer, void *comm, void *stream) {
  return compare(sent, dst);
}

static int place(const char *what) {
  fprintf(stderr, "%s on %s thread\n", what, syscall(SYS_gettid) == getpid() ? "the main" : "another");
  return SUCCESS;
}

int ncclMemAlloc(void **ptr, size_t size) {
  *ptr = malloc(size);
  return place("allocated");
}

int ncclMemFree(void *ptr) {
  free(ptr);
  return SUCCESS;
}

int ncclCommRegister(void *comm, void *ptr, size_t size, void **handle) {
  *handle = ptr;
  return place("registered");
}

int ncclCommDeregister(void *comm, void *handle) { return SUCCESS; }
