/* The interface between kvferry and its backends.
 *
 * A network backend is a transport, or carrier: it moves opaque frames, and the library does the
 * rest. Where its NIC can put and get, it may offer that too.
 *
 *   backend  one for each agent that added it; holds registrations
 *   port     one for each worker of the backend; has an address, which travels in the metadata
 *   channel  one connection of a port; the library's side of it is a link
 *
 * Everything on a port and its channels runs under the worker's lock, on any thread, and must not
 * block. The kvf_port_*, kvf_link_* and kvf_direct_* calls are for that context only. They may
 * call frame_begin and frame_send, but never disconnect.
 *
 * A plugin is a file named libkvferry_plugin_<name in lower case>.so, beside the library or in
 * KVFERRY_PLUGIN_DIR, that exports kvf_plugin_v1. Tables begin with their size and only grow.
 */
#ifndef KVFERRY_BACKEND_H
#define KVFERRY_BACKEND_H

#include <kvferry/kvferry.h>

#include <stdbool.h>
#include <sys/socket.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVF_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* The longest frame that a payload of that size needs, and the range of payloads. */
#define KVF_FRAME_BYTES(payload) ((payload) + (payload) / 16 + 128)
#define KVF_MIN_PAYLOAD ((size_t)4 << 10)
#define KVF_MAX_PAYLOAD ((size_t)256 << 10)
/* Up to this size a frame is short: it is written through the cache, and latency matters most. */
#define KVF_SHORT_FRAME_BYTES ((size_t)16 << 10)
#define KVF_MAX_WINDOW 64
#define KVF_MAX_DIRECT_BLOCKS 64
#define KVF_MAX_FRAME_PARTS 128

typedef struct kvf_options kvf_options;
typedef struct kvf_port kvf_port;
typedef struct kvf_link kvf_link;

struct kvf_bytes {
    const void *data;
    size_t length;
};

/* Goes before a range whose values differ only in speed, as in KVF_TUNING "1 to 64". The nearest
 * value may then stand in for one that is out of range: see KVF_AGENT_CLAMP_OPTIONS. */
#define KVF_TUNING "~"

/* The library checks values before the backend sees them. A value comes from the caller's
 * parameters, else from the variable KVFERRY_<BACKEND>_<NAME>, else from the default. */
struct kvf_option_spec {
    const char *name;
    const char *default_value;
    const char *accepts; /* "<low> to <high>", choices as in "peer|none", "boolean" or "text" */
    const char *help;
};

/* The library may add fields at the end of this and of kvf_direct_batch. */
struct kvf_memory {
    kvf_mem_type type;
    bool read_only;
    struct kvf_desc desc;
    const void *owner;      /* the library's */
    const char *pci_bus_id; /* of its GPU, as in 0000:1b:00.0; NULL for host memory */
};

/* Call it only within memory_register. Exports device memory as a dma-buf, in which the memory
 * begins at *offset_out. The caller closes the descriptor. Fails for host memory, and where the
 * device or its driver has no dma-buf. */
KVF_API kvf_status kvf_memory_export_dmabuf(const struct kvf_memory *memory, int *fd_out,
                                            uint64_t *offset_out);

struct kvf_channel_traits {
    uint32_t size;
    uint32_t payload_bytes;    /* the channel takes frames of KVF_FRAME_BYTES(payload_bytes) */
    uint32_t window;           /* data frames to keep in flight */
    uint64_t direct_threshold; /* blocks of this size and more go to direct_post; 0: none do */
    const char *description;   /* ends up in a request's route_reason */
    bool direct_gpu_only; /* direct_post takes nothing but VRAM on both sides, as NVLink does */
    /* 1 if, after disconnect, the peer's hardware can reach no memory of ours. A bool would lie in
     * what is padding to plugins with a shorter struct. */
    uint64_t direct_stoppable;
    /* 1, on both sides, if the window may grow with the bandwidth-delay product, to 1024 frames. */
    uint64_t window_grows;
    uint64_t direct_gets_only; /* 1 if the hardware cannot put, so that a WRITE goes by frames */
};

