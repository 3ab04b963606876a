/* Two agents in this process, each with a registered pool. The first knows the second. */
#ifndef KVF_TESTS_NEIGHBOURS_H
#define KVF_TESTS_NEIGHBOURS_H

#include "support/testing.h"

#define NEIGHBOUR_BYTES (1 * MIB)

struct neighbours {
    kvf_agent *initiator, *target;
    unsigned char *ours, *theirs; /* filled with OURS and THEIRS */
};

/* Takes the agents over. */
struct neighbours neighbours_open(kvf_agent *initiator, kvf_agent *target);
void neighbours_close(struct neighbours *both);

/* Another initiator, with the same target and pools. The caller destroys that agent. */
struct neighbours neighbours_join(const struct neighbours *both, kvf_agent *initiator);

/* Checks a WRITE and a READ of the whole pool, and leaves the pools as they were at first. */
struct kvf_xfer_info neighbours_move(struct neighbours *both, const char *backends);

void expect_nothing_moved(const struct neighbours *both);

#endif
