/* A rank on MPI. See rank.h. */
#include "rank.h"

#include <mpi.h>
#include <sys/mman.h>

static double join(const char *folder) {
    (void)folder;
    double begun = microseconds();
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    return microseconds() - begun;
}

static void leave(void) { MPI_Finalize(); }

/* On huge pages where the system has them, which is the best that a program can give MPI. */
static char *allocate(size_t bytes) {
    const size_t huge = 2 << 20;
    bytes = (bytes + huge - 1) / huge * huge;
    char *memory = aligned_alloc(huge, bytes);
    if (!memory) fail("aligned_alloc", "out of memory");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void start(const struct test *test) {
    int count = test->count, block = test->block;
    MPI_Datatype type = MPI_FLOAT;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (test->op) {
    case ALL_REDUCE_IN_PLACE: MPI_Allreduce(MPI_IN_PLACE, output, count, type, MPI_SUM, all); break;
    case ALL_GATHER: MPI_Allgather(input, block, type, output, block, type, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, block, type, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(output, count, type, 0, all); break;
    case REDUCE: MPI_Reduce(input, output, count, type, MPI_SUM, 0, all); break;
    case ALL_TO_ALL: MPI_Alltoall(input, block, type, output, block, type, all); break;
    case GATHER: MPI_Gather(input, block, type, output, block, type, 0, all); break;
    case SCATTER: MPI_Scatter(input, block, type, output, block, type, 0, all); break;
    case SEND_RECV:
        MPI_Sendrecv(input, count, type, (rank + 1) % ranks, 0, output, count, type,
                     (rank + ranks - 1) % ranks, 0, all, MPI_STATUS_IGNORE);
        break;
    default: MPI_Allreduce(input, output, count, type, MPI_SUM, all);
    }
}

static void finish(void) {}
