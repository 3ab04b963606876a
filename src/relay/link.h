/* What the relay's own files share. */
#ifndef KVF_RELAY_LINK_H
#define KVF_RELAY_LINK_H

#include "relay/relay.h"

/* How many ACKs or READs share a frame in the middle of a large request. */
#define MESSAGES_PER_FRAME 4

/* A request above this size neither overtakes others nor stays in the cache. */
#define BULK_BYTES (1 * MIB)

enum link_state {
    LINK_BACKOFF,    /* it replaces one that broke, and has no port until it connects */
    LINK_CONNECTING, /* the carrier is not ready */
    LINK_GREETING,   /* HELLO is still to be sent, or to be received */
    LINK_GREETED,    /* WELCOME is still to be received */
    LINK_CHALLENGED, /* PROOF is still to be sent, or to be received */
    LINK_READY,
    LINK_BROKEN,
};

/* A data frame, or the notification of a WRITE, that the target has yet to answer. */
struct flight {
    uint64_t tag;    /* 0: free */
    struct job *job; /* NULL once the job has been abandoned */
    kvf_op op;
    struct cursor start;
    uint64_t bytes; /* 0 for a notification */
};

/* The WRITEs that were cancelled on one link. */
struct fence {
    struct list node;            /* among the peer's fencing_links */
    uint64_t oldest;             /* the epoch of the first that is unconfirmed, or 0 */
    uint64_t oldest_unannounced; /* likewise, since the last FENCE left */
    uint64_t slots;              /* of their unanswered frames */
    uint64_t announced_epoch;
    uint64_t sent, answered; /* FENCEs */
    bool is_needless;        /* the target has ended the link, and said that nothing more lands */
};

/* What passes from a broken link to its successor. */
struct retry {
    unsigned attempts;   /* since a notification was last confirmed */
    uint64_t contact_ns; /* when one was, or was refused for a full inbox */
    uint64_t connect_ns; /* when this attempt is due, or began */
    bool is_unattended;  /* no request has waited for this attempt */
};

/* What a link may wait for. Each has a timer of its own, so that none hides another's stall. */
enum wait_kind {
    WAIT_HANDSHAKE,
    WAIT_FRAME,
    WAIT_HARDWARE,
    WAIT_FENCE,
    WAIT_ALLOWANCE,
    WAIT_ROOM_FOR_NOTE,
    WAIT_TALLY,
    WAIT_ANY_PROGRESS,
    WAIT_KINDS
};

struct wait {
    uint64_t subject; /* changes when the oldest of its kind is answered; 0: there is none */
    uint64_t waited_ns;
};

/* For notifications, in note_cost(). */
struct allowance {
    uint64_t bytes, spent_since_asking;
    uint64_t ask_after_ns;
    uint64_t notes_before_asking; /* which the answer confirms */
    uint64_t asks;
    bool is_asking;
};

/* A link's notifications, counted as the target counts them. */
struct outbox {
    uint64_t ticket; /* 0 until the link is welcome */
    uint64_t sent, confirmed;
    struct writer copies; /* of those in between: u64 accepted_ns, and bytes */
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
    bool notes_refused, note_is_blocked, wants_tally;
    uint64_t note_frames_sent;
    struct retry retry;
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
    unsigned flights_out, note_flights_out; /* the first includes the second */
    uint64_t frames_sent, jobs_started;

    struct fence fence;
    uint64_t generation;
    bool owes_alive;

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

    /* A window, WELCOME, FENCED, ALLOW, PROBE, and TALLYs. */
    struct header replies[KVF_MAX_WINDOW + 6 + MESSAGES_PER_FRAME];
    unsigned reply_count;
    uint64_t replies_due_ns;

    /* For each slot of the window. */
    uint64_t lowest_tags[KVF_MAX_WINDOW]; /* those below were cancelled or rejected */
    uint64_t landed_tags[KVF_MAX_WINDOW];
    uint64_t generation, probed_generation, alive_generation;

    struct list held_notes; /* of WRITEs with frames yet to land */
    unsigned held_note_count;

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
    uint64_t reported_count, reported_ns;
    bool has_resumed;
};

