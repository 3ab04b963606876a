/* Large blocks by the transport's puts and gets, in place. Only a bounded amount is posted at a
 * time, since what has been posted cannot be cancelled, only drained. */
#include "conn/conn.h"
#include "worker/walk.h"

#include <stdio.h>
#include <stdlib.h>

#define POOL_BATCHES 17 /* bulk requests never take the last */
#define BATCH_BYTES (2 * MIB)

extern const struct proto_ops rma_proto;

struct pooled_batch {
    struct rma_op op;
    void *local[KVF_MAX_DIRECT_BLOCKS];
    uint64_t remote[KVF_MAX_DIRECT_BLOCKS];
    size_t lengths[KVF_MAX_DIRECT_BLOCKS];
};

struct rma_state {
    struct pooled_batch *pool; /* NULL on a connection that posts none */
    struct list unused, done;
};

static bool needs_lease(const struct request *request, const struct conn *conn)
{
    return conn->rma.mapped_types & (1U << request->plan.type[REMOTE]);
}

/* On one host a NIC beats shared memory only for GPU memory, which it keeps off the host. */
static enum fit choose_network_conn(struct request *request, struct proto_choice *choice)
{
    char *refusal = request->conn->out.rma_refusal;
    if (!request_uses_gpu(request) || (request->traits & REQUEST_NO_RKEY) ||
        request->rkey_may_be_stale)
        return FIT_DECLINED;
    const struct conn *known = request->endpoint->conns[ROLE_RMA];
    if (!*refusal || (request->traits & REQUEST_FOREIGN) || (known && conn_is_established(known))) {
        if (endpoint_connect(request->endpoint, ROLE_RMA) == KVF_OK) {
            choice->conn = request->endpoint->conns[ROLE_RMA];
            return conn_is_established(choice->conn) ? FIT_TAKES : FIT_WAIT;
        }
        snprintf(refusal, sizeof request->conn->out.rma_refusal, "%.79s", kvf_last_error());
    }
    request_add_reason(request, "no RDMA", refusal);
    return FIT_DECLINED;
}

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    enum fit fit = conn_route(choice->conn) == KVF_ROUTE_SHARED_MEMORY
                       ? choose_network_conn(request, choice)
                       : FIT_TAKES;
    const struct conn *conn = choice->conn;
    if (fit != FIT_TAKES || !conn_has_rma(conn))
        return fit == FIT_WAIT ? FIT_WAIT : FIT_DECLINED;

    bool is_foreign = request->traits & REQUEST_FOREIGN;
    bool between_gpus =
        request->plan.type[LOCAL] == KVF_MEM_VRAM && request->plan.type[REMOTE] == KVF_MEM_VRAM;
    if ((request->traits & REQUEST_NO_RKEY) || (conn->rma.gpu_only && !between_gpus)) {
        if (request_uses_gpu(request))
            request_add_reason(request, "staged", "the hardware cannot reach this memory");
        return FIT_DECLINED;
    }
    /* The transport would map the very memory that may not be mapped. */
    if (conn->out.candidates.role == ROLE_RMA && !is_foreign && needs_lease(request, conn))
        return FIT_DECLINED;
    choice->min_block = is_foreign ? 1 : conn->rma.threshold;
    return request->plan.longest >= choice->min_block ? FIT_TAKES : FIT_DECLINED;
}

static void begin_op(struct rma_op *op, struct request *request, struct region *region)
{
    op->request = request;
    op->region = region;
    request->batches_out++;
    request->conn->out.rma_ops++;
}

