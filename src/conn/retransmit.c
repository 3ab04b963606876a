/* The initiator's copies of notifications that the target has not confirmed. When a connection
 * fails, its successor asks how many of them arrived, and retransmits the rest. See session.c for
 * the target. */
#include "conn/internal.h"

#include <inttypes.h>
#include <stdlib.h>

/* So that a steady flow of short notifications allocates nothing. */
#define FIRST_CAPACITY (8 * KIB)
#define KEPT_CAPACITY (64 * KIB)

static uint64_t unconfirmed(const struct retransmit_buffer *buffer)
{
    return buffer->sent - buffer->confirmed;
}

static void clear(struct retransmit_buffer *buffer)
{
    free(buffer->copies.data);
    *buffer = (struct retransmit_buffer){0};
}

static struct tx_notif read_copy(struct reader *copies)
{
    uint64_t accepted_ns = read_u64(copies);
    struct kvf_bytes message = read_bytes(copies);
    return (struct tx_notif){
        .message = message.data, .length = message.length, .accepted_ns = accepted_ns};
}

static uint64_t oldest_copy_ns(const struct retransmit_buffer *buffer)
{
    return unconfirmed(buffer) ? load_u64(buffer->copies.data) : NEVER;
}

/* Drops those among the session's first `count` that were accepted before then. Returns how many.
 */
static uint64_t drop_copies(struct retransmit_buffer *buffer, uint64_t count, uint64_t before_ns)
{
    struct writer *copies = &buffer->copies;
    struct reader rest = {.data = copies->data, .left = copies->length};
    uint64_t dropped = 0;
    for (; buffer->confirmed + dropped < count && rest.left && load_u64(rest.data) < before_ns;
         dropped++)
        read_copy(&rest);
    if (!dropped)
        return 0;
    buffer->confirmed += dropped;
    memmove(copies->data, rest.data, rest.left);
    copies->length = rest.left;
    if (!copies->length && copies->capacity > KEPT_CAPACITY) {
        free(copies->data);
        *copies = (struct writer){0};
    }
    return dropped;
}

static void confirm(struct conn *conn, struct retransmit_buffer *buffer, uint64_t count)
{
    if (drop_copies(buffer, count, NEVER))
        retry_reset(conn);
}

bool retransmit_reserve(struct conn *conn, const struct tx_notif *notif)
{
    struct writer *copies = &conn->out.notifs.buffer.copies;
    size_t room = sizeof(uint64_t) + sizeof(uint32_t) + notif->length;
    return writer_reserve(copies, max_u64(room, copies->data ? 0 : FIRST_CAPACITY));
}

void retransmit_keep(struct conn *conn, const struct tx_notif *notif)
{
    struct retransmit_buffer *buffer = &conn->out.notifs.buffer;
    write_u64(&buffer->copies, notif->accepted_ns);
    write_bytes(&buffer->copies, (struct kvf_bytes){notif->message, notif->length});
    buffer->sent++;
}

void retransmit_confirm(struct conn *conn, uint64_t count)
{
    confirm(conn, &conn->out.notifs.buffer, count);
}

uint64_t retransmit_oldest_ns(const struct conn *conn)
{
    const struct notif_sender *notifs = &conn->out.notifs;
    uint64_t oldest_ns =
        min_u64(oldest_copy_ns(&notifs->buffer), oldest_copy_ns(&notifs->resume.buffer));
    LIST_FOR_EACH (node, &notifs->queue) {
        const struct tx_notif *notif = CONTAINER_OF(node, struct tx_notif, node);
        if (!notif->request)
            return min_u64(oldest_ns, notif->accepted_ns);
    }
    return oldest_ns;
}

static struct retransmit_buffer *unsettled_buffer(struct conn *conn)
{
    return notifs_are_resuming(conn) ? &conn->out.notifs.resume.buffer : &conn->out.notifs.buffer;
}

void declare_lost(struct agent_state *agent, const char *peer, uint64_t count, const char *why)
{
    if (!count)
        return;
    if (!peer_counts_add(&agent->unreported_losses, peer, count))
        atomic_fetch_add(&agent->unnamed_losses, count);
    atomic_fetch_add(&agent->total_losses, count);
    kvf_log(KVF_LOG_WARN, "%" PRIu64 " notifications to peer '%s' may not have arrived: %s", count,
            peer, why);
}

void notifs_unrefuse(struct conn *conn)
{
    if (conn->out.notifs.is_refused)
        atomic_fetch_sub(&conn->out.peer->refused_conns, 1);
    conn->out.notifs.is_refused = false;
}

