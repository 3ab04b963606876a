#include "bench/batch.h"

#include <stdlib.h>

/* Describes some slots of one partition; with NULL for `slots`, the first ones. */
static void describe_slots(const struct batch *batch, enum role role, uint64_t flow,
                           const int64_t *slots, size_t count, struct kvf_desc *blocks)
{
    const struct side *side = batch->side;
    const struct layout *layout = &side->layouts[role];
    struct kvf_desc region = role == TARGET ? side->far_regions[flow] : side->buffers[flow].region;
    uint64_t start = region.address + batch->thread * sweep_partition_size(side->flags);
    uint64_t partition = flow * side->flags->num_threads + batch->thread;
    for (size_t i = 0; i < count; i++) {
        uint64_t slot = slots ? (uint64_t)slots[i] : i;
        if (role == TARGET && side->store)
            blocks[i] = store_block(side->store, side->row, partition * layout->slot_count + slot);
        else
            blocks[i] = (struct kvf_desc){start + slot * layout->stride, side->row->block_size,
                                          region.device};
    }
}

static void prepare_list(struct batch *batch, uint64_t peer, enum role role)
{
    const struct side *side = batch->side;
    uint64_t flows = flows_per_request(side->flags);
    uint64_t slots = side->layouts[role].slot_count;
    struct kvf_desc *blocks = allocate(flows * slots, sizeof *blocks);
    for (uint64_t i = 0; i < flows; i++)
        describe_slots(batch, role, peer * flows + i, NULL, slots, blocks + i * slots);
    require(kvf_list_prepare(side->agent, role == TARGET ? side->peers[peer] : NULL,
                             side->flags->types[role], blocks, flows * slots,
                             &batch->lists[peer][role]),
            "prepare a list");
    free(blocks);
}

struct batch batch_create(const struct side *side, uint64_t thread)
{
    const struct flags *flags = side->flags;
    struct batch batch = {
        .side = side, .thread = thread, .count = flows_per_request(flags) * side->row->batch_size};
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++) {
        batch.indices[role] = allocate(batch.count, sizeof(int64_t));
        batch.blocks[role] = allocate(batch.count, sizeof(struct kvf_desc));
        for (uint64_t peer = 0; flags->prepared_xfer && peer < peer_count(flags, INITIATOR); peer++)
            prepare_list(&batch, peer, role);
    }
    return batch;
}

void batch_destroy(struct batch *batch)
{
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++) {
        for (uint64_t peer = 0; peer < MAX_DEVICES; peer++)
            kvf_list_destroy(batch->lists[peer][role]);
        free(batch->indices[role]);
        free(batch->blocks[role]);
    }
}

/* Sets the indices for a prepared list, or else the blocks. */
static void choose_blocks(struct batch *batch, enum role role, uint64_t peer, uint64_t turn)
{
    const struct flags *flags = batch->side->flags;
    const struct layout *layout = &batch->side->layouts[role];
    uint64_t flows = flows_per_request(flags);
    size_t size = layout->batch_size;
    int64_t *slots = batch->indices[role];
    layout_pick(layout, turn, slots);
    for (uint64_t flow = 0; flow < flows; flow++) {
        if (!flags->prepared_xfer)
            describe_slots(batch, role, peer * flows + flow, slots, size,
                           batch->blocks[role] + flow * size);
        for (size_t i = 0; flags->prepared_xfer && flow > 0 && i < size; i++)
            slots[flow * size + i] = slots[i] + (int64_t)(flow * layout->slot_count);
    }
}

kvf_xfer *batch_request(struct batch *batch, uint64_t peer, uint64_t turn, kvf_op op)
{
    const struct side *side = batch->side;
    const struct flags *flags = side->flags;
    choose_blocks(batch, INITIATOR, peer, turn);
    choose_blocks(batch, TARGET, peer, turn);
    if (flags->reregister_mem)
        require(kvf_memory_register(side->agent, flags->types[INITIATOR], batch->blocks[INITIATOR],
                                    batch->count, NULL),
                "register a request's blocks");

    kvf_xfer *xfer;
    kvf_status status;
    if (flags->prepared_xfer) {
        status = kvf_xfer_pick(op, batch->lists[peer][INITIATOR], batch->indices[INITIATOR],
                               batch->lists[peer][TARGET], batch->indices[TARGET], batch->count,
                               NULL, &xfer);
    } else {
        /* NIXL merges neighbours only in prepared lists, and the figures are meant to compare. */
        struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
        status = kvf_xfer_create(side->agent, op, flags->types[INITIATOR], batch->blocks[INITIATOR],
                                 side->peers[peer], flags->types[TARGET], batch->blocks[TARGET],
                                 batch->count, &opts, &xfer);
    }
    require(status, "create a request");
    if (!side->store)
        require(kvf_xfer_set_notification(xfer, &side->row->number, sizeof side->row->number),
                "attach a notification");
    return xfer;
}

void batch_release(struct batch *batch, uint64_t peer, uint64_t turn, kvf_xfer *xfer)
{
    const struct side *side = batch->side;
    require(kvf_xfer_destroy(xfer), "release a request");
    if (!side->flags->reregister_mem)
        return;
    choose_blocks(batch, INITIATOR, peer, turn);
    require(kvf_memory_deregister(side->agent, side->flags->types[INITIATOR],
                                  batch->blocks[INITIATOR], batch->count),
            "deregister a request's blocks");
}
