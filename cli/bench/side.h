/* What the initiator and the target have in common: an agent, its buffer, and keeping in step. */
#ifndef CLI_BENCH_SIDE_H
#define CLI_BENCH_SIDE_H

#include "bench/buffer.h"
#include "bench/channel.h"
#include "bench/store.h"

struct side {
    const struct flags *flags;
    struct channel channel;
    bool is_source; /* of the bytes that move */
    kvf_mem_type type;
    kvf_mem_type peer_type;
    kvf_agent *agent;
    struct buffer buffer;
    const struct store *store; /* NULL where the target is a process */
};

/* The target sends this, and then its metadata. */
struct introduction {
    uint64_t buffer_address;
    uint64_t metadata_length;
};

/* The caller has set the fields before `agent`. */
void side_open(struct side *side, const char *name);
void side_close(struct side *side);

/* Each returns once both sides have called it. */
void side_begin_row(struct side *side, const struct row *row);
void side_end_row(struct side *side, const struct row *row);

/* The two processes' whole lives. */
void initiator_run(const struct flags *flags, struct channel to_target);
void target_run(const struct flags *flags, struct channel to_initiator);

/* The one process's, where the target is storage. */
void storage_run(const struct flags *flags);

#endif
