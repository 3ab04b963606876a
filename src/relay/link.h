/* What the relay's own files share. */
#ifndef KVF_RELAY_LINK_H
#define KVF_RELAY_LINK_H

#include "relay/relay.h"

/* How many ACKs or READs share a frame in the middle of a large request. */
#define MESSAGES_PER_FRAME 4

/* A request above this size neither overtakes others nor stays in the cache. */
#define BULK_BYTES (1 * MIB)

enum link_state {
    LINK_CONNECTING, /* the carrier is not ready */
    LINK_GREETING,   /* HELLO is still to be sent, or to be received */
    LINK_GREETED,    /* WELCOME is still to be received */
    LINK_CHALLENGED, /* PROOF is still to be sent, or to be received */
    LINK_READY,
    LINK_BROKEN,
};

/* A data frame that the target has yet to answer. */
struct flight {
    uint64_t tag;    /* 0: free */
    struct job *job; /* NULL once the job has been abandoned */
    kvf_op op;
    struct cursor start;
    uint64_t bytes;
};

/* For notifications, in note_cost(). */
struct allowance {
    uint64_t bytes, spent_since_asking;
    uint64_t ask_after_ns;
    uint64_t notes_before_asking; /* which the answer confirms */
    bool is_asking;
};

/* A link's notifications, counted as the target counts them. */
struct outbox {
    uint64_t ticket; /* 0 where the target keeps no tally */
    uint64_t sent, confirmed;
    struct writer copies; /* of those in between */
    unsigned resumptions; /* since the last was confirmed */
};

/* What a broken link left, until the target has told its tally. */
struct inheritance {
    struct outbox outbox;
    size_t unsent; /* notifications, at the head of the queue */
    bool has_asked;
};

struct initiator {
    struct relay_peer *peer;
    kvf_link **slot;
    struct itinerary itinerary;
    bool has_proved, welcomed, may_fall_back, fell_back, retired;
    bool dismissed; /* by the target, which waits for our hardware to drain */
    bool notes_unconfirmed, notes_refused;
    bool is_final; /* no other link may take over its notifications */
    struct allowance allowance;
    struct outbox outbox;
    struct inheritance inheritance;
    char reason[ROUTE_REASON_BYTES];

    struct list jobs, notes;
    struct list short_jobs, bulk_jobs; /* with frames left to send */
    bool bulk_goes_next;
    bool staging_is_full; /* an answer found no room, and no batch of ours has ended since */

    struct flight flights[KVF_MAX_WINDOW];
    uint8_t free_flights[KVF_MAX_WINDOW];
    unsigned flights_out;
    uint64_t frames_sent;

    uint64_t announced_epoch;
    bool fence_out;

    struct direct_pool *direct; /* NULL without such hardware */
    struct list direct_jobs, direct_done;
    unsigned batches_out;
    unsigned leased_batches; /* those of them that use a lease */

    struct list copy_jobs; /* for a GPU to copy */
    struct loans *loans;   /* NULL until it first asks for GPU memory */
};

enum lease_state {
    LEASE_HELD,
    LEASE_WANTED, /* back; RECALL is still to be sent */
    LEASE_RECALLED,
    LEASE_STATES
};

struct target {
    struct origin *origin;
    char name[KVF_MAX_NAME_BYTES + 1];
    struct header hello;
    bool is_half_open, is_admitted;
    bool is_owed_reason; /* it gets time to read our GOODBYE */

    struct header replies[KVF_MAX_WINDOW + 5]; /* a window, WELCOME, FENCED, ALLOW, two TALLYs */
    unsigned reply_count;
    uint64_t replies_due_ns;

    struct list waiting; /* READs and WRITEs that found no room */
    unsigned waiting_count;
    struct header held_fence; /* of kind 0, or the answer that waits for staged writes to land */

    struct header wished_lease; /* of kind 0 once it has been answered */
    struct list leases[LEASE_STATES];
    uint64_t leases_expire_ns; /* on the network, should the connection be lost */

