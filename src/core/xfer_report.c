/* What a request tells of itself, while it runs and afterwards. */
#include "base/sized.h"
#include "core/xfer.h"
#include "sys/clock.h"
#include "telemetry/timeline.h"

/* A worker that takes longer to end a request has lost its CPU meanwhile. */
#define MAX_LAST_ROUND_NS (100 * MICROSECOND)

static void read_part(struct request *request, bool is_live, struct report *report)
{
    struct worker *worker = is_live && request->endpoint ? request->endpoint->worker : NULL;
    if (is_live && request->io) {
        io_request_read_stats(request, &report->stats);
        return;
    }
    if (worker)
        worker_lock(worker);
    report->stats = request->stats;
    report->route = request->route;
    if (request->link.rtt_ns)
        report->link = request->link;
    if (worker && request->is_running) {
        if (request->conn)
            request_read_link(request, worker->now_ns, &report->stats, &report->link);
        stats_enter(&report->stats, report->stats.phase, worker->now_ns);
    }
    if (worker)
        worker_unlock(worker);
}

/* The phases are those of the stripe that ends last, since the others run beside it. */
static void read_stripes(kvf_xfer *xfer, bool is_live, struct report *report)
{
    const struct report blank = *report;
    uint64_t bytes_done = 0;
    for (unsigned i = 0; stripe_at(xfer, i); i++) {
        struct report part = blank;
        read_part(stripe_at(xfer, i), is_live, &part);
        bytes_done += part.stats.bytes_done;
        if (part.stats.since_ns > report->stats.since_ns)
            *report = part;
    }
    report->stats.bytes_done = bytes_done;
}

/* Its late ACKs then look like a queue in the network. */
static bool receiver_was_busy(const struct report *report, uint64_t end_ns)
{
    struct request_stats stats = report->stats;
    stats_enter(&stats, stats.phase, end_ns);
    uint64_t busy_ns = report->op == KVF_WRITE ? stats.service.peer_ns
                                               : stats.service.copy_ns + stats.service.wait_ns;
    return busy_ns > stats.ns[PHASE_WIRE] / 8 * 7 ||
           stats.service.pause_ns > stats.ns[PHASE_WIRE] / 2;
}

/* With KVF_IN_PROGRESS, the request's lock must be held, and no worker's. */
static struct report make_report(kvf_xfer *xfer, kvf_status status, uint64_t ended_after_ns)
{
    struct request *request = &xfer->request;
    bool is_live = status == KVF_IN_PROGRESS;
    struct report report = {.op = request->op,
                            .status = status,
                            .is_storage = request->io,
                            .backend = xfer->backend->type->ops.name,
                            .bytes = request->plan.bytes,
                            .start_ns = request->start_ns};
    if (stripe_at(xfer, 0))
        read_stripes(xfer, is_live, &report);
    else
        read_part(request, is_live, &report);
    if (!is_live)
        report.route = request->route;
    report.elapsed_ns = is_live ? clock_ns() - request->start_ns : ended_after_ns;
    uint64_t end_ns = request->start_ns + report.elapsed_ns;
    if (!is_live && !request->io && end_ns > report.stats.since_ns + MAX_LAST_ROUND_NS)
        report.stats.phase = PHASE_QUEUED;
    if (receiver_was_busy(&report, end_ns))
        report.link.counts.full_ns = 0;
    stats_close(&report.stats, end_ns, report.link.counts.full_ns);
    /* What a fence or a new path has made it send again was counted twice. */
    report.stats.bytes_done =
        status ? min_u64(report.stats.bytes_done, report.bytes) : report.bytes;
    return report;
}

void xfer_add_to_timeline(kvf_xfer *xfer)
{
    struct report report =
        make_report(xfer, xfer->request.status, xfer->end_ns - xfer->request.start_ns);
    timeline_add(xfer->agent->timeline, xfer->peer->shared.name, &report);
}

static void describe_progress(const struct report *report, struct kvf_xfer_info *info)
{
    info->bytes_done = report->stats.bytes_done;
    info->elapsed_ns = report->elapsed_ns;
    info->queued_ns = report->stats.ns[PHASE_QUEUED];
    info->connecting_ns = report->stats.ns[PHASE_CONNECTING];
    info->wire_ns = report->stats.ns[PHASE_WIRE];
    info->peer_ns = report->stats.ns[PHASE_PEER];
    info->gpu_ns = report->stats.ns[PHASE_GPU];
    info->rtt_ns = report->link.rtt_ns;
    info->window_bytes = report->link.window_bytes;
    info->sent_packets = report->link.counts.sent;
    info->retransmitted_packets = report->link.counts.retransmitted;
    info->bottleneck_kind = report_bottleneck(report, info->bottleneck);
}

static void describe_result(kvf_xfer *xfer, struct kvf_xfer_info *info)
{
    const struct request *request = &xfer->request;
    info->start_ns = request->start_ns;
    info->post_ns = xfer->post_ns;
    info->transfer_ns = transfer_ns(xfer);
    info->operations = request->operations;
    info->direct_bytes = request->direct_bytes;
    info->route = request->route;
    info->fenced =
        !xfer->left_upload && fence_has_passed(&xfer->peer->shared, request->cancel_epoch);
    memcpy(info->route_reason, request->reason, strlen(request->reason));
}

kvf_status kvf_xfer_describe(kvf_xfer *xfer, struct kvf_xfer_info *info)
{
    kvf_status status = xfer ? agent_check_ours(xfer->agent) : FAIL_NULL(xfer);
    if (status)
        return status;
    const struct request *request = &xfer->request;
    struct kvf_xfer_info ours = {
        .worker =
            request->endpoint ? (uint32_t)(request->endpoint->worker - xfer->backend->workers) : 0,
        .backend = xfer->backend->type->ops.name,
        .bytes = request->plan.bytes,
        .descriptors = xfer->descriptors,
        .bottleneck_kind = "none",
    };
    pthread_mutex_lock(&xfer->lock);
    status = xfer_status(xfer);
    if (request->start_ns && status != KVF_IN_PROGRESS)
        describe_result(xfer, &ours);
    if (request->start_ns && info && info->size > offsetof(struct kvf_xfer_info, bytes_done)) {
        struct report report = make_report(xfer, status, ours.transfer_ns);
        describe_progress(&report, &ours);
    }
    pthread_mutex_unlock(&xfer->lock);
    return sized_write(info, &ours, sizeof ours);
}
