/* The LIBFABRIC backend: channels over reliable datagram (RDM) endpoints.
 *
 *   NIC      a domain of the provider
 *   rail     a port's endpoints on one NIC, opened when it is first needed
 *   path     one of our rails and one of the peer's, within a channel
 *
 * libfabric has no call that stops one peer's operations. So a rail receives on one endpoint, whose
 * address lasts, and sends from another, which can be closed and opened again. What that cuts off
 * is retransmitted, like the traffic of a NIC that has failed. Puts arrive at a third, which is
 * closed to stop those of a peer that does not answer. Only a PONG gives its next address. */
#ifndef KVF_BACKENDS_LIBFABRIC_BACKEND_H
#define KVF_BACKENDS_LIBFABRIC_BACKEND_H

#include "backends/common/libfabric.h"
#include "base/codec.h"
#include "base/error.h"
#include "base/list.h"
#include "sys/clock.h"
#include "sys/interfaces.h"
#include "sys/pci.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>

#define MAX_NICS PCI_MAX_CANDIDATES
#define MAX_FRAME_RAILS 4  /* those in a port's address; only they carry frames */
#define MAX_REGION_RAILS 8 /* that one region is registered on */
#define MAX_NAME_BYTES 128 /* of an endpoint */
#define MAX_LEASES 8
#define WINDOW_FRAMES 64
#define TICK_NS (50 * MILLISECOND)

#define FAIL_FABRIC(result, format, ...)                                                           \
    KVF_FAIL(KVF_ERR_BACKEND, "libfabric cannot " format ": %s", __VA_ARGS__,                      \
             libfabric.strerror((int)-(result)))

/* ---- The backend ---- */

struct domain {
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *eq; /* on EFA alone */
};

struct nic {
    struct fi_info *info;
    const char *name;
    struct domain shared; /* by all ports; open only with RMA, where they must share the keys */
};

enum rma_ability {
    RMA_GETS = 1,
    RMA_PUTS = 2
};

struct backend {
    struct fi_info *infos;
    const char *provider;
    struct nic nics[MAX_NICS];
    struct pci_location locations[MAX_NICS];
    size_t nic_count;

    unsigned rma;      /* enum rma_ability */
    bool has_hardware; /* that moves the data, as opposed to the kernel or the CPU */
    bool needs_leases; /* see lease.c */
    uint32_t payload_bytes, queue_depth;
    uint64_t direct_threshold, striping_threshold, max_dram_gbit;
    uint16_t first_port, last_port; /* 0: the kernel picks */
    atomic_uint turn;               /* spreads regions and ports over equally near NICs */
    bool warned_of_staging;

    pthread_mutex_t lock; /* guards the tree */
    void *leasable;       /* a tsearch() tree of the registrations' first keys */
};

/* nics.c */
kvf_status nics_find(struct backend *backend, const char *provider, const char *devices,
                     const char *interfaces);
kvf_status nics_open(struct backend *backend);
void nics_close(struct backend *backend);
/* Chooses up to `most` of the nearest, and returns how many. */
size_t nics_nearest(struct backend *backend, const struct pci_location *from, size_t most,
                    uint8_t *chosen);
/* NULL unless the provider uses sockets. */
const union ip_address *ip_address_of(const struct fi_info *info);
bool provider_is(const struct backend *backend, const char *core);
kvf_status domain_open(const struct nic *nic, struct domain *domain);
/* Logs the errors that belong to no operation, which would otherwise pile up. */
void domain_drain(const struct domain *domain);
void domain_close(struct domain *domain);

/* ---- memory.c ---- */

struct registration {
    size_t count;
    uint8_t nics[MAX_REGION_RAILS];
    struct fid_mr *regions[MAX_REGION_RAILS];
    uint64_t first_key; /* by which it is leased */
    struct writer key;
};

struct remote_key {
    uint64_t base; /* RMA addresses count from here */
    uint64_t keys[MAX_REGION_RAILS];
    uint8_t nics[MAX_REGION_RAILS];
    uint8_t count;
};

kvf_status memory_register(void *state, const struct kvf_memory *memory, void **handle_out,
                           struct kvf_bytes *key_out);
void registration_revoke(struct backend *backend, struct registration *registration);
bool key_is_leasable(struct backend *backend, uint64_t key);
void memory_deregister(void *state, void *handle);
bool remote_key_parse(struct kvf_bytes bytes, struct remote_key *key);
/* For the backend's own buffers. Leaves *region_out NULL where the provider needs no registration.
 */
kvf_status register_for_messages(const struct nic *nic, struct fid_domain *domain,
                                 struct iovec memory, struct fid_mr **region_out);
/* Whether fi_close() leaves a key valid. */
bool keys_are_cached(struct backend *backend);

