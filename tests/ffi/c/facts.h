/* What the generated C files share. Each reports facts about the headers as named byte strings. */

#define NCCL_OS_LINUX
#include <nccl.h>
#include <stddef.h>

typedef void (*report_t)(void *to, const char *name, const void *bytes, size_t size);

#define NUMBER(name, value) report(to, name, &(long long){(long long)(value)}, sizeof(long long))
#define BYTES(name, object) report(to, name, &(object), sizeof(object))

#if NCCL_VERSION_CODE >= 23200
/* These have no name in C. */
typedef __typeof__(((ncclConfigExt_t *)0)->key) ncclConfigExtKey;
typedef __typeof__(((ncclConfigExt_t *)0)->val) ncclConfigExtVal;
#endif
