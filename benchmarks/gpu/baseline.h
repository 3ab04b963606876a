/* What the driver alone achieves inside one process, in median seconds. */
#ifndef BENCHMARKS_GPU_BASELINE_H
#define BENCHMARKS_GPU_BASELINE_H

#include "pool.h"

struct baseline {
    double contiguous; /* one copy of everything */
    double each_block; /* an asynchronous copy for each shuffled block */
};

struct baseline baseline_measure(enum memory from, enum memory to, size_t blocks);

#endif
