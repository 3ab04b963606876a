/* Reading and writing files from host memory: all of POSIX, and what GDS falls back on. */
#ifndef KVF_BACKENDS_FILE_FILE_H
#define KVF_BACKENDS_FILE_FILE_H

#include "base/error.h"
#include "base/iov.h"
#include "sys/clock.h"

#include <kvferry/storage.h>

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

enum file_engine {
    ENGINE_AUTO,
    ENGINE_URING,
    ENGINE_THREADS
};

/* POSIX's state for the backend, for a file and for a channel. GDS's states begin with these. */
struct files {
    enum file_engine engine;
    bool syncs, starts_inline;
    uint64_t mode; /* of those that it creates */
    unsigned threads, cpus, queue_depth;
    char threads_reason[120]; /* says why there is no io_uring, where that is so */
};

/* What tells a file from another that was opened under the same number. */
struct file_identity {
    uint64_t device, inode, born_ns;
};

struct file {
    int fd, flags;
    bool is_ours;
    bool lacks_nowait[2]; /* for reads, and for writes */
    struct file_identity identity;
    uint32_t memory_alignment; /* 1 without O_DIRECT, like kvf_file.write_alignment */
    struct syncs *syncs;       /* NULL without the option `sync` */
};

struct file_channel {
    struct io_uring *ring;
    unsigned long aio; /* a context, or 0 */
    bool lacks_ring, lacks_aio;
    char *bounce;
    struct kvf_extent *queued[KVF_MAX_FILE_VECTORS]; /* for the ring */
};

/* For a backend's table of options. */
#define FILE_OPTIONS                                                                               \
    {"engine", "auto", "auto|uring|threads",                                                       \
     "auto takes io_uring where it is allowed, except for what the page cache serves"},            \
        {"sync", "false", "boolean", "A WRITE is done only once it is on stable storage"}

static inline struct file *file_of(const struct kvf_file *stored)
{
    return stored->state;
}

/* A device can complete one short O_DIRECT operation sooner than a sleeping thread wakes. */
static inline bool batch_is_worth_polling(const struct kvf_batch *batch)
{
    return batch->is_alone && batch->count == 1 && batch->extents->length <= 64 * KIB &&
           (file_of(batch->extents->file)->flags & (O_DIRECT | O_DSYNC)) == O_DIRECT;
}

/* These errors may report a failed writeback, which Linux would not report to a retry. */
static inline bool error_is_final(kvf_op op, ssize_t result)
{
    return op == KVF_WRITE && (result == -EIO || result == -ENOSPC || result == -EDQUOT);
}

/* open.c. Zero threads means the default. */
kvf_status files_open(struct files *files, const kvf_options *options, unsigned threads,
                      unsigned queue_depth);
void files_describe(void *backend, struct kvf_storage_traits *traits);
kvf_status file_open(void *backend, struct kvf_file *stored);
void file_close(void *backend, const struct kvf_file *stored);
/* Fails the extents whose file descriptor is no longer the file that was registered. */
void files_check_batch(struct kvf_batch *batch);
kvf_status files_query(const struct kvf_batch *batch, const char *const *names, size_t count,
                       struct kvf_stored *answers);

/* transfer.c */
void file_channel_close(void *backend, void *state);
void files_run(struct kvf_batch *batch);
/* Checks, moves and syncs a batch. `try_all` may move any of it, and `move_next` is then repeated
 * for each extent until it is done or has failed. */
void files_move(struct kvf_batch *batch, void (*try_all)(struct kvf_batch *batch),
                void (*move_next)(struct kvf_batch *batch, struct kvf_extent *extent));
/* One system call for what is left. Returns bytes, or a negative errno. */
ssize_t extent_move(kvf_op op, const struct kvf_extent *extent, int flags);
/* Counts an operation, and advances or fails the extent by its result: bytes or a negative errno.
 */
void extent_account(struct kvf_batch *batch, struct kvf_extent *extent, ssize_t result);
/* Fails an extent whose system call gave `result`, which is zero or a negative errno. */
void extent_fail_with(struct kvf_batch *batch, struct kvf_extent *extent, ssize_t result);

/* nowait.c */
bool files_start(struct kvf_batch *batch);
bool files_reap(struct kvf_batch *batch, bool may_wait);

/* sync.c. All registrations of one file share a record of its syncs. */
kvf_status syncs_join(struct file *file);
void syncs_leave(struct file *file);
/* Makes a WRITE batch that began at `began_ns` durable, or fails it. */
void files_sync_batch(struct kvf_batch *batch, uint64_t began_ns);

/* bounce.c */
bool extent_is_aligned(const struct kvf_extent *extent);
/* Moves the next part of an extent that O_DIRECT would refuse, through an aligned buffer. */
void extent_bounce(struct kvf_batch *batch, struct kvf_extent *extent);

/* ring.c, or no_ring.c. */
kvf_status ring_open(unsigned depth, struct io_uring **ring_out);
void ring_close(struct io_uring *ring); /* ignores NULL */
/* Tries each of the channel's first `count` queued extents once, and sets its `done`. Returns false
 * if the channel's ring is of no more use. */
bool ring_run(struct kvf_batch *batch, size_t count);

#endif
