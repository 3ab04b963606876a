/* kvferry moves batches of memory blocks between processes and hosts.
 *
 * These rules hold for every call unless its comment says otherwise:
 *  - Any thread may call, at any time. Only a handle's destroy call must be the last to use it.
 *  - Arguments are copied; the library keeps no pointer to them, registered memory aside.
 *  - Outputs come last and are untouched on failure. kvf_last_error() then says what went wrong.
 *  - A struct that begins with `size` wants sizeof as the caller compiled it. In options, zero
 *    means the default, and a NULL pointer means all defaults.
 *  - `backends` is a comma-separated list of backend names, best first. NULL or "" means all of
 *    the agent's, UCX first.
 *  - A negative timeout means no limit.
 *  - In a forked child, the parent's handles give KVF_ERR_CLOSED, and may be destroyed.
 */
#ifndef KVFERRY_KVFERRY_H
#define KVFERRY_KVFERRY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVF_API __attribute__((visibility("default")))

/* Limits. Input past one of them is refused with KVF_ERR_LIMIT. */
#define KVF_MAX_NAME_BYTES 255
#define KVF_MAX_NOTIFICATION_BYTES ((size_t)64 << 20)
#define KVF_MAX_METADATA_BYTES ((size_t)256 << 20)

typedef enum kvf_status {
    KVF_OK = 0,
    KVF_IN_PROGRESS = 1,
    KVF_ERR_INVALID = -1,      /* an argument makes no sense */
    KVF_ERR_NOT_FOUND = -2,    /* no such peer, backend or registered memory */
    KVF_ERR_MISMATCH = -3,     /* bytes from a peer are damaged or of another version */
    KVF_ERR_NOT_POSTED = -4,   /* the request has never been posted */
    KVF_ERR_ACTIVE = -5,       /* the request is still running */
    KVF_ERR_UNSUPPORTED = -6,  /* this build or backend cannot do that */
    KVF_ERR_BACKEND = -7,      /* a backend or the system failed, or refused an option */
    KVF_ERR_DISCONNECTED = -8, /* the peer is gone or cannot be reached */
    KVF_ERR_STALLED = -9,      /* no progress within the stall timeout, or a deadline passed */
    KVF_ERR_CANCELED = -10,
    KVF_ERR_BUSY = -11, /* hardware still uses the memory; try again */
    KVF_ERR_LIMIT = -12,
    KVF_ERR_NO_MEMORY = -13,
    KVF_ERR_CLOSED = -14,     /* the agent has been closed */
    KVF_ERR_NAME_TAKEN = -15, /* the name belongs to a live agent, or to a newer one */
} kvf_status;

/* The last three are storage. In their descriptors `address` is an offset, and `device` the id of
 * a file or object. They are the remote side of a request whose peer is the agent itself. */
typedef enum kvf_mem_type {
    KVF_MEM_DRAM = 0,
    KVF_MEM_VRAM = 1,
    KVF_MEM_BLOCK = 2,
    KVF_MEM_OBJECT = 3,
    KVF_MEM_FILE = 4,
} kvf_mem_type;

typedef enum kvf_op {
    KVF_READ = 0,  /* from the peer's memory into ours */
    KVF_WRITE = 1, /* from our memory into the peer's */
} kvf_op;

typedef enum kvf_route {
    KVF_ROUTE_NONE = 0,          /* no connection was made */
    KVF_ROUTE_SELF = 1,          /* a copy inside one agent */
    KVF_ROUTE_SHARED_MEMORY = 2, /* frames through a ring on one host */
    KVF_ROUTE_RELAY = 3,         /* frames over the backend's network */
    KVF_ROUTE_DIRECT = 4,        /* RMA put or get, for at least one block */
    KVF_ROUTE_CUDA_IPC = 5,      /* a GPU's copy of mapped memory, for at least one block */
    KVF_ROUTE_STORAGE = 6,       /* to or from a file or an object */
    KVF_ROUTE_MAPPED = 7,        /* one copy through mapped host memory, for at least one block */
} kvf_route;

