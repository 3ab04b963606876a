/* EQDS (Olteanu et al., NSDI 2022): the receiver hands out credit at its link's speed. Here it is
 * not told that speed, and finds it from what arrives and from the queue that the senders report.
 *
 * Credit protects only the last hop, so each sender also keeps a loose Swift window for the rest.
 */
#include "spray/controller.h"

#define QUEUE_GAIN 0.2
#define DEEPEST_CUT 4
#define LOOSENESS 1.5

static double credit_rate(const struct spray_intake *intake)
{
    double room = 1 - intake->queue;
    /* Without a queue the link was not full, and what arrived says little of its speed. */
    if (room > 0.75)
        return intake->peak_rate * (1 + room * room / 2);
    double rate = intake->rate * (1 + QUEUE_GAIN * greater(room, -2));
    /* A queue that outlasts such a cut is not on the last hop, and is left to the windows. */
    return greater(rate, intake->peak_rate / DEEPEST_CUT);
}

static struct spray_signals loosen(const struct spray_signals *signals)
{
    struct spray_signals loose = *signals;
    loose.target *= LOOSENESS;
    return loose;
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    swift_controller.restart(state, signals, limits);
}

static void acked(void *state, const struct spray_signals *signals, double bytes,
                  struct spray_limits *limits)
{
    struct spray_signals loose = loosen(signals);
    swift_controller.acked(state, &loose, bytes, limits);
}

static void lost(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct spray_signals loose = loosen(signals);
    swift_controller.lost(state, &loose, limits);
}

const struct spray_controller eqds_controller = {
    .name = "eqds",
    .restart = restart,
    .acked = acked,
    .lost = lost,
    .credit_rate = credit_rate,
};
