/* Turns RTT samples into the signals for path selection, loss detection and congestion control. */
#include "spray/engine.h"

#define MIN_RTT_WINDOW_NS (10000 * MS)
#define INITIAL_RTT_NS 100000
#define STANDING_SAMPLES 16
#define TARGET_PACKETS 6
#define HOST_DELAYS 3
#define MIN_TARGET_PACKET_BYTES 8192 /* shorter packets travel in bursts */

static uint64_t windowed_min_get(const struct windowed_min *minimum)
{
    return minimum->previous ? min_u64(minimum->current, minimum->previous) : minimum->current;
}

/* Old samples expire, since routes change. */
static void windowed_min_add(struct windowed_min *minimum, uint64_t value, uint64_t now_ns)
{
    if (!minimum->current || now_ns - minimum->since_ns > MIN_RTT_WINDOW_NS)
        *minimum = (struct windowed_min){value, minimum->current, now_ns};
    minimum->current = min_u64(minimum->current, value);
}

/* A queueing delay that persists at the minimum cwnd is not ours to drain. Most likely the route
 * has become longer, so the delay is added to min_rtt. */
static void adopt_standing_queue(struct spray_conn *conn, uint64_t queue)
{
    struct rtt_stats *stats = &conn->rtt;
    const struct sender *sender = &conn->sender;
    if (sender->limits.cwnd > 2 * min_cwnd(&sender->signals) ||
        (double)queue < sender->signals.target_delay) {
        stats->standing_samples = 0;
        return;
    }
    stats->standing_queue = stats->standing_samples ? min_u64(stats->standing_queue, queue) : queue;
    if (++stats->standing_samples < STANDING_SAMPLES)
        return;
    stats->standing_samples = 0;
    for (struct windowed_min *min_rtt = stats->min_rtt; min_rtt < stats->min_rtt + 2; min_rtt++) {
        if (min_rtt->current)
            *min_rtt = (struct windowed_min){windowed_min_get(min_rtt) + stats->standing_queue, 0,
                                             min_rtt->since_ns};
    }
}

/* Whether a later packet had a far shorter RTT. Such a sample describes a bad path, not the
 * network. When stragglers fill cwnd they give the only samples, which would look like
 * congestion. */
static bool is_straggler(struct spray_conn *conn, uint64_t number, uint64_t rtt)
{
    struct rtt_stats *stats = &conn->rtt;
    const struct spray_signals *signals = &conn->sender.signals;
    if (number > stats->newest_number) {
        stats->newest_number = number;
        stats->newest_rtt = rtt;
    }
    return (double)rtt > 2 * ((double)stats->newest_rtt + signals->target_delay);
}

uint64_t rtt_add_sample(struct spray_conn *conn, uint64_t number, uint64_t rtt, uint32_t bytes,
                        uint64_t now_ns)
{
    struct rtt_stats *stats = &conn->rtt;
    /* Switches store and forward, so short and full-sized packets each have their own min_rtt. */
    bool is_full = bytes >= 0.75 * conn->sender.signals.mss;
    struct windowed_min *min_rtt = &stats->min_rtt[is_full];
    windowed_min_add(min_rtt, rtt, now_ns);
    bool is_medium = !is_full && bytes > DATA_HEADER_BYTES * 16 && stats->min_rtt[1].current;
    uint64_t queue = rtt - min_u64(rtt, windowed_min_get(&stats->min_rtt[is_full || is_medium]));
    if (is_straggler(conn, number, rtt))
        return queue;
    if (bytes) {
        stats->recent[stats->count++ % MEDIAN_OF] = queue;
        adopt_standing_queue(conn, queue);
    }

    /* The sample is capped, so that one stall does not raise the loss threshold for long. */
    double sample =
        stats->srtt > 0 ? min_double((double)rtt, (double)rtt_loss_delay(conn)) : (double)rtt;
    double error = stats->srtt > 0 ? sample - stats->srtt : sample / 2;
    stats->rttvar += (max_double(error, -error) - stats->rttvar) / 8;
    stats->srtt = stats->srtt > 0 ? stats->srtt + error / 8 : sample;
    return queue;
}

/* The median queueing delay of about one RTT's samples. Older ones would make the controller
 * oscillate. */
static double median_queue(const struct spray_conn *conn)
{
    const struct rtt_stats *stats = &conn->rtt;
    uint64_t bursts = (uint64_t)conn->sender.limits.cwnd / sender_burst_bytes(conn);
    size_t count = min_u64(min_u64(bursts > 1 ? bursts | 1 : 1, MEDIAN_OF), stats->count);
    uint64_t sorted[MEDIAN_OF] = {0};
    for (size_t i = 0; i < count; i++) {
        uint64_t value = stats->recent[(stats->count - 1 - i) % MEDIAN_OF];
        size_t at = i;
        for (; at && sorted[at - 1] > value; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = value;
    }
    uint64_t median = sorted[count ? (count - 1) / 2 : 0];
    return (double)median;
}

/* The target queueing delay: a few packets' time on a slow link, and one RTT on a fast one. */
double queue_target(double min_rtt, double packet, double link_rate)
{
    return max_double(min_rtt,
                      TARGET_PACKETS * max_double(packet, MIN_TARGET_PACKET_BYTES) / link_rate);
}

void rtt_update_signals(struct spray_conn *conn, uint64_t now_ns)
{
    const struct rtt_stats *stats = &conn->rtt;
    struct sender *sender = &conn->sender;
    struct spray_signals *signals = &sender->signals;
    uint64_t min_rtt =
        max_u64(windowed_min_get(&stats->min_rtt[0]), windowed_min_get(&stats->min_rtt[1]));
    signals->now = (double)now_ns;
    uint64_t packet = max_u64(payload_of(conn->pmtud.pmtu), conn->config.write_chunk);
    signals->mss = (double)packet;
    signals->min_rtt = (double)(min_rtt ? min_rtt : INITIAL_RTT_NS);
    signals->queue_delay = median_queue(conn);
    signals->link_rate =
        sender->reported_rate > 0 ? sender->reported_rate : signals->mss / signals->min_rtt;
    /* The queue must also cover the hosts' own delays, which matter less the more hosts send. */
    double target = queue_target(signals->min_rtt, signals->mss, signals->link_rate);
    target += min_double(HOST_DELAYS * signals->host_delay, target) / signals->senders;
    /* Loss shows that the switches' buffers are too shallow for that target. */
    signals->target_delay = target * max_double(1 - signals->loss / (2 * HEAVY_LOSS), 0.25);
}

uint64_t rtt_loss_delay(const struct spray_conn *conn)
{
    const struct spray_signals *signals = &conn->sender.signals;
    double usual = max_double(conn->rtt.srtt, signals->min_rtt + signals->target_delay);
    return (uint64_t)(2 * usual + 4 * conn->rtt.rttvar);
}
