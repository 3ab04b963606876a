/* Turns round trips into the signals that steering, loss detection and the controllers use. */
#include "spray/engine.h"

#define BASE_MEMORY_NS (10000 * MS)
#define UNMEASURED_ROUND_TRIP_NS 100000
#define STANDING_SAMPLES 16
#define TARGET_PACKETS 6
#define HOST_DELAYS 3
#define SMALLEST_TARGET_PACKET 8192 /* shorter ones travel in bursts */

static uint64_t least_of(const struct rolling_minimum *minimum)
{
    return minimum->previous ? min_u64(minimum->current, minimum->previous) : minimum->current;
}

/* Forgets in time, since routes change. */
static void minimum_add(struct rolling_minimum *minimum, uint64_t value, uint64_t now_ns)
{
    if (!minimum->current || now_ns - minimum->since_ns > BASE_MEMORY_NS)
        *minimum = (struct rolling_minimum){value, minimum->current, now_ns};
    minimum->current = min_u64(minimum->current, value);
}

/* A queue that stays while we hardly send is not ours to drain. Most likely the route is longer. */
static void adopt_standing_queue(struct spray_connection *connection, uint64_t queue)
{
    struct delays *delays = &connection->delays;
    const struct sender *sender = &connection->sender;
    if (sender->limits.window > 2 * smallest_window(&sender->signals) ||
        (double)queue < sender->signals.target) {
        delays->standing_samples = 0;
        return;
    }
    delays->standing_queue =
        delays->standing_samples ? min_u64(delays->standing_queue, queue) : queue;
    if (++delays->standing_samples < STANDING_SAMPLES)
        return;
    delays->standing_samples = 0;
    for (struct rolling_minimum *base = delays->bases; base < delays->bases + 2; base++) {
        if (base->current)
            *base = (struct rolling_minimum){least_of(base) + delays->standing_queue, 0,
                                             base->since_ns};
    }
}

/* One that a later packet has beaten by far speaks of its own path, not of the network. When such
 * packets fill the window, theirs are the only samples, and would pass for congestion. */
static bool is_straggler(struct spray_connection *connection, uint64_t number, uint64_t round_trip)
{
    struct delays *delays = &connection->delays;
    const struct spray_signals *signals = &connection->sender.signals;
    if (number > delays->newest_number) {
        delays->newest_number = number;
        delays->newest_round_trip = round_trip;
    }
    return (double)round_trip > 2 * ((double)delays->newest_round_trip + signals->target);
}

uint64_t delay_add(struct spray_connection *connection, uint64_t number, uint64_t round_trip,
                   uint32_t bytes, uint64_t now_ns)
{
    struct delays *delays = &connection->delays;
    /* Each hop stores a packet whole before it passes it on, so length has a delay of its own. */
    bool is_full = bytes >= 0.75 * connection->sender.signals.packet;
    struct rolling_minimum *base = &delays->bases[is_full];
    minimum_add(base, round_trip, now_ns);
    bool is_middling = !is_full && bytes > DATA_HEADER_BYTES * 16 && delays->bases[1].current;
    uint64_t queue =
        round_trip - min_u64(round_trip, least_of(&delays->bases[is_full || is_middling]));
    if (is_straggler(connection, number, round_trip))
        return queue;
    if (bytes) {
        delays->recent[delays->count++ % MEDIAN_OF] = queue;
        adopt_standing_queue(connection, queue);
    }

    /* One stall must not excuse all lateness for long. */
    double sample = delays->typical > 0
                        ? lesser((double)round_trip, (double)delay_limit(connection))
                        : (double)round_trip;
    double error = delays->typical > 0 ? sample - delays->typical : sample / 2;
    delays->deviation += (greater(error, -error) - delays->deviation) / 8;
    delays->typical = delays->typical > 0 ? delays->typical + error / 8 : sample;
    return queue;
}

/* Over about one round trip's samples: older ones would make the controller swing. */
static double median_queue(const struct spray_connection *connection)
{
    const struct delays *delays = &connection->delays;
    uint64_t bursts = (uint64_t)connection->sender.limits.window / sender_burst_bytes(connection);
    size_t count = min_u64(min_u64(bursts > 1 ? bursts | 1 : 1, MEDIAN_OF), delays->count);
    uint64_t sorted[MEDIAN_OF] = {0};
    for (size_t i = 0; i < count; i++) {
        uint64_t value = delays->recent[(delays->count - 1 - i) % MEDIAN_OF];
        size_t at = i;
        for (; at && sorted[at - 1] > value; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = value;
    }
    uint64_t median = sorted[count ? (count - 1) / 2 : 0];
    return (double)median;
}

/* A few packets for a slow link, and a round trip's worth for a fast one. */
double queue_target(double base, double packet, double link_rate)
{
    return greater(base, TARGET_PACKETS * greater(packet, SMALLEST_TARGET_PACKET) / link_rate);
}

void delay_refresh_signals(struct spray_connection *connection, uint64_t now_ns)
{
    const struct delays *delays = &connection->delays;
    struct sender *sender = &connection->sender;
    struct spray_signals *signals = &sender->signals;
    uint64_t base = max_u64(least_of(&delays->bases[0]), least_of(&delays->bases[1]));
    signals->now = (double)now_ns;
    uint64_t packet = max_u64(payload_of(connection->sizing.size), connection->config.placed_chunk);
    signals->packet = (double)packet;
    signals->base = (double)(base ? base : UNMEASURED_ROUND_TRIP_NS);
    signals->queue = median_queue(connection);
    signals->link_rate =
        sender->reported_rate > 0 ? sender->reported_rate : signals->packet / signals->base;
    /* The queue must also outlast the hosts' own delays, which matter less the more hosts send. */
    double target = queue_target(signals->base, signals->packet, signals->link_rate);
    target += lesser(HOST_DELAYS * signals->lag, target) / signals->senders;
    /* Where buffers are too shallow for that, loss says so. */
    signals->target = target * greater(1 - signals->loss / (2 * HEAVY_LOSS), 0.25);
}

uint64_t delay_limit(const struct spray_connection *connection)
{
    const struct spray_signals *signals = &connection->sender.signals;
    double usual = greater(connection->delays.typical, signals->base + signals->target);
    return (uint64_t)(2 * usual + 4 * connection->delays.deviation);
}