struct kvf_link_info {
    uint32_t size;
    bool is_established;
    bool is_waiting;        /* for the handshake, a request or a notification */
    bool has_leases;        /* the peer may have GPU memory of ours mapped */
    const char *peer_name;  /* "" until an initiator has named itself; lives as long as the link */
    uint64_t peer_instance; /* random for each agent; 0 on a link that was accepted */
};

/* What one side of a channel knows of its own sending, for the reports of requests. It starts as
 * zeros. The library may add fields at the end. */
struct kvf_channel_stats {
    uint32_t size;
    uint64_t rtt_ns, min_rtt_ns; /* the smoothed and the least, without the peer's service time */
    uint64_t window_bytes;       /* the congestion window */
    uint64_t sent_packets, retransmitted_packets; /* so far; the first includes the second */
    uint64_t unacknowledged_packets;              /* nonzero while any may yet be lost */
    uint64_t moving_packets; /* of those, the ones on paths that have just brought an ACK */
    uint64_t send_idle_ns, receive_idle_ns; /* since data last left, and last arrived */
};

/* For the telemetry of a multipath transport. */
enum kvf_path_metric {
    /* Counts since the last report. Bytes are payload, and the sent include the retransmitted. */
    KVF_PATH_SENT_BYTES,
    KVF_PATH_RETRANSMITTED_BYTES,
    KVF_PATH_RDMA_WRITE_BYTES,
    KVF_PATH_LOST_PACKETS,
    /* The present state. */
    KVF_PATH_RTT_NS,
    KVF_PATH_USABLE,
    KVF_PATH_METRICS
};

enum kvf_drop_reason {
    KVF_DROP_NONE,
    KVF_DROP_STRAY,   /* not of this protocol, or not meant for this port */
    KVF_DROP_DAMAGED, /* a wrong checksum, or fields that do not fit together */
    KVF_DROP_STALE,   /* of a connection that has ended */
    KVF_DROP_DUPLICATE,
    KVF_DROP_NO_MEMORY,
    KVF_DROP_REASONS
};

/* Puts or gets between one local and one remote region. It stays valid until kvf_direct_done(),
 * except for remote_key, which is valid during direct_post alone. */
struct kvf_direct_batch {
    kvf_op op;
    uint32_t count;
    void *local_handle;     /* from memory_register */
    uint64_t remote_key_id; /* the same for the same key */
    struct kvf_bytes remote_key;
    void *const *local;
    const uint64_t *remote;
    const size_t *lengths;
    uint64_t scratch[16]; /* for the backend, so that posting need not allocate */
};

/* A frame of which only the start has been read. The library keeps nothing of it between calls. */
struct kvf_partial_frame {
    uint32_t size;
    struct kvf_bytes start; /* all that was read before the first call of `read` gave any more */
    size_t received;        /* that, and what `read` has given */
    size_t length;          /* more than `received` */
    /* Reads the next bytes into the parts, of which there are 1 to KVF_MAX_FRAME_PARTS, and returns
     * how many it put there. It must not block, keep the memory, or call the library. */
    size_t (*read)(void *context, const struct iovec *parts, size_t count);
    void *context;
};

struct kvf_carrier_ops {
    uint32_t size;

    /* The address must stay valid until port_close, which comes after every disconnect. */
    kvf_status (*port_open)(void *backend, kvf_port *port, void **state_out,
                            struct kvf_bytes *address_out);
    void (*port_close)(void *state);
    /* Optional, for work that no watched descriptor announces while the worker is awake.
     * Returns whether it did any. */
    bool (*port_progress)(void *state);
    /* Optional. The worker is about to sleep: make sure that a watched descriptor wakes it, or
     * return false when there is work already. */
    bool (*port_arm)(void *state);
    /* Optional. Called some 50 ms after kvf_port_request_tick(). */
    void (*port_tick)(void *state, uint64_t now_ns);

    /* Starts connecting. kvf_link_ready() or kvf_link_break() follows, in this call or later.
     * The address comes from a peer: check it. */
    kvf_status (*connect)(void *state, struct kvf_bytes address, kvf_link *link,
                          void **channel_out);
    /* The last call on a channel, whose link is gone. With `abandon` the peer is not responding:
     * drop what is queued. Direct batches still end through kvf_direct_done(). */
    void (*disconnect)(void *channel, bool abandon);

