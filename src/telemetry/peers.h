/* The figures of each peer, in a table of fixed size within the counters' file. A peer keeps its
 * row while it has a connection or a request in flight. After that, a new peer may take it. */
#ifndef KVF_TELEMETRY_PEERS_H
#define KVF_TELEMETRY_PEERS_H

#include "base/traffic.h"
#include "telemetry/config.h"

#include <stdatomic.h>

#define PEER_ROWS 256
#define OTHER_PEERS "(others)"
#define PATHS_PER_BLOCK 64
#define BLOCKS_PER_PEER 4
#define PATH_BLOCKS 36 /* the first few stand for all peers that find none free */
#define NAME_BYTES (KVF_MAX_NAME_BYTES + 1)
#define NAME_WORDS ((NAME_BYTES + 7) / 8)

typedef atomic_uint_least64_t atomic_counter;

/* Of the bytes, as this agent sees them. */
enum direction {
    DIRECTION_RX,
    DIRECTION_TX,
    DIRECTIONS
};

/* Where each kind begins among a row's figures. */
enum peer_figure {
    PEER_IN_FLIGHT = 0,
    PEER_CONNECTIONS = PEER_IN_FLIGHT + 1,                     /* outbound, then inbound */
    PEER_BYTES = PEER_CONNECTIONS + 2,                         /* by route, then by direction */
    PEER_SERVED_BYTES = PEER_BYTES + DIRECTIONS * ROUTE_COUNT, /* likewise */
    PEER_ERRORS = PEER_SERVED_BYTES + DIRECTIONS * ROUTE_COUNT,
    PEER_TIME_SUM = PEER_ERRORS + LAST_ERROR_EVENT - FIRST_ERROR_EVENT + 1,
    PEER_TIME_BUCKETS = PEER_TIME_SUM + 1,
    PEER_PATH_BLOCKS = PEER_TIME_BUCKETS + MAX_BOUNDS + 1, /* 0: none */
    PEER_FIGURES = PEER_PATH_BLOCKS + BLOCKS_PER_PEER,
};

union peer_name {
    char text[NAME_BYTES];
    atomic_counter words[NAME_WORDS]; /* for a reader that races with the writer */
};

struct peer_row {
    atomic_counter version; /* 0 until it is used; odd while it passes to another peer */
    union peer_name name;
    atomic_counter figures[PEER_FIGURES];
};

struct peer_table {
    struct peer_row rows[PEER_ROWS];
    atomic_counter paths[PATH_BLOCKS][PATHS_PER_BLOCK][KVF_PATH_METRICS];
};

/* The writer's side. One thread at a time. */
struct peers {
    struct peer_table *table;
    uint64_t changes, last_change[PEER_ROWS]; /* 0: never */
    unsigned block_owners[PATH_BLOCKS];       /* OTHERS_ROW: free */
    unsigned path_row;                        /* the latest */
};

/* There is one writer, so this needs no atomic addition. */
static inline void counter_add(atomic_counter *total, uint64_t value)
{
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + value,
                          memory_order_relaxed);
}

/* Gives the peer a row if it has none, or else returns OTHERS_ROW. `likely` is tried first. */
unsigned peers_find(struct peers *peers, const char *name, unsigned likely);
void peers_add(struct peers *peers, unsigned row, size_t figure, int64_t amount);
void peers_add_path(struct peers *peers, const char *name, unsigned path,
                    const struct path_traffic *traffic);

/* For a reader in any process. False if the row is unused, or changed hands meanwhile. */
bool peer_row_copy(const struct peer_row *row, struct peer_row *copy);

#endif
