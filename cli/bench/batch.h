/* One thread's blocks in one row, and the requests that move them. */
#ifndef CLI_BENCH_BATCH_H
#define CLI_BENCH_BATCH_H

#include "bench/side.h"

struct batch {
    const struct side *side;
    uint64_t thread;
    size_t count; /* of blocks in a request */

    /* Room for one request. */
    int64_t *indices[ROLE_COUNT];
    struct kvf_desc *blocks[ROLE_COUNT];

    /* Only with --prepared_xfer: every slot of the thread's partitions, for each peer. */
    kvf_list *lists[MAX_DEVICES][ROLE_COUNT];
};

struct batch batch_create(const struct side *side, uint64_t thread);
void batch_destroy(struct batch *batch);

/* A request for a turn's blocks on all flows to one peer. Its notification is the row's number. */
kvf_xfer *batch_request(struct batch *batch, uint64_t peer, uint64_t turn, kvf_op op);
void batch_release(struct batch *batch, uint64_t peer, uint64_t turn, kvf_xfer *xfer);

#endif