    /* Room for a frame, or NULL when the channel is full. The library may leave the room unused.
     * Ordered frames must arrive in order among themselves; others may overtake. */
    void *(*frame_begin)(void *channel, size_t capacity, bool ordered);
    void (*frame_send)(void *channel, size_t length);

    /* Needed where a channel has a direct_threshold. Each call is answered by one
     * kvf_direct_done(), once the hardware has let go of the batch's local memory, whether or not
     * all of it could be posted. A flush, an empty batch, ends when all earlier puts have landed.
     */
    void (*direct_post)(void *channel, struct kvf_direct_batch *batch);
    void (*direct_flush)(void *channel, struct kvf_direct_batch *batch);

    /* Optional, with tcp_interfaces. Whether to connect to this address, which may be empty, and
     * not by the library's TCP. With `is_fallback` the connection is unlikely to be needed. */
    bool (*reaches)(void *state, struct kvf_bytes address, bool is_fallback);

    /* Optional, all three, for a transport within one host. Its end then proves that the peer has
     * unmapped our memory. take_fd returns the oldest descriptor that was sent before the current
     * frame and has not been taken, or -1. */
    bool (*send_fd)(void *channel, int fd);
    int (*take_fd)(void *channel);
    bool (*is_this_process)(void *channel);

    /* With port_progress: watched descriptors need polling only every 40 us while the worker is
     * awake, since port_progress finds the urgent work, or calls kvf_port_poll(). */
    bool polls_itself;

    /* Optional. Sends an unordered frame from where a GPU has gathered it, which saves a copy. The
     * memory is needed during the call alone. Returns false when the channel is full. */
    bool (*frame_send_from)(void *channel, const void *frame, size_t length);

    /* Optional, where two keys do not prove that the channel's NICs join their memory. Asked before
     * each direct_post: NULL, or a static string that says why they do not. */
    const char *(*direct_veto)(void *channel, void *local_handle, struct kvf_bytes remote_key);

    /* Optional, in place of frame_send. The frame is `length` bytes of the room, and then up to
     * KVF_MAX_FRAME_PARTS parts of registered memory. Those are needed during the call alone: copy
     * what cannot leave at once to the room. Not called while the link's reader is distant. */
    void (*frame_sendv)(void *channel, size_t length, const struct iovec *parts, size_t count);

    /* The descriptors that a channel holds on each side. If it holds any, channels that only carry
     * stripes are opened while the process has some to spare, and are closed when idle. */
    uint64_t fds_per_channel;

    /* Optional. Nothing has arrived on the channel for some seconds: give back what buffers it can
     * do without. Frames that it has sent may still be unread. */
    void (*trim)(void *channel);

    /* Optional. Called some 20 times a second on a channel that we opened, while an answer has been
     * awaited for 200 ms or more. It may look for the cause, and call kvf_link_reroute(). */
    void (*overdue)(void *channel);

    /* Optional, for kvf_agent_port(). The index-th IP socket that the port listens on, or -1. */
    int (*listening_socket)(void *state, size_t index);

    /* Optional. Called on both sides, some 20 times a second while the channel is in use, and for
     * the reports of requests that are not brief. */
    void (*channel_stats)(void *channel, struct kvf_channel_stats *stats);

    /* Optional, where software serves the peers' puts or gets. Called on each port before
     * memory_deregister, with its handle: stop those that are under way. */
    void (*port_revoke)(void *state, void *handle);
};

struct kvf_backend_ops {
    uint32_t size;
    uint32_t mem_types; /* bit N: kvf_mem_type N. With DRAM, the library adds VRAM by staging */
    const char *name;
    const char *summary;
    const struct kvf_option_spec *options; /* ends with a NULL name */
    const struct kvf_carrier_ops *carrier;

    /* Optional. Sets a static version string, and fails where the backend cannot work. */
    kvf_status (*probe)(const char **version_out);
    /* Optional. One device to a line, in memory from malloc. */
    kvf_status (*devices)(char **text_out);

    /* The options outlive the backend. close comes after its ports and registrations are gone. */
    kvf_status (*open)(const kvf_options *options, void **backend_out);
    void (*close)(void *backend);

