#include "bench/pipeline.h"

#include <stdlib.h>

/* One of the iterations that are in flight together. */
struct stage {
    kvf_xfer **xfers; /* one for each peer */
    uint64_t turn;
    uint64_t peers_done;
    uint64_t posted_us;
    bool has_requests;
    bool is_running;
};

struct run {
    struct pipeline *pipeline;
    const struct flags *flags;
    uint64_t peers;
    uint64_t clock_us; /* the clock's latest reading */
};

static void take_sample(struct run *run, uint64_t **samples, uint64_t since_us)
{
    run->clock_us = now_ns() / 1000;
    if (*samples)
        *(*samples)++ = run->clock_us - since_us;
}

static void launch(struct run *run, struct stage *stage, uint64_t number)
{
    struct pipeline *pipeline = run->pipeline;
    if (!stage->has_requests) {
        uint64_t start_us = now_ns() / 1000;
        stage->turn = run->flags->scattered ? pipeline->issued : number;
        for (uint64_t peer = 0; peer < run->peers; peer++)
            stage->xfers[peer] = batch_request(&pipeline->batch, peer, stage->turn, run->flags->op);
        stage->has_requests = true;
        take_sample(run, &pipeline->timings.prepare_us, start_us);
    }
    for (uint64_t peer = 0; peer < run->peers; peer++) {
        kvf_status status = kvf_xfer_post(stage->xfers[peer]);
        if (status != KVF_IN_PROGRESS)
            require(status, "transfer");
    }
    take_sample(run, &pipeline->timings.post_us, run->clock_us);
    stage->posted_us = run->clock_us;
    stage->peers_done = 0;
    stage->is_running = true;
    pipeline->issued++;
}

static bool has_ended(const struct run *run, struct stage *stage)
{
    for (; stage->peers_done < run->peers; stage->peers_done++) {
        kvf_xfer *xfer = stage->xfers[stage->peers_done];
        kvf_status status = run->flags->blocking ? kvf_xfer_wait(xfer, -1) : kvf_xfer_test(xfer);
        if (status == KVF_IN_PROGRESS)
            return false;
        require(status, "transfer");
    }
    return true;
}

static kvf_route route_of(kvf_xfer *xfer)
{
    struct kvf_xfer_info info = {.size = sizeof info};
    require(kvf_xfer_describe(xfer, &info), "describe a request");
    return info.route;
}

static void release(const struct run *run, struct stage *stage)
{
    for (uint64_t peer = 0; peer < run->peers; peer++)
        batch_release(&run->pipeline->batch, peer, stage->turn, stage->xfers[peer]);
    stage->has_requests = false;
}

void pipeline_run(struct pipeline *pipeline, uint64_t iterations)
{
    if (iterations == 0)
        return;
    const struct flags *flags = pipeline->batch.side->flags;
    struct run run = {pipeline, flags, peer_count(flags, INITIATOR), 0};
    uint64_t depth = smaller(flags->pipeline_depth, iterations);
    uint64_t goal = pipeline->issued + iterations;
    uint64_t ended = pipeline->issued;
    struct stage *stages = allocate(depth, sizeof *stages);
    kvf_xfer **xfers = allocate(depth * run.peers, sizeof(kvf_xfer *));
    for (uint64_t i = 0; i < depth; i++) {
        stages[i].xfers = xfers + i * run.peers;
        launch(&run, &stages[i], i);
    }

    for (uint64_t i = 0; ended < goal; i = i + 1 < depth ? i + 1 : 0) {
        struct stage *stage = &stages[i];
        if (!stage->is_running || !has_ended(&run, stage))
            continue;
        take_sample(&run, &pipeline->timings.transfer_us, stage->posted_us);
        stage->is_running = false;
        atomic_store_explicit(&pipeline->ended, ++ended, memory_order_relaxed);
        if (ended == goal)
            pipeline->route = route_of(stage->xfers[0]);
        if (flags->recreate_xfer || pipeline->issued == goal)
            release(&run, stage);
        if (pipeline->issued < goal)
            launch(&run, stage, i);
    }
    free(stages);
    free(xfers);
}
