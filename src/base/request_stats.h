/* Where a request's time goes, and what its link did meanwhile. */
#ifndef KVF_BASE_REQUEST_STATS_H
#define KVF_BASE_REQUEST_STATS_H

#include "base/util.h"

#include <stdbool.h>

/* A shorter request has no bottleneck worth the name. */
#define MIN_DIAGNOSED_NS UINT64_C(1000000)

enum phase {
    PHASE_QUEUED,
    PHASE_CONNECTING,
    PHASE_WIRE,
    PHASE_PEER,
    PHASE_GPU,
    PHASES
};

struct link_counts {
    uint64_t sent, retransmitted; /* packets */
    uint64_t full_ns;             /* in which a queue stood in the network, and moved */
};

/* A connection's running totals, or the parts of them that fell in a request's time in flight. */
struct service_times {
    uint64_t peer_ns;  /* frames waited at the target, or were being copied there */
    uint64_t pause_ns; /* the part of that which came in steps too long for a copy */
    uint64_t wait_ns;  /* frames waited for this worker */
    uint64_t copy_ns;  /* this worker was copying */
};

struct link_figures {
    uint64_t rtt_ns, min_rtt_ns, window_bytes; /* of the side that sends the data; 0: unknown */
    struct link_counts counts;                 /* of both sides */
};

/* The phases cover the time from the post to `since_ns`. PHASE_WIRE is all the time in flight,
 * until stats_close() takes the service times out of it. */
struct request_stats {
    enum phase phase;
    unsigned gpu_batches; /* that are running */
    uint64_t since_ns, ns[PHASES];
    uint64_t bytes_done;
    uint64_t requests_ahead; /* on its connection, when it joined that */
    struct service_times service;
};

/* An RTT this far above twice its minimum is more than the hosts' own delays. */
static inline bool rtt_shows_queue(uint64_t rtt_ns, uint64_t min_rtt_ns)
{
    return rtt_ns / 2 > min_rtt_ns && rtt_ns - 2 * min_rtt_ns > 250000;
}

/* A worker's time may be older than the post. */
static inline void stats_enter(struct request_stats *stats, enum phase phase, uint64_t now_ns)
{
    if (now_ns > stats->since_ns) {
        stats->ns[stats->phase] += now_ns - stats->since_ns;
        stats->since_ns = now_ns;
    }
    stats->phase = phase;
}

/* Leaves phases that add up to the time until `end_ns`. While the link was full, for `full_ns`,
 * neither side's delays held anything up. */
static inline void stats_close(struct request_stats *stats, uint64_t end_ns, uint64_t full_ns)
{
    stats_enter(stats, stats->phase, end_ns);
    struct service_times *service = &stats->service;
    uint64_t rest_ns = stats->ns[PHASE_WIRE] - min_u64(full_ns, stats->ns[PHASE_WIRE]);
    service->copy_ns = min_u64(service->copy_ns, rest_ns);
    service->peer_ns = min_u64(service->peer_ns, rest_ns);
    service->pause_ns = min_u64(service->pause_ns, service->peer_ns);
    service->wait_ns = min_u64(service->wait_ns, rest_ns - service->peer_ns);
    stats->ns[PHASE_WIRE] -= service->peer_ns + service->wait_ns;
    stats->ns[PHASE_PEER] += service->peer_ns;
    stats->ns[PHASE_QUEUED] += service->wait_ns;
}

#endif
