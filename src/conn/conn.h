/* A connection joins an initiator to a target, and requests go one way on it. This is what the
 * protocols see of it. All calls run under the lock of its worker. See docs/protocol.md. */
#ifndef KVF_CONN_CONN_H
#define KVF_CONN_CONN_H

#include "conn/endpoint.h"
#include "conn/frame.h"
#include "device/device.h"
#include "sys/secret.h"

#define TRIED_BYTES 400
/* How many ACKs or READs share a frame in the middle of a large request. */
#define MESSAGES_PER_FRAME 4

enum conn_state {
    CONN_BACKOFF,    /* it has no port yet, and may be waiting to replace one that failed */
    CONN_CONNECTING, /* the transport is not ready */
    CONN_HANDSHAKE,
    CONN_ESTABLISHED,
    CONN_DRAINING, /* it has failed, and waits until no NIC, GPU or peer can touch memory */
    CONN_CLOSED,
};

enum handshake_step {
    HANDSHAKE_HELLO,      /* is still to be sent, or to be received */
    HANDSHAKE_HELLO_SENT, /* WELCOME or CHALLENGE may come */
    HANDSHAKE_PROOF,      /* is still to be sent, or to be received */
    HANDSHAKE_PROOF_SENT,
    HANDSHAKE_DONE, /* WELCOME has left or arrived, which is never so within one agent */
};

struct handshake {
    enum handshake_step step;
    uint64_t sent_ns; /* of the initiator's last message */
    uint64_t offered; /* the initiator's capabilities */
    struct token challenge, response;
};

/* What the transport's puts and gets can do, from its traits. */
struct rma_traits {
    uint64_t threshold; /* UINT64_MAX where there are none */
    bool gpu_only, is_stoppable, gets_only;
};

/* A data frame, or the notification of a WRITE, that the target has yet to answer. */
struct slot {
    uint64_t tag;             /* 0: free */
    struct request *request;  /* NULL once the request has been abandoned */
    enum message_kind answer; /* unless it is rejected */
    bool found_no_queue;      /* the window was at its smallest, so its RTT is the path's own */
    struct cursor start;
    uint64_t bytes; /* 0 for a notification */
    uint64_t sent_ns, delivered_before;
};

struct window {
    unsigned size; /* the data frames that the transport wants in flight */
    unsigned cwnd; /* those that bulk requests may have in flight now */
    unsigned used, used_by_notifs, slots_used;
    unsigned capacity; /* of `frames`, a power of two */
    uint64_t frames_sent, min_rtt_ns;
    uint64_t busy_since_ns; /* when it was last empty */
    uint64_t delivered;     /* the bytes of all answered frames */
    struct slot *frames;    /* by tag; `first_frames` until slots are shared */
    uint8_t free[KVF_MAX_WINDOW], frames_in_slot[KVF_MAX_WINDOW];
    struct slot first_frames[KVF_MAX_WINDOW];
};

/* The WRITEs that were cancelled on one connection. */
struct fence {
    struct list node;            /* among the peer's fencing_conns */
    uint64_t oldest;             /* the epoch of the first that is unconfirmed, or 0 */
    uint64_t oldest_unannounced; /* the same, among those since the last FENCE left */
    uint64_t slots;              /* of their unanswered frames */
    uint64_t announced_epoch;
    uint64_t sent, answered;  /* FENCEs */
    bool target_has_quiesced; /* the target has said GOODBYE, and that nothing more lands */
};

/* Passes from a failed connection to its successor. */
struct retry {
    unsigned attempts;   /* since a notification was last confirmed */
    uint64_t contact_ns; /* when one was, or was refused for a full inbox */
    uint64_t connect_ns; /* when this attempt is due, or began */
    bool is_background;  /* no request has waited for this attempt */
};

/* Copies of the notifications that one connection has sent, until the target confirms them. */
struct retransmit_buffer {
    uint64_t session_id; /* 0 until the connection is established */
    uint64_t sent, confirmed;
    uint64_t notif_parity; /* as the session's, by the ACKs that have arrived */
    struct writer copies;  /* of those in between: u64 accepted_ns, and bytes */
};

