/* The target's short replies, several of which may share a frame. */
#include "conn/internal.h"

#define MAX_REPLY_DELAY_NS (200 * MICROSECOND)

/* WELCOME leaves alone, with the capabilities as its body, and then the session's id. So no
 * notification can leave before its connection has an id, and all later frames can be filtered. */
static bool send_welcome(struct conn *conn)
{
    struct target *in = &conn->in;
    char body[sizeof(uint64_t) + HEADER_BYTES];
    struct header ack = session_ack(&in->notifs.session);
    ack.count = target_service_us(conn); /* so that no request is charged with the handshake */
    store_u64(body, conn->capabilities);
    header_store(body + sizeof(uint64_t), &ack);
    if (!conn_send_message(conn, in->replies, body, sizeof body))
        return false;
    memmove(in->replies, in->replies + 1, --in->reply_count * sizeof *in->replies);
    conn->handshake.step = HANDSHAKE_DONE;
    filters_open(conn);
    return true;
}

bool replies_send(struct conn *conn)
{
    struct target *in = &conn->in;
    if (in->replies->kind == MESSAGE_WELCOME && !send_welcome(conn))
        return false;
    while (in->reply_count) {
        unsigned count = (unsigned)min_u64(in->reply_count, KVF_MIN_PAYLOAD / HEADER_BYTES);
        char *frame = conn_frame_begin(conn, count * HEADER_BYTES, false);
        if (!frame)
            return false;
        uint32_t service_us = target_service_us(conn);
        for (size_t i = 0; i < count; i++) {
            in->replies[i].count = service_us;
            header_store(frame + i * HEADER_BYTES, &in->replies[i]);
        }
        conn_frame_send(conn, count * HEADER_BYTES);
        in->reply_count -= count;
        memmove(in->replies, in->replies + count, in->reply_count * sizeof *in->replies);
    }
    return true;
}

void reply_queue(struct conn *conn, struct header header, bool may_wait)
{
    struct target *in = &conn->in;
    if (in->reply_count == max_replies(conn)) {
        conn_malformed(conn, "more frames are in flight than the window allows");
        return;
    }
    may_wait = may_wait && (!in->reply_count || in->replies_due_ns);
    in->replies[in->reply_count] = header;
    may_wait = ++in->reply_count < MESSAGES_PER_FRAME && may_wait;
    in->replies_due_ns = may_wait ? conn->worker->now_ns + MAX_REPLY_DELAY_NS : 0;
    if (may_wait || !replies_send(conn))
        conn_activate(conn);
}
