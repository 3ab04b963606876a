#include "bench/batch.h"

#include <stdlib.h>

#include "fail.h"

static struct kvf_desc *adjacent_blocks(uint64_t address, const struct row *row)
{
    struct kvf_desc *blocks = allocate(row->batch_size, sizeof *blocks);
    for (uint64_t i = 0; i < row->batch_size; i++)
        blocks[i] = (struct kvf_desc){address + i * row->block_size, row->block_size, 0};
    return blocks;
}

static void prepare_lists(struct batch *batch)
{
    const struct side *side = batch->side;
    size_t count = batch->row->batch_size;
    require(kvf_list_prepare(side->agent, NULL, side->flags->initiator_type, batch->local, count,
                             &batch->local_list),
            "prepare the initiator's list");
    require(kvf_list_prepare(side->agent, side->channel.peer, side->flags->target_type,
                             batch->remote, count, &batch->remote_list),
            "prepare the target's list");
    batch->indices = allocate(count, sizeof *batch->indices);
    for (size_t i = 0; i < count; i++)
        batch->indices[i] = (int64_t)i;
}

struct batch batch_create(const struct side *side, const struct row *row, uint64_t target_address,
                          uint64_t thread)
{
    uint64_t offset = thread * side->buffer.slice_size;
    struct batch batch = {
        .side = side,
        .row = row,
        .local = adjacent_blocks(buffer_region(&side->buffer).address + offset, row),
        .remote = adjacent_blocks(target_address + offset, row),
    };
    for (uint64_t i = 0; side->store && i < row->batch_size; i++)
        batch.remote[i] = store_block(side->store, row, thread, i);
    if (side->flags->prepared_xfer)
        prepare_lists(&batch);
    return batch;
}

void batch_destroy(struct batch *batch)
{
    kvf_list_destroy(batch->local_list);
    kvf_list_destroy(batch->remote_list);
    free(batch->indices);
    free(batch->local);
    free(batch->remote);
}

kvf_xfer *batch_request(const struct batch *batch, kvf_op op)
{
    const struct side *side = batch->side;
    const struct row *row = batch->row;
    kvf_xfer *xfer;
    kvf_status status;
    if (side->flags->prepared_xfer) {
        status = kvf_xfer_pick(op, batch->local_list, batch->indices, batch->remote_list,
                               batch->indices, row->batch_size, NULL, &xfer);
    } else {
        /* NIXL merges neighbours only in prepared lists, and the figures are meant to compare. */
        struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
        status = kvf_xfer_create(side->agent, op, side->flags->initiator_type, batch->local,
                                 side->channel.peer, side->flags->target_type, batch->remote,
                                 row->batch_size, &opts, &xfer);
    }
    require(status, "create a request");
    if (!side->store)
        require(kvf_xfer_set_notification(xfer, &row->number, sizeof row->number),
                "attach a notification");
    return xfer;
}
