/* The option `sync`. Linux reports a failed writeback once for each open file, to whichever thread
 * asks first and whosever pages they were. So a failure counts for every batch that was under way.
 */
#include "files/files.h"

#include <unistd.h>

/* Returns zero or an errno value, for what was written between the two moments. */
static int sync_file(struct file *file, uint64_t began_ns, uint64_t ended_ns)
{
    struct syncs *syncs = &file->syncs;
    pthread_mutex_lock(&syncs->lock);
    if (syncs->latest_ns <= ended_ns) { /* otherwise another thread's has covered it */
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

void files_sync_batch(const struct files *files, struct batch *batch, uint64_t began_ns)
{
    if (!files->syncs || batch->op != KVF_WRITE)
        return;
    uint64_t ended_ns = clock_ns();
    int error = 0;
    for (size_t i = 0; i < batch->count; i++) {
        struct extent *extent = &batch->extents[i];
        if (extent_starts_a_file(batch, i))
            error = sync_file(file_from(extent->file), began_ns, ended_ns);
        if (error && extent->done) {
            extent->done = 0;
            extent_fail(batch, extent,
                        KVF_FAIL(KVF_ERR_BACKEND, "cannot sync it: %s", errno_text(error)));
        }
    }
}
