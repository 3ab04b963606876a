/* How a multipath transport's metrics reach the telemetry. */
#ifndef KVF_BASE_TRAFFIC_H
#define KVF_BASE_TRAFFIC_H

#include <kvferry/backend.h>

struct path_traffic {
    uint64_t figures[KVF_PATH_METRICS];
};

/* Any thread may call these. */
struct traffic_sink {
    void (*count_path)(struct traffic_sink *sink, const char *peer, unsigned path,
                       const struct path_traffic *traffic);
    void (*count_drops)(struct traffic_sink *sink, const uint64_t drops[KVF_DROP_REASONS]);
};

#endif
