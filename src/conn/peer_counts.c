#include "conn/peer_counts.h"

#include <stdlib.h>
#include <string.h>

struct entry {
    struct list node;
    uint64_t count;
    char peer[];
};

void peer_counts_init(struct peer_counts *counts)
{
    pthread_mutex_init(&counts->lock, NULL);
    list_init(&counts->entries);
}

void peer_counts_destroy(struct peer_counts *counts)
{
    peer_counts_take(counts, NULL);
    pthread_mutex_destroy(&counts->lock);
}

uint64_t peer_counts_add(struct peer_counts *counts, const char *peer, uint64_t more)
{
    struct entry *entry = NULL;
    pthread_mutex_lock(&counts->lock);
    LIST_FOR_EACH (node, &counts->entries) {
        if (strcmp(peer, CONTAINER_OF(node, struct entry, node)->peer) == 0)
            entry = CONTAINER_OF(node, struct entry, node);
    }
    struct entry *added = entry || !more ? NULL : calloc(1, sizeof *added + strlen(peer) + 1);
    if (added) {
        entry = added;
        memcpy(entry->peer, peer, strlen(peer) + 1);
        list_append(&counts->entries, &entry->node);
    }
    uint64_t count = entry ? entry->count += more : 0;
    pthread_mutex_unlock(&counts->lock);
    return count;
}

uint64_t peer_counts_take(struct peer_counts *counts, const char *peer)
{
    uint64_t count = 0;
    pthread_mutex_lock(&counts->lock);
    LIST_FOR_EACH (node, &counts->entries) {
        struct entry *entry = CONTAINER_OF(node, struct entry, node);
        if (peer && strcmp(peer, entry->peer) != 0)
            continue;
        count += entry->count;
        list_remove(node);
        free(entry);
    }
    pthread_mutex_unlock(&counts->lock);
    return count;
}
