/* Keeping a progress thread on the NUMA node of what it works with: at first that of its network
 * devices, and then that of the memory that it keeps copying. */
#ifndef KVF_WORKER_PLACEMENT_H
#define KVF_WORKER_PLACEMENT_H

#include <stdbool.h>
#include <stdint.h>

struct placement {
    int node, candidate;
    unsigned samples; /* of the candidate, in a row */
    uint64_t next_sample_ns;
};

struct placement placement_for(bool is_wanted, int devices_node);

/* Both run on the thread itself. */
void placement_begin(const struct placement *placement);
void placement_follow(struct placement *placement, const void *block, uint64_t now_ns);

#endif
