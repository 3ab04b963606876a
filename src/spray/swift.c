/* Swift (Kumar et al., SIGCOMM 2020): a window, steered toward a target delay. */
#include "spray/controller.h"

#define CUT_GAIN 0.8
#define DEEPEST_CUT 0.5

struct swift {
    double last_cut;
    bool has_met_queue; /* until then the window doubles each round trip */
};

_Static_assert(sizeof(struct swift) <= CONTROLLER_STATE_BYTES, "the state must fit");

/* A window under one packet becomes a gap between packets, which a large incast needs. */
static void set_window(const struct spray_signals *signals, double window,
                       struct spray_limits *limits)
{
    limits->window = greater(window, smallest_window(signals));
    limits->pace =
        limits->window < signals->packet ? limits->window / (signals->base + signals->queue) : 0;
}

/* Small windows get a looser target, which evens out the shares. */
static double target_for(const struct spray_signals *signals, double window)
{
    return signals->target * (1 + 0.5 * signals->packet / (signals->packet + window));
}

/* Once a round trip, since a cut takes that long to show. */
static void cut(struct swift *swift, const struct spray_signals *signals, double share,
                struct spray_limits *limits)
{
    swift->has_met_queue = true;
    if (signals->now - swift->last_cut < signals->base + signals->queue)
        return;
    swift->last_cut = signals->now;
    set_window(signals, limits->window * (1 - lesser(share, DEEPEST_CUT)), limits);
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    ((struct swift *)state)->has_met_queue = false;
    set_window(signals, opening_window(signals), limits);
}

static void acked(void *state, const struct spray_signals *signals, double bytes,
                  struct spray_limits *limits)
{
    struct swift *swift = state;
    double target = target_for(signals, limits->window);
    if (signals->queue > target) {
        cut(swift, signals, CUT_GAIN * (signals->queue - target) / (signals->base + signals->queue),
            limits);
        return;
    }
    swift->has_met_queue |= signals->queue > target / 2;
    if (!signals->held_back)
        return;
    /* Between them, the senders add a fifth of the target's worth each round trip. */
    double step = greater(signals->packet, signals->link_rate * signals->target / 5);
    double growth =
        swift->has_met_queue ? step * bytes / greater(limits->window, signals->packet) : bytes;
    set_window(signals, limits->window + growth / signals->senders, limits);
}

static void lost(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    if (signals->queue > target_for(signals, limits->window))
        cut(state, signals, DEEPEST_CUT / 2, limits);
    else if (signals->loss > HEAVY_LOSS && limits->window > 2 * signals->packet)
        cut(state, signals, signals->loss, limits);
}

const struct spray_controller swift_controller = {
    .name = "swift",
    .restart = restart,
    .acked = acked,
    .lost = lost,
};
