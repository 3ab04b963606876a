/* Small GPU blocks by RDMA, MiBs at a time. A kernel gathers them into a buffer, the initiator's
 * NIC puts or gets that, and a kernel at the far side scatters it, with several batches under way.
 *
 * The same steps stage blocks of any size with no CPU copy: in pinned buffers where a NIC cannot
 * reach device memory, and on one host in buffers that both sides map, which need no put or get.
 *
 * No NIC touches the user's memory, so a cancel waits only for kernels, and what lands at the
 * target passes the same checks and fences as a WRITE frame. See packed_target.c for that side. */
#include "conn/table.h"
#include "memory/pool.h"
#include "sys/memfd.h"

#include <stdlib.h>

/* Packing costs two launches and an RTT, in which a NIC posts about this many operations. */
#define MAX_UNPACKED_BLOCKS KVF_MAX_DIRECT_BLOCKS
#define MAX_RKEY_BYTES (4 * KIB)

extern const struct proto_ops packed_proto, packed_shared_proto;

enum stage {
    PACK_FREE,
    PACK_ASKED,   /* for the target's buffer */
    PACK_GRANTED, /* that is still to be written or read */
    PACK_POSTED,  /* once that has ended, the target's buffer is still to be unpacked or released */
    PACK_LOCAL,   /* the target has no part in it any more */
};

struct pack {
    enum stage stage;
    struct request *request; /* which counts it as a batch; NULL once that has let go */
    kvf_op op;
    struct cursor start;
    uint64_t asked_ns;
    struct device *gpu;
    struct pool_buffer buffer;
    struct copy_batch *kernel; /* NULL unless the GPU is copying its blocks */
    unsigned rma_out;

    struct rma_op data, flush;
    void *local;
    uint64_t remote;
    size_t bytes;
    uint64_t rkey_id;
    struct writer rkey;
};

struct packer {
    struct pack packs[PACK_SLOTS];
    unsigned used;
    uint64_t starved_ns; /* since when the pool has had no buffer for us, or 0 */

    struct buffer_pool shared; /* on one host */
    bool has_tried_sharing;
    int unsent_fd; /* that pool's memfd until a PACK has taken it along, or -1 */
};

static struct packer *packer_of(const struct conn *conn)
{
    return conn_proto_state(conn, &packed_proto);
}

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    bool pays = request->traits & REQUEST_NO_RKEY ? request->plan.bytes > KVF_MAX_PAYLOAD
                                                  : request->plan.count > MAX_UNPACKED_BLOCKS;
    if (!request_is_between_gpus(request) || !pays)
        return FIT_DECLINED;
    enum fit fit = request_choose_rma_conn(request, choice);
    return fit == FIT_TAKES && choice->conn->rma.gpu_only ? FIT_DECLINED : fit;
}

static enum fit probe_shared(struct request *request, struct proto_choice *choice)
{
    return conn_passes_fds(choice->conn) && request_is_between_gpus(request) &&
                   request->plan.bytes > KVF_MAX_PAYLOAD
               ? FIT_TAKES
               : FIT_DECLINED;
}

static struct table_limits limits_for(const struct conn *conn, uint64_t bytes)
{
    size_t entries = (KVF_FRAME_BYTES(conn->payload_bytes) - HEADER_BYTES) / ENTRY_BYTES;
    return (struct table_limits){min_u64(entries, MAX_PACK_ENTRIES), bytes};
}

static char *begin_table_frame(struct conn *conn)
{
    return conn_frame_begin(conn, HEADER_BYTES + limits_for(conn, 0).entries * ENTRY_BYTES, true);
}

static void kernel_done(struct copy_batch *batch)
{
    struct pack *pack = packer_of(batch->taker)->packs;
    while (pack->kernel != batch)
        pack++;
    pack->kernel = NULL;
}

static void launch(struct conn *conn, struct pack *pack, struct copy_batch *batch)
{
    batch->on_done = kernel_done;
    pack->kernel = batch;
    stage_launch(conn, batch, pack->request);
}

