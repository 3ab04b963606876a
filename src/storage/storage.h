/* The storage engine: runs an agent's requests to files and objects on threads of its own. */
#ifndef KVF_STORAGE_STORAGE_H
#define KVF_STORAGE_STORAGE_H

#include "base/list.h"
#include "memory/cuda/gate.h"
#include "memory/plan.h"
#include "memory/region.h"
#include "storage/driver.h"

struct storage;

struct storage_config {
    const struct kvf_storage_ops *ops;
    void *backend;
    const char *backend_name;
    unsigned backend_index;
    struct region_map *regions;
    uint64_t stall_ns;
    bool threaded;
};

struct object {
    struct object_work work;
    size_t first, end; /* in the errand's order */
    unsigned batches_out;
    bool all_claimed;
    kvf_status status;
};

/* A request, as the engine sees it. Segment N of its plan is descriptor N, even if it is empty. */
struct errand {
    struct storage *storage;
    kvf_op op;
    const struct plan *plan;
    size_t *order; /* of the segments that are not empty, by file and offset */
    size_t order_count;
    struct object *objects; /* NULL for files */
    size_t object_count;
    unsigned width;
    uint64_t batch_bytes;
    uint64_t allowed_ns; /* for each post; 0: no deadline */

    /* Set by the owner. */
    uint64_t last_stamp[SIDES];
    struct gate *gate;
    void *owner;
    void (*finish)(struct errand *errand); /* the engine's last use of it */

    /* The result. */
    kvf_status status;
    int8_t *outcomes; /* a status for each descriptor */
    size_t failures;
    uint64_t operations, direct_bytes;
    char reason[sizeof(((struct kvf_xfer_info *)0)->route_reason)];
    char error[ERROR_TEXT_BYTES];

    /* Under the engine's lock. */
    struct list node, waiting_node, timed_node;
    uint64_t due_ns;
    struct cursor next; /* its index counts in `order` */
    size_t next_object;
    struct object *unsealed; /* stopped between two parts, so that no thread was left to seal it */
    unsigned batches_out;
    atomic_bool stop;
    kvf_status stop_cause;
};

static inline bool is_storage_type(kvf_mem_type type)
{
    return type == KVF_MEM_BLOCK || type == KVF_MEM_OBJECT || type == KVF_MEM_FILE;
}

/* engine.c */
kvf_status storage_open(const struct storage_config *config, struct storage **storage_out);
/* Ends all errands, and waits for them. Later ones fail. Both ignore NULL. */
void storage_stop(struct storage *storage);
void storage_free(struct storage *storage);

void errand_start(struct errand *errand);
/* If it is running, it ends as soon as the backend has let go. */
void errand_cancel(struct errand *errand);

/* For an engine without threads: one batch, and a descriptor that is readable while work waits. */
bool storage_help(struct storage *storage);
int storage_fd(const struct storage *storage);

kvf_status storage_query(struct storage *storage, const char *const *names, size_t count,
                         struct kvf_stored *answers);

/* deadline.c. Zero removes it. The errand must not be running. */
kvf_status errand_set_deadline(struct errand *errand, uint64_t allowed_ns);

/* errand.c. The plan must outlive the errand. */
kvf_status errand_create(struct storage *storage, kvf_op op, const struct plan *plan,
                         struct errand **errand_out);
void errand_free(struct errand *errand);
/* Looks at the errand's files, and refuses what they cannot take. It must not be running. */
kvf_status errand_survey(struct errand *errand);

/* name.c. `name` may be NULL. `spare` holds the key of an object that has none. */
kvf_status file_name_parse(kvf_mem_type type, uint64_t id, const char *name, char spare[24],
                           struct file_name *parsed_out);
/* The same for the same file. The caller frees it; NULL when out of memory. */
char *file_name_label(const struct file_name *name);

#endif
