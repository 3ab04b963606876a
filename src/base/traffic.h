/* How what connections and transports count reaches the telemetry. */
#ifndef KVF_BASE_TRAFFIC_H
#define KVF_BASE_TRAFFIC_H

#include <kvferry/backend.h>

#define ROUTE_COUNT ((size_t)KVF_ROUTE_MAPPED + 1)
#define OTHERS_ROW 0 /* of the telemetry's table of peers: all that have none of their own */

struct path_traffic {
    uint64_t figures[KVF_PATH_METRICS];
};

/* Requests that have succeeded. */
struct request_totals {
    uint64_t requests, bytes;
};

/* The route of the bytes that went in frames, since RMA or a mapping did not move them. */
static inline kvf_route framed_route(kvf_route route)
{
    if (route == KVF_ROUTE_CUDA_IPC || route == KVF_ROUTE_MAPPED)
        return KVF_ROUTE_SHARED_MEMORY;
    return route == KVF_ROUTE_DIRECT ? KVF_ROUTE_RELAY : route;
}

/* Any thread may call these. */
struct traffic_sink {
    void (*count_path)(struct traffic_sink *sink, const char *peer, unsigned path,
                       const struct path_traffic *traffic);
    void (*count_drops)(struct traffic_sink *sink, const uint64_t drops[KVF_DROP_REASONS]);
    /* Returns the peer's row, which stays its own until the connection is removed. */
    unsigned (*add_connection)(struct traffic_sink *sink, const char *peer, bool inbound);
    void (*remove_connection)(struct traffic_sink *sink, unsigned row, bool inbound);
    /* NULL where nothing shows it. `op` is the initiator's. */
    void (*count_served)(struct traffic_sink *sink, unsigned row, kvf_route route, kvf_op op,
                         struct request_totals totals);
};

#endif