static inline void *descriptor_of(struct fid_mr *region)
{
    return region ? fi_mr_desc(region) : NULL;
}

/* ---- Messages; docs/libfabric.md has the layouts ---- */

#define PROTOCOL_VERSION 1
#define HEADER_BYTES 24
#define LEASES_BYTES (4 + 8 * MAX_LEASES)
#define PING_BYTES (24 + LEASES_BYTES) /* before the name */
#define CONTROL_BYTES (HEADER_BYTES + PING_BYTES + MAX_NAME_BYTES)

enum message_kind {
    MESSAGE_FRAME = 1,
    MESSAGE_ACK,
    MESSAGE_PING,
    MESSAGE_PONG,
    MESSAGE_CLOSE,
    MESSAGE_REFUSE,
};

/* The lowest two bits of a PING's or PONG's flags are its sender's enum rma_ability. */
enum message_flag {
    FLAG_ORDERED = 4,
    FLAG_OPEN = 8,
    FLAG_FRAMES = 16,   /* the sender's rail takes frames */
    FLAG_INDIRECT = 32, /* the PING went by another path than the one that it names */
    FLAG_PUTS = 64,     /* a PING asks for the name of the endpoint for puts, and a PONG has that */
};

struct header {
    uint64_t channel;
    uint32_t sequence, ack;
    uint8_t kind, flags, from_nic, to_nic;
};

static inline size_t longest_message(const struct backend *backend)
{
    return HEADER_BYTES + KVF_FRAME_BYTES(backend->payload_bytes);
}

/* ---- Ports ---- */

/* Holds one message. */
struct buffer {
    struct fi_context2 context; /* while it is a receive */
    struct list node;
    unsigned references; /* while it is a frame: the window, and the sends under way */
    bool is_matched;     /* a receive that a message has begun to fill */
    size_t capacity;
    struct fid_mr *regions[MAX_FRAME_RAILS]; /* by the rail's slot */
    char *data;
};

/* A send, put or get. */
struct operation {
    struct fi_context2 context;
    struct list node;
    struct path *path; /* NULL once its channel is gone */
    struct buffer *frame;
    struct kvf_direct_batch *batch;
    uint64_t posted_ns;
    uint32_t sequence; /* of the frame */
    uint32_t peer;     /* in the rail's `peers` */
    uint8_t control[CONTROL_BYTES];
};

struct endpoint {
    struct kvf_watch watch; /* its descriptor is libfabric's; -1 without a wait object */
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
};

struct endpoint_name {
    size_t length;
    uint8_t bytes[MAX_NAME_BYTES + 1]; /* zeros follow, since some providers' names are text */
};

/* An endpoint of the peer. */
struct destination {
    struct endpoint_name name; /* empty until the peer has told it */
    fi_addr_t address;
    uint32_t peer;       /* in the rail's `peers` */
    uint32_t generation; /* of the sender that those two belong to */
};

struct rail {
    struct port *port;
    const struct nic *nic;
    uint8_t index, slot;
    bool takes_frames;
    struct domain own; /* where the NIC has no shared one */
    struct domain *domain;

    struct endpoint receiver;
    struct endpoint_name name;
    struct list posted, matched; /* receives; the first are in the order of their posting */
    size_t posted_count;
    uint64_t received_ns;
    bool has_spare_receive;
    uint64_t reopen_ns; /* while the receiver is closed */

    struct endpoint put_target; /* closed until a peer asks for it */
    struct endpoint_name put_name;
    uint32_t put_generation; /* from 1 */

    struct endpoint sender;
    uint32_t generation; /* of the sender, from 1 */
    bool must_reset;
    struct writer peers; /* the sender's address vector */
    struct operation *operations;
    struct fid_mr *operations_region;
    struct list unused, active;
    size_t active_count, orphan_count;
};

struct unreachable {
    uint64_t peer, until_ns;
    uint8_t local, remote;
};

/* How rails call what lies above them. Errors are libfabric's, and positive. */
struct rail_events {
    void (*receive)(struct rail *rail, const char *message, size_t length);
    void (*complete)(struct operation *operation, int error);
    void (*fail)(struct path *path, int error);
    void (*give_up)(struct path *path, const char *reason);
};

struct port {
    struct backend *backend;
    kvf_port *host;
    const struct rail_events *events;
    uint64_t token, network;
    int presence_fd;
    struct writer address;
    struct kvf_watch timer;
    uint64_t timer_ns; /* when it expires, or NEVER */

    struct rail *rails[MAX_NICS]; /* in the order of their opening; those for frames lead */
    size_t rail_count, frame_rail_count;
    struct list spare_buffers[2]; /* short ones and long ones */
    uint64_t borrowed_ns;

