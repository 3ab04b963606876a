/* Methods to move scattered blocks with no protocol. Which is best depends on the block's size and
 * on the machine, so all are measured. */
#ifndef BENCHMARKS_SPEED_LIMIT_METHODS_H
#define BENCHMARKS_SPEED_LIMIT_METHODS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_BLOCKS 65536
#define MIN_BLOCK_BYTES 512

struct request {
    size_t block, count;
    char *from[MAX_BLOCKS], *to[MAX_BLOCKS];
    int sockets[2];
    atomic_size_t claimed_bytes;
};

struct method {
    const char *limit, *name;
    /* With `has_destination` it runs on threads 0 and 1 at once; without, on thread 0 alone. */
    void (*run)(struct request *request, unsigned thread);
    bool has_destination;
};

/* Ends with a NULL limit. */
extern const struct method methods[];

#endif