struct kvf_link {
    struct relay *relay;
    kvf_port *port; /* NULL on a link to the agent itself */
    void *channel;
    struct list node, active_node;
    enum link_state state;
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
    struct wait waits[WAIT_KINDS];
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
/* In LINK_BACKOFF, and last among the relay's links. NULL when out of memory. */
kvf_link *link_new_outbound(struct relay *relay, struct relay_peer *peer,
                            const struct itinerary *itinerary, kvf_link **slot);
void link_connect(kvf_link *link); /* from the start, whatever came of the last attempt */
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

static inline bool link_is_from(const kvf_link *link, const char *name)
{
    return link->inbound && strcmp(link->in.name, name) == 0;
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

static inline bool fence_is_out(const kvf_link *link)
{
    return link->out.fence.sent != link->out.fence.answered;
}

static inline bool initiator_awaits_data(const kvf_link *link)
{
    return link->out.flights_out || link->out.batches_out || fence_is_out(link);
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
/* Whether a WRITE or its notification comes too late. It stays so under the regions' read lock. */
bool target_has_fenced(const kvf_link *link, const struct header *header);
void target_reject(kvf_link *link, uint64_t tag, enum rejection why, uint64_t key);
bool target_say_goodbye(kvf_link *link); /* false when the channel is full */
void target_close(kvf_link *link);

/* fence.c */
void fence_cancel(struct job *job, uint64_t slots);
void fence_orphan_cancels(kvf_link *link); /* once the target will answer nothing more on it */
void fence_go_round(kvf_link *link);       /* for one that is silent, if other links wait for it */
void fence_confirm_epoch(kvf_link *link);  /* the one that HELLO or FENCE announced */
bool fence_is_due(const kvf_link *link);
bool fence_wants_connection(const kvf_link *link);
bool fence_send(kvf_link *link);
void fence_take_answer(kvf_link *link, const struct header *answer);
/* Whether a WRITE could overtake one that was cancelled before it began: by hardware, in frames. */
bool job_awaits_fence(const struct job *job);
bool frames_await_fence(const struct job *job);

/* reconnect.c */
/* Ends the link's jobs. A successor takes over what is still owed to the peer. */
void link_hand_over(kvf_link *link, kvf_status status, const char *why);
bool backoff_progress(kvf_link *link);
void retry_reset(kvf_link *link);

/* removal.c */
bool probe_send(kvf_link *link);
void probe_take(kvf_link *link, const struct header *probe);
bool probe_answer(kvf_link *link);

/* greeting.c */
bool greeting_progress(kvf_link *link);
void greeting_mark_answered(kvf_link *link);
void greeting_take_answer(kvf_link *link, const struct header *answer);
void greeting_take_request(kvf_link *link, const struct header *request, struct reader *body);

/* admission.c. An inbound link arrives, may be admitted, and departs. */
void link_arrive(kvf_link *link);
kvf_status link_admit(kvf_link *link);
void link_depart(kvf_link *link);
/* Ends it, if it has not ended, since its initiator has connected anew. */
void link_supersede(kvf_link *link);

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
bool outbox_ask(kvf_link *link);
/* When the oldest notification that is queued or unconfirmed was accepted. NEVER: there is none. */
uint64_t outbox_oldest_ns(const kvf_link *link);
/* Gives up on those that were accepted before then. No job may be left. */
void outbox_expire(kvf_link *link, uint64_t before_ns, const char *why);
void outbox_hand_on(kvf_link *link, kvf_link *successor);
void outbox_close(kvf_link *link, const char *why); /* gives up on all */

static inline bool outbox_is_resuming(const kvf_link *link)
{
    return link->out.inheritance.outbox.ticket;
}

/* tally.c, for the target */
kvf_status tally_begin(kvf_link *link);
struct header tally_header(const struct tally *tally);
void tally_count(kvf_link *link);  /* and report it, unless the last report is very recent */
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
/* Copies a payload to one side of the plan, from `start` on. KVF_IN_PROGRESS: a GPU has no room. */
kvf_status job_scatter(struct job *job, enum side side, struct cursor start, const char *payload,
                       uint64_t bytes);
void link_fail_jobs(kvf_link *link, kvf_status status, const char *reason);

/* packed.c */
bool forget_region(struct region_map *map, uint64_t key);
/* Takes a free slot of the window, and returns its tag. */
uint64_t flight_start(struct job *job, uint64_t bytes);
uint64_t flights_detach(struct job *job); /* their answers are then dropped; returns their slots */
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
bool note_may_precede_acks(const struct job *job);
/* The inbox is full: requests with a notification fail, and standalone ones wait. */
void notes_refused(kvf_link *link);
void notes_resume(kvf_link *link);

/* delivery.c */
void delivery_receive(kvf_link *link, const struct header *header, struct reader *body);
void delivery_release(kvf_link *link); /* after a frame has landed, or was rejected */
void delivery_close(kvf_link *link);

/* self.c */
bool self_progress(kvf_link *link);

static inline void raise_to(atomic_uint_least64_t *counter, uint64_t value)
{
    uint64_t seen = atomic_load(counter);
    while (seen < value && !atomic_compare_exchange_weak(counter, &seen, value)) {
    }
}

#endif
