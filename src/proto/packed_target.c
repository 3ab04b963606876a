/* Serves packed.c: lends the initiator buffers, gathers READs into them, and scatters WRITEs. */
#include "conn/table.h"
#include "memory/pool.h"

#include <stdlib.h>

/* Those that are lent, and those that a GPU is still scattering. */
#define MAX_BUFFERS (PACK_SLOTS + 2)

extern const struct proto_ops packed_target_proto;

enum stage {
    SLOT_FREE,
    SLOT_PREPARING, /* it waits for a buffer, or for the GPU to gather */
    SLOT_READY,     /* PACKED is still to be sent */
    SLOT_LENT,
};

struct lent_slot {
    enum stage stage;
    enum rejection why;
    struct device *gpu;
    struct pool_buffer buffer;
};

/* A PACK or an UNPACK. It is kept, with its table, if it finds no buffer or no room on the GPU. */
struct job {
    struct list node;
    struct header header;
    uint64_t since_ns;
    struct device *gpu; /* with `buffer`, what an UNPACK has taken from its slot */
    struct pool_buffer buffer;
    uint8_t table[];
};

struct lender {
    struct lent_slot slots[PACK_SLOTS];
    struct list jobs;
    bool may_outlive; /* the initiator's NIC could reach a buffer after the connection has ended */
    unsigned unanswered;       /* slots */
    unsigned held;             /* buffers */
    struct buffer_pool shared; /* on one host */
    int shared_fd;             /* -1, or that pool's memfd until a GPU is there to pin it */
};

static struct lender *lender_of(const struct conn *conn)
{
    return conn_proto_state(conn, &packed_target_proto);
}

static struct lent_slot *slot_of(const struct conn *conn, const struct header *header)
{
    unsigned index =
        header->kind == MESSAGE_UNPACK ? header->flags >> UNPACK_SLOT_SHIFT : header->code;
    return &lender_of(conn)->slots[index % PACK_SLOTS];
}

static void release(struct lender *lender, struct pool_buffer *buffer)
{
    lender->held -= pool_release(buffer);
}

static void kernel_done(struct copy_batch *batch)
{
    struct conn *conn = batch->taker;
    struct job *job = (struct job *)batch->area;
    if (job->header.kind == MESSAGE_PACK) {
        slot_of(conn, &job->header)->stage = SLOT_READY;
        return;
    }
    target_end_staged_write(conn);
    release(lender_of(conn), &job->buffer);
    if (!conn_has_failed(conn))
        target_acknowledge(conn, (struct header){.kind = MESSAGE_ACK, .tag = job->header.tag});
}

/* Launches the copies between the table's blocks and the buffer, or else releases the batch. */
static enum rejection launch(struct conn *conn, struct copy_batch *batch, const struct job *job,
                             const uint8_t *table, uint64_t packed, uint64_t *key_out)
{
    struct blocks blocks = {.batch = batch, .packed = packed};
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    enum rejection why = table_check(conn, &job->header, table, &blocks, key_out);
    if (why) {
        copy_batch_release(batch);
    } else {
        *(struct job *)batch->area = *job;
        batch->on_done = kernel_done;
        stage_launch(conn, batch, NULL);
    }
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    return why;
}

static struct buffer_pool *find_pool(struct conn *conn, const struct device *gpu)
{
    struct lender *lender = lender_of(conn);
    if (!conn_passes_fds(conn))
        return pool_find(gpu, conn->worker->config.backend_index);
    if (gpu && lender->shared_fd >= 0) {
        if (pool_open_shared(&lender->shared, gpu, lender->shared_fd, PACK_SLOTS) != KVF_OK)
            kvf_log(KVF_LOG_WARN, "staging for peer '%s' takes extra copies: %s", conn->in.name,
                    kvf_last_error());
        close_fd(&lender->shared_fd);
    }
    return pool_is_pinned_for(&lender->shared, gpu) ? &lender->shared : NULL;
}

