/* Names a request's bottleneck: its longest phase, and within that what the figures point to. */
#include "telemetry/report.h"

#include "sys/clock.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A worker that moves fewer bytes in each ns of its time was kept from its work. */
#define MIN_COPY_RATE 0.25
#define LOSSY_PERCENT 1
#define HEAVY_LOSS_PERCENT 3
#define ENOUGH_PACKETS 32 /* to say anything of a link */
#define MIN_QUEUE_BYTES (32 * KIB)
#define UNSAMPLED_NS (100 * MILLISECOND)
#define SLOW_START_RTTS 8

const char *const phase_names[PHASES] = {"queued", "connecting", "on the wire", "at the peer",
                                         "on the GPU"};

struct quantity {
    char text[24];
};

static struct quantity scaled(double value, const char *const units[4])
{
    struct quantity quantity;
    size_t unit = 0;
    for (; unit < 3 && value >= 999.5; unit++)
        value /= 1000;
    snprintf(quantity.text, sizeof quantity.text, "%.*f %s", unit && value < 9.95, value,
             units[unit]);
    return quantity;
}

static struct quantity time_of(uint64_t ns)
{
    return scaled((double)ns, (const char *const[]){"ns", "us", "ms", "s"});
}

static struct quantity size_of(double bytes)
{
    return scaled(bytes, (const char *const[]){"B", "kB", "MB", "GB"});
}

/* In bytes for each ns. */
static double rate_over(const struct report *report, uint64_t ns)
{
    return (double)report->stats.bytes_done / (double)max_u64(ns, 1);
}

static struct quantity speed_over(const struct report *report, uint64_t ns)
{
    return size_of(rate_over(report, ns) * SECOND);
}

static uint64_t in_flight_ns(const struct report *report)
{
    const struct request_stats *stats = &report->stats;
    return stats->ns[PHASE_WIRE] + stats->service.peer_ns + stats->service.wait_ns;
}

/* The pieces of "<cause>: <time> of <total> <where>, <figures>." */
struct finding {
    const char *kind, *cause, *where;
    uint64_t ns;
    char figures[176];
};

static void name(struct finding *finding, const char *kind, const char *cause)
{
    finding->kind = kind;
    finding->cause = cause;
}

static void describe_link(const struct report *report, struct finding *finding)
{
    const struct link_figures *link = &report->link;
    struct quantity speed = speed_over(report, in_flight_ns(report));
    if (!link->rtt_ns) {
        snprintf(finding->figures, sizeof finding->figures,
                 ", at %s/s; %.24s tells no RTT, retransmissions or window, nor how long frames "
                 "waited for the peer",
                 speed.text, report->backend);
        return;
    }
    snprintf(finding->figures, sizeof finding->figures,
             ", at %s/s, with an RTT of %s (least %s), %" PRIu64 " of %" PRIu64
             " packets retransmitted and a window of %s",
             speed.text, time_of(link->rtt_ns).text, time_of(link->min_rtt_ns).text,
             link->counts.retransmitted, link->counts.sent,
             link->window_bytes ? size_of((double)link->window_bytes).text : "unknown size");
}

static bool loses(const struct report *report, unsigned percent)
{
    const struct link_counts *packets = &report->link.counts;
    return packets->retransmitted &&
           100 * (double)packets->retransmitted >= percent * (double)packets->sent;
}

static bool loses_heavily(const struct report *report)
{
    return loses(report, HEAVY_LOSS_PERCENT) && report->link.counts.retransmitted >= ENOUGH_PACKETS;
}

static bool link_was_full(const struct report *report)
{
    return report->link.counts.full_ns > report->stats.ns[PHASE_WIRE] / 2;
}

static void examine_network(const struct report *report, struct finding *finding)
{
    const struct link_figures *link = &report->link;
    const double rtt = (double)link->rtt_ns;
    const double in_flight_bytes = rate_over(report, in_flight_ns(report)) * rtt;
    /* Delayed ACKs and earlier requests raise the RTT too, so it alone counts only where the link
     * was hardly sampled, and this request's own bytes can have made such a queue. */
    const bool has_queue = in_flight_bytes >= MIN_QUEUE_BYTES &&
                           link->rtt_ns <= report->elapsed_ns &&
                           (link->counts.full_ns || finding->ns < UNSAMPLED_NS) &&
                           rtt_shows_queue(link->rtt_ns, link->min_rtt_ns);
    const bool is_lossy = loses(report, LOSSY_PERCENT);
    describe_link(report, finding);
    /* A full link drops packets too. */
    if (link_was_full(report) || (has_queue && !is_lossy))
        name(finding, "rate", "The link's rate is the limit");
    else if (is_lossy)
        name(finding, "loss", "Packets are being lost");
    else if ((double)finding->ns <= SLOW_START_RTTS * (double)link->min_rtt_ns)
        name(finding, "latency", "The round trips are the limit");
    else if (link->window_bytes && rtt < 1.5 * (double)link->min_rtt_ns &&
             in_flight_bytes >= 0.75 * (double)link->window_bytes)
        name(finding, "window", "The window is too small for the RTT");
    else
        name(finding, "network", "The network takes the time");
}

static void find_copying(const struct report *report, struct finding *finding, const char *where,
                         uint64_t ns)
{
    name(finding, "copy", "Copying is the limit");
    finding->where = where;
    finding->ns = ns;
    snprintf(finding->figures, sizeof finding->figures, ", at %s/s", speed_over(report, ns).text);
}

