#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("gpu_transfer: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    /* exit() would run libraries' destructors under running threads. */
    _exit(EXIT_FAILURE);
}

void require(kvf_status status, const char *action)
{
    if (status != KVF_OK)
        fail("cannot %s: %s", action, kvf_last_error());
}

void require_cuda(cuda_result result, const char *action)
{
    const char *name;
    if (result != CUDA_OK)
        fail("cannot %s: %s", action,
             app.error_name(result, &name) == CUDA_OK ? name : "an unknown CUDA error");
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        fail("out of memory for %zu bytes", size);
    return memory;
}

void start_cuda(void)
{
    const char *complaint = application_load();
    if (complaint)
        fail("cannot load the CUDA driver: %s", complaint);
    int device;
    cuda_context context;
    require_cuda(app.init(0), "start CUDA");
    require_cuda(app.device_get(&device, 0), "find a GPU");
    require_cuda(app.primary_retain(&context, device), "make a context");
    require_cuda(app.context_set(context), "enter the context");
}

double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int compare(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

double median(double *seconds)
{
    qsort(seconds, TIMED_RUNS, sizeof *seconds, compare);
    return seconds[TIMED_RUNS / 2];
}
