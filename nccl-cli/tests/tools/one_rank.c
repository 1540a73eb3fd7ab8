/* Follows the idle mock of NCCL: an all-reduce of one rank, which is a copy, and ways to spoil it. */

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifndef ON_LOAD
#define ON_LOAD 0
#endif

#ifndef AFTER_COPY
#define AFTER_COPY 0
#endif

#ifndef BANNER
#define BANNER "2.28.9+cuda12.9"
#endif

#ifdef EMULATOR
void ncclEmuLoadKernel(void) {}
#endif

const char banner[] = "NCCL version " BANNER;

int stand_still(void) {
  for (;;) pause();
}

/* As NCCL's log does, with no end of line. */
int quote(const char *variable) {
  printf("%s set by environment to %s", variable, getenv(variable));
  return fflush(stdout);
}

__attribute__((constructor)) static void on_load(void) { (void)(ON_LOAD); }

int ncclAllReduce(const void *src, char *dst, size_t count, int type, int op, void *comm, void *stream) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  size_t width = widths[type];
  memmove(dst, src, count * width);
  (void)(AFTER_COPY);
  return SUCCESS;
}
