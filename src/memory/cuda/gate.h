/* Points in the application's GPU work, for a request to wait for. The wait is by polling, so that
 * none of our streams is ever held up by the application's. */
#ifndef KVF_MEMORY_CUDA_GATE_H
#define KVF_MEMORY_CUDA_GATE_H

#include "memory/cuda/driver.h"
#include "memory/region.h"

struct gate {
    cuda_context context;
    cuda_event event; /* NULL once it is open */
    cuda_stream stream;
    struct gate *next; /* for another stream; from malloc */
};

/* `preferred` may be NULL. Where the handle names no context, it serves before the current one.
 * Each stream's memory is looked up in `regions`, under their lock. */
kvf_status gate_behind_streams(struct gate *gate, const struct kvf_stream *streams, size_t count,
                               struct region_map *regions, cuda_context preferred);
kvf_status gate_behind_event(struct gate *gate, cuda_event event, cuda_context preferred);

/* KVF_IN_PROGRESS while the work goes on. */
kvf_status gate_test(const struct gate *gate);
void gate_remove(struct gate *gate);

#endif