typedef struct kvf_agent kvf_agent;
typedef struct kvf_list kvf_list;
typedef struct kvf_xfer kvf_xfer;

/* One block. `device` is a label that must equal the one given at registration.
 * A descriptor of length zero is skipped unchecked. */
struct kvf_desc {
    uint64_t address;
    uint64_t length;
    uint64_t device;
};

/* `count` blocks of `length` bytes whose starts lie `stride` bytes apart. */
struct kvf_strided_desc {
    uint64_t address;
    uint64_t length;
    uint64_t device;
    uint64_t stride;
    uint64_t count;
};

/* ---- The library ---- */

/* The next three return static strings. */
KVF_API const char *kvf_version(void);
KVF_API const char *kvf_status_name(kvf_status status); /* "KVF_ERR_INVALID" */
KVF_API const char *kvf_route_name(kvf_route route);    /* "shared_memory" */

/* Describes the calling thread's latest failure, until its next call into the library. */
KVF_API const char *kvf_last_error(void);

/* Frees an output that a call handed to the caller. NULL is ignored. */
KVF_API void kvf_free(void *output);

/* Looks one of NIXL's settings up: in the environment, else in its configuration file. The caller
 * frees *value_out, which is NULL when neither has it. KVF_ERR_INVALID: the file is malformed. */
KVF_API kvf_status kvf_setting(const char *name, char **value_out);

/* Looks up and checks a number or a boolean. Where it is unset or empty, *value gets the
 * default, or stays if there is none. KVF_ERR_INVALID: a bad value. KVF_ERR_NOT_FOUND: there is no
 * such setting, or it is text. Any thread. */
KVF_API kvf_status kvf_setting_number(const char *name, uint64_t *value);

struct kvf_param {
    const char *name;
    const char *value;
};

/* Reads any file with the syntax of the configuration file. The entries are in order, named
 * "table.key" under a table, and end with a NULL name. One kvf_free() frees them all. Any thread.
 */
KVF_API kvf_status kvf_settings_read(const char *path, struct kvf_param **entries_out);

/* ---- Backends ---- */

/* The strings in the next two structs live as long as the process. */
struct kvf_backend_info {
    uint32_t size;
    uint32_t mem_types; /* bit N: kvf_mem_type N */
    const char *name;
    const char *summary;
    const char *version;
    const char *unavailable; /* NULL, or why the backend cannot be used */
    uint64_t is_preferred;   /* 1 if it is a default on this host, and goes before UCX */
};

struct kvf_option_info {
    uint32_t size;
    const char *name;
    const char *default_value;
    const char *accepts; /* "1 to 64", "peer|none", "boolean", "mode" (a file's) or "text" */
    const char *help;
};

/* Both count `index` from zero, and give KVF_ERR_NOT_FOUND past the end. */
KVF_API kvf_status kvf_backend_describe(size_t index, struct kvf_backend_info *info);
KVF_API kvf_status kvf_backend_option(const char *backend, size_t index,
                                      struct kvf_option_info *info);

/* As kvf_backend_option(), for the settings that belong to no backend. Any thread. */
KVF_API kvf_status kvf_setting_describe(size_t index, struct kvf_option_info *info);

/* The devices that the backend can use, one to a line. The caller frees *text_out. */
KVF_API kvf_status kvf_backend_devices(const char *backend, char **text_out);

/* ---- Agents ---- */

enum {
    /* Start no threads. Requests, ours and our peers', then advance only inside calls that test,
     * wait, receive or make progress. */
    KVF_AGENT_NO_THREADS = 1U << 0,
    /* Start without backends. The default is UCX where it is installed, and TCP. */
    KVF_AGENT_NO_BACKENDS = 1U << 1,
    /* Turn telemetry on, unless NIXL_TELEMETRY_ENABLE says no. Settings choose its exporter. */
    KVF_AGENT_TELEMETRY = 1U << 2,
    /* Clamp a backend's tuning parameter that is out of range, with a warning, and go on. */
    KVF_AGENT_CLAMP_OPTIONS = 1U << 3,
};

