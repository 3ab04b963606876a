#include "core/placement.h"

#include "sys/clock.h"
#include "sys/cpus.h"

#include <kvferry/backend.h>

#define LOOK_EVERY_NS (5 * MILLISECOND)
#define SIGHTINGS_TO_MOVE 12 /* memory that is interleaved over two nodes rarely gives as many */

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
                              .next_look_ns = is_wanted ? 0 : NEVER};
}

void placement_begin(const struct placement *placement)
{
    if (placement->node != NO_NODE)
        move(placement, "network devices");
}

void placement_follow(struct placement *placement, const void *block, uint64_t now_ns)
{
    if (now_ns < placement->next_look_ns)
        return;
    placement->next_look_ns = now_ns + LOOK_EVERY_NS;
    int node = node_of_memory(block);
    placement->sightings = node == placement->candidate ? placement->sightings + 1 : 1;
    placement->candidate = node;
    if (node == NO_NODE || node == placement->node || placement->sightings < SIGHTINGS_TO_MOVE)
        return;
    placement->node = node;
    move(placement, "memory");
}
