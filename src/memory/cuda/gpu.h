/* What an agent keeps for each CUDA context that its memory belongs to. */
#ifndef KVF_MEMORY_CUDA_GPU_H
#define KVF_MEMORY_CUDA_GPU_H

#include "base/list.h"
#include "memory/cuda/driver.h"

#include <pthread.h>
#include <stdatomic.h>

/* One stream each, for all workers, so that staged writes land in the order they were checked. */
enum gpu_queue {
    QUEUE_STAGE_IN,
    QUEUE_STAGE_OUT,
    QUEUE_COPY,
    QUEUES
};

struct gpu {
    struct gpu *next;
    cuda_context context;
    int device;
    unsigned number; /* from 1, within the agent */
    unsigned most_sms;
    bool retained, needs_rdma_flush;
    cuda_module module;
    cuda_function kernel;
    cuda_stream streams[QUEUES];

    pthread_mutex_t lock; /* of the rest */
    struct list spare_batches;
    unsigned batch_count;
};

struct gpus {
    pthread_mutex_t lock; /* held to add one */
    _Atomic(struct gpu *) first;
    uint64_t wanted_sms; /* 0: half of each GPU's */
    atomic_bool warned_of_early_copies;
};

void gpus_init(struct gpus *gpus);
/* Their batches must all have been given back. */
void gpus_close(struct gpus *gpus);

/* With a NULL context, the primary one of that device. */
kvf_status gpus_get(struct gpus *gpus, cuda_context context, int ordinal, struct gpu **gpu_out);

/* Whether all that has been launched so far ends before the deadline. */
bool gpus_drain(struct gpus *gpus, uint64_t deadline_ns);

/* Makes what network cards have written visible to kernels, on GPUs that need to be told. */
kvf_status gpus_flush_rdma(struct gpus *gpus);

#endif