struct kvf_agent_opts {
    uint32_t size;
    uint32_t flags;
    int64_t stall_timeout_ms; /* 0: KVFERRY_STALL_TIMEOUT_MS, else 30000; negative: never */
};

KVF_API kvf_status kvf_agent_create(const char *name, const struct kvf_agent_opts *opts,
                                    kvf_agent **agent_out);

/* Add backends before registering memory and adding peers: they apply to what comes later.
 * KVF_ERR_NOT_FOUND: no such backend. KVF_ERR_INVALID: added twice.
 * KVF_ERR_BACKEND: an unknown option, a bad value, or the backend cannot start. */
KVF_API kvf_status kvf_agent_add_backend(kvf_agent *agent, const char *backend,
                                         const struct kvf_param *params, size_t param_count);

/* The string lives as long as the agent. */
KVF_API const char *kvf_agent_name(const kvf_agent *agent);

/* The flags in force: KVF_AGENT_TELEMETRY also follows NIXL_TELEMETRY_ENABLE. */
KVF_API uint32_t kvf_agent_flags(const kvf_agent *agent);

/* The name of the agent's index-th backend, or NULL past the end. A static string. */
KVF_API const char *kvf_agent_backend(kvf_agent *agent, size_t index);

struct kvf_port_info {
    uint32_t size;
    uint32_t number;
    const char *protocol; /* "tcp" or "udp"; static */
    char address[64];
};

/* The index-th IP socket that the agent's backends listen on, or KVF_ERR_NOT_FOUND past the end.
 * A port has one for each address. Any thread. */
KVF_API kvf_status kvf_agent_port(kvf_agent *agent, size_t index, struct kvf_port_info *info);

/* A descriptor for poll() or epoll that turns readable when a request ends or a notification
 * arrives, and without threads when there is work to do. The agent owns it. When it is readable,
 * call kvf_agent_progress(), and then test requests and receive notifications. With many requests,
 * kvf_xfer_watch() tells which to test. */
KVF_API kvf_status kvf_agent_fd(kvf_agent *agent, int *fd_out);

/* Clears the descriptor's readiness. Without threads it also does some pending work. */
KVF_API void kvf_agent_progress(kvf_agent *agent);

/* Nonzero in a forked child of the agent's process. The child has none of its threads, sockets
 * or file locks, and may make an agent of its own. */
KVF_API int kvf_agent_is_inherited(const kvf_agent *agent);

/* Ends all requests, gives queued notifications a second to leave, and deregisters all memory.
 * Later calls give KVF_ERR_CLOSED. It may be repeated, and does nothing in a forked child. */
KVF_API void kvf_agent_close(kvf_agent *agent);

/* Closes the agent and drops the handle. Its lists and requests may be destroyed afterwards. */
KVF_API void kvf_agent_destroy(kvf_agent *agent);

/* ---- Registration ---- */

enum {
    /* No request may write it, ours or a peer's. Implied for host pages that are not writable. */
    KVF_REGISTER_READ_ONLY = 1U << 0,
};

struct kvf_register_opts {
    uint32_t size;
    const char *backends;
    /* For storage, one for each region; the array and any name may be NULL. An object's name is
     * its key, by default its id in decimal. A file or block device that the library is to open is
     * named "ro" or "rw", any of ",direct", ",sync", ",noatime" and ",create", a colon, and its
     * path. With any other name its id is a descriptor, which the caller keeps open. */
    const char *const *names;
    uint64_t flags;
};

/* Lets requests, ours and our peers', use the memory, which must stay mapped, with one protection
 * throughout, until it is deregistered. Regions may overlap or repeat; each repeat needs its own
 * deregistration. All or nothing. The address of VRAM tells its GPU and its context, which must
 * outlive the agent. KVF_ERR_BACKEND: it is no GPU's, or the driver is missing or too old.
 * KVF_ERR_INVALID: a repeat differs in KVF_REGISTER_READ_ONLY.
 *
 * The holes of a mapped file are allocated, so that no request can raise SIGBUS; on a disk only if
 * requests may write them. KVF_ERR_INVALID: they do not fit, or the region passes the file's end.
 * The file must not shrink while it is registered.
 *
 * A region of storage with length zero has no end. KVF_ERR_BACKEND: the file cannot be opened or
 * used, or its id is registered for another. */
