/* Large blocks by the transport's puts and gets, in place. Only a bounded amount is posted at a
 * time, since what has been posted cannot be cancelled, only drained. */
#include "conn/conn.h"
#include "worker/walk.h"

#include <stdlib.h>

#define POOL_BATCHES 17 /* bulk requests never take the last */
#define BATCH_BYTES (2 * MIB)

extern const struct proto_ops rma_proto, rma_small_proto;

/* A batch's consecutive blocks between the same two regions, which a transport takes in one call.
 */
struct run {
    struct rma_op op;
    struct region *region; /* the local one */
};

struct pooled_batch {
    struct list node;
    struct request *request;
    unsigned runs_out;
    uint64_t bytes;
    void *local[KVF_MAX_DIRECT_BLOCKS];
    uint64_t remote[KVF_MAX_DIRECT_BLOCKS];
    size_t lengths[KVF_MAX_DIRECT_BLOCKS];
    struct run runs[KVF_MAX_DIRECT_BLOCKS];
};

struct rma_state {
    struct pooled_batch *pool;
    struct list unused, done;
    struct list flushed; /* requests */
};

static enum fit probe_any_size(struct request *request, struct proto_choice *choice)
{
    if ((request->traits & REQUEST_NO_RKEY) || request->rkey_may_be_stale)
        return FIT_DECLINED;
    enum fit fit = request_choose_rma_conn(request, choice);
    return fit == FIT_TAKES && choice->conn->rma.gpu_only && !request_is_between_gpus(request)
               ? FIT_DECLINED
               : fit;
}

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    enum fit fit = probe_any_size(request, choice);
    if (fit != FIT_TAKES)
        return fit;
    choice->min_block = choice->conn->rma.threshold;
    return request->plan.longest >= choice->min_block ? FIT_TAKES : FIT_DECLINED;
}

/* Small blocks that were not packed still stay off the host. */
static enum fit probe_small(struct request *request, struct proto_choice *choice)
{
    return request_is_between_gpus(request) ? probe_any_size(request, choice) : FIT_DECLINED;
}

static struct rma_state *state_of(const struct conn *conn)
{
    return conn_proto_state(conn, &rma_proto);
}

static void run_done(struct rma_op *op, kvf_status status)
{
    struct pooled_batch *pooled = op->owner;
    atomic_fetch_sub(&CONTAINER_OF(op, struct run, op)->region->users, 1);
    if (status)
        request_set_error(pooled->request, status, "%s", kvf_last_error());
    if (!--pooled->runs_out)
        list_append(&state_of(op->conn)->done, &pooled->node);
}

/* Takes blocks from the batch's `first` on, for as long as both sides stay in one region. */
static void fill_run(struct pooled_batch *pooled, size_t first, struct walk *walk, struct run *run,
                     uint64_t *room)
{
    struct kvf_direct_batch *batch = &run->op.batch;
    unsigned backend = walk->request->conn->worker->config.backend_index;
    const struct region *remote = NULL;
    *batch = (struct kvf_direct_batch){.op = walk->request->op,
                                       .local = pooled->local + first,
                                       .remote = pooled->remote + first,
                                       .lengths = pooled->lengths + first};
    for (size_t i = first; *room && i < KVF_MAX_DIRECT_BLOCKS; i++) {
        uint64_t length = walk_peek(walk, *room, true, true);
        if (!length ||
            (remote && (walk->region[LOCAL] != run->region || walk->region[REMOTE] != remote)))
            break;
        run->region = walk->region[LOCAL];
        remote = walk->region[REMOTE];
        pooled->local[i] = (void *)(uintptr_t)walk->address[LOCAL];
        pooled->remote[i] = walk->address[REMOTE];
        pooled->lengths[i] = length;
        batch->count++;
        *room -= length;
        walk_advance(walk, length);
    }
    if (!remote)
        return;
    batch->local_handle = run->region->handles[backend].handle;
    batch->remote_key_id = remote->key;
    batch->remote_key = remote->handles[backend].rkey;
}