/* The initiator's side of notifications. */
struct notif_sender {
    struct list queue;
    uint64_t frames_sent;
    bool is_blocked, is_refused, wants_ack;
    bool is_final; /* no successor may take over its notifications */
    struct {
        uint64_t bytes, spent_since_request; /* in notif_cost() */
        uint64_t requests, request_after_ns;
        uint64_t notifs_before_request; /* which the answer confirms */
        bool is_requested;
    } credit;
    struct retransmit_buffer buffer;
    /* What a failed connection left, until the target has said how much of it arrived. */
    struct {
        struct retransmit_buffer buffer;
        size_t unsent; /* notifications, at the head of the queue */
        bool is_requested;
    } resume;
};

struct transport_address {
    kvf_port *port;
    struct kvf_bytes address; /* lives as long as the peer */
};

/* How to reach a peer. With no ports at all, the peer is the agent itself. */
struct candidates {
    struct transport_address first, fallback;
    const char *why_not_shared; /* static, or NULL */
    enum conn_role role;
    bool is_first_endpoint, is_optional;
};

/* What the initiator knows beyond its own side of the link. */
struct link_state {
    struct link_figures theirs;
    uint64_t held_since_ns; /* 0, or since when the peer's host has had frames and sent nothing */
    uint64_t silent_ns;     /* such silences that have ended since the latest reply */
    uint64_t probe_age_ns;  /* of our latest packet, when the first of them ended */
    uint32_t service_us;    /* the highest that a reply has carried */
};

struct initiator {
    struct peer_state *peer;
    struct endpoint *endpoint; /* NULL once the connection is retired */
    struct candidates candidates;
    bool may_fall_back;
    bool got_goodbye; /* by the target, which waits for our puts and gets to drain */
    bool owes_alive;
    uint64_t generation;
    char reason[ROUTE_REASON_BYTES];
    char tried[TRIED_BYTES]; /* from kvf_link_set_tried(), until the handshake has ended */
    char rma_refusal[80]; /* empty, or why the endpoint's ROLE_RMA connection is not waited for */

    struct list requests;
    uint64_t requests_started, requests_ended;
    unsigned rma_ops;     /* that the transport holds */
    uint64_t offered_key; /* of the OFFER that the target has yet to answer, or 0 */
    bool offers_are_refused;
    struct retry retry;
    struct fence fence;
    struct notif_sender notifs;
    struct link_state link;
    struct window window;
    struct request_totals unsent_totals[2][ROUTE_COUNT]; /* by kvf_op */
};

/* How many notifications an inbound connection has delivered. */
struct session {
    uint64_t id; /* random; 0 until the connection is established */
    uint64_t name_hash, count;
    uint64_t notif_parity; /* bit N flips with each WRITE's notification in slot N */
    bool is_final;
};

/* The target's side of notifications. */
struct notif_receiver {
    struct sender *sender;
    struct rx_notif *partial;
    size_t partial_bytes;
    struct list held; /* of WRITEs with frames yet to land */
    unsigned held_count;
    uint64_t credit_bytes, reserved_bytes;
    uint64_t requested_bytes, requested_ns; /* of a CREDIT_REQUEST that has yet to be answered */
    struct session session;
    uint64_t acked_count, acked_ns;
    bool has_resumed;
};

enum lease_state {
    LEASE_HELD,
    LEASE_WANTED, /* back; RECALL is still to be sent */
    LEASE_RECALLED,
    LEASE_STATES
};

enum admission {
    ADMISSION_PENDING,
    ADMISSION_DROPPED, /* to make room for a newer pending connection */
    ADMISSION_GRANTED,
};

struct target {
    struct initiator_state *initiator;
    char name[KVF_MAX_NAME_BYTES + 1];
    struct header hello;
    enum admission admission;
    bool is_owed_reason; /* the initiator gets time to read our GOODBYE */
    bool said_goodbye;

    struct header *replies; /* with room for max_replies(), once the transport is ready */
    unsigned reply_count;
    uint64_t replies_due_ns;
    struct header held_fence; /* of kind 0, or the answer that waits for staged writes to land */

    /* For each slot of the window. */
    uint64_t lowest_tags[KVF_MAX_WINDOW]; /* those below were cancelled or rejected */
    uint64_t landed_tags[KVF_MAX_WINDOW];
    uint64_t generation, probed_generation, alive_generation;

    uint64_t last_tag; /* of the latest WRITE that ended a request */