KVF_API kvf_status kvf_memory_register(kvf_agent *agent, kvf_mem_type type,
                                       const struct kvf_desc *regions, size_t count,
                                       const struct kvf_register_opts *opts);

/* Takes regions exactly as they were registered. All or nothing. After success neither a peer nor
 * a request of ours touches the memory, unless another registration covers it.
 * KVF_ERR_BUSY: hardware, or a peer that has mapped it, did not let go in time, and the regions
 * stay registered. */
KVF_API kvf_status kvf_memory_deregister(kvf_agent *agent, kvf_mem_type type,
                                         const struct kvf_desc *regions, size_t count);

/* Zeroed host memory that a peer on this host can map, so that a request copies it once instead of
 * twice. For that, register all of it as one writable region. It starts on a page, is resident at
 * once, and holds a descriptor. What a forked child writes to it stays the child's own. */
KVF_API kvf_status kvf_memory_allocate(size_t bytes, void **memory_out);
/* Takes NULL too. Deregister the memory first. */
KVF_API kvf_status kvf_memory_free(void *memory);

/* All zero for what does not exist. */
struct kvf_stored {
    uint32_t exists;
    uint32_t mode; /* a file's st_mode */
    uint64_t length;
    int64_t modified_s; /* since 1970 */
};

/* Looks files up by path, or objects by key, on the first of `backends` that has the type. They
 * need no registration. It waits for the answers. KVF_ERR_UNSUPPORTED: there is no such backend.
 * KVF_ERR_BACKEND: the store could not tell. */
KVF_API kvf_status kvf_storage_query(kvf_agent *agent, kvf_mem_type type, const char *const *names,
                                     size_t count, const char *backends,
                                     struct kvf_stored *answers);

/* ---- Metadata and peers ---- */

enum {
    KVF_METADATA_PARTIAL = 1U << 0,      /* list only `regions`, each exactly as registered */
    KVF_METADATA_NO_ADDRESSES = 1U << 1, /* for a peer that already knows how to reach us */
};

struct kvf_metadata_opts {
    uint32_t size;
    uint32_t flags;
    const char *backends;
    const struct kvf_desc *regions;
    size_t region_count;
    kvf_mem_type type;
};

/* Whoever holds the blob can read and write the regions in it. The caller frees *blob_out. */
KVF_API kvf_status kvf_metadata_export(kvf_agent *agent, const struct kvf_metadata_opts *opts,
                                       void **blob_out, size_t *length_out);

/* Adds a peer or updates it. A full blob also drops the regions that the peer has deregistered.
 * Only another agent's blob under a known name touches the network: it replaces the known peer, as
 * if that had been removed, unless the known one answers within two seconds. A blob that is older
 * than the known peer's must come from an agent that answers, which may take as long again.
 * KVF_ERR_NAME_TAKEN: the known peer stays. name_out may be NULL; the caller frees *name_out.
 * KVF_ERR_MISMATCH: a damaged blob. KVF_ERR_INVALID: our own. KVF_ERR_BACKEND: no shared backend.
 * KVF_ERR_NOT_FOUND: an unknown peer, and no addresses in the blob. */
KVF_API kvf_status kvf_peer_add(kvf_agent *agent, const void *blob, size_t length, char **name_out);

/* Fails the peer's running requests. Its lists and requests give KVF_ERR_NOT_FOUND from then on.
 * Notifications that were already sent still leave. What the peer has in flight to us lands later
 * only if it is alive, in which case its requests go on. A peer that has RMA or IPC access to our
 * memory gets a second to answer. */
