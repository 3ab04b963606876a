/* The Prometheus port. Of the agents that share a directory, the one that holds its lock file
 * serves them all, and another takes over when that one goes. */
#ifndef KVF_TELEMETRY_ENDPOINT_H
#define KVF_TELEMETRY_ENDPOINT_H

#include "sys/listener.h"
#include "telemetry/config.h"
#include "telemetry/scrape.h"

#include <pthread.h>
#include <stdatomic.h>

#define MOST_SCRAPES 16

struct endpoint {
    const struct telemetry_config *config;
    int directory, lock_file, wake_event;
    struct service service;
    bool has_service, has_thread;
    pthread_mutex_t lock; /* for the next three, once it has a service */
    struct interfaces allowed;
    bool is_serving, warned;
    atomic_bool must_stop;
    pthread_t thread;
    struct scrape scrapes[MOST_SCRAPES];
};

void endpoint_init(struct endpoint *endpoint);

/* Chooses the directory where the configuration has none. */
kvf_status endpoint_open_directory(struct endpoint *endpoint, struct telemetry_config *config);
kvf_status endpoint_start(struct endpoint *endpoint);
/* Unless its own settings say where it listens. */
void endpoint_confine(struct endpoint *endpoint, const struct interfaces *allowed);
void endpoint_close(struct endpoint *endpoint);

#endif
