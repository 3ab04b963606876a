/* Memory that the CPU cannot address, and the devices that copy it. A kind of device is one
 * struct device_ops, listed in core/devices.c. Host memory needs none: see host/copy.h. */
#ifndef KVF_DEVICE_DEVICE_H
#define KVF_DEVICE_DEVICE_H

#include "base/list.h"
#include "base/util.h"

#include <kvferry/backend.h>

#include <pthread.h>
#include <stdatomic.h>

/* Names a device without opening it. For CUDA the handle is a CUcontext. */
struct device_context {
    const struct device_ops *ops; /* NULL: none */
    void *handle;
};

static inline bool context_equal(struct device_context a, struct device_context b)
{
    return a.ops == b.ops && a.handle == b.handle;
}

/* One stream each, shared by all workers, so staged writes land in the order they were checked. */
enum device_queue {
    QUEUE_STAGE_IN,
    QUEUE_STAGE_OUT,
    QUEUE_COPY,
    QUEUES
};

/* What an agent keeps for each context that its memory belongs to, until the agent closes. */
struct device {
    struct device *next;
    struct device_context context;
    uint16_t domain; /* its memory domain: from 1, within the agent */

    /* Set by ops->open(). */
    void *streams[QUEUES];
    unsigned sm_count;
    bool needs_rdma_flush;
    char pci_bus_id[32];

    /* NULL, or buffers that a NIC reaches: in device memory, and pinned. See memory/pool.h. */
    _Atomic(struct buffer_pool *) pools[2];
    bool has_tried_pool[2];

    unsigned max_blocks; /* of a copy kernel's grid */

    pthread_mutex_t lock; /* guards the batches */
    struct list spare_batches;
    unsigned batch_count;
};

void device_set_pci_bus_id(struct device *device, int domain, int bus, int slot);

/* An agent's devices. Any thread may use them. */
struct device_set {
    const struct device_ops *const *kinds; /* ends with NULL */
    pthread_mutex_t lock;                  /* held to add a device */
    _Atomic(struct device *) first;
    uint64_t max_sms; /* for a copy kernel; 0: the default */
    atomic_bool warned_of_early_copies;
};

#define DEVICE_SET(list) ((struct device_set){.kinds = (list), .lock = PTHREAD_MUTEX_INITIALIZER})

/* Frees the devices. All their batches must have been released. */
void device_set_close(struct device_set *set);

/* Returns whether every copy launched so far ends before the deadline. */
bool device_set_drain(struct device_set *set, uint64_t deadline_ns);
/* Makes what NICs have written visible to kernels, on devices that need a flush for that. */
kvf_status device_set_flush_rdma(struct device_set *set);

/* Finds the context's device, or opens it. */
kvf_status device_get(struct device_set *set, struct device_context context,
                      struct device **device_out);
/* Finds the owner of memory that is being registered, and loads drivers to ask them.
 * KVF_ERR_NOT_FOUND: no kind knows the memory. */
kvf_status device_identify(struct device_set *set, struct kvf_desc desc,
                           struct device **device_out);

/* Returns whether the range is device memory. If it is host memory that a context has pinned as a
 * whole, sets *pinned_by. Loads no driver, and so leaves the process free to fork(). */
bool device_locate(const struct device_set *set, struct kvf_desc desc,
                   struct device_context *pinned_by);

/* Returns whether the device's kernel sees pinned host memory at the host's address. */
bool device_sees(const struct device *device, uint64_t address);
kvf_status device_alloc_pinned(const struct device *device, size_t bytes, void **memory_out);
/* May wait for all work on the device, the application's too. */
void device_free_pinned(const struct device *device, void *memory);

/* Fails unless the device's kernel then sees the memory at the host's address. */
kvf_status device_pin(const struct device *device, void *memory, size_t bytes);
void device_unpin(const struct device *device, void *memory); /* may wait likewise */
kvf_status device_alloc(const struct device *device, size_t bytes, uint64_t *address_out);
void device_free(const struct device *device, uint64_t address); /* may wait likewise */

