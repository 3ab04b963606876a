#include "relay/losses.h"

#include <kvferry/backend.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct loss {
    struct list node;
    uint64_t count;
    char peer[];
};

void losses_init(struct losses *losses)
{
    pthread_mutex_init(&losses->lock, NULL);
    list_init(&losses->unreported);
}

void losses_destroy(struct losses *losses)
{
    for (struct list *node; (node = list_pop(&losses->unreported));)
        free(CONTAINER_OF(node, struct loss, node));
    pthread_mutex_destroy(&losses->lock);
}

uint64_t losses_take(struct losses *losses, const char *peer)
{
    pthread_mutex_lock(&losses->lock);
    uint64_t count = losses->unnamed;
    losses->unnamed = 0;
    LIST_FOR_EACH (node, &losses->unreported) {
        struct loss *loss = CONTAINER_OF(node, struct loss, node);
        if (peer && strcmp(peer, loss->peer) != 0)
            continue;
        count += loss->count;
        list_remove(node);
        free(loss);
    }
    pthread_mutex_unlock(&losses->lock);
    return count;
}

static uint64_t *count_for(struct losses *losses, const char *peer)
{
    LIST_FOR_EACH (node, &losses->unreported) {
        struct loss *loss = CONTAINER_OF(node, struct loss, node);
        if (strcmp(peer, loss->peer) == 0)
            return &loss->count;
    }
    struct loss *loss = calloc(1, sizeof *loss + strlen(peer) + 1);
    if (!loss)
        return &losses->unnamed;
    memcpy(loss->peer, peer, strlen(peer) + 1);
    list_append(&losses->unreported, &loss->node);
    return &loss->count;
}

void losses_add(struct losses *losses, const char *peer, uint64_t count, const char *why)
{
    if (!count)
        return;
    pthread_mutex_lock(&losses->lock);
    *count_for(losses, peer) += count;
    pthread_mutex_unlock(&losses->lock);
    atomic_fetch_add(&losses->total, count);
    kvf_log(KVF_LOG_WARN, "%" PRIu64 " notifications to peer '%s' may not have arrived: %s", count,
            peer, why);
}