    struct header lease_request; /* of kind 0 once it has been answered */
    int offered_fd; /* -1, or what the latest GRANT told the initiator to take from this process */
    uint64_t leases_expire_ns; /* on the network, should the connection be lost */

    struct link_counts reported; /* in the latest STATS */

    struct notif_receiver notifs;
};

/* What a connection may wait for. Each is timed by itself, so that none hides another's stall. */
enum wait_kind {
    WAIT_HANDSHAKE,
    WAIT_FRAME,
    WAIT_BATCH,
    WAIT_FENCE,
    WAIT_CREDIT,
    WAIT_ROOM_FOR_NOTIF,
    WAIT_NOTIF_ACK,
    WAIT_ANY_PROGRESS,
    WAIT_KINDS
};

struct stall_timers {
    struct {
        uint64_t oldest_id; /* changes when the oldest of its kind is answered; 0: there is none */
        uint64_t waited_ns;
    } waits[WAIT_KINDS];
    uint64_t tick_ns;
    bool advanced; /* since that tick */
};

/* One row of the table of protocols, on one connection. */
struct conn_proto {
    const struct proto_ops *ops; /* NULL where the peer lacks it */
    void *state;
    struct sched sched; /* the requests that have more to move this way */
    struct scan scan;
};

struct batch_queue {
    struct list batches;
    unsigned count;
    bool is_full; /* a batch was not to be had, and none of these has ended since */
};

struct conn {
    struct worker *worker;
    struct agent_state *agent;
    kvf_port *port; /* NULL on a connection to the agent itself */
    void *channel;
    struct list node;
    struct task task;
    struct timer tick, idle;
    unsigned spare_fds; /* that it has taken, as an optional connection */
    enum conn_state state;
    bool inbound;
    bool reader_is_distant;
    bool follows_another; /* whose notifications may still be on their way */
    uint32_t payload_bytes;
    unsigned max_frames;   /* that may be unanswered */
    uint64_t capabilities; /* that both sides have */
    struct rma_traits rma;
    struct filter_chain *filters; /* NULL without any */
    unsigned proto_count;         /* 0 until it is established */
    /* Bit N: row N has a `poll`; may have requests. They save a look at each row in each round. */
    unsigned polled_rows, queued_rows;
    struct conn_proto protos[MAX_PROTOCOLS];
    struct list leases[LEASE_STATES]; /* on our memory */
    struct held_leases *held_leases;  /* on the peer's; NULL until the first */
    struct batch_queue gpu[QUEUES];
    struct {
        struct list batches; /* of frames that have arrived for a GPU, and await their launch */
        unsigned frames;
        struct device *gpu;      /* NULL, or where the latest long frame went */
        struct copy_batch *lent; /* during kvf_link_receive(), the batch that the frame is in */
    } arriving;

    unsigned metrics_row; /* while it is established */
    struct timer trim;
    uint64_t received_ns, trim_ns; /* its latest frame; its latest turn to be trimmed */
    struct service_times service;
    uint64_t counted_ns;         /* up to when those have counted this side's time */
    struct link_figures figures; /* of this side */
    uint64_t sampled_ns, found_full_ns;
    struct handshake handshake;
    struct stall_timers stall;
    struct {
        kvf_status status;
        bool peer_is_gone;
        bool is_reroute;      /* a successor takes the requests over */
        uint64_t teardown_ns; /* when the event loop began that, or 0 */
        char text[ERROR_TEXT_BYTES];
    } failure;

    union {
        struct initiator out;
        struct target in;
    };
};

/* What transports call a connection. */
struct kvf_link {
    struct conn conn;
};

/* ---- conn.c ---- */

/* Only the first reason counts. The event loop then tears the connection down. */
void conn_fail(struct conn *conn, kvf_status status, const char *format, ...) KVF_PRINTF(3);
void conn_fail_with_last_error(struct conn *conn, kvf_status status);
void conn_malformed(struct conn *conn, const char *what);

/* The event loop then runs it in each round, until it is idle. */
void conn_activate(struct conn *conn);

/* Sends one message in an ordered frame. Returns false when the channel is full. */
bool conn_send_message(struct conn *conn, const struct header *header, const void *body,
                       size_t body_length);

char *filters_frame_begin(struct conn *conn, size_t capacity, bool ordered);
void filters_frame_send(struct conn *conn, size_t length);