void retransmit_expire(struct conn *conn, uint64_t before_ns, const char *why)
{
    uint64_t lost = drop_copies(unsettled_buffer(conn), UINT64_MAX, before_ns);
    LIST_FOR_EACH (node, &conn->out.notifs.queue) {
        struct tx_notif *notif = CONTAINER_OF(node, struct tx_notif, node);
        if (notif->accepted_ns >= before_ns)
            break;
        notif_done(conn, notif);
        lost++;
    }
    notifs_unrefuse(conn);
    declare_lost(conn->agent, conn->out.peer->name, lost, why);
}

void retransmit_close(struct conn *conn, const char *why)
{
    retransmit_expire(conn, NEVER, why);
    clear(&conn->out.notifs.buffer);
    clear(&conn->out.notifs.resume.buffer);
    conn->out.notifs.is_final = true;
}

/* ---- From a failed connection to its successor ---- */

void retransmit_hand_over(struct conn *conn, struct conn *successor)
{
    struct notif_sender *theirs = &successor->out.notifs;
    struct retransmit_buffer *buffer = unsettled_buffer(conn);
    if (retransmit_oldest_ns(conn) == NEVER && list_is_empty(&successor->out.requests))
        return;
    theirs->resume.buffer = *buffer;
    *buffer = (struct retransmit_buffer){0};
    for (struct list *node; (node = list_pop(&conn->out.notifs.queue)); theirs->resume.unsent++)
        notif_enqueue(successor, CONTAINER_OF(node, struct tx_notif, node));
}

bool retransmit_request_resume(struct conn *conn)
{
    struct notif_sender *notifs = &conn->out.notifs;
    if (notifs->resume.is_requested)
        return false;
    struct header resume = {.kind = MESSAGE_RESUME, .tag = notifs->resume.buffer.session_id};
    notifs->resume.is_requested = conn_send_message(conn, &resume, NULL, 0);
    return notifs->resume.is_requested;
}

/* Puts the copies in front of the queue. Returns how many there was memory for. */
static uint64_t requeue(struct conn *conn, const struct retransmit_buffer *buffer)
{
    uint64_t queued = 0;
    struct list *newer = conn->out.notifs.queue.next;
    for (struct reader rest = {.data = buffer->copies.data, .left = buffer->copies.length};
         rest.left; queued++) {
        struct tx_notif copy = read_copy(&rest);
        struct tx_notif *notif = malloc(notif_footprint(copy.length));
        if (!notif)
            return queued;
        *notif = copy;
        notif->message = memcpy(notif + 1, copy.message, copy.length);
        atomic_fetch_add(&conn->out.peer->queued_notif_bytes, notif_footprint(notif->length));
        list_append(newer, &notif->node);
    }
    return queued;
}

static void finish_resuming(struct conn *conn, const struct header *ack)
{
    struct notif_sender *notifs = &conn->out.notifs;
    struct retransmit_buffer *earlier = &notifs->resume.buffer;
    confirm(conn, earlier, ack->value);
    if (ack->flags & FLAG_FINAL) {
        for (size_t i = 0; i < notifs->resume.unsent && !list_is_empty(&notifs->queue); i++)
            notif_done(conn, CONTAINER_OF(notifs->queue.next, struct tx_notif, node));
        declare_lost(conn->agent, conn->out.peer->name,
                     unconfirmed(earlier) + notifs->resume.unsent,
                     "it has revoked or forgotten the connection that they were on");
    } else {
        declare_lost(conn->agent, conn->out.peer->name,
                     unconfirmed(earlier) - requeue(conn, earlier), "out of memory");
    }
    conn->stall.advanced = true;
    uint64_t notified_slots = earlier->notif_parity ^ ack->epoch;
    clear(earlier);
    reroute_resume(conn, ack->flags & FLAG_FINAL, notified_slots);
}

void retransmit_take_ack(struct conn *conn, const struct header *ack, struct reader *body)
{
    conn_take_service(conn, ack); /* so that a later request is not charged with it */
    (void)body;
    struct notif_sender *notifs = &conn->out.notifs;
    if (notifs->is_final)
        return;
    if (!notifs->buffer.session_id)
        notifs->buffer.session_id = ack->tag;
    else if (ack->tag == notifs->buffer.session_id)
        retransmit_confirm(conn, ack->value);
    else if (notifs_are_resuming(conn) && ack->tag == notifs->resume.buffer.session_id)
        finish_resuming(conn, ack);
    else
        conn_malformed(conn, "an ACK of notifications is for no known connection");
}
