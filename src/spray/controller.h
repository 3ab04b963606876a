/* What a congestion controller sees and decides. Times are in ns, and rates in bytes/ns. */
#ifndef KVF_SPRAY_CONTROLLER_H
#define KVF_SPRAY_CONTROLLER_H

#include <stdbool.h>
#include <stdint.h>

#define CONTROLLER_NAMES "swift|timely|eqds"
#define CONTROLLER_STATE_BYTES 64 /* zeroed at first */

/* Above this share, loss is taken for congestion even where no queue shows. */
#define HEAVY_LOSS 0.12

/* Measurements of one connection. */
struct spray_signals {
    double now;
    double mss;          /* the payload of a full-sized packet */
    double min_rtt;      /* the RTT through empty queues */
    double queue_delay;  /* the median RTT above min_rtt, so a few bad paths do not count */
    double target_delay; /* the queueing delay that keeps the link busy */
    double host_delay;   /* what the two hosts add to the RTT by being slow to read */
    double link_rate;    /* the receiver's recent peak rate, from all senders */
    double senders;      /* how many share the receiver */
    double loss;         /* the share of recent packets that were lost */
    bool cwnd_limited;   /* cwnd or pacing, not the supply of data, set the speed */
};

struct spray_limits {
    double cwnd;        /* in bytes; one packet may always be in flight */
    double pacing_rate; /* 0: unpaced */
};

/* A receiver's view of its own link, over the last few packets. */
struct spray_rx_stats {
    double rate, peak_rate;
    double queue_ratio; /* the queueing delay common to all senders, over their target */
};

struct spray_controller {
    const char *name;
    /* Called before the first packet, and after each idle period. */
    void (*restart)(void *state, const struct spray_signals *signals, struct spray_limits *limits);
    void (*on_ack)(void *state, const struct spray_signals *signals, double bytes,
                   struct spray_limits *limits);
    void (*on_loss)(void *state, const struct spray_signals *signals, struct spray_limits *limits);
    /* Optional. Senders then need credit, which the receiver grants round robin at this rate. */
    double (*credit_rate)(const struct spray_rx_stats *rx);
};

extern const struct spray_controller swift_controller, timely_controller, eqds_controller;

/* Returns NULL for an unknown name. */
const struct spray_controller *spray_controller_named(const char *name);

static inline double min_double(double a, double b)
{
    return a < b ? a : b;
}

static inline double max_double(double a, double b)
{
    return a > b ? a : b;
}

static inline double clamp(double value, double low, double high)
{
    return min_double(max_double(value, low), high);
}

/* One sender's share of the bandwidth-delay product. */
static inline double initial_cwnd(const struct spray_signals *signals)
{
    return max_double(signals->mss, signals->link_rate * signals->min_rtt / signals->senders);
}

/* A receiver's senders together always keep one packet in flight. */
static inline double min_cwnd(const struct spray_signals *signals)
{
    return signals->mss / signals->senders;
}

#endif
