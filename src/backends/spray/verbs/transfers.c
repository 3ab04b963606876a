/* The relay's batches of large blocks. UC has no READ, so on every wire the owner answers one with
 * writes of its own, under its own congestion control.
 *
 * PULL        u8 kind, u64 id, u64 the source's registration, u32 key for each of our cards, u32
 *             blocks; for each u64 source, destination and length
 * PULLED      u8 kind, u64 id
 * CHECK_KEYS  u64 registrations. UC drops a write with a dead key in silence, so a slow writer
 * asks. DEAD_KEY    u64 registration. The answer, which may come after the write has ended well. */
#include "backends/spray/verbs/hardware.h"

#include <stdlib.h>

#define MOST_PEER_READS 64
#define MOST_CHECKED_KEYS 32
#define LONGEST_PULL (21 + 4 * MOST_CARDS + 24 * KVF_MAX_DIRECT_BLOCKS)

enum {
    MESSAGE_PULL = 1,
    MESSAGE_PULLED = 2
};

static struct transfer *transfer_new(struct verbs_channel *verbs, struct list *list)
{
    struct list *spare = list_pop(&verbs->spare);
    struct transfer *transfer =
        spare ? CONTAINER_OF(spare, struct transfer, node) : malloc(sizeof *transfer);
    if (!transfer)
        return NULL;
    memset(transfer, 0, offsetof(struct transfer, local_addresses));
    transfer->parcel.lengths = transfer->lengths;
    list_append(list, &transfer->node);
    return transfer;
}

static void transfer_end(struct verbs_channel *verbs, struct transfer *transfer, kvf_status status)
{
    list_remove(&transfer->node);
    list_append(&verbs->spare, &transfer->node);
    if (transfer->batch) {
        kvf_direct_done(transfer->batch, status);
    } else {
        registration_drop(transfer->local);
        verbs->peer_read_count--;
    }
}

static bool is_flush(const struct list *node)
{
    return !CONTAINER_OF(node, struct transfer, node)->parcel.block_count;
}

/* A batch of writes ends only when it has landed, so a flush just waits for those before it. */
static void end_due_flushes(struct verbs_channel *verbs)
{
    while (!list_is_empty(&verbs->writes) && is_flush(verbs->writes.next))
        transfer_end(verbs, CONTAINER_OF(verbs->writes.next, struct transfer, node), KVF_OK);
}

bool verbs_is_writing(const struct spray_channel *channel)
{
    return !list_is_empty(&channel->verbs->writes);
}

void transfer_settle(struct spray_channel *channel, struct transfer *transfer)
{
    struct verbs_channel *verbs = channel->verbs;
    if (!transfer->is_confirmed || transfer->sends_out)
        return;
    if (transfer->batch) {
        transfer_end(verbs, transfer, KVF_OK);
        end_due_flushes(verbs);
    } else {
        list_remove(&transfer->node);
        list_append(&verbs->served, &transfer->node);
        channel_wake(channel);
    }
}

void verbs_placed(void *owner, struct spray_parcel *parcel)
{
    struct transfer *transfer = CONTAINER_OF(parcel, struct transfer, parcel);
    transfer->is_confirmed = true;
    transfer_settle(owner, transfer);
}

/* NULL where the batch has been failed. */
static struct transfer *take_batch(struct spray_channel *channel, struct kvf_direct_batch *batch)
{
    struct verbs_channel *verbs = channel->verbs;
    kvf_status status = KVF_OK;
    if (channel->state != CHANNEL_OPEN)
        status = KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection has ended");
    else if (batch->count &&
             (!batch->local_handle || batch->remote_key.length != 8 + 4 * verbs->peer_card_count))
        status = KVF_FAIL(KVF_ERR_MISMATCH, "the memory has no key for the cards in use");
    struct transfer *transfer = NULL;
    if (!status)
        transfer = transfer_new(verbs, batch->op == KVF_WRITE ? &verbs->writes : &verbs->unasked);
    if (transfer)
        transfer->batch = batch;
    else
        kvf_direct_done(batch, status ? status : FAIL_NO_MEMORY("a batch"));
    return transfer;
}

