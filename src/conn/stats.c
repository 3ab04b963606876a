/* What a connection knows of why it is slow: the target's service time, which comes in its replies,
 * and both sides' figures of the transport. */
#include "conn/internal.h"

/* Asking a transport takes system calls, so those who ask at about one time share an answer. */
#define MAX_FIGURE_AGE_NS (2 * MILLISECOND)
/* A target reports its link again after so many packets, or a retransmission. */
#define REPORT_EVERY_PACKETS 32
/* Fewer may only be waiting for a delayed ACK. */
#define MIN_QUEUE_PACKETS 4
/* A link that two ticks have found full was so between them, even if one more did not. */
#define MAX_FULL_GAP_NS (5 * TICK_NS / 2)
#define MAX_TIMEOUT_NS (2 * SECOND) /* of a retransmission, beyond which the peer may be gone */
/* How far a transport's idea of a frame's wait may be off: Linux counts it in jiffies. */
#define WAIT_ERROR_NS (12 * MILLISECOND)
/* A target that has a CPU copies what lies between two of its replies in less time. */
#define MIN_PAUSE_NS (10 * MILLISECOND)

static void count_at_peer(struct service_times *service, uint64_t ns)
{
    service->peer_ns += ns;
    service->pause_ns += ns >= MIN_PAUSE_NS ? ns : 0;
}

/* Returns false where the transport does not tell. */
static bool sample(struct conn *conn, uint64_t now_ns, struct kvf_channel_stats *stats)
{
    *stats = (struct kvf_channel_stats){.size = sizeof *stats};
    conn->sampled_ns = now_ns;
    if (!conn_is_established(conn) || !conn->channel || !conn->port->transport.channel_stats)
        return false;
    conn->port->transport.channel_stats(conn->channel, stats);
    conn->figures = (struct link_figures){
        stats->rtt_ns,
        stats->min_rtt_ns,
        stats->window_bytes,
        {stats->sent_packets, stats->retransmitted_packets, conn->figures.counts.full_ns}};
    return true;
}

void kvf_link_count_wait(kvf_link *link, uint64_t since_ns)
{
    if (since_ns + MIN_COUNTED_NS <= link->conn.worker->now_ns)
        link->conn.service.wait_ns += conn_claim_time(&link->conn, since_ns);
}

/* A READ's data leaves before its packets are lost, so these figures cannot travel with it. */
static void send_figures(struct conn *conn)
{
    const struct link_figures *figures = &conn->figures;
    char body[3 * sizeof(uint64_t)];
    store_u64(body, figures->rtt_ns);
    store_u64(body + sizeof(uint64_t), figures->min_rtt_ns);
    store_u64(body + 2 * sizeof(uint64_t), figures->counts.full_ns);
    struct header header = {.kind = MESSAGE_STATS,
                            .count = target_service_us(conn),
                            .tag = figures->counts.sent,
                            .epoch = figures->counts.retransmitted,
                            .value = figures->window_bytes};
    if (conn_had_handshake(conn) && conn_send_message(conn, &header, body, sizeof body))
        conn->in.reported = figures->counts;
    else
        conn_request_tick(conn);
}

void stats_take_figures(struct conn *conn, const struct header *header, struct reader *body)
{
    struct link_figures *theirs = &conn->out.link.theirs;
    theirs->counts.sent = header->tag;
    theirs->counts.retransmitted = header->epoch;
    theirs->window_bytes = header->value;
    theirs->rtt_ns = read_u64(body);
    theirs->min_rtt_ns = read_u64(body);
    theirs->counts.full_ns = read_u64(body);
    if (body->failed)
        conn_malformed(conn, "the figures of the link are cut short");
    else
        conn_take_service(conn, header); /* it may overtake the reply that ends a silence */
}

static bool has_unreported_losses(const struct conn *conn)
{
    return conn->figures.counts.retransmitted != conn->in.reported.retransmitted;
}

