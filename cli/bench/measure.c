#include "bench/measure.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "bench/batch.h"
#include "fail.h"

/* Where samples go: all of a row's, or one thread's share of them. */
struct timings {
    uint64_t *prepare_us;
    uint64_t *post_us;
    uint64_t *transfer_us;
};

struct poster {
    pthread_t thread;
    pthread_barrier_t *all_warm;
    struct batch batch;
    struct timings timings;
    uint64_t start_ns;
    uint64_t end_ns;
    kvf_route route;
};

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Returns the time since *mark_us, and moves the mark to now. */
static uint64_t lap_us(uint64_t *mark_us)
{
    uint64_t before_us = *mark_us;
    *mark_us = now_ns() / 1000;
    return *mark_us - before_us;
}

static void finish(kvf_xfer *xfer, kvf_status posted)
{
    kvf_status status = posted;
    while (status == KVF_IN_PROGRESS)
        status = kvf_xfer_test(xfer);
    require(status, "transfer");
}

static void warm_up(const struct batch *batch)
{
    if (batch->row->warmup_posts == 0)
        return;
    kvf_xfer *xfer = batch_request(batch, batch->side->flags->op);
    for (uint64_t i = 0; i < batch->row->warmup_posts; i++)
        finish(xfer, kvf_xfer_post(xfer));
    require(kvf_xfer_destroy(xfer), "release a request");
}

static kvf_route route_of(kvf_xfer *xfer)
{
    struct kvf_xfer_info info = {.size = sizeof info};
    require(kvf_xfer_describe(xfer, &info), "describe a request");
    return info.route;
}

static uint64_t requests_per_thread(const struct side *side, const struct row *row)
{
    return side->flags->recreate_xfer ? row->timed_posts : 1;
}

static void time_posts(struct poster *poster)
{
    const struct batch *batch = &poster->batch;
    uint64_t requests = requests_per_thread(batch->side, batch->row);
    uint64_t posts_per_request = batch->row->timed_posts / requests;
    struct timings next = poster->timings;

    poster->start_ns = now_ns();
    for (uint64_t request = 0; request < requests; request++) {
        uint64_t mark_us = now_ns() / 1000;
        kvf_xfer *xfer = batch_request(batch, batch->side->flags->op);
        *next.prepare_us++ = lap_us(&mark_us);
        for (uint64_t post = 0; post < posts_per_request; post++) {
            kvf_status posted = kvf_xfer_post(xfer);
            *next.post_us++ = lap_us(&mark_us);
            finish(xfer, posted);
            *next.transfer_us++ = lap_us(&mark_us);
        }
        if (request == requests - 1)
            poster->route = route_of(xfer);
        require(kvf_xfer_destroy(xfer), "release a request");
    }
    poster->end_ns = now_ns();
}

static void *poster_main(void *argument)
{
    struct poster *poster = argument;
    warm_up(&poster->batch);
    pthread_barrier_wait(poster->all_warm);
    time_posts(poster);
    return NULL;
}

/* Returns the wall time of the timed phase. */
static double run_posters(struct poster *posters, size_t count)
{
    pthread_barrier_t all_warm;
    int error = pthread_barrier_init(&all_warm, NULL, (unsigned)count);
    for (size_t i = 0; i < count && error == 0; i++) {
        posters[i].all_warm = &all_warm;
        error = pthread_create(&posters[i].thread, NULL, poster_main, &posters[i]);
    }
    if (error != 0)
        fail("cannot start %zu threads: %s", count, strerror(error));

    uint64_t start_ns = UINT64_MAX;
    uint64_t end_ns = 0;
    for (size_t i = 0; i < count; i++) {
        pthread_join(posters[i].thread, NULL);
        if (posters[i].start_ns < start_ns)
            start_ns = posters[i].start_ns;
        if (posters[i].end_ns > end_ns)
            end_ns = posters[i].end_ns;
    }
    pthread_barrier_destroy(&all_warm);
    return (double)(end_ns - start_ns) / 1000;
}

struct measurement measure_row(const struct side *side, const struct row *row,
                               uint64_t target_address)
{
    size_t threads = side->flags->num_threads;
    size_t requests = requests_per_thread(side, row);
    size_t posts = row->timed_posts;
    struct timings all = {
        .prepare_us = allocate(threads * requests, sizeof(uint64_t)),
        .post_us = allocate(threads * posts, sizeof(uint64_t)),
        .transfer_us = allocate(threads * posts, sizeof(uint64_t)),
    };
    struct poster *posters = allocate(threads, sizeof *posters);
    for (size_t i = 0; i < threads; i++) {
        posters[i].batch = batch_create(side, row, target_address, i);
        posters[i].timings = (struct timings){all.prepare_us + i * requests,
                                              all.post_us + i * posts, all.transfer_us + i * posts};
    }

    struct measurement measurement = {.wall_us = run_posters(posters, threads)};
    measurement.prepare = samples_summarise(all.prepare_us, threads * requests);
    measurement.post = samples_summarise(all.post_us, threads * posts);
    measurement.transfer = samples_summarise(all.transfer_us, threads * posts);
    measurement.route = posters[0].route;

    for (size_t i = 0; i < threads; i++)
        batch_destroy(&posters[i].batch);
    free(posters);
    free(all.prepare_us);
    free(all.post_us);
    free(all.transfer_us);
    return measurement;
}