static kvf_status share_pool(struct packer *packer, const struct device *gpu)
{
    kvf_status status = memfd_open(PACK_SLOTS * POOL_BUFFER_BYTES, &packer->unsent_fd);
    if (!status)
        status = pool_open_shared(&packer->shared, gpu, packer->unsent_fd, PACK_SLOTS);
    if (status)
        close_fd(&packer->unsent_fd);
    return status;
}

/* Without shared buffers, frames stage the request with one more copy on each side. */
static enum step use_shared_pool(struct conn *conn, struct packer *packer, const struct device *gpu)
{
    if (!packer->has_tried_sharing && share_pool(packer, gpu) != KVF_OK)
        kvf_log(KVF_LOG_WARN, "staging for peer '%s' takes extra copies: %s", conn->out.peer->name,
                kvf_last_error());
    packer->has_tried_sharing = true;
    return pool_is_pinned_for(&packer->shared, gpu) ? STEP_MOVED : STEP_DECLINED;
}

static enum step take_buffer(struct request *request, struct packer *packer, struct pack *pack)
{
    struct worker *worker = request->conn->worker;
    if (conn_passes_fds(request->conn))
        return use_shared_pool(request->conn, packer, pack->gpu);
    struct buffer_pool *pool = pool_find(pack->gpu, worker->config.backend_index);
    if (!pool || (!pool_is_on_device(pool) && !(request->traits & REQUEST_NO_RKEY))) {
        request_add_reason(request, "not packed", "this GPU has no buffers for that");
        return STEP_DECLINED;
    }
    bool is_taken = pool_take(pool, packer->used, false, &pack->buffer);
    if (is_taken || packer->used) {
        packer->starved_ns = 0;
        return is_taken ? STEP_MOVED : STEP_FULL;
    }
    packer->starved_ns = packer->starved_ns ? packer->starved_ns : worker->now_ns;
    worker->must_poll = true;
    if (worker->now_ns - packer->starved_ns < PACK_BUFFER_WAIT_NS)
        return STEP_FULL;
    packer->starved_ns = 0;
    request_add_reason(request, "not packed", "this GPU's buffers are all in use");
    return STEP_DECLINED;
}

/* Asks for the target's buffer. A READ's comes filled, and a WRITE's own is gathered meanwhile. */
static enum step begin_pack(struct request *request, struct packer *packer, struct pack *pack,
                            uint64_t *bytes)
{
    struct conn *conn = request->conn;
    bool is_write = request->op == KVF_WRITE;
    char *frame = begin_table_frame(conn);
    struct blocks blocks = {.packed = pack->buffer.address};
    bool gathers = is_write && pack->buffer.pool;
    if (frame && gathers)
        blocks.batch = stage_take(conn, pack->gpu, QUEUE_STAGE_OUT, true);
    if (!frame || (gathers && !blocks.batch))
        return STEP_FULL;

    struct header header = {.kind = MESSAGE_PACK, .code = (uint16_t)(pack - packer->packs)};
    struct walk walk = walk_from(request, request->cursor);
    /* One entry is left for the cancels that UNPACK may have to carry. */
    struct table_limits limits = limits_for(conn, POOL_BUFFER_BYTES);
    limits.entries--;
    table_list(&walk, limits, frame + HEADER_BYTES, &header, &blocks);
    pack->start = request->cursor;
    if (!walk_commit(&walk, request)) {
        if (blocks.batch)
            copy_batch_release(blocks.batch);
        return STEP_MOVED;
    }
    *bytes = pack->bytes = header.value;
    pack->stage = PACK_ASKED;
    pack->asked_ns = conn->worker->now_ns;
    pack->request = request;
    pack->op = request->op;
    packer->used++;
    request->batches_out++;
    if (is_write) {
        /* Only the first key, which tells the target's GPU. */
        header.count = (uint32_t)table_first_entry(&header) + 1;
        header.value = 0;
    }
    if (gathers)
        launch(conn, pack, blocks.batch);
    /* Only now, or another frame would take the descriptor. Without it the target refuses. */
    if (packer->unsent_fd >= 0 && conn->port->transport.send_fd(conn->channel, packer->unsent_fd)) {
        header.flags |= FLAG_SHARES_POOL;
        close_fd(&packer->unsent_fd);
    }
    header_store(frame, &header);
    conn_frame_send(conn, HEADER_BYTES + header.count * ENTRY_BYTES);
    return STEP_MOVED;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    struct packer *packer = packer_of(request->conn);
    if (packer->used == PACK_SLOTS)
        return STEP_FULL;
    if (frames_need_fence(request))
        return STEP_BLOCKED;
    struct pack *pack = packer->packs;
    while (pack->stage != PACK_FREE)
        pack++;
    request_lock_regions(request);
    pack->gpu = request_next_device(request);
    enum step step = pack->gpu ? take_buffer(request, packer, pack) : STEP_MOVED;
    if (pack->gpu && step == STEP_MOVED)
        step = begin_pack(request, packer, pack, bytes);
    request_unlock_regions(request);
    if (pack->stage == PACK_FREE)
        pool_release(&pack->buffer);
    return step;
}

