/* RMA: the library's batches of large blocks. UC has no RDMA READ, so in both modes the owner
 * answers a READ_REQUEST with RDMA writes, under its own congestion control. docs/spray.md has the
 * layouts. */
#include "backends/spray/wire/verbs/verbs.h"

#include <stdlib.h>

#define MAX_PEER_READS 64
#define MAX_CHECKED_KEYS 32
#define MAX_READ_REQUEST_BYTES (21 + NIC_KEY_BYTES * MAX_NICS + 24 * KVF_MAX_DIRECT_BLOCKS)

enum {
    MESSAGE_READ_REQUEST = 1,
    MESSAGE_READ_DONE = 2
};

static void op_move(struct verbs_channel *verbs, struct rma_op *op, enum rma_stage stage)
{
    list_remove(&op->node);
    list_append(&verbs->ops[stage], &op->node);
}

static struct rma_op *op_new(struct verbs_channel *verbs, enum rma_stage stage)
{
    struct list *spare = list_pop(&verbs->ops[RMA_FREE]);
    struct rma_op *op = spare ? CONTAINER_OF(spare, struct rma_op, node) : malloc(sizeof *op);
    if (!op)
        return NULL;
    memset(op, 0, offsetof(struct rma_op, local_addresses));
    op->request.lengths = op->lengths;
    list_append(&verbs->ops[stage], &op->node);
    return op;
}

static void op_end(struct verbs_channel *verbs, struct rma_op *op, kvf_status status)
{
    op_move(verbs, op, RMA_FREE);
    if (op->batch) {
        kvf_direct_done(op->batch, status);
    } else {
        registration_drop(op->local);
        verbs->peer_read_count--;
    }
}

static bool is_flush(const struct list *node)
{
    return !CONTAINER_OF(node, struct rma_op, node)->request.block_count;
}

/* A batch of writes ends only when it has landed, so a flush just waits for those before it. */
static void end_due_flushes(struct verbs_channel *verbs)
{
    while (!list_is_empty(&verbs->ops[RMA_WRITING]) && is_flush(verbs->ops[RMA_WRITING].next))
        op_end(verbs, CONTAINER_OF(verbs->ops[RMA_WRITING].next, struct rma_op, node), KVF_OK);
}

bool rma_has_pending(const struct spray_channel *channel, kvf_op op)
{
    return !list_is_empty(&verbs_of(channel)->ops[op == KVF_WRITE ? RMA_WRITING : RMA_READING]);
}

void rma_try_complete(struct spray_channel *channel, struct rma_op *op)
{
    struct verbs_channel *verbs = verbs_of(channel);
    if (!op->is_acked || op->posted_sends)
        return;
    if (op->batch) {
        op_end(verbs, op, KVF_OK);
        end_due_flushes(verbs);
    } else {
        op_move(verbs, op, RMA_SERVED);
        channel_wake(channel);
    }
}

void rma_on_write_done(void *channel, struct spray_send_request *request)
{
    struct rma_op *op = CONTAINER_OF(request, struct rma_op, request);
    op->is_acked = true;
    rma_try_complete(channel, op);
}

static void aim(const struct spray_channel *channel, struct rma_op *op, const uint8_t *nic_keys)
{
    const struct nic_set *theirs = &verbs_of(channel)->theirs;
    for (size_t i = 0; i < theirs->count; i++)
        op->rkeys[i] = key_rkey(nic_keys, theirs->indices[i]);
    affinity_choose_paths(channel, op->local, nic_keys, op->nearest_paths);
    op->request.preferred_paths = op->nearest_paths;
}