/* Returns NULL when the channel is full. The room may be left unused. */
static inline char *conn_frame_begin(struct conn *conn, size_t capacity, bool ordered)
{
    return conn->filters ? filters_frame_begin(conn, capacity, ordered)
                         : conn->port->transport.frame_begin(conn->channel, capacity, ordered);
}

static inline void conn_frame_send(struct conn *conn, size_t length)
{
    if (conn->filters)
        filters_frame_send(conn, length);
    else
        conn->port->transport.frame_send(conn->channel, length);
}

static inline void conn_gather(const struct conn *conn, char *to, const struct span *spans,
                               size_t count, uint64_t bytes)
{
    bool is_distant = conn->reader_is_distant && !conn->filters && bytes > KVF_SHORT_FRAME_BYTES;
    /* Only shared memory measures that. A network's reader is a NIC, or the kernel on any core. */
    if (is_distant && conn->port != &conn->worker->ports[PORT_SAME_HOST])
        gather_for_any_reader(to, spans, count);
    else
        gather(to, spans, count, is_distant);
}

static inline bool conn_is_established(const struct conn *conn)
{
    return conn->state == CONN_ESTABLISHED;
}

static inline bool conn_has_failed(const struct conn *conn)
{
    return conn->state >= CONN_DRAINING;
}

/* Whether it is a local socket to another agent, whose end proves that the agent has let go. */
static inline bool conn_passes_fds(const struct conn *conn)
{
    return conn->port && conn->port->transport.send_fd;
}

static inline kvf_route conn_route(const struct conn *conn)
{
    if (!conn->port)
        return KVF_ROUTE_SELF;
    return conn->port == &conn->worker->ports[PORT_SAME_HOST] ? KVF_ROUTE_SHARED_MEMORY
                                                              : KVF_ROUTE_RELAY;
}

static inline bool conn_has_rma(const struct conn *conn)
{
    return conn->rma.threshold != UINT64_MAX;
}

static inline bool initiator_may_use_rma(const struct conn *conn)
{
    return conn->in.admission == ADMISSION_GRANTED &&
           (conn_has_rma(conn) || (conn->in.hello.flags & FLAG_RMA));
}

static inline void *conn_proto_state(const struct conn *conn, const struct proto_ops *ops)
{
    const struct conn_proto *proto = conn->protos;
    while (proto->ops != ops)
        proto++;
    assert(proto < conn->protos + conn->proto_count);
    return proto->state;
}

/* ---- stats.c ---- */

/* Shorter waits and RTTs are not divided up, which keeps the fastest exchanges as fast. */
#define MIN_COUNTED_NS (10 * MICROSECOND)

/* Returns the time from then until now that the service times do not hold yet. */
static inline uint64_t conn_claim_time(struct conn *conn, uint64_t since_ns)
{
    uint64_t now_ns = conn->worker->now_ns;
    uint64_t from_ns = min_u64(max_u64(since_ns, conn->counted_ns), now_ns);
    conn->counted_ns = now_ns;
    return now_ns - from_ns;
}

/* After copying so many bytes. Only a long copy is worth a look at the clock. */
static inline void conn_count_copy(struct conn *conn, uint64_t bytes)
{
    if (bytes <= 2 * KVF_SHORT_FRAME_BYTES)
        return;
    uint64_t began_ns = conn->worker->now_ns;
    conn->worker->now_ns = clock_ns();
    conn->service.copy_ns += conn_claim_time(conn, began_ns);
}

/* For the `count` of a reply: the microseconds so far in which frames have waited or been served.
 */
static inline uint32_t target_service_us(struct conn *conn)
{
    if (conn->port->transport.channel_stats)
        worker_set_tick(conn->worker, &conn->tick); /* the reply may be lost */
    return (uint32_t)((conn->service.wait_ns + conn->service.copy_ns) / MICROSECOND);
}

/* Before a long answer to a READ, which may end before the next tick. */
void target_report_trouble(struct conn *conn);

void stats_take_service(struct conn *conn, uint32_t service_us);
void stats_share_service(struct request *request, uint64_t rtt_ns);

static inline void conn_take_service(struct conn *conn, const struct header *reply)
{
    const struct link_state *link = &conn->out.link;
    if (reply->count != link->service_us || link->held_since_ns || link->silent_ns)
        stats_take_service(conn, reply->count);
}