static struct request *detach(struct pack *pack)
{
    struct request *request = pack->request;
    pack->request = NULL;
    request->batches_out--;
    return request;
}

static void abandon(struct request *request)
{
    struct packer *packer = packer_of(request->conn);
    for (struct pack *pack = packer->packs; pack < packer->packs + PACK_SLOTS; pack++) {
        if (pack->request == request)
            detach(pack);
    }
}

static void describe_route(struct request *request, const struct pack *pack,
                           bool theirs_is_on_device)
{
    if (!pack->buffer.pool) {
        request_add_reason(request, "staged", "in pinned buffers that both sides share");
        return;
    }
    if (!theirs_is_on_device || !pool_is_on_device(pack->buffer.pool)) {
        request_add_reason(request, "staged, and sent by RDMA", NIC_CANNOT_REACH);
        return;
    }
    request->route = KVF_ROUTE_DIRECT;
    request->direct_bytes = min_u64(request->direct_bytes + pack->bytes, request->plan.bytes);
    request_add_reason(request, "small blocks", "packed in GPU memory");
}

static void *buffer_handle(const struct conn *conn, const struct pack *pack)
{
    return pack->buffer.pool->region->handles[conn->worker->config.backend_index].handle;
}

static void take_answer(struct conn *conn, const struct header *answer, struct reader *body)
{
    struct pack *pack = &packer_of(conn)->packs[answer->tag % PACK_SLOTS];
    bool is_shared = conn_passes_fds(conn);
    if (pack->stage != PACK_ASKED || body->left > MAX_RKEY_BYTES ||
        (is_shared && answer->value > (PACK_SLOTS - 1) * POOL_BUFFER_BYTES)) {
        conn_malformed(conn, "a message answers nothing that was sent");
        return;
    }
    pack->stage = answer->code ? PACK_LOCAL : PACK_GRANTED;
    pack->remote = packer_of(conn)->shared.start + answer->value;
    pack->rkey_id = answer->epoch;
    pack->rkey.length = 0;
    size_t length = body->left;
    write_raw(&pack->rkey, read_raw(body, length), length);
    if (pack->rkey.failed)
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for an rkey");
    conn_take_service(conn, answer);
    if (!pack->request)
        return;
    request_take_service(pack->request, pack->asked_ns);
    if (!answer->code &&
        (is_shared ||
         !request_rma_is_vetoed(pack->request, buffer_handle(conn, pack),
                                (struct kvf_bytes){pack->rkey.data, pack->rkey.length}))) {
        describe_route(pack->request, pack, answer->flags & FLAG_ON_DEVICE);
        return;
    }
    /* Frames find out what is wrong with a table. */
    struct request *request = detach(pack);
    if (answer->code == REJECT_NO_BUFFER)
        request_add_reason(request, "not packed", "the peer's GPU has no buffer for that");
    else if (answer->code)
        request->rkey_may_be_stale = true;
    request_decline(request, pack->start);
    request_update(request);
}

