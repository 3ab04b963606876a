/* The relay: the one software protocol that runs over every carrier.
 *
 * A link joins an initiator to a target, and requests go one way on it. All calls here run under
 * the lock of the worker that owns the relay. */
#ifndef KVF_RELAY_RELAY_H
#define KVF_RELAY_RELAY_H

#include "base/error.h"
#include "base/list.h"
#include "base/traffic.h"
#include "memory/copy.h"
#include "memory/cuda/gpu.h"
#include "memory/plan.h"
#include "memory/region.h"
#include "relay/frame.h"
#include "relay/inbox.h"
#include "relay/losses.h"
#include "sys/poller.h"
#include "sys/secret.h"

#define LARGE_FRAME_BYTES (16 * KIB)
#define ROUTE_REASON_BYTES sizeof(((struct kvf_xfer_info *)0)->route_reason)

/* What all the workers of an agent share. */
struct relay_agent {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance; /* knowing it is the proof of holding our metadata */
    uint64_t alias;    /* what targets know us by instead */
    uint64_t stall_ns; /* 0: never */
    struct region_map regions;
    struct list origins; /* under the write lock of `regions` */
    struct inbox inbox;
    atomic_uint_least64_t last_epoch;
    struct losses losses;
    struct gpus gpus;
    atomic_bool warned_of_fallback, warned_of_staging;
    _Atomic(struct traffic_sink *) traffic_sink; /* or NULL */

    char *secret;         /* or NULL */
    uint64_t greeting_ns; /* how long a stranger may take to become a peer */
    uint64_t most_connections;
    atomic_uint_least64_t connections; /* admitted ones */
    pthread_mutex_t revoked_lock;      /* taken last */
    struct list revoked;
};

/* A target, as all our links to it see it. */
struct relay_peer {
    char name[KVF_MAX_NAME_BYTES + 1];
    uint64_t instance;
    struct region_map *regions;
    /* See fence.c. WRITE frames carry `epoch`. The target has confirmed that it drops all frames
     * older than `fenced_epoch`. */
    atomic_uint_least64_t epoch, fenced_epoch;
    pthread_mutex_t fence_lock;        /* taken last; held to change the next three */
    struct list fencing_links;         /* with a cancel that the target has yet to confirm */
    uint64_t oldest_orphan;            /* the first such cancel on a link that broke, or 0 */
    atomic_uint_least64_t last_cancel; /* 0 once all are confirmed */
    atomic_uint_least64_t blocked_ns;  /* when a WRITE last waited for another link's */
    atomic_uint cancelled_jobs;        /* whose owners can still ask whether they are fenced */

    atomic_bool broken;
    atomic_size_t queued_note_bytes;
    atomic_uint refused_links; /* whose notifications wait for room in its inbox */
    atomic_uint references;
    void (*free)(struct relay_peer *peer);
};

/* A notification on its way out. */
struct note {
    struct list node;
    struct job *job; /* NULL when standalone; it is then the start of a block that the link frees */
    const char *message;
    size_t length, sent;
    uint64_t accepted_ns;
};

struct direct_operation {
    struct kvf_direct_batch batch;
    struct list node;
    kvf_link *link;
    struct job *job;
    struct region *region;
};

/* What is true of at least one of a job's regions. Only a job with GPU memory has any. */
enum {
    JOB_PAGEABLE = 1U << 0, /* host memory of ours that no GPU can reach */
    JOB_UNKEYED = 1U << 1,  /* memory that the backend's hardware cannot reach */
    JOB_FOREIGN = 1U << 2,  /* memory that nothing else can */
};

/* One post of a request. */
struct job {
    /* Set by the owner. */
    kvf_op op;
    struct plan plan;
    unsigned traits;
    uint64_t last_stamp[SIDES]; /* of the regions that it was made from */
    struct note note;
    void (*finish)(struct job *job); /* the relay's last use of the job */

    /* The result. */
    kvf_status status;
    kvf_route route;
    bool was_answered; /* its connection's HELLO, by that very instance, even with a refusal */
    uint64_t operations, direct_bytes;
    uint64_t cancel_epoch; /* of the last post that left a WRITE on its way, or 0 */
    char reason[ROUTE_REASON_BYTES];
    char error[ERROR_TEXT_BYTES];

    /* The relay's. */
    kvf_link *link;
    struct list node, packed_node, direct_node;
    struct cursor packed, direct; /* the next bytes to send in frames, and by hardware */
    uint64_t direct_threshold;    /* UINT64_MAX where hardware takes none of it */
    unsigned frames_out, batches_out;
    bool needs_flush, flush_failed;
    bool note_is_sent;
    uint64_t serial;         /* on its link */
    uint64_t earlier_cancel; /* one that it must not overtake, or 0 */
    struct direct_operation flush;
};

/* How many notifications an inbound link has delivered. */
struct tally {
    uint64_t ticket; /* random, to name the link; 0 until the initiator is welcome */
    uint64_t name_hash, count;
    bool is_final;
};

#define KEPT_TALLIES 1024

struct relay {
    struct relay_agent *agent;
    const char *backend_name;
    unsigned backend_index;
    struct poller poller;
    struct list links, active_links;
    const char *cuda_ipc_veto;         /* NULL, or the setting that forbids it */
    bool withholds_leases, is_closing; /* the first and the last step of closing the agent */
    bool tick_wanted;
    bool must_poll; /* for a GPU or another worker, which no descriptor announces */
    uint64_t now_ns, last_tick_ns;
    struct span spans[MOST_ENTRIES]; /* scratch, which starts with the latest frame's first block */
    uint64_t past_tally_count;
    struct tally past_tallies[KEPT_TALLIES]; /* of the links that closed last */
};

