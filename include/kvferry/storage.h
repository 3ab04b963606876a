/* The interface between kvferry and its storage drivers.
 *
 * A storage driver is a backend plugin (see backend.h) that sets `storage` in place of `carrier`.
 * The library sorts a request by file and offset, cuts it into batches, and runs each on one of its
 * I/O threads. It also schedules, cancels, keeps deadlines and stages GPU memory. The driver moves
 * one batch at a time on each thread, and may block while it does.
 *
 * Structs that begin with their size only grow, and zero in a field means its default. The library
 * allocates all but kvf_storage_ops: check `size` before using a field that a later version added.
 * A call that fails leaves its reason with KVF_FAIL().
 */
#ifndef KVFERRY_STORAGE_H
#define KVFERRY_STORAGE_H

#include <kvferry/backend.h>

#include <pthread.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The most extents in a batch of files, and the most vectors in all of them together. */
#define KVF_MAX_FILE_VECTORS 1024

struct kvf_storage_traits {
    uint32_t size;
    uint32_t threads;       /* batches that may run at once; default 1 */
    uint32_t batch_extents; /* the most in a batch; default 1 */

    /* Zero for files, which are written in place. Otherwise this is an object store: each batch
     * lies within one object, and a WRITE replaces an object whole, in this many parts at most. */
    uint32_t max_parts;
    uint64_t max_object_bytes; /* default: no limit */
    uint64_t max_gap_bytes;    /* between two extents of a READ that share a batch */
};

/* One registration of a file, block device or object. It lives until file_close returns. */
struct kvf_file {
    uint32_t size;
    kvf_mem_type type;
    uint64_t id;
    const char *name; /* a path or a key; NULL where `id` is an open file descriptor */
    void *state;      /* the driver's file_bytes, zeroed at first */
    int open_flags;   /* as for open(), with a path */

    /* Set by file_open. */
    bool read_only;
    bool takes_vram;          /* otherwise the library stages GPU memory through the host */
    bool serialises_writes;   /* a second writing thread would only wait for the first */
    uint32_t write_alignment; /* that a WRITE's offsets and lengths must have */
    uint32_t max_threads;     /* that one request should use at once; default 1 */
    uint64_t batch_bytes;     /* the preferred size of a batch or a part; at least 256 KiB */
    uint64_t fingerprint;     /* differs between two files that have had the same name */
    const char *why_staged;   /* joins the route's reason when GPU memory is staged */
};

/* One object during one post of a request. Several threads may work on it at once. */
struct kvf_object {
    uint32_t size;
    uint32_t parts; /* of a WRITE. Each is a batch of one extent, at a multiple of part_bytes */
    uint64_t part_bytes;
    uint64_t length;

    /* For the driver. The library initialises the lock, and zeroes the others for each post. */
    pthread_mutex_t lock;
    void *upload;
    uint64_t version;
    uint64_t sums[2];
};

/* Consecutive bytes of one file, and the memory that they come from or go to. Extents form arrays,
 * so this struct never grows. */
struct kvf_extent {
    const struct kvf_file *file;
    uint64_t offset, length;
    const struct iovec *vectors;
    void *const *memories; /* with in_vram: the handle from memory_register, for each vector */
    size_t vector_count;

    uint64_t done;     /* set by the driver: the bytes that have moved, from the extent's start */
    kvf_status status; /* set by kvf_extent_fail() */
};

/* Valid during the call that it is passed to. */
struct kvf_batch {
    uint32_t size;
    kvf_op op;
    void *backend;              /* from kvf_backend_ops.open */
    void *channel;              /* the driver's channel_bytes for this thread, zeroed at first */
    struct kvf_extent *extents; /* by file, then by offset */
    size_t count;
    struct kvf_object *object; /* NULL for files */
    uint64_t stall_ns;         /* how long the store may make no progress; 0: for ever */
    bool in_vram;              /* the vectors are in GPU memory, whose context is current */
    bool is_alone;             /* no other thread was at work, so this one may spin */

    /* Set by run, all optional. */
    bool wants_cleanup;
    const char *route_reason; /* must live as long as the backend */
    uint64_t operations;      /* system calls, or requests to a server */
    bool fails_object;        /* a failed extent fails what other batches read of its object too */
};

/* Only `run` is required. */
struct kvf_storage_ops {
    uint32_t size;
    uint32_t file_bytes;    /* of kvf_file.state */
    uint32_t channel_bytes; /* of what one thread needs, such as a ring or a connection */

    /* Called once, after kvf_backend_ops.open. */
    void (*describe)(void *backend, struct kvf_storage_traits *traits);

    /* Called one at a time, while batches of other files may run. A file_open that fails gets no
     * file_close. */
    kvf_status (*file_open)(void *backend, struct kvf_file *file);
    void (*file_close)(void *backend, const struct kvf_file *file);

    /* Frees what batches have left in a channel, which may never have been used. */
    void (*channel_close)(void *backend, void *channel);

    /* Moves each extent, or fails it with kvf_extent_fail(). It may leave extents unfinished once
     * kvf_batch_is_stopped(). After it returns, nothing may touch their memory. */
    void (*run)(struct kvf_batch *batch);

    /* Required with max_parts above 1. Called once after the parts of a WRITE that has several,
     * even if none has run. With `keep` the object must appear; without, or if that fails, the
     * parts are to be discarded. The batch's extents have no meaning. */
    kvf_status (*commit)(const struct kvf_batch *batch, bool keep);

    /* Follows a batch that set wants_cleanup, on its thread. No request waits for it. */
    void (*cleanup)(void *backend, void *channel);

    /* For kvf_storage_query(), on its callers' threads. The answers start as zero, which means that
     * the name does not exist. The batch has no channel and no extents. */
    kvf_status (*query)(const struct kvf_batch *batch, const char *const *names, size_t count,
                        struct kvf_stored *answers);

    /* Both or neither, for files. A request of one short block of host memory may be offered to
     * `start` in its post, as a batch of one extent, and one at a time. That must not block. It
     * returns true if it has left an operation in flight. `reap` is then called, on any thread,
     * until it returns true, and blocks only with `may_wait`. An extent that they leave neither
     * done nor failed goes to `run`, from its beginning. */
    bool (*start)(struct kvf_batch *batch);
    bool (*reap)(struct kvf_batch *batch, bool may_wait);
};

/* Whether the request was cancelled, has failed or has passed its deadline, or the agent closes. */
KVF_API bool kvf_batch_is_stopped(const struct kvf_batch *batch);

/* Fails the part of the extent that is not done, with kvf_last_error() as the reason. The request
 * goes on, except after KVF_ERR_DISCONNECTED or KVF_ERR_STALLED: the store is then unreachable. */
KVF_API void kvf_extent_fail(struct kvf_batch *batch, struct kvf_extent *extent, kvf_status status);

#ifdef __cplusplus
}
#endif

#endif
