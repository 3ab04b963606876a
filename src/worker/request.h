/* One post of a READ or a WRITE, on any route, and the table by which protocols move it. */
#ifndef KVF_WORKER_REQUEST_H
#define KVF_WORKER_REQUEST_H

#include "base/error.h"
#include "base/request_stats.h"
#include "device/device.h"
#include "memory/plan.h"
#include "memory/region.h"
#include "worker/sched.h"
#include "worker/worker.h"

#define ROUTE_REASON_BYTES sizeof(((struct kvf_xfer_info *)0)->route_reason)
#define NIC_CANNOT_REACH "the hardware cannot reach this memory"
#define CANCELLED_TEXT "the request was cancelled"

/* A notification on its way out. */
struct tx_notif {
    struct list node;
    struct request *request; /* NULL if standalone; it is then the start of a block from malloc */
    const char *message;
    size_t length, sent;
    uint64_t accepted_ns;
};

/* A batch of puts or gets, or a flush, that a transport holds. */
struct rma_op {
    struct kvf_direct_batch batch;
    struct conn *conn;
    /* The transport may be in the middle of a post, so this only takes note. */
    void (*on_done)(struct rma_op *op, kvf_status status);
    void *owner;
};

/* What is true of at least one of a request's regions. Only a request with GPU memory has any. */
enum {
    REQUEST_PAGEABLE = 1U << 0,  /* host memory of ours that no GPU can reach */
    REQUEST_NO_RKEY = 1U << 1,   /* memory that the backend's NIC cannot reach */
    REQUEST_NO_FABRIC = 1U << 2, /* a peer's memory that only its own host can map */
};

struct request {
    /* Set by the owner. */
    kvf_op op;
    kvf_priority priority;
    struct plan plan;
    unsigned traits;
    struct region_map *regions[SIDES];
    struct region_filter filter[SIDES];
    struct tx_notif notif;
    struct endpoint *endpoint; /* NULL for storage */
    struct io_request *io;     /* NULL unless for storage */
    struct dependency dependency;
    uint64_t start_ns, timeout_ns;                /* a timeout of 0 sets no deadline */
    void (*on_complete)(struct request *request); /* the library's last use of the request */

    /* A child moves a part of its parent's plan: a stripe, or the blocks of some sizes. */
    struct request *parent;
    struct request *child; /* NULL, or for when a protocol takes only the large blocks */

    /* The result. */
    kvf_status status;
    kvf_route route;
    bool was_answered; /* the peer's very instance replied to HELLO, if only to refuse */
    bool had_to_wait;  /* for a handshake or a dependency */
    uint64_t operations, direct_bytes;
    uint64_t cancel_epoch; /* of the last WRITE left in flight, or 0; kept in the topmost parent */
    struct request_stats stats; /* a `child` has its parent keep them */
    struct link_figures link;   /* which count only with an RTT */
    char reason[ROUTE_REASON_BYTES];
    char error[ERROR_TEXT_BYTES];

    /* Under the worker's lock, from request_begin() to request_complete(). */
    bool is_running;
    struct submission submission;
    struct timer deadline;
    struct conn *conn;
    struct list node;              /* among the connection's requests, unless it is a `child` */
    uint64_t serial;               /* on its connection */
    const struct proto_ops *proto; /* NULL until one is selected */
    unsigned proto_index;          /* its row, or the next one to probe */
    struct sched_entry entry;
    struct cursor cursor;          /* the next bytes to move */
    uint64_t min_block, max_block; /* segments of other lengths are another request's */
    unsigned frames_out, batches_out;
    struct service_times service_before; /* the connection's, when `stats` last took its share */
    struct link_counts link_before;
    uint64_t last_tag;       /* of its latest data frame */
    bool shares_slots;       /* of the window, among its frames */
    uint64_t earlier_cancel; /* the epoch of one that it must not overtake, or 0 */
    bool was_declined;       /* by its protocol, whose batches must end before the next begins */
    bool rkey_may_be_stale;  /* the peer has said that it is deregistering a region */
    bool notif_is_sent, needs_flush, flush_failed;
    struct {
        bool awaits_resume;
        uint64_t notif_slot; /* as a mask, if its notification was unanswered */
        struct cursor at;    /* where it has stood since `since_ns` */
        uint64_t since_ns;
    } rerouted;
    struct rma_op flush;
    struct list proto_node; /* for a list of its protocol's */
};

enum fit {
    FIT_TAKES,
    FIT_WAIT, /* for the chosen connection's handshake; it is then probed again */
    FIT_DECLINED,
};

