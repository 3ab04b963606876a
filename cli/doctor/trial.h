/* Real transfers to a peer's station, with every byte checked. */
#ifndef CLI_DOCTOR_TRIAL_H
#define CLI_DOCTOR_TRIAL_H

#include "doctor/station.h"

struct trial {
    const struct station *station;
    const char *peer, *backend;
    uint64_t arena;     /* the peer's */
    uint64_t gpu_inbox; /* the peer's, to move GPU memory; else 0 */
    const char *title;
    kvf_route expected; /* any other route is a warning, unless this is KVF_ROUTE_NONE */
};

struct outcome {
    double bytes_per_s; /* the slower of READ and WRITE; 0 after a failure */
    kvf_route route;
    bool connected;
};

/* Reports one finding: the route with its latency and bandwidth, or what went wrong. */
struct outcome trial_run(const struct trial *trial);

/* A bound on the time that it takes, unless something hangs. */
double trial_limit_s(int timeout_s);

/* Reads text at that offset of the peer's arena. */
bool trial_read_text(const struct trial *trial, size_t offset, char *text, size_t capacity);

/* The inbox that a card names, or 0 unless both stations have GPU memory. */
uint64_t trial_gpu_inbox(const struct trial *trial, const char *card);

#endif
