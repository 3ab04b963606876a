/* Turning a claim into a batch of extents, and having the backend run it. */
#include "memory/cuda/gpu.h"
#include "storage/internal.h"

#include <inttypes.h>
#include <stdlib.h>

static void free_tables(struct hand *hand)
{
    free(hand->shares);
    free(hand->extents);
    free(hand->vectors);
    free((void *)hand->memories);
    hand->capacity = 0;
}

static kvf_status reserve_tables(struct hand *hand, size_t shares)
{
    if (shares <= hand->capacity)
        return KVF_OK;
    size_t capacity = max_u64(2 * shares, 64);
    free_tables(hand);
    hand->shares = calloc(capacity, sizeof *hand->shares);
    hand->extents = calloc(capacity, sizeof *hand->extents);
    hand->vectors = calloc(capacity, sizeof *hand->vectors);
    hand->memories = (void **)calloc(capacity, sizeof *hand->memories);
    if (!hand->shares || !hand->extents || !hand->vectors || !hand->memories)
        return FAIL_NO_MEMORY("a batch");
    hand->capacity = capacity;
    return KVF_OK;
}

static kvf_status hold(struct hand *hand, struct region *region)
{
    if (hand->held_count == hand->held_capacity) {
        size_t capacity = max_u64(2 * hand->held_capacity, 64);
        void *held = reallocarray((void *)hand->held, capacity, sizeof(struct region *));
        if (!held)
            return FAIL_NO_MEMORY("a batch");
        hand->held = (struct region **)held;
        hand->held_capacity = capacity;
    }
    atomic_fetch_add(&region->hardware_users, 1);
    hand->held[hand->held_count++] = region;
    return KVF_OK;
}

void hand_let_go(struct hand *hand)
{
    while (hand->held_count)
        atomic_fetch_sub(&hand->held[--hand->held_count]->hardware_users, 1);
}

/* One side's regions, as a batch goes through them. */
struct trail {
    struct region *first, *last; /* of the latest share */
};

static kvf_status check_memory(struct hand *hand, const struct region *region)
{
    if (hand->batch.op == KVF_READ && region->read_only)
        return KVF_FAIL(KVF_ERR_INVALID, "the local memory is read-only");
    if (region->home == HOME_FOREIGN)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "GPU memory that is not CUDA's cannot be staged");
    hand->is_staged |= hand->gpu && hand->gpu != region->gpu;
    hand->gpu = region->gpu;
    return KVF_OK;
}

static kvf_status follow(struct hand *hand, enum side side, struct place at, uint64_t length,
                         struct trail *trail)
{
    const struct storage_config *config = &hand->storage->config;
    struct region_filter filter = {1U << config->backend_index,
                                   hand->claim.errand->last_stamp[side]};
    trail->first = NULL;
    for (uint64_t end = at.address + length; at.address < end; at.address = trail->last->end) {
        if (!region_holds(trail->last, at.device, at.address)) {
            trail->last = region_map_at(config->regions, at, filter);
            if (!trail->last)
                return KVF_FAIL(KVF_ERR_NOT_FOUND,
                                "%s at 0x%" PRIx64 " (device %" PRIu64 ") " DEREGISTERED_SINCE,
                                side == LOCAL ? "local memory" : "the storage", at.address,
                                at.device);
            kvf_status status = hold(hand, trail->last);
            if (!status && side == LOCAL)
                status = check_memory(hand, trail->last);
            if (status)
                return status;
        }
        trail->first = trail->first ? trail->first : trail->last;
    }
    return trail->first ? KVF_OK : KVF_FAIL(KVF_ERR_INVALID, "a block is empty");
}

static struct extent *extent_for(struct hand *hand, struct stored_file *file, uint64_t offset)
{
    struct batch *batch = &hand->batch;
    size_t vectors = 0;
    if (batch->count) {
        struct extent *last = &batch->extents[batch->count - 1];
        if ((last->file == file || batch->object) && last->offset + last->length == offset)
            return last;
        vectors = (size_t)(last->vectors - hand->vectors) + last->vector_count;
    }
    batch->extents[batch->count] = (struct extent){.file = file,
                                                   .offset = offset,
                                                   .vectors = hand->vectors + vectors,
                                                   .memories = hand->memories + vectors};
    return &batch->extents[batch->count++];
}

