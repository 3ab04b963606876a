/* What the files of src/conn share, from the lowest to the highest. */
#ifndef KVF_CONN_INTERNAL_H
#define KVF_CONN_INTERNAL_H

#include "conn/conn.h"

#include <stdarg.h>

#define OVERDUE_NS (200 * MILLISECOND) /* after which a transport may look for the cause */

#define CONN_OF(list_node) CONTAINER_OF(list_node, struct conn, node)

/* ---- conn.c and filter.c ---- */

/* In CONN_BACKOFF, and last among the worker's. Returns NULL when out of memory. */
struct conn *conn_new(struct worker *worker, bool inbound);
void conn_free(struct conn *conn);
void conn_set_state(struct conn *conn, enum conn_state state);
/* Adds the addresses that were tried to an error, if the connection is still being opened. */
void conn_append_tried(const struct conn *conn, char *text, size_t size);
void conn_vfail(struct conn *conn, kvf_status status, const char *format, va_list arguments);
void conn_disconnect(struct conn *conn, bool abandon);
/* An optional one counts among the process's spare descriptors, until it leaves its port. */
kvf_status conn_take_spare_fds(struct conn *conn);
void conn_leave_port(struct conn *conn);
/* Ends an inbound connection, if it has not ended, since its initiator has connected anew. */
void conn_supersede(struct conn *conn);

void filters_open(struct conn *conn);
void filters_close(struct conn *conn);
struct reader filters_decode(struct conn *conn, struct reader frame); /* empty on failure */

/* Has the event loop look at the connection again within 50 ms, even if nothing arrives. */
static inline void conn_request_tick(struct conn *conn)
{
    worker_set_tick(conn->worker, &conn->tick);
}

static inline bool conn_had_handshake(const struct conn *conn)
{
    return conn->handshake.step == HANDSHAKE_DONE;
}

static inline bool conn_is_retired(const struct conn *conn)
{
    return !conn->out.endpoint;
}

static inline bool conn_has_batches(const struct conn *conn)
{
    return conn->gpu[QUEUE_STAGE_IN].count || conn->gpu[QUEUE_STAGE_OUT].count ||
           conn->gpu[QUEUE_COPY].count;
}

static inline bool conn_is_from(const struct conn *conn, const char *name)
{
    return conn->inbound && strcmp(conn->in.name, name) == 0;
}

static inline bool peer_holds_leases(const struct conn *conn)
{
    bool any = false;
    for (enum lease_state state = LEASE_HELD; state < LEASE_STATES; state++)
        any |= !list_is_empty(&conn->leases[state]);
    return any;
}

/* A target that holds one copies only when it is told to, but an initiator at any time. */
static inline bool initiator_holds_leases(const struct conn *conn)
{
    return conn->inbound && peer_holds_leases(conn);
}

static inline bool fence_is_out(const struct conn *conn)
{
    return conn->out.fence.sent != conn->out.fence.answered;
}

/* Restarts the stall timer for something that went out or came back, unless data is overdue: room
 * in the transport says nothing about a peer that owes us answers. */
static inline void conn_advance_unless_awaiting_data(struct conn *conn)
{
    conn->stall.advanced |= !conn->out.window.used && !conn->out.rma_ops && !fence_is_out(conn);
}

static inline void retry_reset(struct conn *conn)
{
    conn->out.retry.attempts = 0;
    conn->out.retry.contact_ns = conn->worker->now_ns;
}

static inline void raise_to(atomic_uint_least64_t *counter, uint64_t value)
{
    uint64_t seen = atomic_load(counter);
    while (seen < value && !atomic_compare_exchange_weak(counter, &seen, value)) {
    }
}

/* ---- window.c and fence.c ---- */

void window_init(struct window *window, unsigned size);
void window_close(struct window *window);
/* The answers to the request's frames are then dropped. Returns their slots. */
uint64_t window_detach(struct request *request);

void fence_bypass(struct conn *conn);        /* a silent connection's, if others wait for it */
void fence_confirm_epoch(struct conn *conn); /* the one that HELLO or FENCE announced */
bool fence_is_due(const struct conn *conn);
bool fence_wants_connection(const struct conn *conn);
bool fence_send(struct conn *conn);

/* ---- stats.c ---- */

void stats_tick(struct conn *conn);
void stats_take_figures(struct conn *conn, const struct header *header, struct reader *body);

static inline struct link_counts link_totals(const struct conn *conn)
{
    const struct link_counts *ours = &conn->figures.counts;
    const struct link_counts *theirs = &conn->out.link.theirs.counts;
    return (struct link_counts){ours->sent + theirs->sent,
                                ours->retransmitted + theirs->retransmitted,
                                ours->full_ns + theirs->full_ns};
}

/* ---- trim.c ---- */

