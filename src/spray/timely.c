/* TIMELY (Mittal et al., SIGCOMM 2015): a pacing rate, steered by the RTT's gradient. Between its
 * two thresholds it follows patched TIMELY (Zhu et al., CoNEXT 2016), which has one fair fixed
 * point. */
#include "spray/controller.h"

#define HEADROOM 1.25 /* over the rate that the link is known to have */
#define CALM_RTTS 5
#define TREND_GAIN 0.5
#define DECREASE_GAIN 0.25
#define STEP (1.0 / 16) /* of the link's rate, between all senders */

struct timely {
    double rate;
    double last_update, last_queue, trend;
    double calm;          /* RTTs in a row below the low threshold */
    bool left_slow_start; /* slow start is unpaced, and doubles cwnd each RTT */
};

_Static_assert(sizeof(struct timely) <= CONTROLLER_STATE_BYTES, "the state must fit");

static double low_threshold(const struct spray_signals *signals)
{
    return signals->target_delay / 2;
}

static double high_threshold(const struct spray_signals *signals)
{
    return signals->target_delay * 1.5;
}

static double current_rate(const struct timely *timely, const struct spray_signals *signals,
                           const struct spray_limits *limits)
{
    return timely->rate > 0
               ? timely->rate
               : limits->cwnd / (signals->min_rtt + signals->queue_delay + signals->host_delay);
}

/* Sets the pacing rate. cwnd only stops a sender that gets no ACKs. */
static void set_rate(struct timely *timely, const struct spray_signals *signals, double rate,
                     struct spray_limits *limits)
{
    double slowest =
        min_cwnd(signals) / (signals->min_rtt + signals->queue_delay + signals->target_delay);
    timely->rate =
        clamp(rate, slowest,
              max_double(HEADROOM * signals->link_rate, timely->rate > 0 ? timely->rate : rate));
    limits->pacing_rate = timely->rate;
    limits->cwnd =
        timely->rate * (signals->min_rtt + signals->host_delay + high_threshold(signals));
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct timely *timely = state;
    *timely = (struct timely){.last_update = signals->now};
    *limits = (struct spray_limits){.cwnd = initial_cwnd(signals)};
}

static void on_ack(void *state, const struct spray_signals *signals, double bytes,
                   struct spray_limits *limits)
{
    struct timely *timely = state;
    double rtt = signals->min_rtt + signals->target_delay;
    double part = min_double((signals->now - timely->last_update) / rtt, 1);
    double low = low_threshold(signals);
    double high = high_threshold(signals);
    double step = signals->cwnd_limited ? part * STEP * signals->link_rate / signals->senders : 0;
    timely->trend += TREND_GAIN * (signals->queue_delay - timely->last_queue - timely->trend);
    timely->last_queue = signals->queue_delay;
    timely->last_update = signals->now;
    timely->left_slow_start |= signals->queue_delay > low;
    timely->calm = signals->queue_delay < low ? timely->calm + part : 0;

    if (!timely->left_slow_start) {
        limits->cwnd += signals->cwnd_limited ? bytes / signals->senders : 0;
        return;
    }
    double rate = current_rate(timely, signals, limits);
    if (signals->queue_delay < low) {
        rate += timely->calm > CALM_RTTS ? CALM_RTTS * step : step;
    } else if (signals->queue_delay > high) {
        rate *= 1 - part * max_double(DECREASE_GAIN / 2, (1 - high / signals->queue_delay) / 2);
    } else {
        double weight = clamp(2 * timely->trend / rtt + 0.5, 0, 1);
        double excess = (signals->queue_delay - low) / (high - low);
        rate = rate * (1 - part * DECREASE_GAIN * weight * excess) + (1 - weight) * step;
    }
    set_rate(timely, signals, rate, limits);
}

static void on_loss(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct timely *timely = state;
    if (signals->loss <= HEAVY_LOSS || limits->cwnd <= 2 * signals->mss)
        return;
    timely->left_slow_start = true;
    set_rate(timely, signals,
             current_rate(timely, signals, limits) * (1 - signals->mss / limits->cwnd / 2), limits);
}

const struct spray_controller timely_controller = {
    .name = "timely",
    .restart = restart,
    .on_ack = on_ack,
    .on_loss = on_loss,
};