/* Gives the request its share of the service times, on the answer to something sent at sent_ns. */
static inline void request_take_service(struct request *request, uint64_t sent_ns)
{
    uint64_t rtt_ns = request->conn->worker->now_ns - sent_ns;
    if (rtt_ns >= MIN_COUNTED_NS)
        stats_share_service(request, rtt_ns);
}

/* ---- request.c. The request may be gone after each of these ---- */

/* Call it after any change: it sees to a failure, the next protocol, the notification or the end.
 */
void request_update(struct request *request);
void request_fail(struct request *request, kvf_status status, const char *why);

/* Moves the cursor back, so that the data from there on is sent again. */
void request_rewind(struct request *request, struct cursor start);

/* As that, but the next protocol sends it, once this one's batches have ended. */
void request_decline(struct request *request, struct cursor start);

/* In select.c, for a probe. Finds the connection on which the request could put and get. */
enum fit request_choose_rma_conn(struct request *request, struct proto_choice *choice);

/* Whether the transport refuses to put or get between this memory, which joins the reason. */
bool request_rma_is_vetoed(struct request *request, void *local_handle, struct kvf_bytes rkey);

/* Hands the transport puts or gets, or with none a flush. */
static inline void conn_post_rma(struct conn *conn, struct rma_op *op)
{
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    op->conn = conn;
    conn->out.rma_ops++;
    (op->batch.count ? transport->direct_post : transport->direct_flush)(conn->channel, &op->batch);
}

/* A WRITE's notification of one frame leaves at once, and the target holds it until the data has
 * landed. That saves an RTT. It can tell that only of frames with slots of their own. */
static inline bool notif_may_precede_acks(const struct request *request)
{
    return request->op == KVF_WRITE && request->notif.length && !request->shares_slots &&
           request->notif.length <= request->conn->payload_bytes - MAX_TAGS_BYTES;
}

/* ---- window.c ---- */

/* Where the frame with that tag is, if it is unanswered. The caller compares the tags. */
static inline struct slot *window_find(const struct window *window, uint64_t tag)
{
    return &window->frames[tag & (window->capacity - 1)];
}

/* How many more data frames that request may send now. */
unsigned window_room(const struct request *request);
/* Takes a slot for the bytes at the request's cursor, and returns its tag. */
uint64_t window_take(struct request *request, uint64_t bytes);
/* Frees the slot that an ACK, a DATA or a REJECT answers, and copies it. If there is none, it fails
 * the connection and returns false. */
bool window_release(struct conn *conn, const struct header *answer, struct slot *slot_out);

/* ---- fence.c ---- */

/* Has the target drop the frames in those slots, and holds back later WRITEs until it has. */
void fence_cancel(struct request *request, uint64_t slots);
/* Raises the peer's epoch over the connection's cancels, since no FENCED will come for them. */
void fence_orphan_cancels(struct conn *conn);
/* Frames carry the cancels of their own connection, but could be overwritten by a late frame of
 * another one. Returns true until the target has confirmed those. */
bool frames_need_fence(const struct request *request);
/* RMA and IPC writes bypass the target's checks, so any late frame of a cancelled WRITE could
 * overwrite them. Returns true until the target has confirmed all earlier cancels. */
bool request_needs_fence(const struct request *request);

/* ---- epoch.c and target.c, for a protocol that serves WRITEs and READs ---- */

/* Takes the epoch and the cancelled slots that a WRITE or a FENCE carries. */
void target_take_fence(struct conn *conn, const struct header *header, uint64_t cancelled_slots);
/* Whether a WRITE or its notification comes too late. It stays so under the regions' read lock. */
bool target_has_fenced(const struct conn *conn, const struct header *header);
/* False while a fence waits for earlier staged writes. Otherwise counts one, until it has ended. */
bool target_begin_staged_write(struct conn *conn);
void target_end_staged_write(struct conn *conn);
void target_acknowledge(struct conn *conn, struct header ack);
void target_reject(struct conn *conn, uint64_t tag, enum rejection why, uint64_t key);

/* ---- staging.c. Where one of these fails it fails the connection, and acts as if it must wait
 * ---- */