    struct list channels;
    struct list backlog; /* channels with something that could not be posted */
    bool was_woken;      /* some channel has joined the backlog since it was last tried */
    bool is_closing;
    bool has_lost_leases; /* of channels that are gone */
    size_t channel_count, closed_count;
    struct channel *buckets[1024];
    /* Outlives a channel, so that the next does not wait for the same paths. */
    struct unreachable unreachable[32];
    unsigned unreachable_turn;
};

static inline uint64_t now_of(const struct port *port)
{
    return port->is_closing ? clock_ns() : kvf_port_now_ns(port->host);
}

/* endpoint.c. `frames` is the direction in which it carries any: FI_SEND, FI_RECV or 0. */
kvf_status endpoint_open(struct backend *backend, struct fi_info *info, const struct domain *domain,
                         uint64_t frames, struct endpoint *endpoint);
/* Within the backend's range of ports, where the provider has any. */
kvf_status endpoint_listen(struct backend *backend, const struct nic *nic,
                           const struct domain *domain, uint64_t frames, struct endpoint *endpoint);
kvf_status endpoint_listen_at(struct backend *backend, const struct nic *nic,
                              const struct domain *domain, uint16_t port,
                              struct endpoint *endpoint);
void endpoint_close(struct endpoint *endpoint);

/* buffer.c. These return NULL on failure, and kvf_last_error() says why. */
struct buffer *buffer_new(size_t capacity);
void buffer_free(struct buffer *buffer);
kvf_status buffer_register(struct buffer *buffer, struct rail *rail);
struct buffer *buffer_borrow(struct port *port, size_t capacity);
void buffer_drop(struct port *port, struct buffer *buffer);
void buffers_free(struct list *buffers);
void buffers_trim(struct port *port);

/* rail.c */
struct rail *rail_get(struct port *port, unsigned nic, bool takes_frames);
/* Drops its connections, and listens again at the same address. */
void rail_reset_receiver(struct rail *rail);
kvf_status rail_allow_puts(struct rail *rail);
/* Those of all peers. The others get the next address, and retransmit. */
void rail_stop_puts(struct rail *rail);
void rail_stop(struct rail *rail);
void rail_free(struct rail *rail);
bool rail_progress(struct rail *rail);
bool rail_arm(struct rail *rail);
/* A peer is silent. Posts one more receive, in case dead senders hold all the others. */
void rail_suspect_receives(struct rail *rail);
/* Lets the path's operations end without it. They may hold no frame or batch. */
void rail_forget_path(const struct path *path);
bool rail_fits_name(const struct rail *rail, struct kvf_bytes name);
/* NULL while the path takes no more. Otherwise post it, and give operation_posted() the result. */
struct operation *operation_begin(struct path *path, struct destination *to);
bool operation_posted(struct operation *operation, ssize_t result);

/* port.c */
extern const struct kvf_carrier_ops libfabric_transport;

/* presence.c */
kvf_status show_presence(struct port *port);
bool port_is_gone(const struct port *port, uint64_t token);

/* ---- Channels ---- */

enum path_state {
    PATH_NEW,
    PATH_UP,
    PATH_DOWN
};

struct path {
    struct list node;
    struct channel *channel;
    struct rail *rail;
    uint8_t remote_nic;
    bool takes_frames;
    enum path_state state;

    struct destination receiver, put_target;
    bool has_sent;     /* since an address was last resolved */
    bool wants_to_put; /* so its PINGs ask where */
    bool was_refused_puts;
    uint32_t told_put_generation; /* of our endpoint for puts that the peer knows; 0: none */
    unsigned operations, rma_operations;
    uint64_t failed_ns;            /* of the first error since the last PONG */
    uint64_t refused_ns, retry_ns; /* since when the provider has taken nothing, and the next try */

    bool owes_ping, owes_pong;
    uint8_t pong_flags;
    uint64_t next_ping_ns;
    unsigned unanswered_pings, missed_ticks, errors;
};

struct sent_frame {
    struct buffer *buffer;
    uint32_t length;
    bool is_ordered;
    const struct path *path; /* that it last took */
};

struct lease {
    uint64_t key; /* 0: none */
    uint32_t serial;
    unsigned users;
    bool is_refused; /* the memory is deregistered */
};

struct channel {
    struct list node, backlog_node;
    struct channel *next_in_bucket;
    struct port *port;
    kvf_link *link; /* NULL once the library has disconnected */
    uint64_t id;    /* even on the initiator; the target's is one more */
    uint64_t peer_token;
    bool is_local; /* the peer is in our network namespace */
    bool is_ready, has_ended;
    bool peer_knows_of_close;
    uint32_t close_after; /* the peer's CLOSE follows this many frames */
    bool is_refused;      /* its PING was meant for another port, */
    uint8_t refused_nic;  /* and for this NIC of that */
    bool got_pong;        /* since the last tick */
    unsigned accepted_paths;
    struct list paths;
    uint64_t heard_ns, closed_ns;

