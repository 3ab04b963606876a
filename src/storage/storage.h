/* The storage engine: runs an agent's requests to files and objects on threads of its own. */
#ifndef KVF_STORAGE_STORAGE_H
#define KVF_STORAGE_STORAGE_H

#include "worker/request.h"

#include <kvferry/storage.h>

struct storage;

struct storage_config {
    const struct kvf_storage_ops *ops;
    void *backend;
    const char *backend_name;
    unsigned backend_index;
    uint64_t stall_ns;
    bool threaded;
};

struct object {
    struct kvf_object work; /* the driver's view */
    size_t first, end;      /* in the request's order */
    unsigned in_flight;
    bool has_failed;
};

/* What the engine adds to a request. Segment N of the plan is descriptor N, even if it is empty.
 * The request's cursor counts in `order`, and the engine's lock stands for a worker's. */
struct io_request {
    struct request *request;
    struct storage *storage;
    size_t *order; /* of the segments that are not empty, by file and offset */
    size_t order_count;
    struct object *objects; /* NULL for files */
    size_t object_count;
    unsigned max_threads;
    uint64_t batch_bytes;

    /* Of the latest post. */
    int8_t *outcomes; /* a status for each descriptor */
    size_t failures;
    uint64_t unpaid_bytes; /* of the latest batch, which the scheduler has yet to be charged */
    size_t next_object;
    struct object *uncommitted; /* stopped between two parts, with no thread left on it */
    struct timer dependency_poll;
    atomic_bool stop;
    kvf_status stop_cause;
};

static inline bool is_storage_type(kvf_mem_type type)
{
    return type == KVF_MEM_BLOCK || type == KVF_MEM_OBJECT || type == KVF_MEM_FILE;
}

/* engine.c */
kvf_status storage_open(const struct storage_config *config, struct storage **storage_out);
/* Ends all requests, and waits for them. Later ones fail. This and storage_free() ignore NULL. */
void storage_stop(struct storage *storage);
void storage_free(struct storage *storage);

/* Follows request_begin(). */
void io_request_start(struct request *request);
/* If the request is running, it ends as soon as the driver has let go. No post may race with it. */
void io_request_cancel(struct request *request);

/* Any thread, while the request may be running. Time in the driver counts as at the peer. */
void io_request_read_stats(struct request *request, struct request_stats *stats_out);

/* Returns whether the request was started in its post, and is left to its owner to reap. */
bool io_request_poll(struct request *request);
/* Its owner stops polling. */
void io_request_hand_over(struct request *request);

/* For an engine without threads. storage_help() runs one batch, and returns whether there was one.
 * The descriptor is readable while requests run. */
bool storage_help(struct storage *storage);
int storage_fd(const struct storage *storage);

kvf_status storage_query(struct storage *storage, const char *const *names, size_t count,
                         struct kvf_stored *answers);

/* io_request.c. Sets and classifies request->io, which the caller frees even after a failure. */
kvf_status io_request_create(struct storage *storage, struct request *request);
void io_request_free(struct io_request *io);
/* Looks at the request's files, and refuses what they cannot take. It must not be running. */
kvf_status io_request_classify(struct io_request *io);

/* file.c. `name` may be NULL. `spare` holds the key of an object that has none. */
kvf_status file_name_parse(kvf_mem_type type, uint64_t id, const char *name, char spare[24],
                           struct kvf_file *parsed_out);
/* Has the driver open a copy of `parsed`. */
kvf_status storage_file_open(struct storage *storage, const struct kvf_file *parsed,
                             struct kvf_file **file_out);
void storage_file_close(struct storage *storage, struct kvf_file *file);

/* Names a file in messages. */
struct label {
    char text[201];
};
struct label file_label(const struct kvf_file *file);

#endif
