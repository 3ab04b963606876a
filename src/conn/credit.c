/* Back-pressure on notifications. A connection sends only as many bytes of them as the target has
 * granted, and asks for more before it runs out. So a full inbox loses none and stalls no data. */
#include "conn/internal.h"

#define REFUSAL_BACKOFF_NS (50 * MILLISECOND)
/* For what an earlier connection still holds, if its end was never reported. */
#define PREDECESSOR_TIMEOUT_NS SECOND

/* ---- The initiator ---- */

bool credit_covers(const struct conn *conn, const struct tx_notif *notif)
{
    return notif->sent || notif_cost(notif->length) <= conn->out.notifs.credit.bytes;
}

bool credit_request(struct conn *conn, uint64_t bytes)
{
    struct notif_sender *notifs = &conn->out.notifs;
    if (notifs->credit.is_requested)
        return false;
    if (conn->worker->now_ns < notifs->credit.request_after_ns) {
        conn_request_tick(conn);
        return false;
    }
    struct header request = {.kind = MESSAGE_CREDIT_REQUEST, .value = max_u64(bytes, NOTIF_CREDIT)};
    notifs->credit.is_requested = conn_send_message(conn, &request, NULL, 0);
    notifs->credit.requests++;
    notifs->credit.spent_since_request = 0;
    notifs->credit.notifs_before_request = notifs->buffer.sent;
    return notifs->credit.is_requested;
}

void notifs_refuse(struct conn *conn)
{
    struct initiator *out = &conn->out;
    LIST_FOR_EACH (node, &out->requests) {
        struct request *request = CONTAINER_OF(node, struct request, node);
        if (request->frames_out)
            list_remove(&request->notif.node); /* it is queued again once the data has arrived */
        else if (list_is_linked(&request->notif.node))
            request_fail(request, KVF_ERR_LIMIT,
                         "the data has arrived, but not the notification: " INBOX_IS_FULL);
    }
    if (conn_is_retired(conn)) {
        retransmit_expire(conn, NEVER, INBOX_IS_FULL);
    } else if (!list_is_empty(&out->notifs.queue) && !out->notifs.is_refused) {
        out->notifs.is_refused = true;
        atomic_fetch_add(&out->peer->refused_conns, 1);
    }
}

void credit_take_grant(struct conn *conn, const struct header *grant, struct reader *body)
{
    (void)body;
    struct notif_sender *notifs = &conn->out.notifs;
    if (!notifs->credit.is_requested) {
        conn_malformed(conn, "a message answers nothing that was sent");
        return;
    }
    notifs->credit.is_requested = false;
    conn_advance_unless_awaiting_data(conn);
    /* Whatever the target says, the retransmit buffer then holds no more than a grant or two. */
    retransmit_confirm(conn, notifs->credit.notifs_before_request);
    uint64_t granted = min_u64(grant->value, notif_cost(KVF_MAX_NOTIFICATION_BYTES));
    if (granted) {
        notifs->credit.bytes = granted - min_u64(notifs->credit.spent_since_request, granted);
        notifs_unrefuse(conn);
        return;
    }
    retry_reset(conn);
    notifs->credit.request_after_ns = conn->worker->now_ns + REFUSAL_BACKOFF_NS;
    if (!list_is_empty(&notifs->queue) &&
        !credit_covers(conn, CONTAINER_OF(notifs->queue.next, struct tx_notif, node)))
        notifs_refuse(conn);
}

/* ---- The target ---- */

/* A connection that the initiator has given up, whose notifications must arrive before this one's.
 */
static struct conn *find_predecessor(const struct conn *conn)
{
    for (struct list *node = conn->node.previous; node != &conn->worker->conns;
         node = node->previous) {
        struct conn *other = CONN_OF(node);
        if (other->inbound && (other->in.hello.flags & FLAG_FIRST_ENDPOINT) &&
            conn_is_established(other) && other->in.initiator == conn->in.initiator &&
            other->in.hello.epoch <= conn->in.hello.epoch)
            return other;
    }
    return NULL;
}

static bool grant(struct conn *conn, uint64_t bytes)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    inbox_unreserve(&conn->agent->inbox, &notifs->reserved_bytes);
    if (!inbox_admit(&conn->agent->inbox, notifs->sender, bytes, &notifs->reserved_bytes))
        return false;
    notifs->credit_bytes = bytes;
    return true;
}

bool credit_begin(struct conn *conn)
{
    conn->follows_another = (conn->in.hello.flags & FLAG_FIRST_ENDPOINT) && find_predecessor(conn);
    return !conn->follows_another && grant(conn, NOTIF_CREDIT);
}

void credit_take_request(struct conn *conn, const struct header *request, struct reader *body)
{
    (void)body;
    struct notif_receiver *notifs = &conn->in.notifs;
    if (notifs->requested_bytes || !request->value ||
        request->value > notif_cost(KVF_MAX_NOTIFICATION_BYTES)) {
        conn_malformed(conn, "a request to send notifications is out of turn");
        return;
    }
    notifs->requested_bytes = request->value;
    notifs->requested_ns = conn->worker->now_ns;
    if (!credit_grant(conn))
        conn_activate(conn);
}

bool credit_grant(struct conn *conn)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    for (struct conn *earlier = conn->follows_another ? find_predecessor(conn) : NULL; earlier;
         earlier = find_predecessor(conn)) {
        if (conn->worker->now_ns - notifs->requested_ns < PREDECESSOR_TIMEOUT_NS) {
            conn_request_tick(conn);
            return false;
        }
        conn_supersede(earlier);
    }
    conn->follows_another = false;
    uint64_t granted = grant(conn, notifs->requested_bytes) ? notifs->requested_bytes : 0;
    notifs->requested_bytes = 0;
    reply_queue(conn, (struct header){.kind = MESSAGE_CREDIT, .value = granted}, false);
    return true;
}