void verbs_direct_post(void *state, struct kvf_direct_batch *batch)
{
    struct spray_channel *channel = state;
    struct transfer *transfer = take_batch(channel, batch);
    if (!transfer)
        return;
    const uint8_t *key = batch->remote_key.data;
    transfer->local = batch->local_handle;
    transfer->remote_id = load_u64(key);
    for (size_t i = 0; i < channel->verbs->peer_card_count; i++)
        transfer->remote_keys[i] = load_u32(key + 8 + 4 * i);
    transfer->parcel.block_count = batch->count;
    for (size_t i = 0; i < batch->count; i++) {
        transfer->local_addresses[i] = (uintptr_t)batch->local[i];
        transfer->remote_addresses[i] = batch->remote[i];
        transfer->lengths[i] = batch->lengths[i];
    }
    if (batch->op == KVF_WRITE)
        spray_place(channel->connection, &transfer->parcel);
    else
        transfer->id = ++channel->verbs->last_read_id;
    channel_wake(channel);
}

void verbs_direct_flush(void *state, struct kvf_direct_batch *batch)
{
    struct spray_channel *channel = state;
    if (take_batch(channel, batch))
        end_due_flushes(channel->verbs);
}

static bool send_pull(struct spray_channel *channel, const struct transfer *transfer)
{
    uint8_t *message = spray_message_begin(channel->connection, LONGEST_PULL);
    if (!message)
        return false;
    size_t key_bytes = 4 * (size_t)channel->port->verbs->count;
    message[0] = MESSAGE_PULL;
    store_u64(message + 1, transfer->id);
    store_u64(message + 9, transfer->remote_id);
    memcpy(message + 17, transfer->local->key + 8, key_bytes);
    store_u32(message + 17 + key_bytes, transfer->parcel.block_count);
    uint8_t *at = message + 21 + key_bytes;
    for (size_t i = 0; i < transfer->parcel.block_count; i++, at += 24) {
        store_u64(at, transfer->remote_addresses[i]);
        store_u64(at + 8, transfer->local_addresses[i]);
        store_u64(at + 16, transfer->lengths[i]);
    }
    spray_message_send(channel->connection, (size_t)(at - message), false, TAG_VERBS);
    return true;
}

void verbs_send_messages(struct spray_channel *channel)
{
    struct verbs_channel *verbs = channel->verbs;
    renew_doomed_pairs(channel);
    LIST_FOR_EACH (node, &verbs->unasked) {
        if (!send_pull(channel, CONTAINER_OF(node, struct transfer, node)))
            return;
        list_remove(node);
        list_append(&verbs->reads, node);
    }
    LIST_FOR_EACH (node, &verbs->served) {
        struct transfer *transfer = CONTAINER_OF(node, struct transfer, node);
        uint8_t *message = spray_message_begin(channel->connection, 9);
        if (!message)
            return;
        message[0] = MESSAGE_PULLED;
        store_u64(message + 1, transfer->id);
        spray_message_send(channel->connection, 9, false, TAG_VERBS);
        transfer_end(verbs, transfer, KVF_OK);
    }
}

void end_for_deregistration(struct spray_channel *channel)
{
    channel_end(channel, KVF_ERR_DISCONNECTED, true, "the memory has been deregistered");
}

static bool read_blocks(struct reader *body, struct transfer *transfer)
{
    const struct registration *source = transfer->local;
    uint32_t count = read_u32(body);
    if (!count || count > KVF_MAX_DIRECT_BLOCKS)
        return false;
    for (size_t i = 0; i < count; i++) {
        uint64_t address = transfer->local_addresses[i] = read_u64(body);
        transfer->remote_addresses[i] = read_u64(body);
        uint64_t length = transfer->lengths[i] = read_u64(body);
        if (!length || length > INT32_MAX || address < source->start || address > source->end ||
            length > source->end - address)
            return false;
    }
    transfer->parcel.block_count = count;
    return !body->failed && !body->left;
}