KVF_API kvf_status kvf_peer_remove(kvf_agent *agent, const char *peer);

/* KVF_OK when the peer is known and its metadata covers all `count` descriptors.
 * KVF_ERR_DISCONNECTED: its last connection broke, and it has not been reached or added since. */
KVF_API kvf_status kvf_peer_check(kvf_agent *agent, const char *peer, kvf_mem_type type,
                                  const struct kvf_desc *descs, size_t count);

/* Starts connecting and returns. Optional: the first request connects by itself. */
KVF_API kvf_status kvf_peer_connect(kvf_agent *agent, const char *peer, const char *backends);

/* Fails the running requests of initiators of that name, which we need not have added, and refuses
 * them from now on. After KVF_OK none of their reads or writes can reach our memory.
 * KVF_ERR_BUSY: they are refused, but one has RMA or IPC access to our memory, and has neither
 * answered nor gone within the timeout. Call again, or deregister the memory. */
KVF_API kvf_status kvf_peer_revoke(kvf_agent *agent, const char *peer, int64_t timeout_ms);

/* Lets a revoked peer connect again. What revoking cut off stays failed. */
KVF_API kvf_status kvf_peer_admit(kvf_agent *agent, const char *peer);

/* ---- Prepared lists ---- */

/* Checks blocks once, so that requests can pick them by index. `peer` is NULL for the local side
 * of a request; the agent's own name makes it the target. A block may span adjacent regions.
 * Indices count blocks across all strided descriptors, in order.
 * A list or request belongs to the registrations that it was made from. Blocks of one that has
 * ended give KVF_ERR_NOT_FOUND, even if their address is registered again. */
KVF_API kvf_status kvf_list_prepare(kvf_agent *agent, const char *peer, kvf_mem_type type,
                                    const struct kvf_desc *descs, size_t count,
                                    kvf_list **list_out);
KVF_API kvf_status kvf_list_prepare_strided(kvf_agent *agent, const char *peer, kvf_mem_type type,
                                            const struct kvf_strided_desc *descs, size_t count,
                                            kvf_list **list_out);

/* The number of blocks. */
KVF_API uint64_t kvf_list_length(const kvf_list *list);

/* Requests that were made from the list stay valid. NULL is ignored. */
KVF_API void kvf_list_destroy(kvf_list *list);

/* ---- Requests ---- */

enum {
    KVF_XFER_NO_MERGE = 1U << 0, /* keep blocks apart that are neighbours on both sides */
};

/* Among the requests that share a connection or a storage backend, those of one priority get equal
 * shares, and a lower priority gets a sixteenth while a higher one has work. */
typedef enum kvf_priority {
    KVF_PRIORITY_LOW = -1,
    KVF_PRIORITY_NORMAL = 0,
    KVF_PRIORITY_HIGH = 1,
} kvf_priority;

struct kvf_xfer_opts {
    uint32_t size;
    uint32_t flags;
    const char *backends;
    int64_t priority; /* a kvf_priority */
};

/* Pairs block local_indices[i] of `local` with block remote_indices[i] of `remote`.
 * KVF_ERR_INVALID: the peer is the agent itself, and a destination overlaps another block's source,
 * or part of its own. */
KVF_API kvf_status kvf_xfer_pick(kvf_op op, const kvf_list *local, const int64_t *local_indices,
                                 const kvf_list *remote, const int64_t *remote_indices,
                                 size_t count, const struct kvf_xfer_opts *opts,
                                 kvf_xfer **xfer_out);

/* A one-off request that pairs local[i] with remote[i]. */
KVF_API kvf_status kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                                   const struct kvf_desc *local, const char *peer,
                                   kvf_mem_type remote_type, const struct kvf_desc *remote,
                                   size_t count, const struct kvf_xfer_opts *opts,
                                   kvf_xfer **xfer_out);

