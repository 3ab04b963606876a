/* The NIXL_TELEMETRY_* settings. */
#ifndef KVF_TELEMETRY_CONFIG_H
#define KVF_TELEMETRY_CONFIG_H

#include "telemetry/events.h"

#include <limits.h>
#include <stdbool.h>

#define MAX_BOUNDS 64

enum exporter {
    EXPORTER_NONE,
    EXPORTER_RING_FILE,
    EXPORTER_PROMETHEUS,
    EXPORTER_PROMETHEUS_MP,
};

struct bound {
    double microseconds;
    char text[24];
};

struct telemetry_config {
    enum exporter exporter;
    uint32_t enabled;         /* bit N: event N */
    char directory[PATH_MAX]; /* empty for plain Prometheus, which finds its own */
    uint64_t ring_events;

    uint16_t port;
    bool loopback_only;
    uint64_t stale_ns;
    char rank[32];
    uint32_t bound_count;
    struct bound bounds[MAX_BOUNDS];
};

kvf_status telemetry_config_read(struct telemetry_config *config);

#endif
