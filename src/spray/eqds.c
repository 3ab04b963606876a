/* EQDS (Olteanu et al., NSDI 2022): the receiver grants credit at its link rate. Ours estimates
 * that rate from what arrives and from the queueing delay that the senders report.
 *
 * Credit protects only the last hop, so each sender also runs Swift, with a looser target. */
#include "spray/controller.h"

#define QUEUE_GAIN 0.2
#define MAX_DECREASE 4
#define LOOSENESS 1.5

static double credit_rate(const struct spray_rx_stats *rx)
{
    double headroom = 1 - rx->queue_ratio;
    /* Without a queue the link was not full, so the receive rate understates the link rate. */
    if (headroom > 0.75)
        return rx->peak_rate * (1 + headroom * headroom / 2);
    double rate = rx->rate * (1 + QUEUE_GAIN * max_double(headroom, -2));
    /* A queue that outlasts this decrease is not on the last hop, and is left to the senders'
     * cwnd. */
    return max_double(rate, rx->peak_rate / MAX_DECREASE);
}

static struct spray_signals loosen(const struct spray_signals *signals)
{
    struct spray_signals loose = *signals;
    loose.target_delay *= LOOSENESS;
    return loose;
}

static void restart(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    swift_controller.restart(state, signals, limits);
}

static void on_ack(void *state, const struct spray_signals *signals, double bytes,
                   struct spray_limits *limits)
{
    struct spray_signals loose = loosen(signals);
    swift_controller.on_ack(state, &loose, bytes, limits);
}

static void on_loss(void *state, const struct spray_signals *signals, struct spray_limits *limits)
{
    struct spray_signals loose = loosen(signals);
    swift_controller.on_loss(state, &loose, limits);
}

const struct spray_controller eqds_controller = {
    .name = "eqds",
    .restart = restart,
    .on_ack = on_ack,
    .on_loss = on_loss,
    .credit_rate = credit_rate,
};
