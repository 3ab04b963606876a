/* One post of a request, as far as it has come, and what held it up. */
#ifndef KVF_TELEMETRY_REPORT_H
#define KVF_TELEMETRY_REPORT_H

#include "base/request_stats.h"

#include <kvferry/kvferry.h>

#define BOTTLENECK_BYTES sizeof(((struct kvf_xfer_info *)0)->bottleneck)

struct report {
    kvf_op op;
    kvf_status status;
    kvf_route route;
    bool is_storage;
    const char *backend; /* static */
    uint64_t bytes, start_ns, elapsed_ns;
    struct request_stats stats; /* closed */
    struct link_figures link;
};

extern const char *const phase_names[PHASES];

/* Writes one sentence, and returns its kind as a static string. */
const char *report_bottleneck(const struct report *report, char sentence[BOTTLENECK_BYTES]);

#endif