/* Gives the slot a buffer, or a rejection. Returns false while it must wait. */
static bool find_buffer(struct conn *conn, struct lent_slot *slot, const struct job *job,
                        const uint8_t *table)
{
    struct lender *lender = lender_of(conn);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    slot->gpu = table_device(conn, &job->header, table);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    struct buffer_pool *pool = find_pool(conn, slot->gpu);
    if (pool && lender->held < MAX_BUFFERS && pool_take(pool, lender->held, true, &slot->buffer)) {
        lender->held++;
        return true;
    }
    if (pool && lender->held)
        return false;
    if (pool && conn->worker->now_ns - job->since_ns < PACK_BUFFER_WAIT_NS) {
        conn->worker->must_poll = true;
        return false;
    }
    slot->why = slot->gpu ? REJECT_NO_BUFFER : REJECT_UNKNOWN_KEY;
    return true;
}

/* These two return false while the job must wait. */

static bool serve_pack(struct conn *conn, const struct job *job, const uint8_t *table)
{
    struct lent_slot *slot = slot_of(conn, &job->header);
    if (!slot->buffer.pool && !find_buffer(conn, slot, job, table))
        return false;
    if (!slot->why && job->header.value) {
        struct copy_batch *batch = stage_take(conn, slot->gpu, QUEUE_STAGE_OUT, true);
        if (!batch)
            return false;
        slot->why = launch(conn, batch, job, table, slot->buffer.address, &(uint64_t){0});
        if (!slot->why)
            return true;
        release(lender_of(conn), &slot->buffer);
    }
    if (slot->why == REJECT_MALFORMED)
        conn_malformed(conn, "a table of blocks does not match its payload");
    slot->stage = SLOT_READY;
    return true;
}

static bool serve_unpack(struct conn *conn, struct job *job, const uint8_t *table)
{
    kvf_status status =
        job->buffer.pool->region ? device_set_flush_rdma(&conn->agent->devices) : KVF_OK;
    if (status)
        conn_fail_with_last_error(conn, status);
    if (status || !target_begin_staged_write(conn))
        return false;
    struct copy_batch *batch = stage_take(conn, job->gpu, QUEUE_STAGE_IN, true);
    uint64_t key;
    enum rejection why =
        batch ? launch(conn, batch, job, table, job->buffer.address, &key) : REJECT_NONE;
    if (!batch || why)
        target_end_staged_write(conn);
    if (why) {
        release(lender_of(conn), &job->buffer);
        target_reject(conn, job->header.tag, why, key);
    }
    return batch;
}

static bool serve(struct conn *conn, struct job *job, const uint8_t *table)
{
    return job->header.kind == MESSAGE_PACK ? serve_pack(conn, job, table)
                                            : serve_unpack(conn, job, table);
}

static void defer(struct conn *conn, struct job *job, const uint8_t *table)
{
    size_t table_bytes = job->header.count * ENTRY_BYTES;
    struct job *kept = malloc(sizeof *kept + table_bytes);
    if (!kept) {
        release(lender_of(conn), &job->buffer);
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a frame");
        return;
    }
    *kept = *job;
    memcpy(kept->table, table, table_bytes);
    list_append(&lender_of(conn)->jobs, &kept->node);
}

static void take_message(struct conn *conn, const struct header *header, struct reader *body)
{
    struct lent_slot *slot = slot_of(conn, header);
    const uint8_t *table = read_raw(body, header->count * ENTRY_BYTES);
    if (body->failed || header->count > MAX_PACK_ENTRIES || header->value > POOL_BUFFER_BYTES ||
        slot->stage != (header->kind == MESSAGE_PACK ? SLOT_FREE : SLOT_LENT)) {
        conn_malformed(conn, "a message about packed blocks is cut short or out of turn");
        return;
    }
    struct lender *lender = lender_of(conn);
    if (header->kind == MESSAGE_PACK && (header->flags & FLAG_SHARES_POOL) &&
        conn_passes_fds(conn) && !lender->shared.count && lender->shared_fd < 0)
        lender->shared_fd = conn->port->transport.take_fd(conn->channel);
    struct job job = {.header = *header,
                      .since_ns = conn->worker->now_ns,
                      .gpu = slot->gpu,
                      .buffer = slot->buffer};
    *slot = (struct lent_slot){.stage = header->kind == MESSAGE_PACK ? SLOT_PREPARING : SLOT_FREE};
    lender->unanswered += header->kind == MESSAGE_PACK;
    if (header->kind == MESSAGE_UNPACK)
        table_take_fence(conn, header, table);
    if (header->kind == MESSAGE_RELEASE)
        release(lender, &job.buffer);
    else if (!serve(conn, &job, table))
        defer(conn, &job, table);
    conn_activate(conn);
}

