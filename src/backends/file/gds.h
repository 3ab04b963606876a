/* GDS and GDS_MT: files to and from GPU memory through cuFile. The first submits cuFile's batches,
 * and the second makes one blocking call at a time on each of many threads. Host memory, and GPU
 * memory where cuFile cannot serve, go as with POSIX. */
#ifndef KVF_BACKENDS_FILE_GDS_H
#define KVF_BACKENDS_FILE_GDS_H

#include "backends/file/cufile.h"
#include "backends/file/file.h"

#define GDS_NAME (GDS_MT ? "GDS_MT" : "GDS")
#define WHY_BYTES 120
#define MAX_BATCH_LIMIT 1024

struct gds {
    struct files files;
    struct cufile cufile;
    char why_staged[WHY_BYTES]; /* empty where cuFile is used */
    const char *route_reason;
    unsigned batch_limit; /* 0 for GDS_MT */
    uint64_t max_operation_bytes;
    bool warned_of_file, warned_of_memory;
};

struct gds_file {
    struct file file;
    void *handle; /* cuFile's; NULL where GPU memory is staged */
    int spare_fd; /* -1, or a duplicate for cuFile, which takes each number once */
    char why_staged[WHY_BYTES];
};

struct submitted {
    struct kvf_extent *extent;
    uint64_t start; /* within the extent */
    ssize_t result;
};

struct gds_channel {
    struct file_channel files;
    const struct gds *gds;
    void *batch; /* cuFile's */
    bool lacks_batch;
    struct gds_operation operations[MAX_BATCH_LIMIT];
    struct gds_event events[MAX_BATCH_LIMIT];
    struct submitted submitted[MAX_BATCH_LIMIT];
};

static inline struct gds_file *gds_file_of(const struct kvf_file *stored)
{
    return stored->state;
}

/* gds_transfer.c */
void gds_channel_close(void *backend, void *state);
void gds_run(struct kvf_batch *batch);

#endif