/* The target cannot tell what became of its buffer, so the connection ends. */
static void rma_done(struct rma_op *op, kvf_status status)
{
    ((struct pack *)op->owner)->rma_out--;
    if (status)
        conn_fail_with_last_error(op->conn, status);
}

static void post(struct conn *conn, struct pack *pack)
{
    /* A target that has lost us may have lent the buffer to another by now. */
    if (clock_ns() - pack->asked_ns >= PACK_TERM_NS) {
        request_rewind(pack->request, pack->start);
        request_update(detach(pack));
        return;
    }
    pack->local = (void *)(uintptr_t)pack->buffer.address;
    pack->data = pack->flush =
        (struct rma_op){.batch.op = pack->op, .on_done = rma_done, .owner = pack};
    pack->data.batch = (struct kvf_direct_batch){.op = pack->op,
                                                 .count = 1,
                                                 .local_handle = buffer_handle(conn, pack),
                                                 .remote_key_id = pack->rkey_id,
                                                 .remote_key = {pack->rkey.data, pack->rkey.length},
                                                 .local = &pack->local,
                                                 .remote = &pack->remote,
                                                 .lengths = &pack->bytes};
    pack->request->operations++;
    pack->rma_out = pack->op == KVF_WRITE ? 2 : 1;
    conn_post_rma(conn, &pack->data);
    if (pack->op == KVF_WRITE)
        conn_post_rma(conn, &pack->flush);
}

/* The table is listed anew, since the fences that it carries must be those of this moment. */
static bool send_unpack(struct conn *conn, struct pack *pack, unsigned index)
{
    struct request *request = pack->request;
    char *frame = window_room(request) ? begin_table_frame(conn) : NULL;
    if (!frame)
        return false;
    struct header header = table_header(request, MESSAGE_UNPACK);
    struct walk walk = walk_from(request, pack->start);
    request_lock_regions(request);
    table_list(&walk, limits_for(conn, pack->bytes), frame + HEADER_BYTES, &header,
               &(struct blocks){0});
    request_unlock_regions(request);
    if (walk.status) {
        request_fail(request, walk.status, kvf_last_error());
        return false;
    }
    header.flags |= (uint8_t)(index << UNPACK_SLOT_SHIFT);
    header.tag = window_take(request, header.value);
    window_find(&conn->out.window, header.tag)->start = pack->start;
    header_store(frame, &header);
    conn_frame_send(conn, HEADER_BYTES + header.count * ENTRY_BYTES);
    if (header.value < pack->bytes)
        request_rewind(request, walk.at);
    request_update(detach(pack));
    return true;
}

/* Gathers a WRITE into those bytes, or scatters a READ from them, which is its last step. */
static bool copy_own_blocks(struct conn *conn, struct pack *pack, uint64_t packed)
{
    struct request *request = pack->request;
    bool is_read = pack->op == KVF_READ;
    struct copy_batch *batch =
        stage_take(conn, pack->gpu, is_read ? QUEUE_STAGE_IN : QUEUE_STAGE_OUT, true);
    if (!batch)
        return false;
    kvf_status status = pack->buffer.pool ? device_set_flush_rdma(&conn->agent->devices) : KVF_OK;
    if (status)
        request_set_error(request, status, "%s", kvf_last_error());
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    if (!status)
        pack->bytes =
            stage_add_plan(batch, request, pack->start, packed, pack->bytes, MAX_PACK_ENTRIES);
    launch(conn, pack, batch);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    request->operations += !pack->buffer.pool;
    request_count_done(request, is_read && !status ? pack->bytes : 0);
    request_update(is_read || !pack->bytes ? detach(pack) : request);
    return true;
}