static void take_release(struct conn *conn, const struct header *header, struct reader *body)
{
    struct lender *lender = lender_of(conn);
    if (!(header->flags & FLAG_DROPS_POOL)) {
        take_message(conn, header, body);
    } else if (lender->held) {
        conn_malformed(conn, "buffers were dropped while in use");
    } else {
        pool_close_shared(&lender->shared);
        close_fd(&lender->shared_fd);
    }
}

static bool answer(struct conn *conn, struct lent_slot *slot, unsigned index)
{
    struct header packed = {
        .kind = MESSAGE_PACKED, .code = slot->why, .count = target_service_us(conn), .tag = index};
    struct kvf_bytes rkey = {0};
    if (!slot->why && !slot->buffer.pool->region) {
        packed.value = slot->buffer.address - slot->buffer.pool->start;
    } else if (!slot->why) {
        const struct region *pool = slot->buffer.pool->region;
        packed.flags = pool_is_on_device(slot->buffer.pool) ? FLAG_ON_DEVICE : 0;
        packed.epoch = pool->key;
        packed.value = slot->buffer.address;
        rkey = pool->handles[conn->worker->config.backend_index].rkey;
    }
    if (!conn_send_message(conn, &packed, rkey.data, rkey.length))
        return false;
    slot->stage = slot->why ? SLOT_FREE : SLOT_LENT;
    lender_of(conn)->unanswered--;
    return true;
}

/* Jobs keep no order, since a PACK may wait for the buffer of a later UNPACK. */
static bool serve_waiting(struct conn *conn, void *state)
{
    struct lender *lender = state;
    bool worked = false;
    LIST_FOR_EACH (node, &lender->jobs) {
        struct job *job = CONTAINER_OF(node, struct job, node);
        if (conn_has_failed(conn) || !serve(conn, job, job->table))
            continue;
        list_remove(node);
        free(job);
        worked = true;
    }
    for (unsigned i = 0; lender->unanswered && i < PACK_SLOTS; i++)
        worked |= lender->slots[i].stage == SLOT_READY && answer(conn, &lender->slots[i], i);
    return worked;
}

static bool has_work(const void *state)
{
    const struct lender *lender = state;
    return lender->unanswered || !list_is_empty(&lender->jobs);
}

static bool may_lend(const struct conn *conn)
{
    return conn->inbound && (initiator_may_use_rma(conn) || conn_passes_fds(conn));
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    struct lender *lender = state;
    lender->may_outlive = !conn_passes_fds(conn) && !conn->rma.is_stoppable;
    list_init(&lender->jobs);
    lender->shared_fd = -1;
    return KVF_OK;
}

/* An initiator that was only cut off may still post within its term, and its NIC then retries. */
static void close_conn(void *state)
{
    struct lender *lender = state;
    for (struct lent_slot *slot = lender->slots; slot < lender->slots + PACK_SLOTS; slot++) {
        if (slot->stage == SLOT_LENT && lender->may_outlive)
            pool_release_at(&slot->buffer, clock_ns() + 3 * PACK_TERM_NS);
        pool_release(&slot->buffer);
    }
    for (struct list *node; (node = list_pop(&lender->jobs));) {
        struct job *job = CONTAINER_OF(node, struct job, node);
        pool_release(&job->buffer);
        free(job);
    }
    pool_close_shared(&lender->shared);
    close_fd(&lender->shared_fd);
}

static const struct handler handlers[] = {{MESSAGE_PACK, take_message},
                                          {MESSAGE_UNPACK, take_message},
                                          {MESSAGE_RELEASE, take_release},
                                          {0, NULL}};

const struct proto_ops packed_target_proto = {
    .capability = CAPABILITY_PACKED,
    .handlers = handlers,
    .conn_state_bytes = sizeof(struct lender),
    .suits = may_lend,
    .open = open_conn,
    .poll = serve_waiting,
    .is_busy = has_work,
    .close = close_conn,
};
