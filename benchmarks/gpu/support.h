/* What every part of the GPU benchmark needs. Any failure ends the process with a message. */
#ifndef BENCHMARKS_GPU_SUPPORT_H
#define BENCHMARKS_GPU_SUPPORT_H

#include <kvferry/kvferry.h>

#include "application.h"

#define TIMED_RUNS 5

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require(kvf_status status, const char *action);
void require_cuda(cuda_result result, const char *action);
void *allocate(size_t size);

/* Makes the first GPU's context current. No process forked after this can use CUDA. */
void start_cuda(void);

double now_seconds(void);

/* Sorts the TIMED_RUNS durations. */
double median(double *seconds);

#endif