/* Makes the context current on the calling thread, for a backend that calls the device's driver.
 * Entering no context does nothing, and neither does leaving after a failure. */
struct device_scope {
    const struct device_ops *ops;
    unsigned saved; /* the kind's */
};
kvf_status context_enter(struct device_context context, struct device_scope *scope);
void device_leave(struct device_scope *scope);

/* `device` may be NULL. */
static inline kvf_status device_enter(const struct device *device, struct device_scope *scope)
{
    return context_enter(device ? device->context : (struct device_context){0}, scope);
}

static inline struct device_scope *scope_begin(struct device_context context,
                                               struct device_scope *scope, kvf_status *status_out)
{
    kvf_status status = context_enter(context, scope);
    if (status_out)
        *status_out = status;
    return status ? NULL : scope;
}

/* Runs the next statement inside the context, or skips it if the context cannot be entered. First
 * sets *status_out, unless that is NULL. The statement must not return or break. */
#define IN_CONTEXT(context, status_out)                                                            \
    for (struct device_scope scope, *inside = scope_begin(context, &scope, status_out); inside;    \
         device_leave(inside), inside = NULL)

/* Batches of copies */

/* Beyond this each connection still gets one, so that it advances whatever the others hold. */
#define MAX_DEVICE_BATCHES 64
#define MAX_ENGINE_COPIES 256
#define BATCH_AREA_BYTES (4 * KVF_FRAME_BYTES(KVF_MAX_PAYLOAD))
#define MAX_BATCH_FRAMES 32
/* The blocks that fit a batch with an area, if they have at most MAX_PACKED_BYTES in all. */
#define MAX_PACKED_BLOCKS 8208
#define MAX_PACKED_BYTES (2 * MIB)

/* Of any length and alignment. The two ranges do not overlap. */
struct copy {
    uint64_t to, from, length;
};

/* A frame in a batch's area. */
struct batch_frame {
    char *data;
    uint32_t length; /* 0 while a transport is filling it, or if it turned out to be no GPU's */
    void *owner;
};

/* Copies that a device runs together, with pinned memory for their table and for frames. */
struct copy_batch {
    /* The taker's. All start as zeros. */
    struct list node;
    void *owner, *taker;
    void (*on_done)(struct copy_batch *batch);
    size_t start_index; /* with start_offset, where it begins in the owner's plan */
    uint64_t start_offset;
    uint64_t bytes, due_ns, launched_ns;
    bool ended;
    unsigned frame_count, frames_sent, frames_lent;
    size_t area_used;

    struct batch_frame frames[MAX_BATCH_FRAMES];
    char *area; /* BATCH_AREA_BYTES; usable only if taken `with_area` */

    struct device *device;
    enum device_queue queue;
    void *event;

    /* Short copies, cut into pieces for a kernel. */
    struct copy *pieces;
    unsigned piece_count, piece_capacity;
    uint64_t max_piece_bytes, min_engine_bytes;
    unsigned blocks, lanes; /* for the launch; see kernel/kernel.h */

    /* The rest, for the copy engines. */
    unsigned copy_count;
    uint64_t to[MAX_ENGINE_COPIES], from[MAX_ENGINE_COPIES];
    size_t lengths[MAX_ENGINE_COPIES];
};

/* KVF_IN_PROGRESS when all are in use, unless this is the taker's first. */
kvf_status copy_batch_take(struct device *device, enum device_queue queue, bool with_area,
                           bool is_first, struct copy_batch **batch_out);
void copy_batch_release(struct copy_batch *batch);

/* The longest copy that is sure to fit. */
static inline uint64_t copy_batch_room(const struct copy_batch *batch)
{
    if (batch->copy_count == MAX_ENGINE_COPIES)
        return 0;
    return (batch->piece_capacity - batch->piece_count) * batch->max_piece_bytes;
}