/* Whether a request should start more work that ends in that queue. */
bool stage_has_room(const struct conn *conn, enum device_queue queue);
/* Returns NULL when some batches must end first. */
struct copy_batch *stage_take(struct conn *conn, struct device *gpu, enum device_queue queue,
                              bool with_area);
/* Call it under the read lock of the regions that the batch uses. `request` may be NULL. Once the
 * batch has ended, even by failing, its on_done runs, and those in QUEUE_STAGE_OUT send their
 * frames. */
void stage_launch(struct conn *conn, struct copy_batch *batch, struct request *request);
/* Where the batch's next frame would begin, or NULL if one of that length would not fit. */
char *stage_room(const struct conn *conn, const struct copy_batch *batch, size_t length);
struct batch_frame *stage_add_frame(struct copy_batch *batch, size_t length);

/* For each request that a batch's end is to tell. */
static inline void request_count_launch(struct request *request)
{
    struct request_stats *stats = &request_accountant(request)->stats;
    request->batches_out++;
    stats->gpu_batches++;
    stats_enter(stats, PHASE_GPU, request->conn->worker->now_ns);
}

/* Adds a copy between a block and packed bytes, in the direction of the batch's queue. */
static inline void stage_add_block(struct copy_batch *batch, uint64_t packed, uint64_t block,
                                   uint64_t length)
{
    copy_batch_add(batch,
                   batch->queue == QUEUE_STAGE_IN ? (struct copy){block, packed, length}
                                                  : (struct copy){packed, block, length},
                   true);
}

/* Adds the local blocks of the request's plan from `start` on, `max_blocks` at most, and returns
 * their bytes. It rewinds the request to what does not fit, as after a change of regions. */
uint64_t stage_add_plan(struct copy_batch *batch, struct request *request, struct cursor start,
                        uint64_t packed, uint64_t bytes, size_t max_blocks);
/* Copies a payload to one side of the plan, which is host memory, from `start` on. */
void request_scatter(struct request *request, enum side side, struct cursor start,
                     const char *payload, uint64_t bytes);

/* ---- staging_in.c ---- */

/* Keeps a message in pinned memory, so that one launch scatters several. Unless it `is_urgent`, it
 * may wait a moment for others. Returns false if there is no room. */
bool stage_message(struct conn *conn, struct device *gpu, const struct header *header,
                   struct kvf_bytes body, bool is_urgent);
/* NULL, or a batch of such messages that is due. stage_claim() and stage_launch() take it. */
struct copy_batch *stage_next_due(struct conn *conn);
void stage_claim(struct conn *conn, struct copy_batch *batch);

/* ---- lease_holder.c ---- */

/* A peer's allocation, as this process has mapped it. */
struct imported_mapping {
    struct ipc_mapping mapping;
    uint64_t shift;   /* from the owner's addresses to ours */
    struct list node; /* while it is being populated */
};

static inline const struct imported_mapping *mapping_of(const struct region *entry)
{
    return (const void *)entry->handles;
}

enum lease_answer {
    LEASE_MAPPED,
    LEASE_PENDING,
    LEASE_REFUSED,    /* for good; lease_refusal() says why */
    LEASE_NOT_NOW,    /* the peer has deregistered the region, or is about to */
    LEASE_POPULATING, /* host memory, which until then is slower than frames */
};

/* Finds the mapping of that address for that GPU, or with NULL for the CPU, under a lease that has
 * not expired, or asks for one. */
enum lease_answer lease_map(struct conn *conn, struct device *gpu, const struct region *remote,
                            uint64_t address, const struct region **entry_out);
const char *lease_refusal(const struct conn *conn);
bool leases_are_recalled(const struct conn *conn);
/* At the target: maps what an OFFER names, unless there is a refusal, and answers it. */
void lease_take_offer(struct conn *conn, const struct header *offer, struct reader *body,
                      const char *refusal);
/* The host memory that is mapped under that key, or NULL. */
const struct region *lease_find(const struct conn *conn, uint64_t key);

/* ---- lease_owner.c ---- */

/* Whether the target has that mappable region of ours mapped. Offers it if not, behind *first_fd
 * unless that is -1, and then closes that. Call it under the read lock of the regions. */
enum lease_answer lease_offer(struct conn *conn, struct region *local, int *first_fd);
bool lease_is_mapped(struct conn *conn, const struct region *local); /* which offers nothing */

#endif
