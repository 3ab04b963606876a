/* TIMELY (Mittal et al., SIGCOMM 2015): a rate, steered by the delay's trend. Between its two
 * thresholds it follows the repair of Zhu et al. (CoNEXT 2016), which has one fair resting point.
 */
#include "spray/controller.h"

#define HEADROOM 1.25 /* over the rate that the link is known to have */
#define CALM_ROUND_TRIPS 5
#define TREND_GAIN 0.5
#define CUT_GAIN 0.25
#define STEP (1.0 / 16) /* of the link's rate, between all senders */

struct timely {
    double rate;
    double last_update, last_queue, trend;
    double calm;        /* round trips in a row below the low threshold */
    bool has_met_queue; /* until then there is no rate, and the window doubles each round trip */
};

_Static_assert(sizeof(struct timely) <= CONTROLLER_STATE_BYTES, "the state must fit");

static double low_threshold(const struct spray_signals *signals)
{
    return signals->target / 2;
}

static double high_threshold(const struct spray_signals *signals)
{
    return signals->target * 1.5;
}

static double current_rate(const struct timely *timely, const struct spray_signals *signals,
                           const struct spray_limits *limits)
{
    return timely->rate > 0 ? timely->rate
                            : limits->window / (signals->base + signals->queue + signals->lag);
}

/* The window only stops a sender that hears nothing. */
static void set_rate(struct timely *timely, const struct spray_signals *signals, double rate,
                     struct spray_limits *limits)
{
    double slowest = smallest_window(signals) / (signals->base + signals->queue + signals->target);
    timely->rate =
        clamp(rate, slowest,
              greater(HEADROOM * signals->link_rate, timely->rate > 0 ? timely->rate : rate));
    limits->pace = timely->rate;
    limits->window = timely->rate * (signals->base + signals->lag + high_threshold(signals));
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct timely *timely = state;
    *timely = (struct timely){.last_update = signals->now};
    *limits = (struct spray_limits){.window = opening_window(signals)};
}

static void acked(void *state, const struct spray_signals *signals, double bytes,
                  struct spray_limits *limits)
{
    struct timely *timely = state;
    double round_trip = signals->base + signals->target;
    double part = lesser((signals->now - timely->last_update) / round_trip, 1);
    double low = low_threshold(signals);
    double high = high_threshold(signals);
    double step = signals->held_back ? part * STEP * signals->link_rate / signals->senders : 0;
    timely->trend += TREND_GAIN * (signals->queue - timely->last_queue - timely->trend);
    timely->last_queue = signals->queue;
    timely->last_update = signals->now;
    timely->has_met_queue |= signals->queue > low;
    timely->calm = signals->queue < low ? timely->calm + part : 0;

    if (!timely->has_met_queue) {
        limits->window += signals->held_back ? bytes / signals->senders : 0;
        return;
    }
    double rate = current_rate(timely, signals, limits);
    if (signals->queue < low) {
        rate += timely->calm > CALM_ROUND_TRIPS ? CALM_ROUND_TRIPS * step : step;
    } else if (signals->queue > high) {
        rate *= 1 - part * greater(CUT_GAIN / 2, (1 - high / signals->queue) / 2);
    } else {
        double weight = clamp(2 * timely->trend / round_trip + 0.5, 0, 1);
        double excess = (signals->queue - low) / (high - low);
        rate = rate * (1 - part * CUT_GAIN * weight * excess) + (1 - weight) * step;
    }
    set_rate(timely, signals, rate, limits);
}

static void lost(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct timely *timely = state;
    if (signals->loss <= HEAVY_LOSS || limits->window <= 2 * signals->packet)
        return;
    timely->has_met_queue = true;
    set_rate(timely, signals,
             current_rate(timely, signals, limits) * (1 - signals->packet / limits->window / 2),
             limits);
}

const struct spray_controller timely_controller = {
    .name = "timely",
    .restart = restart,
    .acked = acked,
    .lost = lost,
};