void rma_post(struct spray_channel *channel, struct kvf_direct_batch *batch)
{
    struct verbs_channel *verbs = verbs_of(channel);
    kvf_status status = KVF_OK;
    if (channel->state != CHANNEL_OPEN)
        status = KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection has ended");
    else if (batch->count &&
             (!batch->local_handle ||
              batch->remote_key.length != 8 + NIC_KEY_BYTES * verbs->theirs.host_count))
        status = KVF_FAIL(KVF_ERR_MISMATCH, "the memory has no key for the NICs in use");
    struct rma_op *op =
        status ? NULL : op_new(verbs, batch->op == KVF_WRITE ? RMA_WRITING : RMA_READ_UNSENT);
    if (!op) {
        kvf_direct_done(batch, status ? status : FAIL_NO_MEMORY("a batch"));
        return;
    }
    op->batch = batch;
    if (!batch->count) {
        end_due_flushes(verbs);
        return;
    }
    const uint8_t *key = batch->remote_key.data;
    op->local = batch->local_handle;
    op->remote_id = load_u64(key);
    aim(channel, op, key + 8);
    op->request.block_count = batch->count;
    for (size_t i = 0; i < batch->count; i++) {
        op->local_addresses[i] = (uintptr_t)batch->local[i];
        op->remote_addresses[i] = batch->remote[i];
        op->lengths[i] = batch->lengths[i];
    }
    if (batch->op == KVF_WRITE)
        spray_write(channel->engine, &op->request);
    else
        op->id = ++verbs->last_read_id;
    channel_wake(channel);
}

static bool send_read_request(struct spray_channel *channel, const struct rma_op *op)
{
    uint8_t *message = spray_message_begin(channel->engine, MAX_READ_REQUEST_BYTES);
    if (!message)
        return false;
    size_t key_bytes = NIC_KEY_BYTES * (size_t)nics_of(channel->port)->count;
    message[0] = MESSAGE_READ_REQUEST;
    store_u64(message + 1, op->id);
    store_u64(message + 9, op->remote_id);
    memcpy(message + 17, op->local->key + 8, key_bytes);
    store_u32(message + 17 + key_bytes, op->request.block_count);
    uint8_t *at = message + 21 + key_bytes;
    for (size_t i = 0; i < op->request.block_count; i++, at += 24) {
        store_u64(at, op->remote_addresses[i]);
        store_u64(at + 8, op->local_addresses[i]);
        store_u64(at + 16, op->lengths[i]);
    }
    spray_message_send(channel->engine, (size_t)(at - message), false, TAG_RMA);
    return true;
}

void rma_send_messages(struct spray_channel *channel)
{
    struct verbs_channel *verbs = verbs_of(channel);
    unsigned reading = 0;
    LIST_FOR_EACH (node, &verbs->ops[RMA_READING])
        reading++;
    LIST_FOR_EACH (node, &verbs->ops[RMA_READ_UNSENT]) {
        if (reading++ == MAX_PEER_READS)
            break;
        if (!send_read_request(channel, CONTAINER_OF(node, struct rma_op, node)))
            return;
        op_move(verbs, CONTAINER_OF(node, struct rma_op, node), RMA_READING);
    }
    LIST_FOR_EACH (node, &verbs->ops[RMA_SERVED]) {
        struct rma_op *op = CONTAINER_OF(node, struct rma_op, node);
        uint8_t *message = spray_message_begin(channel->engine, 9);
        if (!message)
            return;
        message[0] = MESSAGE_READ_DONE;
        store_u64(message + 1, op->id);
        spray_message_send(channel->engine, 9, false, TAG_RMA);
        op_end(verbs, op, KVF_OK);
    }
}

void rma_fail_deregistered(struct spray_channel *channel)
{
    channel->port->events->fail(channel, KVF_ERR_DISCONNECTED, "the memory has been deregistered");
}

static bool read_blocks(struct reader *body, struct rma_op *op)
{
    const struct registration *source = op->local;
    uint32_t count = read_u32(body);
    if (!count || count > KVF_MAX_DIRECT_BLOCKS)
        return false;
    for (size_t i = 0; i < count; i++) {
        uint64_t address = op->local_addresses[i] = read_u64(body);
        op->remote_addresses[i] = read_u64(body);
        uint64_t length = op->lengths[i] = read_u64(body);
        if (!length || length > INT32_MAX || address < source->start || address > source->end ||
            length > source->end - address)
            return false;
    }
    op->request.block_count = count;
    return !body->failed && !body->left;
}

