/* Posts one row's requests from an initiator's threads, and times them. */
#include "bench/measure.h"

#include <stdlib.h>

#include "bench/pipeline.h"
#include "bench/progress.h"

/* The posting threads, and their barriers: after the warm-up, and when the timing starts. */
struct poster_group {
    const struct side *side;
    pthread_barrier_t barrier;
    struct poster *posters;
};

struct poster {
    pthread_t thread;
    struct poster_group *group;
    struct pipeline pipeline;
    struct timings timings;
    uint64_t start_ns;
    uint64_t end_ns;
};

static void *poster_main(void *argument)
{
    struct poster *poster = argument;
    const struct row *row = poster->group->side->row;
    pipeline_run(&poster->pipeline, row->warmup_posts);
    pthread_barrier_wait(&poster->group->barrier);
    pthread_barrier_wait(&poster->group->barrier);
    poster->pipeline.timings = poster->timings;
    poster->start_ns = now_ns();
    pipeline_run(&poster->pipeline, row->timed_posts);
    poster->end_ns = now_ns();
    return NULL;
}

static double fraction_done(const void *argument)
{
    const struct poster_group *group = argument;
    const struct side *side = group->side;
    uint64_t threads = side->flags->num_threads;
    uint64_t ended = 0;
    for (uint64_t i = 0; i < threads; i++)
        ended += atomic_load_explicit(&group->posters[i].pipeline.ended, memory_order_relaxed);
    return (double)ended / (double)(threads * (side->row->warmup_posts + side->row->timed_posts));
}

/* Returns the times of the timed phase. */
static struct measurement run_posters(struct poster_group *group)
{
    const struct side *side = group->side;
    size_t count = side->flags->num_threads;
    struct progress progress = {.row = side->row->number,
                                .row_count = sweep_row_count(side->flags),
                                .fraction_done = fraction_done,
                                .context = group};
    if (!side->group || side->group->rank == 0)
        progress_show(&progress);
    pthread_barrier_init(&group->barrier, NULL, (unsigned)count + 1);
    for (size_t i = 0; i < count; i++)
        group->posters[i].thread = start_thread(poster_main, &group->posters[i]);

    pthread_barrier_wait(&group->barrier);
    if (side->group)
        group_barrier(side->group, "warm up");
    uint64_t cpu_start_ns = cpu_time_ns();
    pthread_barrier_wait(&group->barrier);

    uint64_t start_ns = UINT64_MAX;
    uint64_t end_ns = 0;
    for (size_t i = 0; i < count; i++) {
        pthread_join(group->posters[i].thread, NULL);
        start_ns = smaller(start_ns, group->posters[i].start_ns);
        end_ns = larger(end_ns, group->posters[i].end_ns);
    }
    struct measurement measurement = {.cpu_ns = cpu_time_ns() - cpu_start_ns,
                                      .wall_us = (double)(end_ns - start_ns) / 1000};
    pthread_barrier_destroy(&group->barrier);
    progress_hide(&progress);
    return measurement;
}

struct measurement measure_row(const struct side *side)
{
    const struct row *row = side->row;
    size_t threads = side->flags->num_threads;
    size_t posts = row->timed_posts;
    size_t requests = pipeline_preparations(side->flags, posts);
    struct timings all = {
        .prepare_us = allocate(threads * requests, sizeof(uint64_t)),
        .post_us = allocate(threads * posts, sizeof(uint64_t)),
        .transfer_us = allocate(threads * posts, sizeof(uint64_t)),
    };
    struct poster *posters = allocate(threads, sizeof *posters);
    struct poster_group group = {.side = side, .posters = posters};
    for (size_t i = 0; i < threads; i++) {
        posters[i].group = &group;
        posters[i].pipeline.batch = batch_create(side, i);
        posters[i].timings = (struct timings){all.prepare_us + i * requests,
                                              all.post_us + i * posts, all.transfer_us + i * posts};
    }

    struct measurement measurement = run_posters(&group);
    measurement.bytes =
        (double)(threads * posts) * (double)(side->flow_count * row->batch_size * row->block_size);
    measurement.prepare = samples_summarise(all.prepare_us, threads * requests);
    measurement.post = samples_summarise(all.post_us, threads * posts);
    measurement.transfer = samples_summarise(all.transfer_us, threads * posts);
    measurement.route = posters[0].pipeline.route;
    measurement.wants_limit = side->flags->output != FORMAT_TABLE;

    for (size_t i = 0; i < threads; i++)
        batch_destroy(&posters[i].pipeline.batch);
    free(posters);
    free(all.prepare_us);
    free(all.post_us);
    free(all.transfer_us);
    return measurement;
}