static bool has_unreported_packets(const struct conn *conn)
{
    return conn->figures.counts.sent - conn->in.reported.sent >= REPORT_EVERY_PACKETS;
}

void target_report_trouble(struct conn *conn)
{
    uint64_t now_ns = conn->worker->now_ns;
    struct kvf_channel_stats stats;
    if (now_ns < conn->sampled_ns + MAX_FIGURE_AGE_NS || !sample(conn, now_ns, &stats))
        return;
    if (has_unreported_losses(conn) ||
        (has_unreported_packets(conn) && rtt_shows_queue(stats.rtt_ns, stats.min_rtt_ns)))
        send_figures(conn);
}

static bool was_probed(const struct conn *conn)
{
    return conn->stall.waits[WAIT_FRAME].waited_ns >= OVERDUE_NS;
}

static uint64_t growth(uint64_t before, uint64_t after)
{
    return after - min_u64(before, after);
}

/* A target may pause again within a reply, so silences add up until the reply is whole. */
static void end_silence(struct link_state *link, uint64_t end_ns, uint64_t probe_age_ns)
{
    uint64_t ns = link->held_since_ns ? growth(link->held_since_ns, end_ns) : 0;
    if (!link->silent_ns)
        link->probe_age_ns = probe_age_ns;
    if (link->silent_ns || ns >= OVERDUE_NS)
        link->silent_ns += ns;
    link->held_since_ns = 0;
}

/* Also notices when the peer's host has all that it can take, and yet nothing comes back. */
static bool sample_outbound(struct conn *conn, uint64_t now_ns, struct kvf_channel_stats *stats)
{
    struct link_state *link = &conn->out.link;
    bool is_overdue = link->held_since_ns && was_probed(conn);
    uint64_t retransmitted = conn->figures.counts.retransmitted;
    bool is_known = sample(conn, now_ns, stats);
    uint64_t active_ns = max_u64(conn->received_ns, conn->out.window.busy_since_ns);
    if (is_known)
        active_ns = max_u64(active_ns, now_ns - min_u64(stats->receive_idle_ns, now_ns));
    /* A host whose process is stopped acknowledges a probe so late that it is sent again. */
    if (conn->figures.counts.retransmitted != retransmitted && !is_overdue)
        active_ns = now_ns;
    if (active_ns > link->held_since_ns + WAIT_ERROR_NS)
        end_silence(link, active_ns,
                    is_known ? growth(now_ns - active_ns, stats->send_idle_ns) : NEVER);
    if (!was_probed(conn))
        link->silent_ns = 0;
    bool is_delivered = is_known ? !stats->unacknowledged_packets : conn_passes_fds(conn);
    if (!link->held_since_ns && conn->out.window.used && is_delivered &&
        now_ns > active_ns + WAIT_ERROR_NS)
        link->held_since_ns = active_ns;
    return is_known;
}

/* The initiator could not tell that silence from a frozen target's. */
static bool awaits_timeout(const struct conn *conn, const struct kvf_channel_stats *stats)
{
    return stats->unacknowledged_packets &&
           stats->send_idle_ns > 2 * stats->rtt_ns + WAIT_ERROR_NS &&
           conn->worker->now_ns < conn->received_ns + MAX_TIMEOUT_NS;
}

void stats_tick(struct conn *conn)
{
    struct kvf_channel_stats stats;
    uint64_t now_ns = conn->worker->now_ns;
    if (!(conn->inbound ? sample : sample_outbound)(conn, now_ns, &stats))
        return;
    bool is_full = stats.moving_packets >= MIN_QUEUE_PACKETS &&
                   rtt_shows_queue(stats.rtt_ns, stats.min_rtt_ns);
    if (is_full && now_ns - conn->found_full_ns < MAX_FULL_GAP_NS)
        conn->figures.counts.full_ns += now_ns - conn->found_full_ns;
    if (is_full)
        conn->found_full_ns = now_ns;
    else if (!conn->inbound && conn->out.link.held_since_ns)
        conn->found_full_ns = 0; /* the late ACKs of a peer that pauses only look like a queue */
    if (is_full || (conn->inbound && stats.unacknowledged_packets))
        conn_request_tick(conn);
    if (conn->inbound && (has_unreported_losses(conn) || awaits_timeout(conn, &stats) ||
                          has_unreported_packets(conn)))
        send_figures(conn);
}

