/* Runs the GPU's form of the kernels on the CPU, with a coroutine for each thread of a block.
 *
 * It is as unkind as CUDA's rules allow: a warp runs as far as it can before the next starts, the
 * order of warps and blocks varies, and the grid is not the one that was asked for. A barrier or
 * shuffle that a thread misses, or a misaligned access, ends the process.
 */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { GRID = 3, BLOCK_SIZE = 256, WARP_SIZE = 32, STACK = 32 << 10 };

struct meeting {
  unsigned arrived, round;
};

struct thread {
  ucontext_t context;
  /* It can go on once this meeting has left this round. */
  struct meeting *meeting;
  unsigned round, done;
  char offered[8];
  char stack[STACK];
};

struct block {
  void (*body)(const void *);
  const void *args;
  ucontext_t scheduler;
  struct meeting barrier, warps[BLOCK_SIZE / WARP_SIZE];
  struct thread threads[BLOCK_SIZE];
};

static __thread struct block *block;
static __thread struct { unsigned x; } threadIdx, blockIdx;
static const struct { unsigned x; } gridDim = {GRID};

static void meet(struct meeting *meeting, unsigned members) {
  struct thread *self = &block->threads[threadIdx.x];
  self->meeting = meeting;
  self->round = meeting->round;
  if (++meeting->arrived == members) {
    meeting->arrived = 0;
    meeting->round++;
  }
  swapcontext(&self->context, &block->scheduler);
}

static void shuffle(void *value, size_t size, unsigned lane) {
  const unsigned warp = threadIdx.x / WARP_SIZE;
  memcpy(block->threads[threadIdx.x].offered, value, size);
  meet(&block->warps[warp], WARP_SIZE);
  /* A thread with no such neighbour keeps its own value. */
  if (lane < WARP_SIZE) memcpy(value, block->threads[warp * WARP_SIZE + lane].offered, size);
  meet(&block->warps[warp], WARP_SIZE);
}

static void start(void) {
  block->body(block->args);
  block->threads[threadIdx.x].done = 1;
}

/* Returns whether any of its threads could run. */
static int run_warp(unsigned warp) {
  int ran = 0;
  for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
    threadIdx.x = warp * WARP_SIZE + lane;
    struct thread *thread = &block->threads[threadIdx.x];
    if (thread->done || (thread->meeting && thread->meeting->round == thread->round)) continue;
    swapcontext(&block->scheduler, &thread->context);
    ran = 1;
  }
  return ran;
}

static void prepare(struct thread *thread) {
  thread->meeting = NULL;
  thread->done = 0;
  getcontext(&thread->context);
  thread->context.uc_stack.ss_sp = thread->stack;
  thread->context.uc_stack.ss_size = STACK;
  thread->context.uc_link = &block->scheduler;
  makecontext(&thread->context, start, 0);
}

static void run_block(int backwards) {
  const unsigned warps = BLOCK_SIZE / WARP_SIZE;
  for (unsigned t = 0; t < BLOCK_SIZE; t++) prepare(&block->threads[t]);
  for (int ran = 1; ran;) {
    ran = 0;
    for (unsigned w = 0; w < warps; w++)
      while (run_warp(backwards ? warps - 1 - w : w)) ran = 1;
  }
  for (unsigned t = 0; t < BLOCK_SIZE; t++) {
    if (block->threads[t].done) continue;
    fprintf(stderr, "thread %u of block %u waits for ever\n", t, blockIdx.x);
    abort();
  }
}

static void run_grid(void (*body)(const void *), const void *args) {
  static __thread unsigned launches;
  block = calloc(1, sizeof *block);
  block->body = body;
  block->args = args;
  launches++;
  for (unsigned b = 0; b < GRID; b++) {
    blockIdx.x = (launches + b) % GRID;
    run_block(b % 2);
  }
  free(block);
}

#define SHUFFLE(value, lane) \
  ({ __typeof__(value) copy_ = (value); shuffle(&copy_, sizeof copy_, lane); copy_; })

#define __CUDACC__
#define __device__
#define __forceinline__
#define __shared__ static __thread
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() meet(&block->barrier, BLOCK_SIZE)
#define __shfl_xor_sync(mask, value, distance) SHUFFLE(value, (threadIdx.x % WARP_SIZE) ^ (distance))
#define __shfl_up_sync(mask, value, distance) SHUFFLE(value, threadIdx.x % WARP_SIZE - (distance))
#define atomicAdd(cell, amount) (*(cell) += (amount))

#define EACH(j) for (int j = 0; j < LANES; j++)

#define KERNEL(name)                                                          \
  static void name##_body(const struct name##_args *a);                       \
  static void name##_thread(const void *args) { name##_body(args); }          \
  void nccl_train_##name(const void *args) { run_grid(name##_thread, args); } \
  static void name##_body(const struct name##_args *a)

static void store_16_bytes(void *to, const unsigned *words) {
  if ((size_t)to % 16) abort();
  memcpy(to, words, 16);
}

#include "kernels.c"
