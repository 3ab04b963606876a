/* One thread's blocks in one row, and the requests that move them. */
#ifndef CLI_BENCH_BATCH_H
#define CLI_BENCH_BATCH_H

#include "bench/side.h"

struct batch {
    const struct side *side;
    const struct row *row;
    struct kvf_desc *local;
    struct kvf_desc *remote;

    /* Only with --prepared_xfer. */
    kvf_list *local_list;
    kvf_list *remote_list;
    int64_t *indices;
};

struct batch batch_create(const struct side *side, const struct row *row, uint64_t target_address,
                          uint64_t thread);
void batch_destroy(struct batch *batch);

/* A request for all the blocks, which tells a target process the row's number. */
kvf_xfer *batch_request(const struct batch *batch, kvf_op op);

#endif
