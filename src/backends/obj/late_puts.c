/* PUTs that were left for silence although the server may have all of them. S3 cannot take one
 * back, and it could land over the key's next WRITE. So that waits for as long as the PUT would
 * have been awaited. */
#include "backends/obj/obj.h"

#include <stdlib.h>

struct late_put {
    struct list node;
    uint64_t until_ns;
    char key[];
};

bool late_puts_add(struct store *store, const char *key, uint64_t until_ns)
{
    struct late_put *put = malloc(sizeof *put + strlen(key) + 1);
    if (!put)
        return false;
    put->until_ns = until_ns;
    stpcpy(put->key, key);
    pthread_mutex_lock(&store->lock);
    list_append(&store->late_puts, &put->node);
    pthread_mutex_unlock(&store->lock);
    return true;
}

uint64_t late_puts_end_ns(struct store *store, const char *key)
{
    uint64_t now = clock_ns();
    uint64_t end_ns = 0;
    pthread_mutex_lock(&store->lock);
    LIST_FOR_EACH (node, &store->late_puts) {
        struct late_put *put = CONTAINER_OF(node, struct late_put, node);
        if (put->until_ns <= now) {
            list_remove(node);
            free(put);
        } else if (strcmp(put->key, key) == 0) {
            end_ns = max_u64(end_ns, put->until_ns);
        }
    }
    pthread_mutex_unlock(&store->lock);
    if (end_ns)
        kvf_log(KVF_LOG_WARN,
                "a WRITE to object '%.200s' waits %.1f s, since an earlier PUT that "
                "got no answer could land over it",
                key, (double)(end_ns - now) / SECOND);
    return end_ns;
}

void late_puts_free(struct store *store)
{
    for (struct list *node; (node = list_pop(&store->late_puts));)
        free(CONTAINER_OF(node, struct late_put, node));
}