enum step {
    STEP_MOVED,
    STEP_BLOCKED,  /* this request must wait, but others may go */
    STEP_FULL,     /* the window or the transport has no room, so all must wait */
    STEP_DECLINED, /* the next protocol resumes from the cursor */
};

/* What a probe may change. It starts as the request's connection, and all block sizes. */
struct proto_choice {
    struct conn *conn;
    uint64_t min_block;
};

struct header;
struct handler {
    unsigned kind; /* an enum message_kind; 0 ends a list */
    void (*receive)(struct conn *conn, const struct header *header, struct reader *body);
};

/* One way of moving data. Each hook is optional, but `probe` needs `progress`. A row without them
 * only serves peers. */
struct proto_ops {
    uint64_t capability; /* a bit that both sides must announce, or 0 */
    bool is_for_gpus;    /* so that it is not probed for a request without GPU memory */

    /* With FIT_DECLINED it may say why, by request_add_reason(). */
    enum fit (*probe)(struct request *request, struct proto_choice *choice);
    /* Moves about one frame or batch from the cursor on, and adds that to *bytes. It may set the
     * request's error, but never ends it. With the cursor at the end it is not called again. */
    enum step (*progress)(struct request *request, uint64_t *bytes);
    /* After each change, once it has left the scheduler. It may start more batches. */
    void (*settle)(struct request *request);
    /* The request has failed. This is repeated as its batches drain. */
    void (*abort)(struct request *request);

    /* On both sides of each established connection. The state starts as zeros. */
    const struct handler *handlers;
    /* As kvf_link_receive_in_place(), for a frame that begins with that header. */
    kvf_status (*receive_in_place)(struct conn *conn, const struct header *header,
                                   const struct kvf_partial_frame *frame);
    size_t conn_state_bytes;
    bool (*suits)(const struct conn *conn); /* false leaves it out on that connection */
    kvf_status (*open)(struct conn *conn, void *state);
    bool (*poll)(struct conn *conn, void *state); /* returns whether it did any work */
    bool (*is_busy)(const void *state);           /* so that `poll` must be called again */
    void (*trim)(struct conn *conn, void *state); /* with the transport's: see backend.h */
    void (*close)(void *state);
};

static inline bool request_uses_gpu(const struct request *request)
{
    return request->plan.type[LOCAL] == KVF_MEM_VRAM || request->plan.type[REMOTE] == KVF_MEM_VRAM;
}

static inline bool request_is_between_gpus(const struct request *request)
{
    return request->plan.type[LOCAL] == KVF_MEM_VRAM && request->plan.type[REMOTE] == KVF_MEM_VRAM;
}

static inline bool request_is_bulk(const struct request *request)
{
    return request->plan.bytes > SCHED_QUANTUM;
}

static inline enum side request_destination(const struct request *request)
{
    return request->op == KVF_READ ? LOCAL : REMOTE;
}

static inline bool request_is_split_off(const struct request *request)
{
    return request->parent && request->parent->child == request;
}

/* The request whose `stats` count this one's work. */
static inline struct request *request_accountant(struct request *request)
{
    return request_is_split_off(request) ? request->parent : request;
}

static inline void request_count_done(struct request *request, uint64_t bytes)
{
    request_accountant(request)->stats.bytes_done += bytes;
}

/* For the thread that posts it, once start_ns is set. */
static inline void request_reset_stats(struct request *request)
{
    request->stats = (struct request_stats){.since_ns = request->start_ns};
    request->link.rtt_ns = 0;
}

/* Once its plan is final. The request's owner frees `child`, whatever the result. */
kvf_status request_alloc_child(struct request *request);

/* Clears the last post's result and progress. */
void request_begin(struct request *request);
/* Gives a child all that its parent's owner has set, except the notification and the dependency. */
void request_inherit(struct request *child, struct request *parent);
/* Adds the result of a child that has ended, except its reason, to its parent's. */
void request_merge(const struct request *child);

/* Only the first error of a post counts. */
void request_set_error(struct request *request, kvf_status status, const char *format, ...)
    KVF_PRINTF(3);
/* Each reason is given once. */
void request_append_reason(struct request *request, const char *text);
void request_add_reason(struct request *request, const char *what, const char *why);

/* The one way in which a request ends. It may be gone afterwards. */
void request_complete(struct request *request);
/* Ends one that never reached a connection or a storage backend. */
void request_refuse(struct request *request, kvf_status status, const char *why);

#endif
