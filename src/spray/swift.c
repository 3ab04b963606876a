/* Swift (Kumar et al., SIGCOMM 2020): AIMD on cwnd, toward a target delay. */
#include "spray/controller.h"

#define DECREASE_GAIN 0.8
#define MAX_DECREASE 0.5

struct swift {
    double last_decrease;
    bool left_slow_start; /* in slow start, cwnd doubles each RTT */
};

_Static_assert(sizeof(struct swift) <= CONTROLLER_STATE_BYTES, "the state must fit");

/* A cwnd under one packet becomes a pacing rate, which a large incast needs. */
static void set_cwnd(const struct spray_signals *signals, double cwnd, struct spray_limits *limits)
{
    limits->cwnd = max_double(cwnd, min_cwnd(signals));
    limits->pacing_rate =
        limits->cwnd < signals->mss ? limits->cwnd / (signals->min_rtt + signals->queue_delay) : 0;
}

/* A small cwnd gets a looser target, which evens out the senders' shares. */
static double target_for(const struct spray_signals *signals, double cwnd)
{
    return signals->target_delay * (1 + 0.5 * signals->mss / (signals->mss + cwnd));
}

/* Decreases cwnd at most once per RTT, since the effect takes that long to show. */
static void decrease(struct swift *swift, const struct spray_signals *signals, double share,
                     struct spray_limits *limits)
{
    swift->left_slow_start = true;
    if (signals->now - swift->last_decrease < signals->min_rtt + signals->queue_delay)
        return;
    swift->last_decrease = signals->now;
    set_cwnd(signals, limits->cwnd * (1 - min_double(share, MAX_DECREASE)), limits);
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    ((struct swift *)state)->left_slow_start = false;
    set_cwnd(signals, initial_cwnd(signals), limits);
}

static void on_ack(void *state, const struct spray_signals *signals, double bytes,
                   struct spray_limits *limits)
{
    struct swift *swift = state;
    double target = target_for(signals, limits->cwnd);
    if (signals->queue_delay > target) {
        decrease(swift, signals,
                 DECREASE_GAIN * (signals->queue_delay - target) /
                     (signals->min_rtt + signals->queue_delay),
                 limits);
        return;
    }
    swift->left_slow_start |= signals->queue_delay > target / 2;
    if (!signals->cwnd_limited)
        return;
    /* Each RTT, the senders together add a fifth of the target queue. */
    double step = max_double(signals->mss, signals->link_rate * signals->target_delay / 5);
    double growth =
        swift->left_slow_start ? step * bytes / max_double(limits->cwnd, signals->mss) : bytes;
    set_cwnd(signals, limits->cwnd + growth / signals->senders, limits);
}

static void on_loss(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    if (signals->queue_delay > target_for(signals, limits->cwnd))
        decrease(state, signals, MAX_DECREASE / 2, limits);
    else if (signals->loss > HEAVY_LOSS && limits->cwnd > 2 * signals->mss)
        decrease(state, signals, signals->loss, limits);
}

const struct spray_controller swift_controller = {
    .name = "swift",
    .restart = restart,
    .on_ack = on_ack,
    .on_loss = on_loss,
};