/* A kernel reaches only its own context's memory. The copy engines reach all of their kind's. */
static inline void copy_batch_add(struct copy_batch *batch, struct copy copy, bool kernel_can_reach)
{
    if (!kernel_can_reach || copy.length >= batch->min_engine_bytes) {
        batch->to[batch->copy_count] = copy.to;
        batch->from[batch->copy_count] = copy.from;
        batch->lengths[batch->copy_count++] = copy.length;
        return;
    }
    for (uint64_t at = 0; at < copy.length; at += batch->max_piece_bytes)
        batch->pieces[batch->piece_count++] = (struct copy){
            copy.to + at, copy.from + at, min_u64(copy.length - at, batch->max_piece_bytes)};
}

/* After an error from either call, the device no longer touches the batch's memory. */
kvf_status copy_batch_launch(struct copy_batch *batch);
kvf_status copy_batch_test(const struct copy_batch *batch); /* or KVF_IN_PROGRESS */

/* Mapping one allocation into another process */

enum ipc_kind {
    IPC_NONE,
    IPC_OPAQUE,  /* the driver's own handle, as for cuMemAlloc() */
    IPC_FD,      /* virtual memory */
    IPC_FABRIC,  /* virtual memory, for any host of an NVLink cluster */
    IPC_ADDRESS, /* within one process, where CUDA refuses its own handles */
    IPC_MEMFD,   /* host memory */
};

/* Where the process that will import a handle is, nearest first. */
enum ipc_scope {
    IPC_SAME_PROCESS,
    IPC_SAME_SOCKET, /* descriptors can be passed to it */
    IPC_SAME_HOST,
    IPC_OTHER_HOST,
};

struct ipc_handle {
    enum ipc_kind kind;
    uint64_t start, length; /* of the allocation, at its owner */
    struct {
        char device_kind[8];
        char bytes[64];
    } opaque; /* sent as it is, with every kind of handle */
    int fd;   /* -1 unless the kind is IPC_FD or IPC_MEMFD; the holder closes it */
};

struct ipc_mapping {
    struct device *device; /* NULL for host memory */
    enum ipc_kind kind;
    uint64_t start, length; /* in this process */
    bool kernel_can_reach;
    uint64_t unpopulated; /* the bytes at its end that would fault on each small page */
};

/* Whether the allocation at that address has a handle for other hosts. */
bool ipc_crosses_hosts(const struct device *device, uint64_t address);
kvf_status ipc_export(const struct device *device, uint64_t address, enum ipc_scope importer,
                      struct ipc_handle *handle);
kvf_status ipc_import(struct device *device, const struct ipc_handle *handle,
                      struct ipc_mapping *mapping);
/* No copy may be using the mapping. */
void ipc_unmap(const struct ipc_mapping *mapping);

/* The same for host memory; see sys/allocation.h. */
struct allocation;
kvf_status ipc_export_host(const struct allocation *allocation, struct ipc_handle *handle);
kvf_status ipc_import_host(const struct ipc_handle *handle, struct ipc_mapping *mapping);
void ipc_unmap_host(const struct ipc_mapping *mapping);
/* Whether an importer can use it at once, with nothing unpopulated. */
bool ipc_is_quick_to_import(const struct allocation *allocation);
/* Populates a part that takes some 60 us. */
void ipc_populate(struct ipc_mapping *mapping);

/* Points in the application's streams that a request waits for. They are polled, so that the
 * application's work never holds up a stream of ours. All zero: nothing to wait for. */
struct dependency {
    struct device_context context;
    void *event;
    void *stream;
    struct dependency *next; /* for another stream; from malloc */
};

/* Adds the event, or else the stream. An event must be the only one added. Where neither names a
 * context, the `preferred` device's is used, or if that is NULL the thread's current one. After a
 * failure, clear the dependency. */
