/* What initiators and targets have in common: an agent, and a buffer for each of their flows. */
#ifndef CLI_BENCH_SIDE_H
#define CLI_BENCH_SIDE_H

#include "bench/buffer.h"
#include "bench/group.h"
#include "bench/store.h"

struct side {
    const struct flags *flags;
    const struct group *group; /* NULL where the target is storage */
    const struct store *store; /* NULL where it is not */
    enum role role;
    uint64_t flow_count;
    kvf_agent *agent;
    struct buffer buffers[MAX_DEVICES];

    /* An initiator's: the far end of each flow, and the agents that have them. */
    struct kvf_desc far_regions[MAX_DEVICES];
    char peers[MAX_DEVICES][KVF_MAX_NAME_BYTES + 1];

    /* Between side_begin_row() and side_end_row(). */
    const struct row *row;
    struct layout layouts[ROLE_COUNT];
};

/* Adds this process's device to the flags' options. */
void side_open(struct side *side, struct flags *flags, const struct group *group);
void side_close(struct side *side);

void side_begin_row(struct side *side, const struct row *row);
void side_end_row(struct side *side);

/* Does nothing without --check_consistency. */
void side_apply_pattern(struct side *side, enum pattern_step step);

static inline bool side_is_source(const struct side *side)
{
    return (side->role == INITIATOR) == (side->flags->op == KVF_WRITE);
}

/* A process's whole run: with others, or alone against storage. */
void network_run(struct flags *flags, struct group *group);
void storage_run(struct flags *flags);

#endif
