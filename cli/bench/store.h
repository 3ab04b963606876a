/* The files or objects that take the target's place when the backend is one for storage. */
#ifndef CLI_BENCH_STORE_H
#define CLI_BENCH_STORE_H

#include "bench/sweep.h"

struct store {
    const struct flags *flags;
    int *files; /* num_files of them; NULL for objects */
};

struct store store_open(const struct flags *flags, kvf_agent *agent);
void store_close(struct store *store);

/* Where one of a row's blocks goes. Each is an object of its own, or the files take turns. */
struct kvf_desc store_block(const struct store *store, const struct row *row, uint64_t number);

#endif