/* Each later post delivers this message to the peer, once, after all its data has arrived.
 * A WRITE ends as KVF_OK only once the message has arrived too; a READ, once it has left.
 * A post whose message finds the peer's inbox full ends as KVF_ERR_LIMIT, with its data delivered.
 * Length zero removes it. KVF_ERR_ACTIVE: the request is running.
 * KVF_ERR_BACKEND: it is a request to storage, where nobody could receive it. */
KVF_API kvf_status kvf_xfer_set_notification(kvf_xfer *xfer, const void *message, size_t length);

/* Each later post that has not ended within `timeout_ms` ends as KVF_ERR_STALLED, as if it had
 * been cancelled, within about 100 ms and with no call from us. Negative removes the deadline.
 * Storage first finishes what it cannot stop. KVF_ERR_ACTIVE: the request is running. */
KVF_API kvf_status kvf_xfer_set_deadline(kvf_xfer *xfer, int64_t timeout_ms);

/* Starts the request, or starts it again once it has ended, and returns without waiting. Returns
 * what kvf_xfer_test() would, or KVF_ERR_ACTIVE when the request was already running. A storage
 * error is reported only by testing or waiting. */
KVF_API kvf_status kvf_xfer_post(kvf_xfer *xfer);

/* As kvf_xfer_post(), but the request starts only after the work that is now queued on a CUDA
 * stream, or that an event now stands for. Neither call waits, and either handle may be reused or
 * destroyed at once. A default stream means that of the GPU with the request's local memory, else
 * of the current context. KVF_ERR_INVALID: the stream is being captured. */
KVF_API kvf_status kvf_xfer_post_after_stream(kvf_xfer *xfer, void *stream);
KVF_API kvf_status kvf_xfer_post_after_event(kvf_xfer *xfer, void *event);

/* A CUDA stream. A default one is that of the GPU whose registered memory holds that address of
 * that device; where there is none, as for kvf_xfer_post_after_stream(). */
struct kvf_stream {
    void *stream;
    uint64_t address;
    uint64_t device;
};

/* As kvf_xfer_post_after_stream(), for any number of streams on any GPUs. */
KVF_API kvf_status kvf_xfer_post_after_streams(kvf_xfer *xfer, const struct kvf_stream *streams,
                                               size_t count);

/* KVF_IN_PROGRESS, KVF_OK once every byte is at its destination, or the error that ended the
 * request. The result stays until the next post. An ended request no longer touches its local
 * memory. Neither this nor posting allocates for the request. */
KVF_API kvf_status kvf_xfer_test(kvf_xfer *xfer);

/* As kvf_xfer_test(), but KVF_IN_PROGRESS only after the timeout. */
KVF_API kvf_status kvf_xfer_wait(kvf_xfer *xfer, int64_t timeout_ms);

/* Has kvf_agent_take_ended() give `tag` once, and the agent's descriptor turn readable, when this
 * post has ended: at once if the request is not running. The tag still comes if the request is
 * destroyed. A running request that is watched already keeps its first tag. */
KVF_API kvf_status kvf_xfer_watch(kvf_xfer *xfer, uint64_t tag);

/* Takes up to `capacity` such tags, oldest first, and returns their number. Any thread. Call it
 * after kvf_agent_progress(), until it returns less than `capacity`. */
KVF_API size_t kvf_agent_take_ended(kvf_agent *agent, uint64_t *tags, size_t capacity);

/* Ends a running request as KVF_ERR_CANCELED, and drops its notification, unless that
 * arrives first, behind all of the data. One that has ended keeps its result. See `fenced` for what
 * may still happen to the peer's memory.
 * KVF_ERR_BUSY: hardware has not drained yet; the request ends when it has. */
KVF_API kvf_status kvf_xfer_cancel(kvf_xfer *xfer);

/* Cancels and frees. NULL is ignored. After KVF_ERR_BUSY the handle is still valid. */
KVF_API kvf_status kvf_xfer_destroy(kvf_xfer *xfer);

