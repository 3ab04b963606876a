#include "worker/placement.h"

#include "sys/clock.h"
#include "sys/cpus.h"

#include <kvferry/backend.h>

#define SAMPLE_INTERVAL_NS (5 * MILLISECOND)
#define SAMPLES_TO_MOVE 12 /* memory that is interleaved over two nodes rarely gives as many */

static void move(const struct placement *placement, const char *what)
{
    if (move_to_node(placement->node))
        kvf_log(KVF_LOG_INFO, "a progress thread keeps to NUMA node %d, near its %s",
                placement->node, what);
}

struct placement placement_for(bool is_wanted, int devices_node)
{
    return (struct placement){.node = is_wanted ? devices_node : NO_NODE,
                              .candidate = NO_NODE,
                              .next_sample_ns = is_wanted ? 0 : NEVER};
}

void placement_begin(const struct placement *placement)
{
    if (placement->node != NO_NODE)
        move(placement, "network devices");
}

void placement_follow(struct placement *placement, const void *block, uint64_t now_ns)
{
    if (now_ns < placement->next_sample_ns)
        return;
    placement->next_sample_ns = now_ns + SAMPLE_INTERVAL_NS;
    int node = node_of_memory(block);
    placement->samples = node == placement->candidate ? placement->samples + 1 : 1;
    placement->candidate = node;
    if (node == NO_NODE || node == placement->node || placement->samples < SAMPLES_TO_MOVE)
        return;
    placement->node = node;
    move(placement, "memory");
}