void conn_postpone_trim(struct conn *conn); /* for each frame that arrives */

/* ---- optional.c ---- */

void optional_restart_idle_timer(struct conn *conn); /* for any outbound connection */

/* A successor has something to deliver, and must not be refused. */
static inline bool conn_is_optional(const struct conn *conn)
{
    return conn->inbound ? conn->in.hello.flags & FLAG_OPTIONAL
                         : conn->out.candidates.is_optional && !conn->out.retry.attempts;
}

/* ---- connect.c ---- */

struct conn *conn_new_outbound(struct worker *worker, struct peer_state *peer,
                               const struct candidates *candidates, struct endpoint *endpoint);
void conn_connect(struct conn *conn); /* from the start, whatever came of the last attempt */
/* As endpoint_connect(), but a connection that is backing off goes on doing so. */
kvf_status endpoint_open(struct endpoint *endpoint, enum conn_role role);
/* For a connection that failed before its handshake. Returns whether another candidate is tried. */
bool conn_fall_back(struct conn *conn);

/* ---- request.c and select.c ---- */

void notif_enqueue(struct conn *conn, struct tx_notif *notif);
void notif_done(struct conn *conn, struct tx_notif *notif); /* ends its request, or frees it */
/* Queues it for the protocol in its row. */
void request_enqueue(struct request *request);
/* Takes it out of the scheduler, the window and the queue of notifications, and fences it. */
void request_withdraw(struct request *request);
void request_move(struct request *request, struct conn *conn); /* with nothing in flight */
void conn_fail_requests(struct conn *conn, kvf_status status, const char *why);
/* Puts a request on its endpoint's main connection, to wait for the handshake or for its turn. */
void request_attach(struct request *request);
/* Finds the next protocol for a request whose connection is established. */
void request_select(struct request *request);
/* Moves the requests of a ROLE_RMA connection whose handshake fails or hangs to the main one. */
void conn_return_requests(struct conn *conn, const char *why);

/* ---- reroute.c ---- */

/* Once no GPU has batches of theirs. Those that stay behind are to fail. */
void reroute_requests(struct conn *conn, struct conn *successor);
/* `notified_slots` are those whose notification the target delivered without our learning of it. */
void reroute_resume(struct conn *conn, bool is_final, uint64_t notified_slots);

/* ---- retransmit.c, credit.c and notify.c: the initiator's notifications ---- */

static inline size_t notif_footprint(size_t length)
{
    return sizeof(struct tx_notif) + length;
}

static inline bool notifs_are_resuming(const struct conn *conn)
{
    return conn->out.notifs.resume.buffer.session_id;
}

void declare_lost(struct agent_state *agent, const char *peer, uint64_t count, const char *why);
void notifs_unrefuse(struct conn *conn);
bool retransmit_reserve(struct conn *conn, const struct tx_notif *notif);
void retransmit_keep(struct conn *conn, const struct tx_notif *notif);
void retransmit_confirm(struct conn *conn, uint64_t count);
void retransmit_take_ack(struct conn *conn, const struct header *ack, struct reader *body);
bool retransmit_request_resume(struct conn *conn);
/* When the oldest notification that is queued or unconfirmed was accepted. NEVER: there is none. */
uint64_t retransmit_oldest_ns(const struct conn *conn);
/* Declares lost those that were accepted before then. No request may be left. */
void retransmit_expire(struct conn *conn, uint64_t before_ns, const char *why);
void retransmit_hand_over(struct conn *conn, struct conn *successor);
void retransmit_close(struct conn *conn, const char *why); /* declares all lost */

/* The inbox is full: requests with a notification fail, and standalone notifications wait. */
void notifs_refuse(struct conn *conn);
bool credit_covers(const struct conn *conn, const struct tx_notif *notif);
bool credit_request(struct conn *conn, uint64_t bytes);
void credit_take_grant(struct conn *conn, const struct header *grant, struct reader *body);
bool notifs_progress(struct conn *conn);

/* ---- reply.c, epoch.c and admission.c: the target ---- */

/* A window, WELCOME, FENCED, CREDIT, PROBE, and NOTIF_ACKs. */
static inline size_t max_replies(const struct conn *conn)
{
    return conn->max_frames + 6 + MESSAGES_PER_FRAME;
}

/* With `may_wait`, it may share a frame with later replies. */
void reply_queue(struct conn *conn, struct header header, bool may_wait);
bool replies_send(struct conn *conn); /* false when the channel is full */

static inline struct header session_ack(const struct session *session)
{
    return (struct header){.kind = MESSAGE_NOTIF_ACK,
                           .flags = session->is_final ? FLAG_FINAL : 0,
                           .tag = session->id,
                           .epoch = session->notif_parity,
                           .value = session->count};
}

