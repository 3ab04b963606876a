/* An agent's totals, in a mapped file that whichever process serves the port can read. The file
 * is locked for as long as the agent lives. */
#ifndef KVF_TELEMETRY_COUNTERS_H
#define KVF_TELEMETRY_COUNTERS_H

#include "telemetry/peers.h"

/* Never changes once the file has its name. */
struct counters_header {
    uint64_t magic;
    uint64_t pid, instance;
    uint32_t enabled, labels_process, bound_count;
    char host[NAME_BYTES], agent[NAME_BYTES], rank[32];
    struct bound bounds[MAX_BOUNDS];
};

struct counters_page {
    struct counters_header head;
    atomic_counter updated_ns;
    atomic_counter totals[EVENTS], latest[EVENTS];
    atomic_counter buckets[2][MAX_BOUNDS + 1]; /* of EVENT_XFER_TIME and EVENT_POST_TIME */
    atomic_counter served_bytes[DIRECTIONS], served_requests[DIRECTIONS];
    atomic_counter drops[KVF_DROP_REASONS];
    struct peer_table peers;
};

/* The writer's side. One thread at a time. */
struct counters {
    struct counters_page *page; /* NULL while closed */
    int fd;
    struct peers peers;
    char temp_name[80]; /* the file's, behind a dot */
};

kvf_status counters_open(struct counters *counters, int directory,
                         const struct telemetry_config *config, const char *agent_name);
void counters_add(struct counters *counters, enum event event, uint64_t value);
size_t counters_bucket_of(const struct counters *counters, uint64_t microseconds);
void counters_add_served(struct counters *counters, enum direction direction,
                         struct request_totals totals);
void counters_add_drops(struct counters *counters, const uint64_t drops[KVF_DROP_REASONS]);
void counters_remove(const struct counters *counters, int directory);
void counters_close(struct counters *counters);

/* The reader's side. */
struct counter_view {
    const struct counters_page *page;
    bool alive;
};

struct counter_views {
    struct counter_view *items;
    size_t count;
};

/* Maps the directory's counter files, oldest first, and deletes those of agents long dead. */
kvf_status counter_views_read(const struct telemetry_config *config, struct counter_views *views);
void counter_views_release(struct counter_views *views);

#endif
