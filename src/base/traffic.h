/* What a multipath carrier tells the telemetry. */
#ifndef KVF_BASE_TRAFFIC_H
#define KVF_BASE_TRAFFIC_H

#include <stdint.h>

enum path_figure {
    /* Counts since the last report. Bytes are payload, and the sent ones include the resent. */
    PATH_SENT_BYTES,
    PATH_RESENT_BYTES,
    PATH_PLACED_BYTES,
    PATH_LOST_PACKETS,
    /* The present state. */
    PATH_DELAY_NS,
    PATH_USABLE,
    PATH_FIGURES
};

struct path_traffic {
    uint64_t figures[PATH_FIGURES];
};

enum drop_reason {
    DROP_NONE,
    DROP_STRAY,   /* not of this protocol, or not meant for this port */
    DROP_DAMAGED, /* a wrong checksum, or fields that do not fit together */
    DROP_STALE,   /* of a connection that has ended */
    DROP_DUPLICATE,
    DROP_NO_MEMORY,
    DROP_REASONS
};

/* Any thread may call these. */
struct traffic_sink {
    void (*count_path)(struct traffic_sink *sink, const char *peer, unsigned path,
                       const struct path_traffic *traffic);
    void (*count_drops)(struct traffic_sink *sink, const uint64_t drops[DROP_REASONS]);
};

#endif