static void add_share(struct hand *hand, struct share *share, struct extent *extent, void *memory)
{
    share->extent = (size_t)(extent - hand->extents);
    share->start = extent->length;
    extent->length += share->length;

    size_t next = (size_t)(extent->vectors - hand->vectors) + extent->vector_count;
    if (extent->vector_count) {
        struct iovec *last = &hand->vectors[next - 1];
        if ((uintptr_t)last->iov_base + last->iov_len == share->address &&
            hand->memories[next - 1] == memory) {
            last->iov_len += share->length;
            return;
        }
    }
    hand->vectors[next] = (struct iovec){(void *)(uintptr_t)share->address, share->length};
    hand->memories[next] = memory;
    extent->vector_count++;
}

static kvf_status add_shares(struct hand *hand)
{
    const struct claim *claim = &hand->claim;
    const struct errand *errand = claim->errand;
    struct trail trails[SIDES] = {{NULL, NULL}, {NULL, NULL}};
    uint64_t left = claim->bytes;
    for (size_t i = 0; i < claim->shares; i++) {
        const struct segment *segment = errand_segment(errand, claim->from.index + i);
        uint64_t skipped = i ? 0 : claim->from.offset;
        struct share *share = &hand->shares[i];
        *share = (struct share){.descriptor = errand->order[claim->from.index + i],
                                .address = segment->address[LOCAL] + skipped,
                                .length = min_u64(segment->length - skipped, left)};
        left -= share->length;
        for (enum side side = LOCAL; side < SIDES; side++) {
            struct place at = {errand->plan->type[side], segment->device[side],
                               segment->address[side] + skipped};
            kvf_status status = follow(hand, side, at, share->length, &trails[side]);
            if (status)
                return status;
        }
        struct stored_file *file = file_of(hand->storage, trails[REMOTE].first);
        const struct region *memory = trails[LOCAL].first;
        void *handle = memory->hardware[hand->storage->config.backend_index].handle;
        hand->is_staged |=
            hand->gpu && !(file->takes_vram && handle && memory == trails[LOCAL].last);
        add_share(hand, share, extent_for(hand, file, segment->address[REMOTE] + skipped), handle);
    }
    return KVF_OK;
}

kvf_status hand_prepare(struct hand *hand)
{
    const struct claim *claim = &hand->claim;
    const struct storage_config *config = &hand->storage->config;
    kvf_status status = reserve_tables(hand, claim->shares);
    struct batch *batch = &hand->batch;
    *batch = (struct batch){.op = claim->errand->op,
                            .extents = hand->extents,
                            .is_alone = claim->is_alone,
                            .object = claim->object ? &claim->object->work : NULL,
                            .stall_ns = config->stall_ns,
                            .stop = &claim->errand->stop,
                            .due_ns = claim->errand->due_ns};
    hand->gpu = NULL;
    hand->is_staged = false;
    if (!status && !hand->channel)
        status = config->ops->channel_open(config->backend, &hand->channel);
    if (status)
        return status;
    pthread_rwlock_rdlock(&config->regions->lock);
    status = add_shares(hand);
    pthread_rwlock_unlock(&config->regions->lock);
    return status;
}

static kvf_status run_staged(struct hand *hand)
{
    kvf_status status = staging_lay_out(hand);
    if (!status && hand->batch.op == KVF_WRITE)
        status = staging_copy(hand);
    if (status)
        return status;
    hand->storage->config.ops->run(hand->channel, &hand->batch);
    return hand->batch.op == KVF_READ ? staging_copy(hand) : KVF_OK;
}

kvf_status hand_run(struct hand *hand)
{
    if (hand->is_staged)
        return run_staged(hand);
    struct cuda_visit visit;
    hand->batch.in_vram = hand->gpu;
    kvf_status status = hand->batch.in_vram ? cuda_enter(hand->gpu->context, &visit) : KVF_OK;
    if (status)
        return status;
    hand->storage->config.ops->run(hand->channel, &hand->batch);
    if (hand->batch.in_vram)
        cuda_leave(&visit);
    return KVF_OK;
}

kvf_status hand_seal(struct hand *hand, bool keep)
{
    /* NULL if the channel could not be opened. The backend then discards the parts later. */
    return hand->storage->config.ops->seal(hand->channel, &hand->batch, keep);
}

void hand_close(struct hand *hand)
{
    if (hand->channel)
        hand->storage->config.ops->channel_close(hand->channel);
    staging_free(hand);
    free_tables(hand);
    free((void *)hand->held);
}