static bool on_read_request(struct spray_channel *channel, uint64_t id, struct reader *body)
{
    struct verbs_channel *verbs = verbs_of(channel);
    if (!channel->inbound || verbs->peer_read_count == MAX_PEER_READS)
        return false;
    /* The READ has crossed our GOODBYE. Left unanswered, it would keep the initiator from
     * closing. */
    if (!link_info(channel->conn).is_established) {
        channel->port->events->fail(
            channel, KVF_ERR_DISCONNECTED,
            "it refuses a READ, since it has revoked our access or closed the connection");
        return true;
    }
    struct rma_op *op = op_new(verbs, RMA_SERVING);
    if (!op) {
        channel->port->events->fail(channel, KVF_ERR_NO_MEMORY, "out of memory for a READ");
        return true;
    }
    verbs->peer_read_count++;
    op->id = id;
    op->local = registration_hold(nics_of(channel->port), read_u64(body));
    if (!op->local) {
        rma_fail_deregistered(channel);
        return true;
    }
    const uint8_t *nic_keys = read_raw(body, NIC_KEY_BYTES * (size_t)verbs->theirs.host_count);
    if (!nic_keys || !read_blocks(body, op))
        return false;
    aim(channel, op, nic_keys);
    spray_write(channel->engine, &op->request);
    return true;
}

bool rma_on_message(struct spray_channel *channel, const void *message, size_t length)
{
    struct reader body = {.data = (const uint8_t *)message + 1, .left = length - 1};
    uint8_t kind = *(const uint8_t *)message;
    uint64_t id = read_u64(&body);
    if (kind == MESSAGE_READ_REQUEST)
        return on_read_request(channel, id, &body);
    LIST_FOR_EACH (node, &verbs_of(channel)->ops[RMA_READING]) {
        struct rma_op *op = CONTAINER_OF(node, struct rma_op, node);
        if (kind == MESSAGE_READ_DONE && op->id == id) {
            op_end(verbs_of(channel), op, KVF_OK);
            channel_wake(channel); /* for READs beyond the peer's limit */
            return true;
        }
    }
    return false;
}

/* UC silently drops a write whose rkey is invalid, so a writer that has waited for a tick asks. */
void rma_check_keys(struct spray_channel *channel)
{
    uint8_t body[8 * MAX_CHECKED_KEYS];
    size_t length = 0;
    LIST_FOR_EACH (node, &verbs_of(channel)->ops[RMA_WRITING]) {
        struct rma_op *op = CONTAINER_OF(node, struct rma_op, node);
        if (op->is_old && !is_flush(node) && length < sizeof body) {
            store_u64(body + length, op->remote_id);
            length += 8;
        }
        op->is_old = true;
    }
    if (length)
        channel->port->events->send_control(channel, PACKET_CHECK_KEYS,
                                            (struct kvf_bytes){body, length});
}

void rma_on_check_keys(struct spray_channel *channel, struct reader *body)
{
    for (const uint8_t *id; (id = read_raw(body, 8));) {
        struct registration *registration = registration_hold(nics_of(channel->port), load_u64(id));
        if (!registration)
            channel->port->events->send_control(channel, PACKET_INVALID_KEY,
                                                (struct kvf_bytes){id, 8});
        registration_drop(registration);
    }
}

void rma_on_invalid_key(struct spray_channel *channel, uint64_t id)
{
    LIST_FOR_EACH (node, &verbs_of(channel)->ops[RMA_WRITING]) {
        const struct rma_op *op = CONTAINER_OF(node, struct rma_op, node);
        if (!is_flush(node) && op->remote_id == id && !op->is_acked)
            rma_fail_deregistered(channel);
    }
}

void rma_close(struct spray_channel *channel)
{
    struct verbs_channel *verbs = verbs_of(channel);
    for (size_t i = 0; i < RMA_FREE; i++) {
        LIST_FOR_EACH (node, &verbs->ops[i])
            op_end(verbs, CONTAINER_OF(node, struct rma_op, node),
                   KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection has ended"));
    }
    for (struct list *node; (node = list_pop(&verbs->ops[RMA_FREE]));)
        free(CONTAINER_OF(node, struct rma_op, node));
}