    /* frames.c */
    struct buffer *filling;
    bool filling_is_ordered;
    struct sent_frame window[WINDOW_FRAMES];
    uint32_t next_sequence, acked;
    uint64_t unsent; /* bit N: the frame `acked` + N */
    size_t window_bytes;
    unsigned sends, stuck_ticks;
    uint32_t received; /* all frames before this one have arrived */
    uint32_t told;     /* the peer has been sent this ACK */
    uint64_t arrived;  /* bit N: the frame `received` + N */
    struct list early; /* ordered frames that have overtaken others */
    size_t untold_bytes;

    /* rma.c */
    struct list batches;
    unsigned turn;
    bool puts_failed;

    /* lease.c */
    struct lease leases[MAX_LEASES];
    uint32_t lease_serial, confirmed_serial;
};

static inline bool is_target(const struct channel *channel)
{
    return channel->id & 1;
}

#define PATH_OF(entry) CONTAINER_OF(entry, struct path, node)

/* channel.c */
kvf_status channel_connect(void *state, struct kvf_bytes address, kvf_link *link,
                           void **channel_out);
void channel_disconnect(void *state, bool abandon);
void channel_free(struct channel *channel);
void channel_receive(struct rail *rail, const char *message, size_t length);
/* Posts what it can, and may free a channel that has no link. Returns false if more is left. */
bool channel_flush(struct channel *channel);
/* Returns when it wants the next. It may free a channel that has no link. */
uint64_t channel_tick(struct channel *channel, uint64_t now_ns);

/* state.c */
void port_tick_by(struct port *port, uint64_t due_ns);
/* Breaks the link, and drops what has not been posted. */
void channel_end(struct channel *channel, kvf_status status, const char *format, ...) KVF_PRINTF(3);
/* Has channel_flush() called soon. */
void channel_wake(struct channel *channel);
void header_store(const struct path *path, struct header header, void *to);

/* path.c */
struct path *path_find(const struct channel *channel, unsigned local_nic, unsigned remote_nic);
struct path *path_new(struct channel *channel, struct rail *rail, unsigned remote_nic);
/* Finds or starts one for puts and gets. NULL while our NIC opens no rail, or without memory. */
struct path *path_get(struct channel *channel, unsigned local_nic, unsigned remote_nic);
void path_set_name(struct path *path, struct kvf_bytes name);
/* The least busy one that is up and takes frames, or NULL. */
struct path *path_for_frames(const struct channel *channel);
bool path_send_control(struct path *by, const struct path *about, struct header header);
void path_ping(struct path *path);
/* Sends the PING or PONG that it owes. Returns false if any is left. */
bool path_flush(struct path *path);
void path_take_pong(struct path *path, const struct header *header, struct kvf_bytes name);
/* Until it does, this has a PING ask. */
bool path_knows_put_target(struct path *path);
/* A put or get has failed, perhaps only for its key. A PING will tell. */
void path_suspect(struct path *path);
/* `error` is libfabric's, and positive. */
void path_fail(struct path *path, int error);
/* Whether it is new or has just failed, and the PING that decides is under way. */
bool path_is_undecided(const struct path *path);
void path_give_up(struct path *path, const char *reason);
void path_tick(struct path *path, uint64_t now_ns);

/* frames.c */
void *frame_begin(void *state, size_t capacity, bool ordered);
void frame_send(void *state, size_t length);
/* Returns false if any is left. */
bool frames_flush(struct channel *channel);
void frame_done(struct operation *operation, int error);
/* With NULL, those of every path. */
void frames_retransmit(struct channel *channel, const struct path *path);
void frames_ack_sent(struct channel *channel);
void frames_take_ack(struct channel *channel, uint32_t ack);
void frames_receive(struct channel *channel, const struct header *header, struct kvf_bytes frame);
void frames_drop(struct channel *channel);
void frames_free(struct channel *channel);

/* rma.c */
const char *rma_veto(void *state, void *local_handle, struct kvf_bytes remote_key);
void rma_post(void *state, struct kvf_direct_batch *batch);
/* Returns false if any is left. */
bool rma_flush(struct channel *channel);
void rma_done(struct operation *operation, int error);

/* lease.c */
/* NULL while the channel has its most. */
struct lease *lease_take(struct channel *channel, uint64_t key);
bool lease_is_confirmed(const struct channel *channel, const struct lease *lease);
void lease_drop(struct channel *channel, struct lease *lease);
void leases_store(const struct channel *channel, uint8_t *to);
void leases_receive(struct channel *channel, const uint8_t *from);
void leases_close(struct channel *channel);
void leases_revoke(void *state, void *handle);

#endif