    /* Optional. NULL, or a static string that says which setting forbids shared memory. */
    const char *(*same_host_veto)(void *backend);

    /* Optional, as a pair; called one at a time, but not under a worker's lock. The key travels in
     * the metadata and must stay valid until memory_deregister, which also revokes it. VRAM comes
     * here only if mem_types has it, and with its CUDA context current, if it has one. An empty key
     * says that the hardware cannot reach the memory. */
    kvf_status (*memory_register)(void *backend, const struct kvf_memory *memory, void **handle_out,
                                  struct kvf_bytes *key_out);
    void (*memory_deregister)(void *backend, void *handle);

    /* Optional. As same_host_veto, for CUDA IPC alone. */
    const char *(*cuda_ipc_veto)(void *backend);

    /* In place of a carrier, for a backend that stores files or objects. See storage.h. */
    const struct kvf_storage_ops *storage;

    /* Optional. The network interfaces or RDMA NICs that the options confine it to, with commas,
     * or "" for all. Its workers start on their NUMA node. */
    const char *(*chosen_devices)(const kvf_options *options);

    /* Optional. Asks for the library's TCP beside the carrier: the interfaces or RDMA NICs, with
     * commas, or "" for all, or NULL for no TCP. Frames go by it to peers that have it too, unless
     * the carrier `reaches` them. A port that has no network of its own has an empty address. */
    const char *(*tcp_interfaces)(void *backend);
    /* Optional. NULL, or the ports for that TCP, as in "5000-5100". */
    const char *(*tcp_port_range)(void *backend);

    /* Optional. Whether this host has hardware that it drives better than UCX does. A request then
     * takes it first. Called once. */
    bool (*is_preferred)(void);
};

/* The one symbol that a plugin exports. It may fail: kvf_set_error(), then NULL. */
KVF_API const struct kvf_backend_ops *kvf_plugin_v1(void);

/* ---- What the library offers a backend ---- */

typedef enum kvf_log_level {
    KVF_LOG_ERROR = 0,
    KVF_LOG_WARN = 1,
    KVF_LOG_INFO = 2,
    KVF_LOG_DEBUG = 3,
} kvf_log_level;

KVF_API void kvf_log(kvf_log_level level, const char *format, ...) KVF_PRINTF(2);

/* Sets the text of kvf_last_error(), which may itself be an argument. */
KVF_API void kvf_set_error(const char *format, ...) KVF_PRINTF(1);
#define KVF_FAIL(status, ...) (kvf_set_error(__VA_ARGS__), (status))

/* For declared options. A choice comes in its declared spelling, a boolean as the number 0 or 1. */
KVF_API const char *kvf_option_text(const kvf_options *options, const char *name);
KVF_API uint64_t kvf_option_number(const kvf_options *options, const char *name);

/* KVFERRY_PORT_RANGE, within which a backend should listen. Both are zero where it is not set. */
KVF_API kvf_status kvf_setting_port_range(uint16_t *first_out, uint16_t *last_out);

/* As socket() and accept4(), for sockets that neither fork() nor exec passes on. A child that kept
 * one would hide this process's death from its peers. The listener must not block. Use close(). */
KVF_API int kvf_socket(int domain, int type, int protocol);
KVF_API int kvf_accept(int listener, struct sockaddr *address, socklen_t *length, int flags);

/* Call these around whatever opens RDMA devices. A forked child then gets neither their descriptors
 * nor their mappings, which would keep this process's queue pairs and keys alive after its death.
 */
KVF_API void kvf_rdma_open_begin(void);
KVF_API void kvf_rdma_open_end(void);

/* Embed one in whatever owns the descriptor. The handler returns whether it did any work. */
struct kvf_watch {
    bool (*handle)(struct kvf_watch *watch, uint32_t epoll_events);
    int fd;
    uint32_t events; /* the library's; start it at zero */
};

/* Starts or changes a level-triggered watch. Zero events end it, which cannot fail and must come
 * before the descriptor is closed. */