    struct letter *letter; /* partly received */
    size_t letter_filled;
    struct sender *sender;
    uint64_t allowed_bytes, reserved_bytes;
    uint64_t asked_bytes, asked_ns; /* of an ASK that has yet to be answered */
    struct tally tally;
    uint64_t reported_count;
    bool has_resumed;
    bool is_superseded; /* its notifications now come by a later link */
};

struct kvf_link {
    struct relay *relay;
    kvf_port *port; /* NULL on a link to the agent itself */
    void *channel;
    struct list node, active_node;
    enum link_state state;
    uint16_t version;
    uint32_t payload_bytes, window;
    bool reader_is_distant;
    uint64_t direct_threshold; /* UINT64_MAX where there is no such hardware */

    uint64_t direct_mapped_types; /* as in the traits */
    bool direct_gpu_only, direct_is_stoppable;

    struct list batches[QUEUES]; /* on GPUs */
    unsigned batch_counts[QUEUES];

    bool closing, said_goodbye, other_side_is_gone;
    uint64_t closing_since_ns;
    bool advanced; /* since the last tick */
    uint64_t stalled_ns;
    kvf_status failure;
    char error[ERROR_TEXT_BYTES];

    struct token challenge, response;
    bool is_first_lane;
    bool follows_another; /* whose notifications may still be on their way */

    bool inbound;
    union {
        struct initiator out;
        struct target in;
    };
};

/* link.c */
void link_activate(kvf_link *link);
void link_malformed(kvf_link *link, const char *what);
/* Returns false when the channel is full. */
bool link_send_message(kvf_link *link, const struct header *header, const void *body,
                       size_t body_length);

static inline bool link_has_batches(const kvf_link *link)
{
    return link->batch_counts[QUEUE_STAGE_IN] || link->batch_counts[QUEUE_STAGE_OUT] ||
           link->batch_counts[QUEUE_COPY];
}

static inline bool link_owes_greeting(const kvf_link *link)
{
    return link->state == LINK_GREETING || link->state == LINK_CHALLENGED;
}

/* Of an inbound link: whether its initiator may put and get. */
static inline bool link_has_hardware(const kvf_link *link)
{
    return link->in.is_admitted &&
           (link->direct_threshold != UINT64_MAX || (link->in.hello.flags & FLAG_HARDWARE));
}

/* Of an inbound link: whether its initiator can reach our memory without sending us a frame. */
static inline bool link_is_within_reach(const kvf_link *link)
{
    return link_has_lent(link) || (link_has_hardware(link) && !link->direct_is_stoppable);
}

static inline bool initiator_awaits_data(const kvf_link *link)
{
    return link->out.flights_out || link->out.batches_out || link->out.fence_out;
}

static inline char *link_frame_begin(kvf_link *link, size_t capacity, bool ordered)
{
    return link->port->carrier.frame_begin(link->channel, capacity, ordered);
}

static inline void link_frame_send(kvf_link *link, size_t length)
{
    link->port->carrier.frame_send(link->channel, length);
}

static inline bool link_bypasses_cache(const kvf_link *link, uint64_t bytes)
{
    return link->reader_is_distant && bytes > LARGE_FRAME_BYTES;
}

static inline void link_gather(const kvf_link *link, char *payload, size_t spans, uint64_t bytes)
{
    gather(payload, link->relay->spans, spans, link_bypasses_cache(link, bytes));
}

/* initiator.c and target.c. A `receive` takes one message from the reader. */
void initiator_begin(kvf_link *link); /* once it is welcome */
bool initiator_progress(kvf_link *link);
bool initiator_is_idle(const kvf_link *link);
void initiator_receive(kvf_link *link, const struct header *header, struct reader *body);
kvf_status target_begin(kvf_link *link, struct header welcome);
void target_reply(kvf_link *link, struct header header);
bool target_progress(kvf_link *link);
bool target_is_idle(const kvf_link *link);
void target_receive(kvf_link *link, const struct header *header, struct reader *body);
void target_staged_write_ended(kvf_link *link, struct header ack);
bool target_say_goodbye(kvf_link *link); /* false when the channel is full */
void target_close(kvf_link *link);

