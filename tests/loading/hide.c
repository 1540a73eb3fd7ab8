/* An LD_AUDIT module that hides the machine's own NCCL, CUDA runtime and driver from the system's
 * loader, so that a scenario sees only what is in its folder. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

unsigned la_version(unsigned version) { return 1; }

char *la_objsearch(const char *path, uintptr_t *cookie, unsigned flag) {
  const char *root = getenv("NCCL_RS_SCENARIO_ROOT");
  int outside = path[0] == '/' && strncmp(path, root, strlen(root)) != 0;
  int nvidia = strstr(path, "/libnccl.so") || strstr(path, "/libcudart.so") || strstr(path, "/libcuda.so");
  return outside && nvidia ? NULL : (char *)path;
}
