/* An agent's totals, in a mapped file that whichever process serves the port can read. The file
 * is locked for as long as the agent lives. */
#ifndef KVF_TELEMETRY_COUNTERS_H
#define KVF_TELEMETRY_COUNTERS_H

#include "base/traffic.h"
#include "telemetry/config.h"

#include <stdatomic.h>

#define MAX_COUNTED_PEERS 256 /* the last entry stands for all further peers */
#define OTHER_PEERS "(others)"
#define MAX_COUNTED_ROUTES 8
#define PATHS_PER_BLOCK 64
#define BLOCKS_PER_PEER 4
#define PATH_BLOCKS 36 /* the first few stand for all peers that find none free */
#define NAME_BYTES (KVF_MAX_NAME_BYTES + 1)

typedef atomic_uint_least64_t atomic_counter;

/* Never changes once the file has its name. */
struct counters_header {
    uint64_t magic;
    uint64_t pid, instance;
    uint32_t enabled, labels_process, bound_count;
    char host[NAME_BYTES], agent[NAME_BYTES], rank[32];
    struct bound bounds[MAX_BOUNDS];
};

struct counters_peer {
    char name[NAME_BYTES];
    atomic_counter bytes[MAX_COUNTED_ROUTES][2]; /* by kvf_route and kvf_op */
    atomic_counter path_blocks[BLOCKS_PER_PEER]; /* 0: none */
};

struct counters_page {
    struct counters_header head;
    atomic_counter updated_ns;
    atomic_counter totals[EVENTS], latest[EVENTS];
    atomic_counter buckets[2][MAX_BOUNDS + 1]; /* of EVENT_XFER_TIME and EVENT_POST_TIME */
    atomic_counter peer_count;                 /* publishes their names */
    struct counters_peer peers[MAX_COUNTED_PEERS];
    atomic_counter drops[KVF_DROP_REASONS];
    atomic_counter paths[PATH_BLOCKS][PATHS_PER_BLOCK][KVF_PATH_METRICS];
};

/* The writer's side. One thread at a time. */
struct counters {
    struct counters_page *page; /* NULL while closed */
    int fd;
    size_t last_peer, path_blocks_taken;
    char temp_name[80]; /* the file's, behind a dot */
};

kvf_status counters_open(struct counters *counters, int directory,
                         const struct telemetry_config *config, const char *agent_name);
void counters_add(struct counters *counters, enum event event, uint64_t value);
void counters_add_peer_bytes(struct counters *counters, const char *peer, kvf_route route,
                             kvf_op op, uint64_t bytes);
void counters_add_path(struct counters *counters, const char *peer, unsigned path,
                       const struct path_traffic *traffic);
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
