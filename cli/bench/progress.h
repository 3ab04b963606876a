/* A bar on stderr while a row runs, if that is a terminal. */
#ifndef CLI_BENCH_PROGRESS_H
#define CLI_BENCH_PROGRESS_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct progress {
    uint64_t row;
    uint64_t row_count;
    double (*fraction_done)(const void *context); /* called from another thread */
    const void *context;

    bool is_shown;
    int stop_fd;
    pthread_t thread;
};

void progress_show(struct progress *progress);

/* Leaves the line empty. */
void progress_hide(struct progress *progress);

#endif
