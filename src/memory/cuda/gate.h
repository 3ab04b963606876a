/* A point in the application's GPU work, for a request to wait for. The wait is by polling, so that
 * none of our streams is ever held up by the application's. */
#ifndef KVF_MEMORY_CUDA_GATE_H
#define KVF_MEMORY_CUDA_GATE_H

#include "memory/cuda/driver.h"

struct gate {
    cuda_context context;
    cuda_event event; /* NULL once it is open */
};

/* `preferred` may be NULL. Where the handle names no context, it serves before the current one. */
kvf_status gate_behind_stream(struct gate *gate, cuda_stream stream, cuda_context preferred);
kvf_status gate_behind_event(struct gate *gate, cuda_event event, cuda_context preferred);

/* KVF_IN_PROGRESS while the work goes on. */
kvf_status gate_test(const struct gate *gate);
void gate_remove(struct gate *gate);

#endif
