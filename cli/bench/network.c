/* A run between processes. Each takes the same steps, as an initiator or as a target. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/limit.h"
#include "bench/report.h"

/* Tells each initiator where its flows end. */
static void exchange_regions(struct side *side)
{
    const struct flags *flags = side->flags;
    const struct group *group = side->group;
    struct kvf_desc regions[MAX_DEVICES] = {0};
    for (uint64_t i = 0; i < side->flow_count; i++)
        regions[i] = side->buffers[i].region;
    struct kvf_desc *all = group_gather(group, regions, sizeof regions, "start its agent");

    void *metadata = NULL;
    size_t length = 0;
    if (side->role == TARGET)
        require(kvf_metadata_export(side->agent, NULL, &metadata, &length), "export metadata");
    struct message *blobs =
        group_share(group, metadata ? metadata : "", length, "send its metadata");
    kvf_free(metadata);

    for (uint64_t i = 0; side->role == INITIATOR && i < side->flow_count; i++) {
        uint64_t flow = side->buffers[i].flow;
        uint64_t rank = process_count(flags, INITIATOR) + flow / flows_per_process(flags, TARGET);
        side->far_regions[i] = all[rank * MAX_DEVICES + flow - first_flow_of(flags, rank)];
        if (i % flows_per_request(flags) != 0)
            continue;
        char *name;
        require(kvf_peer_add(side->agent, blobs[rank].bytes, blobs[rank].length, &name),
                "add the target");
        snprintf(side->peers[i / flows_per_request(flags)], sizeof *side->peers, "%s", name);
        kvf_free(name);
    }
    group_free_messages(group, blobs);
    free(all);
}

static void run_row(struct side *side, struct report *report)
{
    const struct group *group = side->group;
    side_apply_pattern(side, side_is_source(side) ? FILL_SOURCE : FILL_DESTINATION);
    group_barrier(group, "fill its buffer");
    struct measurement own = side->role == INITIATOR ? measure_row(side) : serve_row(side);
    struct measurement *all = group_gather(group, &own, sizeof own, "confirm the transfers");
    if (!side_is_source(side))
        side_apply_pattern(side, VERIFY);
    group_barrier(group, "check its buffer");

    struct limit limit = limit_measure(side, &all[0]);
    if (group->rank == 0)
        report_row(report, side->row, all, group->size, limit);
    free(all);
}

static void warn_of_small_pool(const struct flags *flags)
{
#ifdef _SC_LEVEL3_CACHE_SIZE
    long cache_size = sysconf(_SC_LEVEL3_CACHE_SIZE);
    uint64_t pool_size =
        sweep_partition_size(flags) * flags->num_threads * flows_per_request(flags);
    if (flags->scattered && cache_size > 0 && pool_size <= (uint64_t)cache_size)
        fprintf(stderr, "kvferry: the pool fits in the cache of %ld bytes; raise --pool_size\n",
                cache_size);
#else
    (void)flags;
#endif
}

void network_run(struct flags *flags, struct group *group)
{
    /* Rank 0 opens first, so that a bad backend or option is reported once. */
    struct side side;
    if (group->rank != 0)
        group_barrier(group, "start its agent");
    side_open(&side, flags, group);
    if (group->rank == 0)
        group_barrier(group, "start");
    group->idle_agent = flags->enable_pt ? NULL : side.agent;
    exchange_regions(&side);

    struct report report = {.flags = flags};
    if (group->rank == 0) {
        warn_of_small_pool(flags);
        report_begin(&report);
    }
    for (struct row row = {0}; sweep_next(flags, &row);) {
        side_begin_row(&side, &row);
        run_row(&side, &report);
        side_end_row(&side);
    }
    if (group->rank == 0)
        report_end(&report);
    group->idle_agent = NULL;
    side_close(&side);
}
