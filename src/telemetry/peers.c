#include "telemetry/peers.h"

#include <stdio.h>
#include <string.h>

/* The order in which rows are given up: the longest unchanged first, and never one in use. */
static uint64_t claim_of(const struct peers *peers, unsigned row)
{
    const atomic_counter *figures = peers->table->rows[row].figures;
    bool is_in_use =
        figures[PEER_IN_FLIGHT] || figures[PEER_CONNECTIONS] || figures[PEER_CONNECTIONS + 1];
    return is_in_use ? UINT64_MAX : peers->last_change[row];
}

/* The earlier peer's figures go nowhere: added to the others', they would show as new traffic. */
static void hand_over(struct peers *peers, unsigned index, const char *name)
{
    struct peer_row *row = &peers->table->rows[index];
    union peer_name padded = {0};
    snprintf(padded.text, sizeof padded.text, "%s", name);
    row->version++; /* pairs with peer_row_copy(), which sees it if it sees any store below */
    for (size_t i = 0; i < NAME_WORDS; i++)
        row->name.words[i] = padded.words[i];
    for (size_t i = 0; i < PEER_FIGURES; i++)
        row->figures[i] = 0;
    row->version++;
    for (size_t block = 0; block < PATH_BLOCKS; block++) {
        if (peers->block_owners[block] == index)
            peers->block_owners[block] = OTHERS_ROW;
    }
}

static bool is_of(const struct peers *peers, unsigned row, const char *name)
{
    return peers->last_change[row] && strcmp(peers->table->rows[row].name.text, name) == 0;
}

unsigned peers_find(struct peers *peers, const char *name, unsigned likely)
{
    if (is_of(peers, likely, name))
        return likely;
    unsigned found = OTHERS_ROW;
    uint64_t weakest = UINT64_MAX;
    /* Rows are first used in order. A peer that has the others' name counts among them. */
    for (unsigned row = OTHERS_ROW + 1; row < PEER_ROWS && weakest; row++) {
        if (is_of(peers, row, name))
            return row;
        if (claim_of(peers, row) < weakest && strcmp(name, OTHER_PEERS) != 0) {
            weakest = claim_of(peers, row);
            found = row;
        }
    }
    if (found != OTHERS_ROW || !peers->last_change[found])
        hand_over(peers, found, found == OTHERS_ROW ? OTHER_PEERS : name);
    peers->last_change[found] = ++peers->changes;
    return found;
}

void peers_add(struct peers *peers, unsigned row, size_t figure, int64_t amount)
{
    counter_add(&peers->table->rows[row].figures[figure], (uint64_t)amount);
    peers->last_change[row] = ++peers->changes;
}

/* Returns a block of zeros, or 0 if all are in use. */
static size_t take_path_block(struct peers *peers, unsigned row)
{
    size_t found = 0;
    uint64_t weakest = UINT64_MAX;
    for (size_t block = BLOCKS_PER_PEER; block < PATH_BLOCKS; block++) {
        unsigned owner = peers->block_owners[block];
        uint64_t claim = owner == OTHERS_ROW ? 0 : claim_of(peers, owner);
        if (owner != row && claim < weakest) {
            weakest = claim;
            found = block;
        }
    }
    if (!found)
        return 0;
    atomic_counter *theirs = peers->table->rows[peers->block_owners[found]].figures;
    for (size_t i = PEER_PATH_BLOCKS; i < PEER_PATH_BLOCKS + BLOCKS_PER_PEER; i++) {
        if (theirs[i] == found)
            theirs[i] = 0;
    }
    memset((void *)peers->table->paths[found], 0, sizeof peers->table->paths[found]);
    peers->block_owners[found] = row;
    return found;
}

void peers_add_path(struct peers *peers, const char *name, unsigned path,
                    const struct path_traffic *traffic)
{
    unsigned row = peers->path_row = peers_find(peers, name, peers->path_row);
    size_t part = path / PATHS_PER_BLOCK;
    atomic_counter *own = &peers->table->rows[row].figures[PEER_PATH_BLOCKS + part];
    if (!*own && row != OTHERS_ROW)
        *own = take_path_block(peers, row);
    atomic_counter *figures = peers->table->paths[*own ? *own : part][path % PATHS_PER_BLOCK];
    for (size_t i = 0; i < KVF_PATH_METRICS; i++) {
        if (i < KVF_PATH_RTT_NS)
            counter_add(&figures[i], traffic->figures[i]);
        else
            atomic_store_explicit(&figures[i], traffic->figures[i], memory_order_relaxed);
    }
}

bool peer_row_copy(const struct peer_row *row, struct peer_row *copy)
{
    uint64_t version = row->version;
    if (!version || version % 2)
        return false;
    for (size_t i = 0; i < NAME_WORDS; i++)
        atomic_init(&copy->name.words[i], row->name.words[i]);
    for (size_t i = 0; i < PEER_FIGURES; i++)
        atomic_init(&copy->figures[i], row->figures[i]);
    return row->version == version;
}
