/* An initiator in this process and a target in a child, each with an agent and a pool. */
#ifndef BENCHMARKS_GPU_PAIR_H
#define BENCHMARKS_GPU_PAIR_H

#include <sys/types.h>

#include "pool.h"

struct plan {
    const char *backend;
    kvf_op op;
    enum memory local;
    enum memory remote;
    size_t blocks;
};

struct pair {
    const struct plan *plan;
    pid_t target;
    int socket;
    struct pool pool;
    kvf_agent *agent;
    kvf_list *local;
    kvf_list *remote;
    int64_t *remote_order;
};

/* Call it before CUDA starts. It starts CUDA in both processes. */
struct pair pair_open(const struct plan *plan);
void pair_close(struct pair *pair);

/* A request for all the blocks, shuffled on both sides. */
kvf_xfer *pair_request(const struct pair *pair);
void post_and_poll(kvf_xfer *xfer);

/* Clearing and verifying act on the destination, whichever process has it. */
void pair_clear(struct pair *pair);
void pair_verify(struct pair *pair);

#endif
