/* The option `sync`. Linux reports a failed writeback once for each open file, to whichever thread
 * asks first and whosever pages they were. So a failure counts for every batch that was under way,
 * through any registration: nothing tells whether two descriptors are one open file. */
#include "backends/file/file.h"

#include <search.h>
#include <stdlib.h>
#include <unistd.h>

struct syncs {
    struct file_identity identity; /* first, since it is the tree's key */
    size_t users;                  /* under tree_lock */

    pthread_mutex_t lock;
    uint64_t latest_ns; /* when the latest sync began */
    int latest_fd;
    uint64_t failed_ns; /* when the latest failed sync ended */
    int error;
};

/* The records are shared by all agents, since they may be given the same descriptor. */
static pthread_mutex_t tree_lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;

/* The parent's threads may have held these locks, or been changing the tree. */
static void start_anew_in_child(void)
{
    tree = NULL;
    pthread_mutex_init(&tree_lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_anew_in_child);
}

static int compare_identities(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct file_identity));
}

kvf_status syncs_join(struct file *file)
{
    struct syncs *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return FAIL_NO_MEMORY("a file");
    *fresh = (struct syncs){.identity = file->identity, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_mutex_lock(&tree_lock);
    struct syncs **found = (struct syncs **)tsearch(fresh, &tree, compare_identities);
    if (found) {
        file->syncs = *found;
        file->syncs->users++;
    }
    pthread_mutex_unlock(&tree_lock);
    if (file->syncs != fresh)
        free(fresh);
    return found ? KVF_OK : FAIL_NO_MEMORY("a file");
}

void syncs_leave(struct file *file)
{
    pthread_mutex_lock(&tree_lock);
    if (!--file->syncs->users) {
        tdelete(file->syncs, &tree, compare_identities);
        free(file->syncs);
    }
    pthread_mutex_unlock(&tree_lock);
}

/* Returns zero or an errno value, for what was written between the two moments. */
static int sync_file(struct file *file, uint64_t began_ns, uint64_t ended_ns)
{
    struct syncs *syncs = file->syncs;
    pthread_mutex_lock(&syncs->lock);
    /* Another thread's sync may have covered it, but not one that another open file answered. */
    if (syncs->latest_ns <= ended_ns || syncs->latest_fd != file->fd) {
        syncs->latest_fd = file->fd;
        syncs->latest_ns = clock_ns();
        if (fdatasync(file->fd)) {
            syncs->error = errno;
            syncs->failed_ns = clock_ns();
        }
    }
    int error = syncs->failed_ns >= began_ns ? syncs->error : 0;
    pthread_mutex_unlock(&syncs->lock);
    return error;
}

void files_sync_batch(struct kvf_batch *batch, uint64_t began_ns)
{
    uint64_t ended_ns = clock_ns();
    const struct kvf_file *synced = NULL;
    int error = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct kvf_extent *extent = &batch->extents[i];
        if (!extent->done) /* its descriptor may be closed, which must fail no other's WRITE */
            continue;
        if (extent->file != synced)
            error = sync_file(file_of(extent->file), began_ns, ended_ns);
        synced = extent->file;
        if (error) {
            extent->done = 0;
            kvf_extent_fail(batch, extent,
                            KVF_FAIL(KVF_ERR_BACKEND, "cannot sync it: %s", errno_text(error)));
        }
    }
}
