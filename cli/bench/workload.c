#include "bench/workload.h"

#include <stdlib.h>

#define MAX_RUNS ((uint64_t)1 << 18)

static uint64_t partition_count(const struct side *side)
{
    return side->flow_count * side->flags->num_threads;
}

/* Adjacent blocks are one run of bytes, and scattered ones a run each. */
static uint64_t run_length(const struct side *side)
{
    return side->row->block_size * (side->flags->scattered ? 1 : side->row->batch_size);
}

/* Each of the two copying threads needs a piece, even if there is only one request. */
static uint64_t max_piece_bytes(const struct side *side)
{
    return smaller(MAX_PIECE_BYTES,
                   side->flags->scattered ? UINT64_MAX : (run_length(side) + 1) / 2);
}

static size_t twin_size(const struct side *side)
{
    const struct layout *layout = &side->layouts[side->role];
    return partition_count(side) * layout->slot_count * layout->stride;
}

uint64_t workload_cycle_bytes(const struct side *side)
{
    return partition_count(side) * side->layouts[side->role].period * side->row->batch_size *
           side->row->block_size;
}

struct workload workload_create(const struct side *side, uint64_t bytes, bool has_twin)
{
    bytes = smaller(bytes, MAX_RUNS * smaller(run_length(side), MAX_PIECE_BYTES));
    size_t capacity = bytes / max_piece_bytes(side) + bytes / run_length(side) + 2;
    struct workload workload = {
        .side = side,
        .twin = has_twin ? pages_allocate(side->flags, twin_size(side)) : NULL,
        .bytes = bytes,
        .pieces = allocate(capacity + PIECES_AHEAD, sizeof(struct piece)),
        .next_request = (side->row->warmup_posts + side->row->timed_posts) * partition_count(side),
    };
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++)
        workload.slots[role] = allocate(side->row->batch_size, sizeof(int64_t));
    return workload;
}

void workload_destroy(struct workload *workload)
{
    if (workload->twin)
        pages_free(workload->side->flags, workload->twin, twin_size(workload->side));
    free(workload->pieces);
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++)
        free(workload->slots[role]);
}

/* Returns how many of the `wanted` bytes are still missing. */
static uint64_t add_request(struct workload *workload, uint64_t wanted)
{
    const struct side *side = workload->side;
    const struct flags *flags = side->flags;
    const struct layout *layout = &side->layouts[side->role];
    uint64_t partition = workload->next_request % partition_count(side);
    uint64_t turn = workload->next_request++ / partition_count(side);
    for (enum role role = INITIATOR; role < ROLE_COUNT; role++)
        layout_pick(&side->layouts[role], turn, workload->slots[role]);
    unsigned char *own = side->buffers[partition / flags->num_threads].bytes +
                         partition % flags->num_threads * sweep_partition_size(flags);

    uint64_t runs = flags->scattered ? layout->batch_size : 1;
    for (uint64_t run = 0; run < runs && wanted > 0; run++) {
        uint64_t from = (uint64_t)workload->slots[side->role][run] * layout->stride;
        uint64_t to =
            (partition * layout->slot_count + (uint64_t)workload->slots[!side->role][run]) *
            layout->stride;
        for (uint64_t left = smaller(run_length(side), wanted); left > 0;) {
            uint64_t length = smaller(left, max_piece_bytes(side));
            workload->pieces[workload->count++] =
                (struct piece){workload->twin ? workload->twin + to : NULL, own + from, length};
            from += length;
            to += length;
            left -= length;
            wanted -= length;
        }
    }
    return wanted;
}

void workload_advance(struct workload *workload)
{
    workload->count = 0;
    for (uint64_t wanted = workload->bytes; wanted > 0;)
        wanted = add_request(workload, wanted);
}