/* What became of each of the `count` pairs that an ended request was made from. Between agents
 * they all share the request's result. A request to storage goes on past a descriptor that fails,
 * and ends as KVF_ERR_BACKEND; here KVF_OK marks those that are whole at their destination, and
 * KVF_ERR_NOT_FOUND those that lie in no object, or past the end.
 * KVF_ERR_ACTIVE, KVF_ERR_NOT_POSTED: it has not ended. */
KVF_API kvf_status kvf_xfer_outcomes(kvf_xfer *xfer, kvf_status *outcomes, size_t count);

struct kvf_xfer_info {
    uint32_t size;
    uint32_t worker;
    const char *backend;  /* a static string */
    uint64_t bytes;       /* in the request */
    uint64_t descriptors; /* after merging */

    /* The rest describes the latest post. These are zero until that has ended. */
    uint64_t start_ns;     /* CLOCK_MONOTONIC at the post */
    uint64_t post_ns;      /* spent inside the post */
    uint64_t transfer_ns;  /* from the post to the end, however late that was noticed */
    uint64_t operations;   /* frames, puts, gets, GPU launches, or reads and writes of storage */
    uint64_t direct_bytes; /* moved by put, get, CUDA IPC or cuFile */
    kvf_route route;
    /* Nonzero when no post of the request can change the peer's memory any more. After
     * a WRITE failed or was cancelled it is zero until the peer has confirmed, which the library
     * asks it to do once it can be reached. */
    uint32_t fenced;
    char route_reason[160];

    /* These are there while it runs too. A `size` that ends before them saves working them out. */
    uint64_t bytes_done;
    uint64_t elapsed_ns; /* until now, or transfer_ns. The five phases add up to it */
    uint64_t queued_ns, connecting_ns, wire_ns, peer_ns, gpu_ns;
    /* Of its connection meanwhile. Zero where the transport does not tell, or it was brief. */
    uint64_t rtt_ns, window_bytes, sent_packets, retransmitted_packets;
    /* A static string: "none", "queue", "connecting", "rate", "loss", "latency", "window",
     * "network", "copy", "peer", "gpu" or "storage". Later versions may add more. */
    const char *bottleneck_kind;
    char bottleneck[256]; /* one sentence, for people */
};

/* Any thread, also while the request runs. It then waits for its worker's present round. */
KVF_API kvf_status kvf_xfer_describe(kvf_xfer *xfer, struct kvf_xfer_info *info);

/* How long the request should take, and by how much that may be off. The estimate comes from
 * earlier requests to the peer, or else from the route's typical speed. */
KVF_API kvf_status kvf_xfer_estimate(kvf_xfer *xfer, uint64_t *duration_ns_out,
                                     uint64_t *margin_ns_out);

/* ---- Notifications ---- */

/* The library allocates these, and may add fields at the end. */
struct kvf_notification {
    const char *sender;
    const char *backend;
    const void *message;
    size_t length;
};

/* Queues a message and returns. Messages from one thread to one peer keep their order.
 * KVF_ERR_LIMIT: it is too long, too much is already waiting for that peer, or its inbox is full.
 */
KVF_API kvf_status kvf_notification_send(kvf_agent *agent, const char *peer, const void *message,
                                         size_t length, const char *backends);

/* Waits until each notification that has been sent so far, by the call above or by a READ, is
 * confirmed or lost: those to one peer, or with NULL to any. One is lost when it has been tried for
 * the stall timeout. KVF_IN_PROGRESS: the timeout came first.
 * KVF_ERR_DISCONNECTED: some of them were lost, which no earlier call has reported. */
KVF_API kvf_status kvf_notification_flush(kvf_agent *agent, const char *peer, int64_t timeout_ms);

/* How many of the agent's notifications were never confirmed. It works after closing too. */
KVF_API uint64_t kvf_notification_losses(const kvf_agent *agent);

/* Takes the oldest notification, which the caller frees with kvf_free().
 * KVF_IN_PROGRESS: none came within the timeout. */
KVF_API kvf_status kvf_notification_receive(kvf_agent *agent, int64_t timeout_ms,
                                            struct kvf_notification **notification_out);

#ifdef __cplusplus
}
#endif

#endif