/* A target tells a frame's wait by the age of the latest packet, and while an answer is overdue TCP
 * sends some that probe the path. If it slept through the last of those, it slept throughout. */
static void count_silence(struct conn *conn, uint64_t reported_ns)
{
    uint64_t now_ns = conn->worker->now_ns;
    struct link_state *link = &conn->out.link;
    struct kvf_channel_stats stats;
    bool is_known = was_probed(conn) && sample(conn, now_ns, &stats);
    end_silence(link, now_ns, is_known ? stats.send_idle_ns : NEVER);
    if (link->probe_age_ns <= reported_ns + WAIT_ERROR_NS)
        count_at_peer(&conn->service, growth(reported_ns, link->silent_ns));
    link->silent_ns = 0;
}

/* Replies overtake each other, and the count wraps round. */
void stats_take_service(struct conn *conn, uint32_t service_us)
{
    struct link_state *link = &conn->out.link;
    uint32_t more_us = service_us - link->service_us;
    more_us = more_us <= INT32_MAX ? more_us : 0;
    link->service_us += more_us;
    count_at_peer(&conn->service, more_us * MICROSECOND);
    if (link->held_since_ns || link->silent_ns)
        count_silence(conn, more_us * MICROSECOND);
}

void stats_share_service(struct request *request, uint64_t rtt_ns)
{
    struct request *owner = request_accountant(request);
    const struct service_times *total = &request->conn->service;
    const struct service_times *before = &owner->service_before;
    struct service_times *share = &owner->stats.service;
    share->peer_ns += min_u64(total->peer_ns - before->peer_ns, rtt_ns);
    share->pause_ns += min_u64(total->pause_ns - before->pause_ns, rtt_ns);
    share->wait_ns += min_u64(total->wait_ns - before->wait_ns, rtt_ns);
    share->copy_ns += total->copy_ns - before->copy_ns;
    owner->service_before = *total;
}

void request_read_link(const struct request *request, uint64_t now_ns, struct request_stats *stats,
                       struct link_figures *figures)
{
    struct conn *conn = request->conn;
    const struct link_state *link = &conn->out.link;
    if (now_ns >= conn->sampled_ns + MAX_FIGURE_AGE_NS)
        sample_outbound(conn, now_ns, &(struct kvf_channel_stats){0});
    if (link->held_since_ns && stats->phase == PHASE_WIRE) {
        /* With one copy, we do the work of a target that is frozen. */
        uint64_t own_ns = conn->service.copy_ns - request->service_before.copy_ns;
        count_at_peer(&stats->service,
                      growth(max_u64(link->held_since_ns, stats->since_ns) + own_ns, now_ns));
    }
    if (!request->plan.bytes && figures->rtt_ns)
        return; /* the notification of stripes, whose figures tell more */

    const struct link_counts *before = &request->link_before;
    struct link_counts totals = link_totals(conn);
    bool has_theirs = request->op == KVF_READ && link->theirs.rtt_ns;
    *figures = has_theirs ? link->theirs : conn->figures;
    if (request->op == KVF_READ && !has_theirs)
        figures->window_bytes = 0;
    if (!request->direct_bytes)
        figures->window_bytes =
            min_u64(figures->window_bytes, (uint64_t)conn->out.window.cwnd * conn->payload_bytes);
    figures->counts = (struct link_counts){growth(before->sent, totals.sent),
                                           growth(before->retransmitted, totals.retransmitted),
                                           growth(before->full_ns, totals.full_ns)};
}