kvf_status dependency_add(struct dependency *first, const struct device_set *set, void *stream,
                          void *event, const struct device *preferred);
/* For a kind's mark(). Creates an event behind the stream, unless that is being captured. */
kvf_status dependency_mark_stream(const struct device_ops *ops, void *stream, bool is_capturing,
                                  void **event_out);
/* KVF_IN_PROGRESS while the work goes on. */
kvf_status dependency_test(const struct dependency *dependency);
void dependency_clear(struct dependency *dependency);

static inline bool dependency_is_set(const struct dependency *dependency)
{
    return dependency->event;
}

/* A kind of device */

struct device_ops {
    char name[8];        /* terminated, and the same at every peer */
    size_t device_bytes; /* of the kind's struct, which begins with a struct device */

    /* As device_identify(), by way of device_get(). */
    kvf_status (*identify)(struct device_set *set, struct kvf_desc desc,
                           struct device **device_out);
    /* Optional, for state in each context. close() follows a failed open() too. */
    kvf_status (*open)(struct device *device);
    void (*close)(struct device *device);
    /* Optional, to copy pinned memory directly. As device_locate() and device_sees(). */
    bool (*locate)(struct kvf_desc desc, struct device_context *pinned_by);
    bool (*sees)(void *context, uint64_t address);
    /* Optional, with mark(), for requests that wait for a stream or an event. Replaces the
     * preferred context, which may be NULL, with the one that the stream belongs to. */
    kvf_status (*stream_context)(void *stream, void **context);

    /* Optional, as a pair. The calls below are made between them, except that closing a device
     * frees its memory and events even if its context can no longer be entered. */
    kvf_status (*enter)(void *context, struct device_scope *scope);
    void (*leave)(struct device_scope *scope);

    kvf_status (*alloc)(size_t bytes, void **memory_out); /* pinned host memory */
    void (*free)(void *memory);
    /* Queues the batch's pieces and its other copies. */
    kvf_status (*copy)(struct copy_batch *batch, void *stream);
    kvf_status (*event_create)(void **event_out);
    void (*event_destroy)(void *event);
    kvf_status (*record)(void *event, void *stream);
    /* KVF_IN_PROGRESS until the recorded work ends. An error says that it cannot `what`. */
    kvf_status (*query)(void *event, const char *what);
    /* Called after an error. Returns once nothing on the stream touches memory. */
    void (*synchronize)(void *stream);

    /* Creates an event behind the application's event, or else behind its stream. May create none
     * if that work has ended. The caller destroys the event, even after a failure. */
    kvf_status (*mark)(void *stream, void *their_event, void **event_out);

    /* Optional, as a group, for the cuda_ipc route. import() is given a mapping at the owner's
     * address, and corrects it. */
    kvf_status (*export)(uint64_t address, enum ipc_scope importer, struct ipc_handle *handle);
    kvf_status (*import)(const struct ipc_handle *handle, struct ipc_mapping *mapping);
    void (*unmap)(const struct ipc_mapping *mapping);

    /* Optional, as a pair, for staging on one host with no CPU copy. Pins host memory that is
     * mapped already, for all of the kind's devices. */
    kvf_status (*pin)(void *memory, size_t bytes);
    void (*unpin)(void *memory);

    /* Optional, as a pair, for packing in device memory. */
    kvf_status (*alloc_device)(size_t bytes, uint64_t *address_out);
    void (*free_device)(uint64_t address);

    /* Optional: cuda_ipc between hosts, RDMA by dma-buf, and a flush of a NIC's writes. */
    bool (*crosses_hosts)(uint64_t address);
    kvf_status (*dmabuf)(uint64_t address, uint64_t length, int *fd_out,
                         uint64_t *offset_out); /* of whole pages */
    kvf_status (*flush_rdma)(void);             /* where open() set needs_rdma_flush */
};

#endif
