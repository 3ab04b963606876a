/* Reading and writing files from host memory: all of POSIX, and what GDS falls back on. */
#ifndef KVF_FILES_FILES_H
#define KVF_FILES_FILES_H

#include "base/util.h"
#include "storage/driver.h"

#include <fcntl.h>
#include <sys/stat.h>

enum file_engine {
    ENGINE_AUTO,
    ENGINE_URING,
    ENGINE_THREADS
};

struct files {
    enum file_engine engine;
    bool syncs;
    mode_t mode; /* of those that it creates */
    unsigned threads, cpus, queue_depth;
    char threads_how[120]; /* says why there is no io_uring, where that is so */
};

/* What tells a file from another that was opened under the same number. */
struct file_identity {
    uint64_t device, inode, born_ns;
};

struct file {
    struct stored_file stored;
    int fd, flags;
    bool is_ours;
    struct file_identity identity;
    uint32_t memory_alignment; /* 1 without O_DIRECT, like stored.write_alignment */
    struct syncs *syncs;       /* NULL without the option `sync` */
};

struct file_channel {
    const struct files *files;
    struct ring *ring;
    bool lacks_ring;
    char *bounce;
    size_t *queued; /* the extents that wait for the ring */
    size_t queued_capacity;
};

/* For a backend's table of options. */
#define FILE_OPTIONS                                                                               \
    {"engine", "auto", "auto|uring|threads",                                                       \
     "auto takes io_uring where it is allowed, except for what the page cache serves"},            \
        {"sync", "false", "boolean", "A WRITE is done only once it is on stable storage"}

static inline struct file *file_from(struct stored_file *stored)
{
    return CONTAINER_OF(stored, struct file, stored);
}

static inline bool extent_is_open(const struct extent *extent)
{
    return !extent->status && extent->done < extent->length;
}

/* The index of the vector that holds byte *position of the extent, which becomes one within it. */
static inline size_t extent_seek(const struct extent *extent, uint64_t *position)
{
    size_t index = 0;
    while (*position >= extent->vectors[index].iov_len)
        *position -= extent->vectors[index++].iov_len;
    return index;
}

/* A device can end such a batch sooner than a sleeping thread wakes. */
static inline bool batch_is_brief(const struct batch *batch)
{
    return batch->is_alone && batch->count == 1 && batch->extents->length <= 64 * KIB &&
           (file_from(batch->extents->file)->flags & (O_DIRECT | O_DSYNC)) == O_DIRECT;
}

/* open.c. With `threads` at zero it chooses. */
kvf_status files_open(struct files *files, const kvf_options *options, unsigned threads,
                      unsigned queue_depth);
void files_describe(const struct files *files, struct storage_traits *traits);
kvf_status file_open(const struct files *files, const struct file_name *name, struct file *file);
void file_close(struct file *file);
/* Whether the application's descriptor still is the file that was registered. */
kvf_status file_check(const struct file *file);
kvf_status files_query(void *backend, const struct batch *batch, const char *const *names,
                       size_t count, struct kvf_stored *answers);

/* transfer.c */
void file_channel_close(struct file_channel *channel);
void files_run(struct file_channel *channel, struct batch *batch);
/* For a backend that moves the bytes itself: what comes before. */
void files_check_batch(struct batch *batch);
/* Fails an extent whose system call gave `result`, which is zero or a negative errno. */
void extent_fail_with(struct batch *batch, struct extent *extent, ssize_t result);

/* sync.c. All registrations of one file share a record of its syncs. */
kvf_status syncs_join(struct file *file);
void syncs_leave(struct file *file);
/* What follows a batch whose writes began at `began_ns`. */
void files_sync_batch(const struct files *files, struct batch *batch, uint64_t began_ns);

/* bounce.c */
bool extent_is_aligned(const struct extent *extent);
/* Moves an extent that O_DIRECT would refuse through an aligned buffer. */
void extent_bounce(struct file_channel *channel, struct batch *batch, struct extent *extent);

/* ring.c, or no_ring.c. */
kvf_status ring_open(unsigned depth, struct ring **ring_out);
void ring_close(struct ring *ring);
/* Tries each extent once, and adds to its `done`. Returns false if the ring is of no more use. */
bool ring_run(struct ring *ring, struct batch *batch, const size_t *extents, size_t count);

#endif
