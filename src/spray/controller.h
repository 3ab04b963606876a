/* What a congestion controller sees and decides. Times are in ns, and rates in bytes/ns. */
#ifndef KVF_SPRAY_CONTROLLER_H
#define KVF_SPRAY_CONTROLLER_H

#include <stdbool.h>
#include <stdint.h>

#define CONTROLLER_NAMES "swift|timely|eqds"
#define CONTROLLER_STATE_BYTES 64 /* zeroed at first */

/* Above this share, loss is taken for congestion even where no queue shows. */
#define HEAVY_LOSS 0.12

/* All of it is measured. */
struct spray_signals {
    double now;
    double packet;    /* bytes of a full one */
    double base;      /* the round trip through empty queues */
    double queue;     /* the median delay beyond that, so that a few bad paths do not count */
    double target;    /* a queueing delay that keeps the link busy */
    double lag;       /* what the two hosts add to a round trip, by being slow to read */
    double link_rate; /* the most that the receiver has lately taken in, from all senders */
    double senders;   /* that share the receiver */
    double loss;      /* the share of recent packets */
    bool held_back;   /* the limits, not the supply of data, set the speed */
};

struct spray_limits {
    double window; /* bytes in flight; one packet may always be */
    double pace;   /* 0: unpaced */
};

/* A receiver's view of its own link, over the last few packets. */
struct spray_intake {
    double rate, peak_rate;
    double queue; /* the part that all senders report, as a share of their target */
};

struct spray_controller {
    const char *name;
    /* Before the first packet, and after each pause. */
    void (*restart)(void *state, const struct spray_signals *signals, struct spray_limits *limits);
    void (*acked)(void *state, const struct spray_signals *signals, double bytes,
                  struct spray_limits *limits);
    void (*lost)(void *state, const struct spray_signals *signals, struct spray_limits *limits);
    /* Optional. With it, senders need credit, which the receiver hands out in turn at this rate. */
    double (*credit_rate)(const struct spray_intake *intake);
};

extern const struct spray_controller swift_controller, timely_controller, eqds_controller;

/* NULL where there is none of that name. */
const struct spray_controller *spray_controller_named(const char *name);

static inline double lesser(double a, double b)
{
    return a < b ? a : b;
}

static inline double greater(double a, double b)
{
    return a > b ? a : b;
}

static inline double clamp(double value, double low, double high)
{
    return lesser(greater(value, low), high);
}

/* A sender's share of what the empty network holds: safe to send without asking. */
static inline double opening_window(const struct spray_signals *signals)
{
    return greater(signals->packet, signals->link_rate * signals->base / signals->senders);
}

/* Between them, a receiver's senders always keep a packet in flight. */
static inline double smallest_window(const struct spray_signals *signals)
{
    return signals->packet / signals->senders;
}

#endif
