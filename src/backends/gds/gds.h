/* GDS and GDS_MT: files to and from GPU memory through cuFile. The first submits cuFile's batches,
 * and the second makes one blocking call at a time on each of many threads. Host memory, and GPU
 * memory where cuFile cannot serve, take the same way as with POSIX. */
#ifndef KVF_BACKENDS_GDS_GDS_H
#define KVF_BACKENDS_GDS_GDS_H

#include "backends/gds/cufile.h"
#include "files/files.h"

#define WHY_BYTES 120

struct gds {
    const char *name;
    struct files files;
    struct cufile cufile;
    char why_staged[WHY_BYTES]; /* empty where cuFile is used */
    const char *how;
    unsigned batch_limit; /* 0 for GDS_MT */
    uint64_t longest_operation;
    bool warned_of_file, warned_of_memory;
};

struct gds_file {
    struct file file;
    void *handle; /* cuFile's; NULL where GPU memory is staged */
    int spare_fd; /* -1, or a duplicate for cuFile, which takes each number once */
    char why_staged[WHY_BYTES];
};

struct gds_channel {
    struct file_channel files;
    const struct gds *gds;
    void *batch;
    bool lacks_batch;
    struct gds_operation *operations; /* batch_limit of each of these */
    struct gds_event *events;
    struct submitted *submitted;
};

static inline struct gds_file *gds_file_from(struct stored_file *stored)
{
    return CONTAINER_OF(stored, struct gds_file, file.stored);
}

/* For a table of options. */
#define GDS_OPTIONS                                                                                \
    FILE_OPTIONS, {"cufile", "auto", "auto|always|never",                                          \
                   "auto stages without GPUDirect Storage; always takes cuFile even then"}

/* backend.c. With `batch_limit` at zero it is GDS_MT. */
kvf_status gds_open(const kvf_options *options, unsigned threads, unsigned batch_limit,
                    uint64_t longest_operation, void **backend_out);
/* Completes a table that has its name, summary, options and `open`. */
const struct kvf_backend_ops *gds_complete(struct kvf_backend_ops *ops);

/* transfer.c */
kvf_status gds_channel_open(void *backend, void **channel_out);
void gds_channel_close(void *state);
void gds_run(void *state, struct batch *batch);

#endif
