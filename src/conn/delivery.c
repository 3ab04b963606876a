/* The target's side of notifications: it puts their parts together, and holds a WRITE's until its
 * frames have landed. See notify.c for the initiator. */
#include "conn/internal.h"

#include <stdlib.h>

struct held_notif {
    struct list node;
    struct header header;
    struct rx_notif *notif;
    size_t tag_count;
    uint64_t tags[KVF_MAX_WINDOW]; /* of the frames that have yet to land */
};

static void fail(struct conn *conn, kvf_status status)
{
    conn->in.notifs.session.is_final =
        true; /* a retransmission would fail the next connection too */
    conn_fail_with_last_error(conn, status);
}

/* Takes the notification over. */
static void deliver(struct conn *conn, const struct header *header, struct rx_notif *notif)
{
    struct agent_state *agent = conn->agent;
    kvf_status status = flush_initiators_puts(conn);
    if (status) {
        free(notif);
        fail(conn, status);
        return;
    }
    inbox_append(&agent->inbox, conn->in.notifs.sender, notif);
    /* The ACK leaves before the wake, since a program that was waiting for this may exit at once.
     */
    if (header->tag) {
        conn->in.notifs.session.notif_parity ^= UINT64_C(1) << slot_of_tag(header->tag);
        reply_queue(conn, (struct header){.kind = MESSAGE_ACK, .tag = header->tag}, false);
    } else {
        session_count(conn);
    }
    inbox_wake(&agent->inbox);
}

/* Delivers or rejects the notification, and returns true, unless a frame of its WRITE is missing.
 */
static bool settle(struct conn *conn, struct held_notif *held)
{
    const struct target *in = &conn->in;
    bool is_fenced = target_has_fenced(conn, &held->header);
    for (size_t i = held->tag_count; i--;) {
        uint64_t tag = held->tags[i];
        is_fenced |= tag < in->lowest_tags[slot_of_tag(tag)];
        if (tag <= in->landed_tags[slot_of_tag(tag)])
            held->tags[i] = held->tags[--held->tag_count];
    }
    if (is_fenced) {
        free(held->notif);
        reply_rejection(conn, held->header.tag, REJECT_FENCED, 0);
    } else if (!held->tag_count) {
        deliver(conn, &held->header, held->notif);
    }
    return is_fenced || !held->tag_count;
}

void delivery_release(struct conn *conn)
{
    LIST_FOR_EACH (node, &conn->in.notifs.held) {
        struct held_notif *held = CONTAINER_OF(node, struct held_notif, node);
        if (conn_has_failed(conn) || !settle(conn, held))
            continue;
        list_remove(node);
        conn->in.notifs.held_count--;
        free(held);
    }
}

/* Takes the notification over. */
static void deliver_after(struct conn *conn, const struct header *header, struct rx_notif *notif,
                          struct kvf_bytes tags)
{
    struct held_notif waiting;
    waiting.header = *header;
    waiting.notif = notif;
    waiting.tag_count = tags.length / sizeof(uint64_t);
    for (size_t i = 0; i < waiting.tag_count; i++)
        waiting.tags[i] = load_u64((const char *)tags.data + i * sizeof(uint64_t));
    if (settle(conn, &waiting))
        return;
    struct held_notif *held = malloc(sizeof *held);
    if (!held) {
        free(notif);
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a notification");
        return;
    }
    *held = waiting;
    list_append(&conn->in.notifs.held, &held->node);
    conn->in.notifs.held_count++;
}

static kvf_status begin_notif(struct conn *conn, uint64_t length)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    free(notifs->partial); /* its request was cancelled part-way */
    notifs->partial = NULL;
    notifs->partial_bytes = 0;
    kvf_status status =
        rx_notif_new(conn->in.name, conn->worker->config.backend_name, length, &notifs->partial);
    if (status)
        return status;
    if (notif_cost(length) > notifs->credit_bytes)
        return KVF_FAIL(KVF_ERR_MISMATCH, "more notifications came than were allowed");
    notifs->credit_bytes -= notif_cost(length);
    return KVF_OK;
}

static kvf_status take_part(struct conn *conn, const struct header *header, struct reader *body)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    struct kvf_bytes tags = header->tag ? read_bytes(body) : (struct kvf_bytes){NULL, 0};
    kvf_status status = header->count ? KVF_OK : begin_notif(conn, header->value);
    if (status)
        return status;
    struct rx_notif *notif = notifs->partial;
    size_t part = body->left;
    if (body->failed || !notif || header->count != notifs->partial_bytes ||
        part > notif->notification.length - notifs->partial_bytes)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the parts of a notification do not fit together");
    /* This bounds what is held: a window of notifications, each of one frame. */
    if (tags.length && (tags.length > KVF_MAX_WINDOW * sizeof(uint64_t) || header->count ||
                        notifs->held_count == KVF_MAX_WINDOW))
        return KVF_FAIL(KVF_ERR_MISMATCH, "a notification waits for more than a window allows");
    memcpy(notif->message + notifs->partial_bytes, read_raw(body, part), part);
    notifs->partial_bytes += part;
    if (notifs->partial_bytes < notif->notification.length)
        return KVF_OK;

    notifs->partial = NULL;
    if (header->tag)
        deliver_after(conn, header, notif, tags);
    else
        deliver(conn, header, notif);
    if (notif_cost(notifs->partial_bytes) > NOTIF_CREDIT)
        inbox_unreserve(&conn->agent->inbox, &notifs->reserved_bytes);
    return KVF_OK;
}

void delivery_receive(struct conn *conn, const struct header *header, struct reader *body)
{
    kvf_status status = take_part(conn, header, body);
    if (status)
        fail(conn, status);
}

void delivery_close(struct conn *conn)
{
    for (struct list *node; (node = list_pop(&conn->in.notifs.held));) {
        struct held_notif *held = CONTAINER_OF(node, struct held_notif, node);
        free(held->notif);
        free(held);
    }
    free(conn->in.notifs.partial);
}