/* Takes blocks for as long as both sides stay in one region. Returns their bytes. */
static uint64_t fill_batch(struct pooled_batch *pooled, struct walk *walk,
                           struct region *regions[SIDES])
{
    struct kvf_direct_batch *batch = &pooled->op.batch;
    *batch = (struct kvf_direct_batch){.op = walk->request->op,
                                       .local = pooled->local,
                                       .remote = pooled->remote,
                                       .lengths = pooled->lengths};
    uint64_t room = BATCH_BYTES;
    while (room && batch->count < KVF_MAX_DIRECT_BLOCKS) {
        uint64_t length = walk_peek(walk, room, true, true);
        if (!length || (batch->count && (walk->region[LOCAL] != regions[LOCAL] ||
                                         walk->region[REMOTE] != regions[REMOTE])))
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

static enum step post_batch(struct request *request, struct pooled_batch *pooled, uint64_t *bytes)
{
    struct conn *conn = request->conn;
    struct kvf_direct_batch *batch = &pooled->op.batch;
    struct walk walk = walk_from(request, request->cursor);
    struct region *regions[SIDES] = {NULL, NULL};
    *bytes = fill_batch(pooled, &walk, regions);
    bool is_leased = needs_lease(request, conn);
    if (!walk.status && regions[LOCAL] && is_leased && !lease_permits(conn, regions[REMOTE]->key))
        return STEP_BLOCKED;
    if (!walk_commit(&walk, request) || !regions[LOCAL])
        return STEP_MOVED;

    unsigned backend = conn->worker->config.backend_index;
    batch->local_handle = regions[LOCAL]->handles[backend].handle;
    batch->remote_key_id = regions[REMOTE]->key;
    batch->remote_key = regions[REMOTE]->handles[backend].rkey;
    list_remove(&pooled->op.node);
    /* Pairs with kvf_memory_deregister(), which waits for this to fall again. */
    atomic_fetch_add(&regions[LOCAL]->users, 1);
    begin_op(&pooled->op, request, regions[LOCAL]);
    conn->out.leased_rma_ops += is_leased;
    request->route = KVF_ROUTE_DIRECT;
    request->direct_bytes += *bytes;
    request->operations += batch->count;
    request->needs_flush = true;
    conn->port->transport.direct_post(conn->channel, batch);
    return STEP_MOVED;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    struct list *unused =
        &((struct rma_state *)conn_proto_state(request->conn, &rma_proto))->unused;
    if (list_is_empty(unused) || (request_is_bulk(request) && unused->next == unused->previous))
        return STEP_FULL;
    if (request_needs_fence(request))
        return STEP_BLOCKED;
    request_lock_regions(request);
    enum step step =
        post_batch(request, CONTAINER_OF(unused->next, struct pooled_batch, op.node), bytes);
    request_unlock_regions(request);
    return step;
}

/* Without a flush nothing tells which puts have landed, and only the connection's end stops the
 * others. This is repeated as they drain, so the fence that counts follows the last. */
static void fence_puts(struct request *request)
{
    struct conn *conn = request->conn;
    if (request->flush_failed)
        conn_fail(conn, KVF_ERR_DISCONNECTED, "the puts of a WRITE could not be flushed");
    if (!conn_has_failed(conn) || request->op != KVF_WRITE || request->route != KVF_ROUTE_DIRECT)
        return;
    fence_cancel(request, 0);
    fence_orphan_cancels(conn);
}

/* A WRITE has landed only after a flush. What a READ brought may need one before kernels see it. */
static void flush(struct request *request)
{
    struct conn *conn = request->conn;
    if (!request->needs_flush || (request->op == KVF_READ && request->batches_out))
        return;
    request->needs_flush = false;
    if (request->op == KVF_READ) {
        kvf_status status =
            request_uses_gpu(request) ? device_set_flush_rdma(&conn->agent->devices) : KVF_OK;
        if (status)
            request_set_error(request, status, "%s", kvf_last_error());
    } else if (conn_has_failed(conn)) {
        request_set_error(request, conn->failure.status, "%s", conn->failure.text);
        fence_puts(request);
    } else {
        request->flush.batch = (struct kvf_direct_batch){.op = KVF_WRITE};
        begin_op(&request->flush, request, NULL);
        conn->port->transport.direct_flush(conn->channel, &request->flush.batch);
    }
}

/* The transport may be in the middle of a post, so the request moves on later, in reap(). */
void kvf_direct_done(struct kvf_direct_batch *batch, kvf_status status)
{
    struct rma_op *op = CONTAINER_OF(batch, struct rma_op, batch);
    struct conn *conn = op->request->conn;
    if (op->region) {
        atomic_fetch_sub(&op->region->users, 1);
        conn->out.leased_rma_ops -= needs_lease(op->request, conn);
    }
    if (status) {
        request_set_error(op->request, status < KVF_OK ? status : KVF_ERR_BACKEND, "%s",
                          kvf_last_error());
        op->request->flush_failed |= !op->region;
    }
    conn->stall.advanced = true;
    list_append(&((struct rma_state *)conn_proto_state(conn, &rma_proto))->done, &op->node);
    conn_activate(conn);
}

static bool reap(struct conn *conn, void *state)
{
    struct rma_state *rma = state;
    bool worked = !list_is_empty(&rma->done);
    for (struct list *node; (node = list_pop(&rma->done));) {
        struct rma_op *op = CONTAINER_OF(node, struct rma_op, node);
        if (op->region)
            list_append(&rma->unused, node);
        conn->out.rma_ops--;
        op->request->batches_out--;
        request_update(op->request);
    }
    return worked;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    struct rma_state *rma = state;
    list_init(&rma->unused);
    list_init(&rma->done);
    if (conn->inbound || !conn_has_rma(conn))
        return KVF_OK;
    rma->pool = malloc(POOL_BATCHES * sizeof *rma->pool);
    if (!rma->pool)
        return FAIL_NO_MEMORY("a connection");
    for (size_t i = 0; i < POOL_BATCHES; i++)
        list_append(&rma->unused, &rma->pool[i].op.node);
    return KVF_OK;
}

static void close_conn(void *state)
{
    free(((struct rma_state *)state)->pool);
}

const struct proto_ops rma_proto = {
    .capability = CAPABILITY_RMA,
    .probe = probe,
    .progress = progress,
    .settle = flush,
    .abort = fence_puts,
    .conn_state_bytes = sizeof(struct rma_state),
    .open = open_conn,
    .poll = reap,
    .close = close_conn,
};