kvf_status epoch_join(struct conn *conn);
void epoch_leave(struct conn *conn);
/* Lets kernels see what the initiator has put, on any of its connections. */
kvf_status flush_initiators_puts(const struct conn *conn);
/* Sends a reply that confirms an epoch, once the older frames that were staged have landed too. */
void reply_when_landed(struct conn *conn, struct header header);
bool reply_held_fence(struct conn *conn);
void reply_rejection(struct conn *conn, uint64_t tag, enum rejection why, uint64_t key);

/* An inbound connection is pending, may be admitted, and departs. */
void admission_arrive(struct conn *conn);
kvf_status admission_admit(struct conn *conn);
void admission_depart(struct conn *conn);

/* ---- session.c, credit.c and delivery.c: the target's notifications ---- */

kvf_status session_begin(struct conn *conn);
void session_count(struct conn *conn); /* and acknowledge, unless the last ACK is very recent */
void session_acknowledge(struct conn *conn); /* if the count has changed */
void session_take_resume(struct conn *conn, const struct header *resume, struct reader *body);
void session_close(struct conn *conn);
void sessions_finalise(struct worker *worker, const char *name); /* that initiator's closed ones */

bool credit_begin(struct conn *conn); /* whether WELCOME brings any */
void credit_take_request(struct conn *conn, const struct header *request, struct reader *body);
bool credit_grant(struct conn *conn); /* false while it must wait */

void delivery_receive(struct conn *conn, const struct header *header, struct reader *body);
void delivery_release(struct conn *conn); /* after a frame has landed, or was rejected */
void delivery_close(struct conn *conn);

/* ---- staging.c, staging_in.c, lease_holder.c and lease_owner.c ---- */

/* Sees to the batches that have ended, and sends their frames. */
bool staging_progress(struct conn *conn);

void *stage_lend(struct conn *conn, size_t length); /* as kvf_link_receive_buffer() */
/* Around the handlers of a frame, which may be in memory that was lent. */
void stage_begin_receive(struct conn *conn, const void *frame);
void stage_end_receive(struct conn *conn);

void held_leases_receive(struct conn *conn, const struct header *header, struct reader *body);
bool held_leases_progress(struct conn *conn);
void held_leases_close(struct conn *conn); /* once no GPU uses them */

void leases_receive(struct conn *conn, const struct header *header, struct reader *body);
void leases_receive_while_draining(struct conn *conn, struct reader frame);
void leases_take_mapped(struct conn *conn, const struct header *mapped, struct reader *body);
void leases_recall(struct conn *conn, bool all); /* or only those whose regions are recalled */
void leases_end(struct conn *conn);
bool initiator_holds_gpu_leases(const struct conn *conn);
bool leases_have_work(const struct conn *conn); /* in either direction */
bool leases_progress(struct conn *conn);
/* Of a failed connection: whether its initiator may be alive, and still count on its leases. */
bool leases_outlast_connection(struct conn *conn);
void leases_close(struct conn *conn);

/* ---- handshake.c and reconnect.c ---- */

bool handshake_progress(struct conn *conn);
void handshake_mark_answered(struct conn *conn);
void handshake_receive(struct conn *conn, const struct header *header, struct reader *body);

/* Fails the connection's requests, and closes it once its notifications have arrived. */
void conn_retire(struct conn *conn, kvf_status status, const char *why);
/* Retires it. A successor takes over what is still owed to the peer. */
void conn_hand_over(struct conn *conn, kvf_status status, const char *why);

/* ---- initiator.c and target.c ---- */

/* By message kind. NULL where a protocol may have a handler. */
typedef void message_handler(struct conn *conn, const struct header *header, struct reader *body);
extern message_handler *const initiator_handlers[MESSAGE_KINDS];
extern message_handler *const target_handlers[MESSAGE_KINDS];

bool initiator_progress(struct conn *conn);
bool initiator_is_idle(const struct conn *conn);
bool initiator_close(struct conn *conn); /* these two return false while it must go on draining */
bool target_close(struct conn *conn);
bool target_progress(struct conn *conn);
bool target_is_idle(const struct conn *conn);

static inline bool conn_has_busy_protocol(const struct conn *conn)
{
    for (unsigned rows = conn->polled_rows; rows; rows &= rows - 1) {
        const struct conn_proto *proto = &conn->protos[__builtin_ctz(rows)];
        if (proto->ops->is_busy && proto->ops->is_busy(proto->state))
            return true;
    }
    return false;
}

static inline bool conn_poll_protocols(struct conn *conn)
{
    bool worked = false;
    for (unsigned rows = conn->polled_rows; rows; rows &= rows - 1) {
        const struct conn_proto *proto = &conn->protos[__builtin_ctz(rows)];
        worked |= proto->ops->poll(conn, proto->state);
    }
    return worked;
}

#endif
