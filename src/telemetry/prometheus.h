/* The Prometheus port. Of the agents that share a directory, the one that holds its lock file
 * serves them all, and another takes over when that one goes. */
#ifndef KVF_TELEMETRY_PROMETHEUS_H
#define KVF_TELEMETRY_PROMETHEUS_H

#include "sys/service.h"
#include "telemetry/config.h"

struct prometheus {
    const struct telemetry_config *config; /* NULL while closed */
    int directory, lock_file;
    struct service service;
    pthread_mutex_t lock; /* for all below */
    struct interfaces allowed;
    bool is_serving, warned;
};

/* Opens the directory, and chooses one where the configuration has none. Call prometheus_close()
 * even after a failure. */
kvf_status prometheus_open(struct prometheus *server, struct telemetry_config *config);
kvf_status prometheus_start(struct prometheus *server);
/* Moves the port to those interfaces, unless its own settings say where it listens. */
void prometheus_confine(struct prometheus *server, const struct interfaces *allowed);
void prometheus_close(struct prometheus *server);

#endif