static void examine_wire(const struct report *report, struct finding *finding)
{
    const struct service_times *service = &report->stats.service;
    bool is_network = report->route == KVF_ROUTE_RELAY || report->route == KVF_ROUTE_DIRECT;
    /* Sides that share a CPU take turns, and the kernel's part of their work is not seen here. */
    bool is_busy = 3 * (service->copy_ns + service->peer_ns) >= in_flight_ns(report) &&
                   rate_over(report, in_flight_ns(report)) >= MIN_COPY_RATE;
    if (is_network && (!is_busy || loses_heavily(report) || link_was_full(report)))
        examine_network(report, finding);
    else
        find_copying(report, finding, "went into moving the bytes", in_flight_ns(report));
}

static void find_slow_peer(const struct report *report, struct finding *finding)
{
    name(finding, "peer", "The peer is slow to serve, being busy, short of CPU or stopped");
    finding->where = phase_names[PHASE_PEER];
    finding->ns = report->stats.ns[PHASE_PEER];
    snprintf(finding->figures, sizeof finding->figures, ", against %s on the wire",
             time_of(report->stats.ns[PHASE_WIRE]).text);
}

static void examine_peer(const struct report *report, struct finding *finding)
{
    if (report->is_storage) {
        name(finding, "storage", "The storage is the limit");
        finding->where = "in its driver";
        snprintf(finding->figures, sizeof finding->figures, ", at %s/s",
                 speed_over(report, finding->ns).text);
    } else if (rate_over(report, finding->ns) >= MIN_COPY_RATE) {
        find_copying(report, finding, "in the peer's worker", finding->ns);
    } else {
        find_slow_peer(report, finding);
    }
}

static void examine_queue(const struct report *report, struct finding *finding)
{
    const struct request_stats *stats = &report->stats;
    name(finding, "queue", "It waits for its turn");
    if (report->is_storage)
        snprintf(finding->figures, sizeof finding->figures, ", until a thread was free");
    else if (stats->requests_ahead && 2 * stats->service.wait_ns < finding->ns)
        snprintf(finding->figures, sizeof finding->figures,
                 ", behind %" PRIu64 " earlier request%s to the peer", stats->requests_ahead,
                 stats->requests_ahead == 1 ? "" : "s");
    else if (2 * stats->service.wait_ns >= finding->ns &&
             rate_over(report, finding->ns) >= MIN_COPY_RATE)
        find_copying(report, finding, "behind this side's worker", finding->ns);
    else
        snprintf(finding->figures, sizeof finding->figures,
                 ", while this side's worker had other work or no CPU");
}

static bool is_kind(const struct finding *finding, const char *kind)
{
    return strcmp(finding->kind, kind) == 0;
}

/* Each recovery takes both workers' time, so loss lengthens the other phases too. It yields only to
 * a fault that has left next to nothing on the wire. */
static void weigh_loss(const struct report *report, struct finding *finding)
{
    if (is_kind(finding, "none") || is_kind(finding, "copy") ||
        report->stats.ns[PHASE_WIRE] >= report->elapsed_ns / 5) {
        finding->where = "in flight";
        finding->ns = in_flight_ns(report);
        examine_network(report, finding);
        return;
    }
    size_t used = strlen(finding->figures);
    snprintf(finding->figures + used, sizeof finding->figures - used,
             "; also, %" PRIu64 " of %" PRIu64 " packets were retransmitted",
             report->link.counts.retransmitted, report->link.counts.sent);
}

static struct finding examine(const struct report *report)
{
    enum phase longest = PHASE_QUEUED;
    for (enum phase phase = PHASE_QUEUED; phase < PHASES; phase++)
        longest = report->stats.ns[phase] > report->stats.ns[longest] ? phase : longest;
    struct finding finding = {.where = phase_names[longest], .ns = report->stats.ns[longest]};
    if (report->elapsed_ns < MIN_DIAGNOSED_NS || 2 * finding.ns < report->elapsed_ns)
        name(&finding, "none", "Nothing stands out");
    else if (longest == PHASE_QUEUED)
        examine_queue(report, &finding);
    else if (longest == PHASE_CONNECTING)
        name(&finding, "connecting", "The connection was not ready");
    else if (longest == PHASE_WIRE)
        examine_wire(report, &finding);
    else if (longest == PHASE_PEER)
        examine_peer(report, &finding);
    else
        name(&finding, "gpu", "The GPU is the limit, by its copies or the work that comes first");
    /* A large request keeps a copy's speed although its target runs for a tenth of the time. */
    if (is_kind(&finding, "copy") && report->stats.service.pause_ns >= report->elapsed_ns / 3)
        find_slow_peer(report, &finding);
    if (loses_heavily(report) && (longest != PHASE_WIRE || is_kind(&finding, "none")))
        weigh_loss(report, &finding);
    return finding;
}

const char *report_bottleneck(const struct report *report, char sentence[BOTTLENECK_BYTES])
{
    struct finding finding = examine(report);
    snprintf(sentence, BOTTLENECK_BYTES, "%s: %s of %s %s%s.", finding.cause,
             time_of(finding.ns).text, time_of(report->elapsed_ns).text, finding.where,
             finding.figures);
    return finding.kind;
}
