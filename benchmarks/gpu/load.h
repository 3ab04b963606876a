/* Work that stands for inference: a series of bf16 matrix multiplies on a stream of its own. */
#ifndef BENCHMARKS_GPU_LOAD_H
#define BENCHMARKS_GPU_LOAD_H

#include <stdbool.h>

/* `cublas` is the library's file. The fake driver cannot run it, and fills memory instead. */
void load_open(const char *cublas);
void load_close(void);

/* Queues the series and returns. */
void load_start(void);
bool load_is_running(void);

/* Waits for the series, and returns the seconds that it took by the GPU's clock. */
double load_finish(void);

#endif