KVF_API kvf_status kvf_port_watch(kvf_port *port, struct kvf_watch *watch, uint32_t epoll_events);
KVF_API void kvf_port_request_tick(kvf_port *port);
/* For port_arm, where no descriptor announces work. Ends this sleep after a sixteenth of the time
 * for which the worker has been idle: 1 ms at most, or 10 ms if the port has no connection. */
KVF_API void kvf_port_limit_sleep(kvf_port *port);
/* For port_progress. Calls the handlers of ready watches, and returns whether any did work. */
KVF_API bool kvf_port_poll(kvf_port *port);
/* The peer of the frame that has just arrived needs this very CPU to send the next. So once the
 * worker runs out of work, it sleeps at once. */
KVF_API void kvf_port_stop_spinning(kvf_port *port);
/* CLOCK_MONOTONIC as the worker last read it: as its round began, or after a long copy. */
KVF_API uint64_t kvf_port_now_ns(const kvf_port *port);
/* How long a connection that was accepted may take to authenticate. */
KVF_API uint64_t kvf_port_handshake_timeout_ns(const kvf_port *port);
/* Adds `count` counters, indexed by enum kvf_drop_reason, to the telemetry. */
KVF_API void kvf_port_count_drops(kvf_port *port, const uint64_t *drops, size_t count);

/* Makes a link for a channel that a peer opened. kvf_link_ready() must follow. */
KVF_API kvf_status kvf_port_accept(kvf_port *port, void *channel, kvf_link **link_out);

/* Says which addresses and ports a channel that we opened has tried, in place of what it said
 * before. Any error until the end of the handshake quotes that. */
KVF_API void kvf_link_set_tried(kvf_link *link, const char *format, ...) KVF_PRINTF(2);
KVF_API void kvf_link_ready(kvf_link *link, const struct kvf_channel_traits *traits);
/* The frame is needed during the call alone, and may be in memory that the peer can change. */
KVF_API void kvf_link_receive(kvf_link *link, const void *frame, size_t length);
/* NULL, or pinned memory to read a long frame into, from which a GPU can scatter it without a copy.
 * It is the backend's until it passes that very frame to kvf_link_receive(), or until disconnect.
 * With a length of zero that call gives the memory back unused. */
KVF_API void *kvf_link_receive_buffer(kvf_link *link, size_t length);
/* Has the frame's `read` put the next bytes straight where they belong. Call it as they arrive.
 *   KVF_OK               the frame is complete, and has been received
 *   KVF_IN_PROGRESS      more is to come
 *   KVF_ERR_UNSUPPORTED  only while `read` has given nothing: use kvf_link_receive()
 *   KVF_ERR_CANCELED    the frame has been dealt with: read the rest and drop it */
KVF_API kvf_status kvf_link_receive_in_place(kvf_link *link, const struct kvf_partial_frame *frame);
/* The library disconnects the channel soon after. Only the first reason counts. */
KVF_API void kvf_link_break(kvf_link *link, kvf_status status, const char *format, ...)
    KVF_PRINTF(3);
/* As that, for a channel that we opened, when a new one would reach the peer by a better path. Its
 * requests go on over the new one. Those of a channel with a direct_threshold fail. */
KVF_API void kvf_link_reroute(kvf_link *link, const char *format, ...) KVF_PRINTF(2);
KVF_API kvf_status kvf_link_describe(const kvf_link *link, struct kvf_link_info *info);
/* For frames that are read where they were written. A reader that shares no cache with this core
 * gets large frames five times faster through memory, so they are then written past the cache. */
KVF_API void kvf_link_set_reader_distant(kvf_link *link, bool is_distant);
/* What is about to be received has lain unread since then, on CLOCK_MONOTONIC. That tells a worker
 * that is late from a network that is slow. */
KVF_API void kvf_link_count_wait(kvf_link *link, uint64_t since_ns);
/* Adds `count` metrics of one path, indexed by enum kvf_path_metric, to the telemetry. */
KVF_API void kvf_link_count_path(kvf_link *link, unsigned path, const uint64_t *metrics,
                                 size_t count);
/* On failure, kvf_last_error() must hold the reason. */
KVF_API void kvf_direct_done(struct kvf_direct_batch *batch, kvf_status status);

#ifdef __cplusplus
}
#endif

#endif
