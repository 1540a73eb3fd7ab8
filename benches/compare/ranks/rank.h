/* One rank of a timed job, for any library: the cases, the data, the clock and the check.
 *
 * usage: PROGRAM FOLDER CASE...      where a case is OP,TYPE,BYTES,BATCHES,CALLS
 *
 * BYTES is the size of the larger buffer. The rank writes FOLDER/rank.N: a line with the
 * microseconds of its init, a line per case with those per call of each batch, and a line with
 * the bytes of memory that it holds. Wrong data ends it with status 1.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum op {
    ALL_REDUCE, ALL_REDUCE_IN_PLACE, ALL_REDUCE_QUEUED, ALL_GATHER, REDUCE_SCATTER,
    BROADCAST, REDUCE, ALL_TO_ALL, GATHER, SCATTER, SEND_RECV, OPS
};
static const char *const OP_NAMES[OPS] = {
    "all_reduce", "all_reduce_in_place", "all_reduce_queued", "all_gather", "reduce_scatter",
    "broadcast", "reduce", "all_to_all", "gather", "scatter", "send_recv",
};
enum type { F32, F16, BF16, TYPES };
static const char *const TYPE_NAMES[TYPES] = {"f32", "f16", "bf16"};

struct test {
    enum op op;
    enum type type;
    size_t bytes, batches, calls;
    /* Elements in the larger buffer, and in one rank's part of it. */
    size_t count, block;
};

static int rank, ranks;
static char *input, *output;

/* What a library supplies. `join` sets `rank` and `ranks`, and gives the time of its init. */
static double join(const char *folder);
static void leave(void);
static char *allocate(size_t bytes);
static void copy(void *to, const void *from, size_t bytes);
static void barrier(void);
static void start(const struct test *test);
static void finish(void);

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "rank %d: %s: %s\n", rank, what, detail);
    exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int find(const char *name, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0) return i;
    fail("unknown name", name);
    return 0;
}

static size_t width(const struct test *test) { return test->type == F32 ? 4 : 2; }

static struct test parse(const char *text) {
    struct test test;
    char op[32], type[32];
    if (sscanf(text, "%31[^,],%31[^,],%zu,%zu,%zu", op, type, &test.bytes, &test.batches, &test.calls) != 5)
        fail("not a case", text);
    test.op = find(op, OP_NAMES, OPS);
    test.type = find(type, TYPE_NAMES, TYPES);
    test.count = test.bytes / width(&test);
    test.block = test.count / ranks;
    return test;
}

/* Small whole numbers, so that every sum is exact in any order, with no short period. */
enum { VALUES = 64, CHUNK = 1 << 14 };
static unsigned sums[VALUES];

static unsigned value(size_t of, size_t i) { return (((uint32_t)i * 2654435761u >> 26) + of) % VALUES; }

static unsigned expected(const struct test *test, size_t i) {
    size_t block = test->block, own = rank * block;
    switch (test->op) {
    case REDUCE_SCATTER: return sums[value(0, own + i)];
    case BROADCAST: return value(0, i);
    case SCATTER: return value(0, own + i);
    case ALL_GATHER: case GATHER: return value(i / block, i % block);
    case ALL_TO_ALL: return value(i / block, own + i % block);
    case SEND_RECV: return value((rank + ranks - 1) % ranks, i);
    default: return sums[value(0, i)];
    }
}

static void encode(enum type type, char *chunk, size_t i, unsigned number) {
    float wide = (int)number;
    uint32_t bits;
    memcpy(&bits, &wide, 4);
    uint16_t narrow = type == BF16 ? bits >> 16 : number == 0 ? 0 : (bits >> 13) - ((127 - 15) << 10);
    if (type == F32) memcpy(chunk + 4 * i, &bits, 4);
    else memcpy(chunk + 2 * i, &narrow, 2);
}

static size_t chunk_at(size_t at, size_t count) { return count - at < CHUNK ? count - at : CHUNK; }

/* An op that is in place starts with the data in its output, and any other with junk there. */
static void fill(const struct test *test) {
    static char data[4 * CHUNK], junk[4 * CHUNK];
    int in_place = test->op == ALL_REDUCE_IN_PLACE || test->op == BROADCAST;
    memset(junk, 0xff, sizeof junk);
    for (size_t at = 0; at < test->count; at += CHUNK) {
        size_t count = chunk_at(at, test->count), size = width(test);
        for (size_t i = 0; i < count; i++) encode(test->type, data, i, value(rank, at + i));
        copy(input + at * size, data, count * size);
        copy(output + at * size, in_place ? data : junk, count * size);
    }
}

static void check(const struct test *test, const char *text) {
    static char got[4 * CHUNK], want[4 * CHUNK];
    size_t total = test->op == REDUCE_SCATTER || test->op == SCATTER ? test->block : test->count;
    if (rank != 0 && (test->op == REDUCE || test->op == GATHER)) return;
    for (size_t at = 0; at < total; at += CHUNK) {
        size_t count = chunk_at(at, total), size = width(test);
        for (size_t i = 0; i < count; i++) encode(test->type, want, i, expected(test, at + i));
        copy(got, output + at * size, count * size);
        if (memcmp(got, want, count * size) != 0) fail("wrong data", text);
    }
}

static double batch(const struct test *test) {
    barrier();
    double begun = microseconds();
    for (size_t call = 1; call <= test->calls; call++) {
        start(test);
        if (test->op != ALL_REDUCE_QUEUED || call == test->calls) finish();
    }
    return (microseconds() - begun) / test->calls;
}

static size_t kibibytes(const char *path, const char *format) {
    char line[256];
    size_t found = 0;
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    while (fgets(line, sizeof line, file) && sscanf(line, format, &found) != 1) {}
    fclose(file);
    return found;
}

int main(int argc, char **argv) {
    if (argc < 3) fail("usage", "PROGRAM FOLDER OP,TYPE,BYTES,BATCHES,CALLS...");
    double init = join(argv[1]);
    char path[4096];
    snprintf(path, sizeof path, "%s/rank.%d", argv[1], rank);
    FILE *report = fopen(path, "w");
    if (!report) fail("cannot write", path);
    fprintf(report, "%f\n", init);

    for (unsigned first = 0; first < VALUES; first++)
        for (int of = 0; of < ranks; of++) sums[first] += (first + of) % VALUES;
    size_t largest = 0;
    for (int i = 2; i < argc; i++)
        if (parse(argv[i]).bytes > largest) largest = parse(argv[i]).bytes;
    input = allocate(largest);
    output = allocate(largest);

    for (int i = 2; i < argc; i++) {
        struct test test = parse(argv[i]);
        fill(&test);
        start(&test);
        finish();
        check(&test, argv[i]);
        batch(&test);
        for (size_t done = 0; done < test.batches; done++) fprintf(report, "%f ", batch(&test));
        fprintf(report, "\n");
        barrier();
    }

    /* Each shared page counts once over all ranks, so none may have left yet. */
    size_t held = kibibytes("/proc/self/smaps_rollup", "Pss: %zu") + kibibytes("/proc/self/status", "VmPTE: %zu");
    fprintf(report, "%zu\n", held << 10);
    barrier();
    leave();
    return fclose(report) != 0;
}