static enum step post_batch(struct request *request, struct pooled_batch *pooled, uint64_t *bytes)
{
    struct walk walk = walk_from(request, request->cursor);
    uint64_t room = BATCH_BYTES;
    size_t blocks = 0;
    size_t runs = 0;
    for (; blocks < KVF_MAX_DIRECT_BLOCKS && !walk.status;
         blocks += pooled->runs[runs++].op.batch.count) {
        fill_run(pooled, blocks, &walk, &pooled->runs[runs], &room);
        const struct kvf_direct_batch *batch = &pooled->runs[runs].op.batch;
        if (!batch->count)
            break;
        if (request_rma_is_vetoed(request, batch->local_handle, batch->remote_key))
            return STEP_DECLINED;
    }
    if (!walk_commit(&walk, request) || !runs)
        return STEP_MOVED;

    *bytes = BATCH_BYTES - room;
    list_remove(&pooled->node);
    pooled->request = request;
    pooled->bytes = *bytes;
    pooled->runs_out = (unsigned)runs;
    request->batches_out++;
    request->route = KVF_ROUTE_DIRECT;
    request->direct_bytes = min_u64(request->direct_bytes + *bytes, request->plan.bytes);
    request->operations += blocks;
    request->needs_flush = true;
    for (struct run *run = pooled->runs; run < pooled->runs + runs; run++) {
        /* Pairs with kvf_memory_deregister(), which waits for this to fall again. */
        atomic_fetch_add(&run->region->users, 1);
        run->op.on_done = run_done;
        run->op.owner = pooled;
        conn_post_rma(request->conn, &run->op);
    }
    return STEP_MOVED;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    struct list *unused = &state_of(request->conn)->unused;
    if (list_is_empty(unused) || (request_is_bulk(request) && unused->next == unused->previous))
        return STEP_FULL;
    if (request_needs_fence(request))
        return STEP_BLOCKED;
    request_lock_regions(request);
    enum step step =
        post_batch(request, CONTAINER_OF(unused->next, struct pooled_batch, node), bytes);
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

static void flush_done(struct rma_op *op, kvf_status status)
{
    struct request *request = op->owner;
    if (status)
        request_set_error(request, status, "%s", kvf_last_error());
    request->flush_failed |= status != KVF_OK;
    list_append(&state_of(op->conn)->flushed, &request->proto_node);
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
        request->flush =
            (struct rma_op){.batch.op = KVF_WRITE, .on_done = flush_done, .owner = request};
        request->batches_out++;
        conn_post_rma(conn, &request->flush);
    }
}

static void end_batch(struct request *request)
{
    request->batches_out--;
    request_update(request);
}

static bool reap(struct conn *conn, void *state)
{
    (void)conn;
    struct rma_state *rma = state;
    bool worked = !list_is_empty(&rma->done) || !list_is_empty(&rma->flushed);
    for (struct list *node; (node = list_pop(&rma->done));) {
        const struct pooled_batch *pooled = CONTAINER_OF(node, struct pooled_batch, node);
        list_append(&rma->unused, node);
        request_count_done(pooled->request, pooled->request->status ? 0 : pooled->bytes);
        end_batch(pooled->request);
    }
    for (struct list *node; (node = list_pop(&rma->flushed));)
        end_batch(CONTAINER_OF(node, struct request, proto_node));
    return worked;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    struct rma_state *rma = state;
    list_init(&rma->unused);
    list_init(&rma->done);
    list_init(&rma->flushed);
    if (conn->inbound || !conn_has_rma(conn))
        return KVF_OK;
    rma->pool = malloc(POOL_BATCHES * sizeof *rma->pool);
    if (!rma->pool)
        return FAIL_NO_MEMORY("a connection");
    for (size_t i = 0; i < POOL_BATCHES; i++)
        list_append(&rma->unused, &rma->pool[i].node);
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

/* A later row, which shares the state of the first. */
const struct proto_ops rma_small_proto = {
    .capability = CAPABILITY_RMA,
    .is_for_gpus = true,
    .probe = probe_small,
    .progress = progress,
    .settle = flush,
    .abort = fence_puts,
};