/* greeting.c */
bool greeting_progress(kvf_link *link);
void greeting_take_answer(kvf_link *link, const struct header *answer);
void greeting_take_request(kvf_link *link, const struct header *request, struct reader *body);

/* admission.c. An inbound link arrives, may be admitted, and departs. */
void link_arrive(kvf_link *link);
kvf_status link_admit(kvf_link *link);
void link_depart(kvf_link *link);

/* allowance.c, for the initiator */
bool allowance_covers(const kvf_link *link, const struct note *note);
bool allowance_ask_for(kvf_link *link, const struct note *note);
void allowance_spend(kvf_link *link, const struct note *note);
void allowance_top_up(kvf_link *link);
void allowance_take_answer(kvf_link *link, const struct header *answer);
/* And for the target. */
bool allowance_begin(kvf_link *link); /* whether WELCOME brings one */
void allowance_take_request(kvf_link *link, const struct header *request);
bool allowance_answer(kvf_link *link); /* false while it must wait */
kvf_status allowance_charge(kvf_link *link, uint64_t length);

/* outbox.c, for the initiator */
bool outbox_make_room(kvf_link *link, const struct note *note);
void outbox_enter(kvf_link *link, const struct note *note);
void outbox_confirm(kvf_link *link, uint64_t count);
void outbox_take_tally(kvf_link *link, const struct header *tally);
bool outbox_wants_successor(kvf_link *link); /* once it is broken, and no job is left */
void outbox_hand_on(kvf_link *link, kvf_link *successor);
bool outbox_ask(kvf_link *link);
void outbox_close(kvf_link *link, const char *why);

static inline bool outbox_is_resuming(const kvf_link *link)
{
    return link->out.inheritance.outbox.ticket;
}

/* tally.c, for the target */
kvf_status tally_begin(kvf_link *link);
struct header tally_header(const struct tally *tally);
void tally_count(kvf_link *link);
void tally_report(kvf_link *link); /* if it has changed */
void tally_take_request(kvf_link *link, const struct header *resume);
void tally_keep(kvf_link *link);                              /* as the link closes */
void tallies_finalise(struct relay *relay, const char *name); /* the kept ones of that initiator */

/* job.c */
void job_divide(struct job *job);       /* between frames and hardware, once the link is ready */
void job_queue_frames(struct job *job); /* may be repeated */
void job_settle(struct job *job);       /* after any change; the job may be gone afterwards */
void job_finish(struct job *job);
void job_note_failure(struct job *job, kvf_status status); /* only the first counts */
void job_add_reason(struct job *job, const char *what, const char *why);
/* Hardware knows no epochs, so its writes wait until the target drops abandoned frames. */
bool job_awaits_fence(const struct job *job);
/* Copies a payload to one side of the plan, from `start` on. KVF_IN_PROGRESS: a GPU has no room. */
kvf_status job_scatter(struct job *job, enum side side, struct cursor start, const char *payload,
                       uint64_t bytes);
void link_fail_jobs(kvf_link *link, kvf_status status, const char *reason);

/* packed.c */
bool forget_region(struct region_map *map, uint64_t key);
bool packed_progress(kvf_link *link);
void packed_receive(kvf_link *link, const struct header *header, struct reader *body);

/* direct.c */
kvf_status direct_open(kvf_link *link);
bool direct_post_next(kvf_link *link);
bool direct_reap(kvf_link *link);
void direct_flush(struct job *job);

/* notes.c */
void note_done(kvf_link *link, struct note *note); /* finishes its job, or frees it */
bool notes_progress(kvf_link *link);
void notes_drop(kvf_link *link, const char *why); /* the standalone ones, once no job is left */
/* The inbox is full: requests with a notification fail, and standalone ones wait. */
void notes_refused(kvf_link *link);
void notes_resume(kvf_link *link);
kvf_status notes_receive(kvf_link *link, const struct header *header, struct reader *body);

/* self.c */
bool self_progress(kvf_link *link);

static inline void raise_to(atomic_uint_least64_t *counter, uint64_t value)
{
    uint64_t seen = atomic_load(counter);
    while (seen < value && !atomic_compare_exchange_weak(counter, &seen, value)) {
    }
}

#endif
