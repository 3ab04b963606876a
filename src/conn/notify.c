/* Sends notifications, cut into ordered frames. See delivery.c for the target.
 *
 * A WRITE's notification is part of its request: it takes a slot of the window, and the request
 * ends with its ACK. Any other is done once it has left, and retransmit.c sees to the rest. */
#include "conn/internal.h"

static bool is_of_write(const struct tx_notif *notif)
{
    return notif->request && notif->request->op == KVF_WRITE;
}

/* The connection of a peer that was removed and added again still delivers what it was given. */
static bool awaits_predecessor(struct conn *conn)
{
    for (struct list *node = conn->node.previous;
         conn->follows_another && node != &conn->worker->conns; node = node->previous) {
        const struct conn *other = CONN_OF(node);
        if (!other->inbound && other->out.candidates.is_first_endpoint && conn_is_retired(other) &&
            !other->failure.teardown_ns && other->out.peer->instance == conn->out.peer->instance &&
            retransmit_oldest_ns(other) != NEVER)
            return true;
    }
    conn->follows_another = false;
    return false;
}

static void list_unanswered_tags(const struct request *request, char *to)
{
    size_t bytes = 0;
    for (size_t i = 0, left = request->frames_out; left; i++) {
        const struct slot *slot = &request->conn->out.window.frames[i];
        if (slot->request != request)
            continue;
        store_u64(to + sizeof(uint32_t) + bytes, slot->tag);
        bytes += sizeof(uint64_t);
        left--;
    }
    store_u32(to, (uint32_t)bytes);
}

/* Returns false when the channel or the window is full. */
static bool send_part(struct conn *conn, struct tx_notif *notif, size_t part)
{
    struct initiator *out = &conn->out;
    bool takes_slot = is_of_write(notif) && notif->sent + part == notif->length;
    if (takes_slot && out->window.slots_used == KVF_MAX_WINDOW)
        return false;
    size_t tags_bytes =
        takes_slot ? sizeof(uint32_t) + notif->request->frames_out * sizeof(uint64_t) : 0;
    char *frame = conn_frame_begin(conn, HEADER_BYTES + tags_bytes + part, true);
    if (!frame)
        return false;
    struct header header = {
        .kind = MESSAGE_NOTIF, .count = (uint32_t)notif->sent, .value = notif->length};
    if (takes_slot) {
        list_unanswered_tags(notif->request, frame + HEADER_BYTES);
        header.tag = window_take(notif->request, 0);
        if (notif->request->frames_out == 1) {
            notif->request->service_before = conn->service;
            stats_enter(&notif->request->stats, PHASE_WIRE, conn->worker->now_ns);
        }
        header.epoch = atomic_load(&out->peer->epoch);
        header.code = (uint16_t)out->generation;
    }
    header_store(frame, &header);
    memcpy(frame + HEADER_BYTES + tags_bytes, notif->message + notif->sent, part);
    conn_frame_send(conn, HEADER_BYTES + tags_bytes + part);
    out->notifs.frames_sent++;
    return true;
}

static bool send_notif(struct conn *conn, struct tx_notif *notif)
{
    struct notif_sender *notifs = &conn->out.notifs;
    uint64_t cost = notif_cost(notif->length);
    if (!credit_covers(conn, notif))
        return credit_request(conn, cost);
    if (!is_of_write(notif) && !retransmit_reserve(conn, notif)) {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for the copy of a notification");
        return true;
    }
    size_t part = min_u64(notif->length - notif->sent, conn->payload_bytes - MAX_TAGS_BYTES);
    notifs->is_blocked = !send_part(conn, notif, part);
    /* A request can still fail. A standalone notification may have arrived, so its copy is kept. */
    if (notifs->is_blocked || (conn_has_failed(conn) && notif->request))
        return !notifs->is_blocked;

    conn_advance_unless_awaiting_data(conn);
    if (!notif->sent) {
        notifs->credit.bytes -= cost;
        notifs->credit.spent_since_request += cost;
    }
    notif->sent += part;
    if (notif->sent < notif->length)
        return true;
    if (is_of_write(notif)) {
        list_remove(&notif->node);
        notif->request->notif_is_sent = true;
    } else {
        retransmit_keep(conn, notif);
        notif_done(conn, notif);
    }
    if (!conn_has_failed(conn) && notifs->credit.bytes < NOTIF_CREDIT / 2)
        credit_request(conn, NOTIF_CREDIT);
    return true;
}

static bool deliver_to_self(struct conn *conn, struct tx_notif *notif)
{
    struct inbox *inbox = &conn->agent->inbox;
    if (!inbox_admit(inbox, &inbox->own, notif->length, NULL)) {
        notifs_refuse(conn);
        conn_request_tick(conn);
        return false;
    }
    notifs_unrefuse(conn);
    struct rx_notif *received;
    kvf_status status = rx_notif_new(conn->agent->name, conn->worker->config.backend_name,
                                     notif->length, &received);
    if (status) {
        conn_fail_with_last_error(conn, status);
        return true;
    }
    memcpy(received->message, notif->message, notif->length);
    inbox_append(inbox, &inbox->own, received);
    inbox_wake(inbox);
    notif_done(conn, notif);
    return true;
}

bool notifs_progress(struct conn *conn)
{
    struct notif_sender *notifs = &conn->out.notifs;
    notifs->is_blocked = false;
    if (notifs_are_resuming(conn))
        return retransmit_request_resume(conn);
    if (list_is_empty(&notifs->queue))
        return false;
    struct tx_notif *notif = CONTAINER_OF(notifs->queue.next, struct tx_notif, node);
    if (!conn->port)
        return deliver_to_self(conn, notif);
    return !awaits_predecessor(conn) && send_notif(conn, notif);
}

bool conns_flush_notifs(struct worker *worker, struct conn_query query)
{
    bool any = false;
    LIST_FOR_EACH (node, &worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (conn->inbound || retransmit_oldest_ns(conn) >= query.before_ns ||
            (query.peer && strcmp(query.peer, conn->out.peer->name) != 0))
            continue;
        conn->out.notifs.wants_ack = any = true;
        conn_activate(conn);
    }
    return any;
}