static bool take_pull(struct spray_channel *channel, uint64_t id, struct reader *body)
{
    struct verbs_channel *verbs = channel->verbs;
    if (!channel->inbound || verbs->peer_read_count == MOST_PEER_READS)
        return false;
    /* It has crossed our GOODBYE. Left unanswered, it would keep the initiator from closing. */
    if (!link_is_ready(channel->link)) {
        channel_end(channel, KVF_ERR_DISCONNECTED, true,
                    "it refuses a READ, since it has revoked our access or dropped the link");
        return true;
    }
    struct transfer *transfer = transfer_new(verbs, &verbs->serving);
    if (!transfer) {
        channel_end(channel, KVF_ERR_NO_MEMORY, true, "out of memory for a READ");
        return true;
    }
    verbs->peer_read_count++;
    transfer->id = id;
    transfer->local = registration_hold(channel->port->backend->cards, read_u64(body));
    if (!transfer->local) {
        end_for_deregistration(channel);
        return true;
    }
    for (size_t i = 0; i < verbs->peer_card_count; i++)
        transfer->remote_keys[i] = read_u32(body);
    if (!read_blocks(body, transfer))
        return false;
    spray_place(channel->connection, &transfer->parcel);
    return true;
}

bool verbs_take_message(struct spray_channel *channel, const void *message, size_t length)
{
    struct reader body = {.data = (const uint8_t *)message + 1, .left = length - 1};
    uint8_t kind = *(const uint8_t *)message;
    uint64_t id = read_u64(&body);
    if (kind == MESSAGE_PULL)
        return take_pull(channel, id, &body);
    LIST_FOR_EACH (node, &channel->verbs->reads) {
        struct transfer *transfer = CONTAINER_OF(node, struct transfer, node);
        if (kind == MESSAGE_PULLED && transfer->id == id) {
            transfer_end(channel->verbs, transfer, KVF_OK);
            return true;
        }
    }
    return false;
}

void transfers_check_keys(struct spray_channel *channel)
{
    uint8_t body[8 * MOST_CHECKED_KEYS];
    size_t length = 0;
    LIST_FOR_EACH (node, &channel->verbs->writes) {
        struct transfer *transfer = CONTAINER_OF(node, struct transfer, node);
        if (transfer->is_old && !is_flush(node) && length < sizeof body) {
            store_u64(body + length, transfer->remote_id);
            length += 8;
        }
        transfer->is_old = true;
    }
    if (length)
        send_signal(channel, PACKET_CHECK_KEYS, body, length);
}

void transfers_take_key_check(struct spray_channel *channel, struct reader *body)
{
    for (const uint8_t *id; (id = read_raw(body, 8));) {
        struct registration *registration =
            registration_hold(channel->port->backend->cards, load_u64(id));
        if (!registration)
            send_signal(channel, PACKET_DEAD_KEY, id, 8);
        registration_drop(registration);
    }
}

void transfers_take_dead_key(struct spray_channel *channel, uint64_t id)
{
    LIST_FOR_EACH (node, &channel->verbs->writes) {
        const struct transfer *transfer = CONTAINER_OF(node, struct transfer, node);
        if (!is_flush(node) && transfer->remote_id == id && !transfer->is_confirmed)
            end_for_deregistration(channel);
    }
}

void transfers_close(struct spray_channel *channel)
{
    struct verbs_channel *verbs = channel->verbs;
    struct list *lists[] = {&verbs->writes, &verbs->unasked, &verbs->reads, &verbs->serving,
                            &verbs->served};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        LIST_FOR_EACH (node, lists[i])
            transfer_end(verbs, CONTAINER_OF(node, struct transfer, node),
                         KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection has ended"));
    }
    for (struct list *node; (node = list_pop(&verbs->spare));)
        free(CONTAINER_OF(node, struct transfer, node));
}
