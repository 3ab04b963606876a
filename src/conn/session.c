/* A session counts the notifications that one inbound connection has delivered, for a cumulative
 * ACK. It outlives the connection, so that the initiator can retransmit the others and repeat none.
 */
#include "conn/internal.h"

#include "sys/identity.h"

#include <stdlib.h>

/* Notifications that follow each other more closely share an ACK. */
#define ACK_INTERVAL_NS MILLISECOND

/* The sessions of a worker's connections that closed last. Unused entries have an id of 0. */
struct session_log {
    uint64_t count;
    struct session sessions[MAX_CLOSED_SESSIONS];
};

static uint64_t name_hash(const char *name)
{
    return checksum(name, strlen(name));
}

kvf_status session_begin(struct conn *conn)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    if (!conn->worker->closed_sessions)
        conn->worker->closed_sessions = calloc(1, sizeof(struct session_log));
    notifs->sender = inbox_hold_sender(&conn->agent->inbox, conn->in.name);
    if (!conn->worker->closed_sessions || !notifs->sender)
        return FAIL_NO_MEMORY("a connection");
    notifs->session = (struct session){.name_hash = name_hash(conn->in.name)};
    return random_id(&notifs->session.id);
}

void session_count(struct conn *conn)
{
    conn->in.notifs.session.count++;
    if (conn->worker->now_ns - conn->in.notifs.acked_ns >= ACK_INTERVAL_NS)
        session_acknowledge(conn);
    else
        conn_request_tick(conn);
}

void session_acknowledge(struct conn *conn)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    if (notifs->acked_count == notifs->session.count)
        return;
    if (conn->in.reply_count >= MESSAGES_PER_FRAME) {
        conn_request_tick(conn);
        return;
    }
    notifs->acked_ns = conn->worker->now_ns;
    notifs->acked_count = notifs->session.count;
    reply_queue(conn, session_ack(&notifs->session), false);
}

void session_close(struct conn *conn)
{
    struct notif_receiver *notifs = &conn->in.notifs;
    struct session_log *log = conn->worker->closed_sessions;
    if (notifs->session.id)
        log->sessions[log->count++ % MAX_CLOSED_SESSIONS] = notifs->session;
    inbox_unreserve(&conn->agent->inbox, &notifs->reserved_bytes);
    if (notifs->sender)
        inbox_drop_sender(&conn->agent->inbox, notifs->sender);
}

void sessions_finalise(struct worker *worker, const char *name)
{
    struct session_log *log = worker->closed_sessions;
    uint64_t hash = name_hash(name);
    for (size_t i = 0; log && i < MAX_CLOSED_SESSIONS; i++)
        log->sessions[i].is_final |= log->sessions[i].name_hash == hash;
}

/* The session's connection may not know that it has failed. It is ended, so that its count holds.
 */
static struct session end_session(struct worker *worker, uint64_t id)
{
    LIST_FOR_EACH (node, &worker->conns) {
        struct conn *conn = CONN_OF(node);
        if (conn->inbound && conn->in.notifs.session.id == id) {
            conn_supersede(conn);
            return conn->in.notifs.session;
        }
    }
    for (size_t i = 0; i < MAX_CLOSED_SESSIONS; i++) {
        if (worker->closed_sessions->sessions[i].id == id)
            return worker->closed_sessions->sessions[i];
    }
    return (struct session){.id = id, .is_final = true};
}

void session_take_resume(struct conn *conn, const struct header *resume, struct reader *body)
{
    (void)body;
    struct notif_receiver *notifs = &conn->in.notifs;
    if (notifs->has_resumed || !resume->tag || resume->tag == notifs->session.id) {
        conn_malformed(conn, "a request to resume notifications is out of turn");
        return;
    }
    notifs->has_resumed = true;
    struct session earlier = end_session(conn->worker, resume->tag);
    reply_queue(conn, session_ack(&earlier), false);
}
