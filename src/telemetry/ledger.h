/* An agent's totals, in a mapped file that whichever process serves the port can read. The file
 * is locked for as long as the agent lives. */
#ifndef KVF_TELEMETRY_LEDGER_H
#define KVF_TELEMETRY_LEDGER_H

#include "base/traffic.h"
#include "telemetry/config.h"

#include <stdatomic.h>

#define LEDGER_PEERS 256 /* the last stands for all that came too late */
#define OTHER_PEERS "(others)"
#define LEDGER_ROUTES 8
#define PATHS_PER_BLOCK 64
#define BLOCKS_PER_PEER 4
#define PATH_BLOCKS 36 /* the first few stand for all peers that came too late */
#define NAME_BYTES (KVF_MAX_NAME_BYTES + 1)

typedef atomic_uint_least64_t tally;

/* Never changes once the file has its name. */
struct ledger_head {
    uint64_t magic;
    uint64_t pid, instance;
    uint32_t enabled, labels_process, bound_count;
    char host[NAME_BYTES], agent[NAME_BYTES], rank[32];
    struct bound bounds[MOST_BOUNDS];
};

struct ledger_peer {
    char name[NAME_BYTES];
    tally bytes[LEDGER_ROUTES][2];      /* by kvf_route and kvf_op */
    tally path_blocks[BLOCKS_PER_PEER]; /* 0: none */
};

struct ledger_page {
    struct ledger_head head;
    tally updated_ns;
    tally totals[EVENTS], latest[EVENTS];
    tally buckets[2][MOST_BOUNDS + 1]; /* of EVENT_XFER_TIME and EVENT_POST_TIME */
    tally peer_count;                  /* publishes their names */
    struct ledger_peer peers[LEDGER_PEERS];
    tally drops[DROP_REASONS];
    tally paths[PATH_BLOCKS][PATHS_PER_BLOCK][PATH_FIGURES];
};

/* The writer's side. One thread at a time. */
struct ledger {
    struct ledger_page *page; /* NULL while closed */
    int fd;
    size_t last_peer, path_blocks_taken;
    char draft_name[80]; /* the file's, behind a dot */
};

kvf_status ledger_open(struct ledger *ledger, int directory, const struct telemetry_config *config,
                       const char *agent_name);
void ledger_add(struct ledger *ledger, enum event event, uint64_t value);
void ledger_add_peer_bytes(struct ledger *ledger, const char *peer, kvf_route route, kvf_op op,
                           uint64_t bytes);
void ledger_add_path(struct ledger *ledger, const char *peer, unsigned path,
                     const struct path_traffic *traffic);
void ledger_add_drops(struct ledger *ledger, const uint64_t drops[DROP_REASONS]);
void ledger_remove(const struct ledger *ledger, int directory);
void ledger_close(struct ledger *ledger);

/* The reader's side. */
struct ledger_view {
    const struct ledger_page *page;
    bool alive;
};

struct ledger_views {
    struct ledger_view *items;
    size_t count;
};

/* Maps the directory's ledgers, oldest first, and deletes those that have been dead too long. */
kvf_status ledgers_read(const struct telemetry_config *config, struct ledger_views *views);
void ledgers_release(struct ledger_views *views);

#endif
