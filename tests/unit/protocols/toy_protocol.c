/* A protocol with messages of its own: it WRITEs blocks of zeros by naming them. At the first block
 * that holds anything else it declines. */
#include "conn/conn.h"
#include "toy.h"
#include "worker/walk.h"

enum {
    MESSAGE_ZEROS = 40, /* tag: a region's key, epoch: an offset, value: a length */
    MESSAGE_ZEROED = 100,
};

struct toy_state {
    struct request *waiting; /* for its ZEROED */
    unsigned owed;
};

uint64_t toy_min_block;
atomic_size_t toy_open_conns;

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    choice->min_block = toy_min_block;
    bool fits = request->op == KVF_WRITE && choice->conn->port && !request_uses_gpu(request) &&
                request->plan.longest >= toy_min_block;
    return fits ? FIT_TAKES : FIT_DECLINED;
}

static bool is_zeros(const char *block, uint64_t length)
{
    return !*block && memcmp(block, block + 1, length - 1) == 0;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    struct toy_state *toy = conn_proto_state(request->conn, &toy_proto);
    if (toy->waiting)
        return STEP_FULL;
    struct walk walk = walk_from(request, request->cursor);
    struct header zeros = {.kind = MESSAGE_ZEROS};
    request_lock_regions(request);
    zeros.value = walk_peek(&walk, UINT64_MAX, true, true);
    bool fits = !zeros.value || is_zeros((const char *)(uintptr_t)walk.address[LOCAL], zeros.value);
    if (zeros.value) {
        zeros.tag = walk.region[REMOTE]->key;
        zeros.epoch = walk.address[REMOTE] - walk.region[REMOTE]->start.address;
        walk_advance(&walk, zeros.value);
    }
    request_unlock_regions(request);
    if (!fits) {
        request_add_reason(request, "no toy", "a block is not zeros");
        return STEP_DECLINED;
    }
    if (zeros.value && !conn_send_message(request->conn, &zeros, NULL, 0))
        return STEP_FULL;
    if (zeros.value) {
        toy->waiting = request;
        request->batches_out++;
        *bytes = zeros.value;
    }
    walk_commit(&walk, request);
    return STEP_MOVED;
}

static void stop_waiting(struct request *request)
{
    struct toy_state *toy = conn_proto_state(request->conn, &toy_proto);
    if (toy->waiting != request)
        return;
    toy->waiting = NULL;
    request->batches_out--;
}

static void take_zeroed(struct conn *conn, const struct header *header, struct reader *body)
{
    (void)header;
    (void)body;
    struct request *request = ((struct toy_state *)conn_proto_state(conn, &toy_proto))->waiting;
    if (!request)
        return;
    stop_waiting(request);
    request_update(request);
}

static void take_zeros(struct conn *conn, const struct header *zeros, struct reader *body)
{
    (void)body;
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    const struct region *region = region_map_by_key(&conn->agent->regions, zeros->tag);
    memset((char *)(uintptr_t)region->start.address + zeros->epoch, 0, zeros->value);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    ((struct toy_state *)conn_proto_state(conn, &toy_proto))->owed++;
    conn_activate(conn);
}

static bool answer(struct conn *conn, void *state)
{
    struct toy_state *toy = state;
    if (!toy->owed || !conn_send_message(conn, &(struct header){.kind = MESSAGE_ZEROED}, NULL, 0))
        return false;
    toy->owed--;
    return true;
}

static bool owes_answer(const void *state)
{
    return ((const struct toy_state *)state)->owed;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    (void)conn;
    (void)state;
    toy_open_conns++;
    return KVF_OK;
}

static void close_conn(void *state)
{
    (void)state;
    toy_open_conns--;
}

static const struct handler handlers[] = {
    {MESSAGE_ZEROS, take_zeros}, {MESSAGE_ZEROED, take_zeroed}, {0, NULL}};

const struct proto_ops toy_proto = {
    .capability = CAPABILITY_TOY_PROTOCOL,
    .probe = probe,
    .progress = progress,
    .abort = stop_waiting,
    .handlers = handlers,
    .conn_state_bytes = sizeof(struct toy_state),
    .open = open_conn,
    .poll = answer,
    .is_busy = owes_answer,
    .close = close_conn,
};