/* What a carrier within one host can do besides. */
struct descriptor_ops {
    bool (*send)(void *channel, int fd);
    int (*take)(void *channel); /* the one that was sent before the current frame, or -1 */
    bool (*is_this_process)(void *channel);
};

struct kvf_port {
    struct relay *relay;
    const struct descriptor_ops *descriptors; /* NULL on the network */
    struct kvf_carrier_ops carrier;
    kvf_route route;
    const char *remark; /* NULL, or what follows a channel's description */
    void *state;        /* NULL while closed */
    struct kvf_bytes address;
    size_t link_count, half_open_count;
    bool tick_wanted;
};

struct way {
    kvf_port *port;
    struct kvf_bytes address; /* lives as long as the peer */
};

/* How to reach a peer. With no ports at all, the peer is the agent itself. */
struct itinerary {
    struct way first, fallback;
    const char *why_not_shared; /* static; NULL when `first` is shared memory */
    bool is_first_lane;         /* which standalone notifications take */
};

static inline bool job_uses_gpu(const struct job *job)
{
    return job->plan.type[LOCAL] == KVF_MEM_VRAM || job->plan.type[REMOTE] == KVF_MEM_VRAM;
}

static inline void relay_peer_hold(struct relay_peer *peer)
{
    atomic_fetch_add(&peer->references, 1);
}

static inline void relay_peer_drop(struct relay_peer *peer)
{
    if (atomic_fetch_sub(&peer->references, 1) == 1)
        peer->free(peer);
}

void fence_init(struct relay_peer *peer);
/* Whether nothing can land any more of the WRITEs that were cancelled up to that cancel_epoch. */
bool fence_has_passed(struct relay_peer *peer, uint64_t epoch);
void fence_forget_job(struct relay_peer *peer, const struct job *job); /* as it is freed */

void admission_init(struct relay_agent *agent);
kvf_status admission_configure(struct relay_agent *agent); /* once stall_ns is set */
void admission_destroy(struct relay_agent *agent);

/* Whether initiators of that name may connect. These two need no worker's lock. */
kvf_status admission_revoke(struct relay_agent *agent, const char *name);
void admission_restore(struct relay_agent *agent, const char *name);

/* Breaks the links from initiators of that name. Returns whether one's writes may still land. */
bool relay_dismiss(struct relay *relay, const char *name);

/* Drops the WRITE frames that initiators of that name have sent so far. A live one sends its frames
 * again. Returns whether there is one. */
bool relay_fence_initiator(struct relay *relay, const char *name);
/* After that: whether hardware or a GPU can still write for one that may be dead. */
bool relay_awaits_initiator(struct relay *relay, const char *name);
/* Ends the connections of those. Returns whether a GPU may write for one all the same. */
bool relay_abandon_initiator(struct relay *relay, const char *name);

/* Starts connecting. *slot points at the link for as long as it takes new work. */
kvf_status link_open(struct relay *relay, struct relay_peer *peer,
                     const struct itinerary *itinerary, kvf_link **slot);

bool link_is_ready(const kvf_link *link);

/* For a link that a caller now waits for. One that is reconnecting by itself stops backing off. */
void link_connect_now(kvf_link *link);

/* For a carrier whose frames are read where they were written. A core that shares no cache with
 * ours gets large frames five times faster through memory than out of our cache. */
void link_set_reader_distant(kvf_link *link, bool distant);

/* For a carrier whose hardware can reach no memory of ours once the channel is disconnected. */
void link_set_direct_stoppable(kvf_link *link);

/* Whether a link has a request, a notification or a greeting under way. */
bool link_is_waiting(const kvf_link *link);
const char *link_peer_name(const kvf_link *link);
uint64_t link_peer_instance(const kvf_link *link); /* of an initiator's link */

/* Sends one frame at most. Returns whether it did any work. The link may be gone afterwards. */
bool link_progress(kvf_link *link);

/* Fails the link's jobs, and closes it once its notifications have arrived. */
void link_retire(kvf_link *link, kvf_status status, const char *reason);

void link_send_note(kvf_link *link, struct note *note);

/* What a standalone note adds to queued_note_bytes, until it is freed. */
static inline size_t note_footprint(size_t length)
{
    return sizeof(struct note) + length;
}

void note_free(struct relay_peer *peer, struct note *note);

/* Whether any that were accepted before then are unconfirmed: to that peer, or with NULL to any.
 * It asks their targets to confirm them at once. */
bool relay_flush_notes(struct relay *relay, const char *peer, uint64_t before_ns);

void job_start(kvf_link *link, struct job *job);

/* Ends a job, with kvf_last_error() as the reason, as soon as hardware has let go of it. */
void job_fail(struct job *job, kvf_status status);

/* Ends a job that no link would take, with kvf_last_error() as the reason. */
void job_refuse(struct job *job, kvf_status status);

bool relay_progress(struct relay *relay);

/* Reports tallies, breaks the links that have stalled, and sets tick_wanted while others might. */
void relay_tick(struct relay *relay);

/* Whether the initiator at the other end may have GPU memory of ours mapped. */
bool link_has_lent(const kvf_link *link);

/* Asks peers to unmap our GPU memory: all, or the regions that are recalled. */
void relay_recall_leases(struct relay *relay, bool all);

/* Whether a retired link is still delivering or draining, or a peer has our memory mapped. */
bool relay_is_lingering(const struct relay *relay);

void relay_break_all(struct relay *relay);

#endif