/* Returns whether it has come a step further. */
static bool advance(struct conn *conn, struct packer *packer, struct pack *pack)
{
    unsigned index = (unsigned)(pack - packer->packs);
    if (pack->stage == PACK_FREE || pack->kernel || pack->rma_out)
        return false;
    /* A peer that does not answer must not keep our buffer from others. */
    if (!pack->request)
        pool_release(&pack->buffer);
    if (pack->stage == PACK_ASKED || conn_has_failed(conn))
        return false;
    if (pack->stage == PACK_GRANTED) {
        if (pack->request && pack->buffer.pool)
            post(conn, pack);
        else if (pack->request && !copy_own_blocks(conn, pack, pack->remote))
            return false;
        pack->stage = PACK_POSTED;
    } else if (pack->stage == PACK_POSTED) {
        bool is_sent =
            pack->request && pack->op == KVF_WRITE
                ? send_unpack(conn, pack, index)
                : conn_send_message(
                      conn, &(struct header){.kind = MESSAGE_RELEASE, .code = (uint16_t)index},
                      NULL, 0);
        if (!is_sent)
            return false;
        pack->stage = PACK_LOCAL;
    } else if (pack->request) {
        return copy_own_blocks(conn, pack, pack->buffer.address);
    } else {
        pack->stage = PACK_FREE;
        packer->used--;
    }
    return true;
}

static bool advance_all(struct conn *conn, void *state)
{
    struct packer *packer = state;
    bool worked = false;
    for (struct pack *pack = packer->packs; packer->used && pack < packer->packs + PACK_SLOTS;
         pack++) {
        while (advance(conn, packer, pack))
            worked = true;
    }
    return worked;
}

static bool has_packs(const void *state)
{
    return ((const struct packer *)state)->used;
}

static bool may_pack(const struct conn *conn)
{
    return !conn->inbound && (conn_has_rma(conn) || conn_passes_fds(conn));
}

/* With no frame unanswered, the target holds none of the buffers either. */
static void drop_shared_pool(struct conn *conn, void *state)
{
    struct packer *packer = state;
    const struct header release = {.kind = MESSAGE_RELEASE, .flags = FLAG_DROPS_POOL};
    if (!packer->shared.count || packer->used || conn->out.window.used ||
        !conn_send_message(conn, &release, NULL, 0))
        return;
    pool_close_shared(&packer->shared);
    close_fd(&packer->unsent_fd);
    packer->has_tried_sharing = false;
}

static kvf_status open_conn(struct conn *conn, void *state)
{
    (void)conn;
    ((struct packer *)state)->unsent_fd = -1;
    return KVF_OK;
}

static void close_conn(void *state)
{
    struct packer *packer = state;
    for (struct pack *pack = packer->packs; pack < packer->packs + PACK_SLOTS; pack++) {
        pool_release(&pack->buffer);
        free(pack->rkey.data);
    }
    pool_close_shared(&packer->shared);
    close_fd(&packer->unsent_fd);
}

static const struct handler handlers[] = {{MESSAGE_PACKED, take_answer}, {0, NULL}};

const struct proto_ops packed_proto = {
    .capability = CAPABILITY_PACKED,
    .is_for_gpus = true,
    .probe = probe,
    .progress = progress,
    .abort = abandon,
    .handlers = handlers,
    .conn_state_bytes = sizeof(struct packer),
    .suits = may_pack,
    .open = open_conn,
    .poll = advance_all,
    .is_busy = has_packs,
    .trim = drop_shared_pool,
    .close = close_conn,
};

/* A later row, for when no NIC takes the blocks. It shares the state of the first. */
const struct proto_ops packed_shared_proto = {
    .capability = CAPABILITY_PACKED,
    .is_for_gpus = true,
    .probe = probe_shared,
    .progress = progress,
    .abort = abandon,
    .suits = may_pack,
};
