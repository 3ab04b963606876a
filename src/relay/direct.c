/* Large blocks by hardware put and get. Only a bounded amount is posted at a time, since what has
 * been posted cannot be cancelled, only drained. */
#include "relay/gpu.h"
#include "relay/walk.h"

#include <stdlib.h>

#define POOL_BATCHES 16
#define BATCH_BYTES (2 * MIB)

struct pooled_batch {
    struct direct_operation operation;
    void *local[KVF_MAX_DIRECT_BLOCKS];
    uint64_t remote[KVF_MAX_DIRECT_BLOCKS];
    size_t lengths[KVF_MAX_DIRECT_BLOCKS];
};

struct direct_pool {
    struct list unused;
    struct pooled_batch batches[POOL_BATCHES];
};

kvf_status direct_open(kvf_link *link)
{
    struct direct_pool *pool = malloc(sizeof *pool);
    if (!pool)
        return FAIL_NO_MEMORY("a connection");
    list_init(&pool->unused);
    for (size_t i = 0; i < POOL_BATCHES; i++)
        list_append(&pool->unused, &pool->batches[i].operation.node);
    link->out.direct = pool;
    return KVF_OK;
}

static void begin_operation(struct direct_operation *operation, struct job *job,
                            struct region *region)
{
    operation->link = job->link;
    operation->job = job;
    operation->region = region;
    job->batches_out++;
    job->link->out.batches_out++;
}

static bool needs_lease(const struct job *job)
{
    return job->link->direct_mapped_types & (1U << job->plan.type[REMOTE]);
}

/* Takes blocks for as long as both sides stay in one region. Returns their bytes. */
static uint64_t fill_batch(struct pooled_batch *pooled, const struct job *job, struct walk *walk,
                           struct region *regions[SIDES])
{
    struct kvf_direct_batch *batch = &pooled->operation.batch;
    *batch = (struct kvf_direct_batch){.op = job->op,
                                       .local = pooled->local,
                                       .remote = pooled->remote,
                                       .lengths = pooled->lengths};
    uint64_t room = BATCH_BYTES;
    while (room && batch->count < KVF_MAX_DIRECT_BLOCKS) {
        uint64_t length = walk_peek(walk, room, true, true);
        if (!length)
            break;
        if (batch->count &&
            (walk->region[LOCAL] != regions[LOCAL] || walk->region[REMOTE] != regions[REMOTE]))
            break;
        regions[LOCAL] = walk->region[LOCAL];
        regions[REMOTE] = walk->region[REMOTE];
        pooled->local[batch->count] = (void *)(uintptr_t)walk->address[LOCAL];
        pooled->remote[batch->count] = walk->address[REMOTE];
        pooled->lengths[batch->count++] = length;
        room -= length;
        walk_advance(walk, length);
    }
    return BATCH_BYTES - room;
}

/* KVF_IN_PROGRESS where the job must wait for a lease. */
static kvf_status post_batch(kvf_link *link, struct job *job)
{
    struct pooled_batch *pooled =
        CONTAINER_OF(link->out.direct->unused.next, struct pooled_batch, operation.node);
    struct kvf_direct_batch *batch = &pooled->operation.batch;
    struct walk walk = {
        .job = job, .at = job->direct, .shortest = job->direct_threshold, .longest = UINT64_MAX};
    struct region *regions[SIDES] = {NULL, NULL};
    uint64_t bytes = fill_batch(pooled, job, &walk, regions);
    if (!walk.status && regions[LOCAL] && needs_lease(job) &&
        !loan_permits(link, regions[REMOTE]->key))
        return KVF_IN_PROGRESS;
    job->direct = walk.at;
    if (walk.status || !regions[LOCAL])
        return walk.status;

    unsigned backend = link->relay->backend_index;
    batch->local_handle = regions[LOCAL]->hardware[backend].handle;
    batch->remote_key_id = regions[REMOTE]->key;
    batch->remote_key = regions[REMOTE]->hardware[backend].packed;
    list_remove(&pooled->operation.node);
    /* Pairs with kvf_memory_deregister(), which waits for this to fall again. */
    atomic_fetch_add(&regions[LOCAL]->hardware_users, 1);
    begin_operation(&pooled->operation, job, regions[LOCAL]);
    link->out.leased_batches += needs_lease(job);
    job->direct_bytes += bytes;
    job->operations += batch->count;
    job->needs_flush = job->op == KVF_WRITE;
    link->port->carrier.direct_post(link->channel, batch);
    return KVF_OK;
}

static bool post_next_of(kvf_link *link, struct job *job)
{
    struct initiator *out = &link->out;
    struct region_map *local = &link->relay->agent->regions;
    pthread_rwlock_rdlock(&local->lock);
    pthread_rwlock_rdlock(&out->peer->regions->lock);
    kvf_status status = post_batch(link, job);
    pthread_rwlock_unlock(&out->peer->regions->lock);
    pthread_rwlock_unlock(&local->lock);

    if (status == KVF_IN_PROGRESS)
        return false;
    if (job->direct.index == job->plan.count)
        list_remove(&job->direct_node);
    if (status)
        job_fail(job, status);
    else
        job_settle(job);
    return true;
}

bool direct_post_next(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (list_is_empty(&out->direct_jobs) || list_is_empty(&out->direct->unused))
        return false;
    /* A job that waits for a fence or a lease holds up no other. */
    LIST_FOR_EACH (node, &out->direct_jobs) {
        struct job *job = CONTAINER_OF(node, struct job, direct_node);
        if (!job_awaits_fence(job) && post_next_of(link, job))
            return true;
    }
    return false;
}

void direct_flush(struct job *job)
{
    kvf_link *link = job->link;
    job->needs_flush = false;
    if (link->state == LINK_BROKEN) {
        job->flush_failed = true;
        return;
    }
    job->flush.batch = (struct kvf_direct_batch){.op = KVF_WRITE};
    begin_operation(&job->flush, job, NULL);
    link->port->carrier.direct_flush(link->channel, &job->flush.batch);
}

void kvf_direct_done(struct kvf_direct_batch *batch, kvf_status status)
{
    struct direct_operation *operation = CONTAINER_OF(batch, struct direct_operation, batch);
    kvf_link *link = operation->link;
    if (operation->region) {
        atomic_fetch_sub(&operation->region->hardware_users, 1);
        link->out.leased_batches -= needs_lease(operation->job);
    }
    if (status) {
        job_note_failure(operation->job, status);
        /* Without a flush, nothing can tell which puts have landed. */
        if (operation == &operation->job->flush)
            operation->job->flush_failed = true;
    }
    link->advanced = true;
    list_append(&link->out.direct_done, &operation->node);
    link_activate(link);
}

bool direct_reap(kvf_link *link)
{
    struct initiator *out = &link->out;
    bool worked = !list_is_empty(&out->direct_done);
    for (struct list *node; (node = list_pop(&out->direct_done));) {
        struct direct_operation *operation = CONTAINER_OF(node, struct direct_operation, node);
        struct job *job = operation->job;
        if (operation != &job->flush)
            list_append(&out->direct->unused, node);
        out->batches_out--;
        job->batches_out--;
        if (job->status)
            job_fail(job, job->status);
        else
            job_settle(job);
    }
    return worked;
}
