/* What the storage engine asks of a storage backend. It is not public, so a backend that uses it
 * must come from the same build as the library.
 *
 * The engine sorts a request by file and offset, cuts it into batches, and hands each to one of
 * its threads. A backend only moves one batch at a time, and may block while it does. */
#ifndef KVF_STORAGE_DRIVER_H
#define KVF_STORAGE_DRIVER_H

#include "base/error.h"
#include "sys/clock.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/uio.h>

#define STORAGE_DRIVER_VERSION 3

struct storage_traits {
    unsigned threads;
    unsigned batch_extents;
    /* Zero for files. Otherwise a WRITE replaces an object whole, in this many parts at most. */
    unsigned most_parts;
    uint64_t longest_object;
    /* A batch lies within one object. Its extents are in order, and at most this far apart. */
    uint64_t longest_gap;
};

struct file_name {
    kvf_mem_type type;
    uint64_t id;
    const char *text; /* a path or a key; NULL where `id` is an open descriptor */
    int open_flags;
};

/* A registered file or object. A backend embeds it in its own record. */
struct stored_file {
    const char *label; /* the engine's, for messages */
    bool read_only;
    bool takes_vram;          /* otherwise GPU memory is staged */
    uint32_t write_alignment; /* of offsets and lengths */
    unsigned width;           /* threads that one request should use at once */
    bool serialises_writes;   /* so that a second thread on it would only wait */
    uint64_t batch_bytes;
    const char *why_staged; /* NULL, or why a backend that can take VRAM does not here */
    uint64_t fingerprint;   /* differs between two that have had the same name */
};

/* One object in one post of a request. Several threads work on it at once. */
struct object_work {
    uint64_t length; /* these three for a WRITE */
    uint64_t part_bytes;
    unsigned parts;

    /* The backend's. They start at zero. */
    pthread_mutex_t lock;
    void *upload;
    uint64_t version;
};

/* Consecutive bytes of one file. */
struct extent {
    struct stored_file *file;
    uint64_t offset, length;
    const struct iovec *vectors; /* for a file, IOV_MAX at most */
    void *const *memories;       /* in VRAM: what memory_register gave for each vector */
    size_t vector_count;

    uint64_t done; /* from its start */
    kvf_status status;
};

struct batch {
    kvf_op op;
    struct extent *extents;
    size_t count;
    bool in_vram;               /* its CUDA context is then current */
    bool is_alone;              /* no other thread was at work, so this one may spin */
    struct object_work *object; /* NULL for files */
    uint64_t stall_ns;          /* 0: never */
    const atomic_bool *stop;    /* once set, the backend lets go of the memory and returns */
    uint64_t due_ns;            /* likewise once this has passed; may be NEVER */

    /* Set by the backend. */
    const char *how; /* lives as long as the backend */
    uint64_t operations;
    bool wants_tidying;
    const struct extent *first_failure;
    char error[ERROR_TEXT_BYTES];
};

struct kvf_storage_ops {
    uint32_t version;
    void (*describe)(void *backend, struct storage_traits *traits);

    /* Called one at a time. */
    kvf_status (*file_open)(void *backend, const struct file_name *name,
                            struct stored_file **file_out);
    void (*file_close)(void *backend, struct stored_file *file);

    /* A channel holds what one thread needs: a ring, a connection. One thread uses it at a time. */
    kvf_status (*channel_open)(void *backend, void **channel_out);
    void (*channel_close)(void *channel);

    /* An extent that it leaves neither done nor failed counts as stopped. */
    void (*run)(void *channel, struct batch *batch);

    /* Needed with most_parts. Follows the last part of a WRITE that has several. With `keep` the
     * object appears; without, or if that fails, the parts are discarded. */
    kvf_status (*seal)(void *channel, const struct batch *batch, bool keep);

    /* Follows a batch that wants it, once that batch's request need not wait for it. */
    void (*tidy)(void *channel);

    /* Any thread. Of the batch, only stall_ns, stop and due_ns are set. */
    kvf_status (*query)(void *backend, const struct batch *batch, const char *const *names,
                        size_t count, struct kvf_stored *answers);
};

static inline bool batch_is_stopped(const struct batch *batch)
{
    return atomic_load_explicit(batch->stop, memory_order_relaxed) ||
           (batch->due_ns != NEVER && clock_ns() >= batch->due_ns);
}

/* kvf_last_error() is the reason. KVF_ERR_DISCONNECTED and KVF_ERR_STALLED say that the store is
 * out of reach, and end the whole request. */
static inline void extent_fail(struct batch *batch, struct extent *extent, kvf_status status)
{
    extent->status = status;
    if (batch->first_failure)
        return;
    batch->first_failure = extent;
    snprintf(batch->error, sizeof batch->error, "%s", kvf_last_error());
}

#endif
