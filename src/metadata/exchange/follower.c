#include "metadata/exchange/follower.h"

#include "base/error.h"

#include "metadata/exchange/fetcher.h"
#include "metadata/exchange/waiting.h"
#include "metadata/peers.h"

#include "sys/thread.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_SPARE_CONNECTIONS 4
#define MAX_BACKOFF_NS SECOND

struct followed {
    struct list node;
    char name[KVF_MAX_NAME_BYTES + 1];
    struct key_part key;
    uint64_t token, instance;
    uint64_t check_at; /* when to read its marker again */
    bool has_grace;    /* the store was away, and may have lost the marker */
};

/* A removed peer is fenced on a thread of its own, since a dead one takes a second. */
struct fencing {
    struct list node;
    kvf_agent *agent;
    char name[KVF_MAX_NAME_BYTES + 1];
    pthread_t thread;
    atomic_bool has_ended;
};

struct follower {
    const struct store *store;
    kvf_agent *agent;
    int wake_fd;
    pthread_t thread;
    void *connection;     /* the thread's */
    pthread_mutex_t lock; /* for all below, and for adding and removing the agent's peers */
    struct list peers;    /* only the thread takes any out */
    struct list fencings;
    void *spares[MAX_SPARE_CONNECTIONS];
    size_t spare_count;
    bool has_thread;
};

static void *fence(void *argument)
{
    struct fencing *fencing = argument;
    agent_fence_peer(fencing->agent, fencing->name);
    atomic_store(&fencing->has_ended, true);
    return NULL;
}

static void join_fencings(struct list *fencings)
{
    for (struct list *node; (node = list_pop(fencings));) {
        struct fencing *fencing = CONTAINER_OF(node, struct fencing, node);
        pthread_join(fencing->thread, NULL);
        free(fencing);
    }
}

/* Under the lock. Moves the fencings that have ended, and those of `name`, to `taken`. */
static void take_fencings(struct follower *follower, const char *name, struct list *taken)
{
    list_init(taken);
    LIST_FOR_EACH (node, &follower->fencings) {
        struct fencing *fencing = CONTAINER_OF(node, struct fencing, node);
        if (atomic_load(&fencing->has_ended) || strcmp(fencing->name, name) == 0) {
            list_remove(node);
            list_append(taken, node);
        }
    }
}

/* Under the lock. */
static void remove_peer(struct follower *follower, const struct followed *peer)
{
    if (agent_forget_instance(follower->agent, peer->name, peer->instance))
        return;
    kvf_log(KVF_LOG_INFO, "removed peer '%s', whose metadata has left %s", peer->name,
            follower->store->name);
    struct list ended;
    take_fencings(follower, "", &ended);
    join_fencings(&ended);

    struct fencing *fencing = calloc(1, sizeof *fencing);
    if (fencing) {
        fencing->agent = follower->agent;
        memcpy(fencing->name, peer->name, sizeof peer->name);
    }
    if (fencing && thread_start("kvf-fence", fence, fencing, &fencing->thread) == KVF_OK) {
        list_append(&follower->fencings, &fencing->node);
    } else {
        free(fencing);
        agent_fence_peer(follower->agent, peer->name);
    }
}

static struct followed *first_due(struct follower *follower)
{
    struct followed *first = NULL;
    LIST_FOR_EACH (node, &follower->peers) {
        struct followed *peer = CONTAINER_OF(node, struct followed, node);
        if (!first || peer->check_at < first->check_at)
            first = peer;
    }
    return first;
}

static struct followed *find(struct follower *follower, const struct key_part *key)
{
    LIST_FOR_EACH (node, &follower->peers) {
        struct followed *peer = CONTAINER_OF(node, struct followed, node);
        if (strcmp(peer->key.text, key->text) == 0)
            return peer;
    }
    return NULL;
}

/* Under the lock, which it releases while it waits for the store. */
static kvf_status check_marker(struct follower *follower, struct followed *peer)
{
    const struct store *store = follower->store;
    uint64_t found;
    peer->check_at = NEVER;
    pthread_mutex_unlock(&follower->lock);
    kvf_status status = store->driver->read_marker(follower->connection, peer->key.text, &found);
    pthread_mutex_lock(&follower->lock);
    if (status || peer->check_at != NEVER) /* fetched again, so what was read may be stale */
        return status;

    bool has_grace = peer->has_grace;
    peer->has_grace = false;
    if (!found && has_grace) {
        /* A peer that is alive puts its marker back well within a lease. */
        peer->check_at = clock_ns() + store->config.lease_s * SECOND;
    } else if (found != peer->token) {
        remove_peer(follower, peer);
        list_remove(&peer->node);
        free(peer);
    }
    return KVF_OK;
}

/* Under the lock, which it releases while it waits for the store. */
static kvf_status await_erasure(struct follower *follower, uint64_t deadline)
{
    struct key_part erased;
    pthread_mutex_unlock(&follower->lock);
    kvf_status status = follower->store->driver->next_erased(follower->connection,
                                                             follower->wake_fd, deadline, &erased);
    event_clear(follower->wake_fd);
    pthread_mutex_lock(&follower->lock);
    struct followed *peer = status == KVF_OK ? find(follower, &erased) : NULL;
    if (peer) {
        peer->check_at = 0;
        peer->has_grace = false;
    }
    return status == KVF_IN_PROGRESS ? KVF_OK : status;
}

/* Returns when the watch breaks. */
static void follow_watch(struct follower *follower)
{
    pthread_mutex_lock(&follower->lock);
    for (kvf_status status = KVF_OK; !status;) {
        struct followed *peer = first_due(follower);
        uint64_t due = peer ? peer->check_at : NEVER;
        status =
            peer && due <= clock_ns() ? check_marker(follower, peer) : await_erasure(follower, due);
    }
    pthread_mutex_unlock(&follower->lock);
}

static void recheck_all(struct follower *follower)
{
    pthread_mutex_lock(&follower->lock);
    LIST_FOR_EACH (node, &follower->peers) {
        struct followed *peer = CONTAINER_OF(node, struct followed, node);
        peer->check_at = 0;
        peer->has_grace = true;
    }
    pthread_mutex_unlock(&follower->lock);
}

static void *follow(void *argument)
{
    struct follower *follower = argument;
    const struct store *store = follower->store;
    unsigned failures = 0;
    do {
        if (store->driver->watch(follower->connection) == KVF_OK) {
            uint64_t since = clock_ns();
            follow_watch(follower);
            if (clock_ns() - since > MAX_BACKOFF_NS)
                failures = 0;
        }
        if (!failures && !readable_by(store->cancel_fd, 0))
            kvf_log(KVF_LOG_WARN, "cannot watch for invalidated peers, and will retry: %s",
                    kvf_last_error());
        recheck_all(follower);
    } while (!readable_by(store->cancel_fd,
                          clock_ns() + backoff_ns(MIN_BACKOFF_NS, MAX_BACKOFF_NS, failures++)));
    return NULL;
}

kvf_status follower_create(const struct store *store, kvf_agent *agent,
                           struct follower **follower_out)
{
    struct follower *follower = calloc(1, sizeof *follower);
    if (!follower)
        return FAIL_NO_MEMORY("a store's client");
    kvf_status status = event_open(&follower->wake_fd);
    if (!status)
        status = store->driver->open(&store->config, store->cancel_fd, &follower->connection);
    if (status) {
        close_fd(&follower->wake_fd);
        free(follower);
        return status;
    }
    follower->store = store;
    follower->agent = agent;
    pthread_mutex_init(&follower->lock, NULL);
    list_init(&follower->peers);
    list_init(&follower->fencings);
    *follower_out = follower;
    return KVF_OK;
}

void follower_destroy(struct follower *follower)
{
    const struct store_driver *driver = follower->store->driver;
    if (follower->has_thread)
        pthread_join(follower->thread, NULL);
    join_fencings(&follower->fencings);
    driver->close(follower->connection);
    for (size_t i = 0; i < follower->spare_count; i++)
        driver->close(follower->spares[i]);
    for (struct list *node; (node = list_pop(&follower->peers));)
        free(CONTAINER_OF(node, struct followed, node));
    close_fd(&follower->wake_fd);
    pthread_mutex_destroy(&follower->lock);
    free(follower);
}

static kvf_status borrow_connection(struct follower *follower, void **connection_out)
{
    const struct store *store = follower->store;
    pthread_mutex_lock(&follower->lock);
    *connection_out = follower->spare_count ? follower->spares[--follower->spare_count] : NULL;
    pthread_mutex_unlock(&follower->lock);
    return *connection_out ? KVF_OK
                           : store->driver->open(&store->config, store->cancel_fd, connection_out);
}

static void return_connection(struct follower *follower, void *connection)
{
    pthread_mutex_lock(&follower->lock);
    bool kept = follower->spare_count < MAX_SPARE_CONNECTIONS;
    if (kept)
        follower->spares[follower->spare_count++] = connection;
    pthread_mutex_unlock(&follower->lock);
    if (!kept)
        follower->store->driver->close(connection);
}

/* The marker is read on both sides of the entry, to be sure whose session that belongs to. */
static kvf_status download(struct follower *follower, struct followed *peer, const char *label,
                           struct writer *blob)
{
    const struct store *store = follower->store;
    struct key_part label_key = key_part(label);
    void *connection;
    kvf_status status = borrow_connection(follower, &connection);
    if (status)
        return status;
    uint64_t token_after = 0;
    status = store->driver->read_marker(connection, peer->key.text, &peer->token);
    if (!status)
        status = store->driver->read(connection, peer->key.text, label_key.text, blob);
    if (!status && blob->length)
        status = store->driver->read_marker(connection, peer->key.text, &token_after);
    if (!status && (!blob->length || token_after != peer->token))
        status = KVF_FAIL(KVF_ERR_NOT_FOUND, "it has published nothing under the label '%s' in %s",
                          label, store->name);
    return_connection(follower, connection);
    return status;
}

/* Under the lock. Takes over *fetched if the peer is new. An entry without a marker was written by
 * some other program, and has no session to follow. */
static kvf_status admit(struct follower *follower, struct followed **fetched, struct kvf_bytes blob)
{
    struct followed *peer = *fetched;
    if (!follower->has_thread) {
        kvf_status status = thread_start("kvf-follow", follow, follower, &follower->thread);
        if (status)
            return status;
        follower->has_thread = true;
    }
    struct followed *known = find(follower, &peer->key);
    if (known && peer->token && known->token != peer->token && known->instance == peer->instance)
        remove_peer(follower, known);
    kvf_status status = agent_add_peer_at_once(follower->agent, blob);
    if (status || !peer->token)
        return status;

    /* Checked at once: the watch may have passed over an invalidation since the download. */
    if (known) {
        known->token = peer->token;
        known->instance = peer->instance;
        known->check_at = 0;
    } else {
        list_append(&follower->peers, &peer->node);
        *fetched = NULL;
    }
    event_raise(follower->wake_fd);
    return KVF_OK;
}

kvf_status follower_fetch(struct follower *follower, const char *name, const char *label,
                          bool *is_permanent)
{
    struct followed *peer = calloc(1, sizeof *peer);
    if (!peer)
        return FAIL_NO_MEMORY("a peer");
    snprintf(peer->name, sizeof peer->name, "%s", name);
    peer->key = key_part(name);

    struct writer blob = {0};
    kvf_status status = download(follower, peer, label, &blob);
    struct kvf_bytes bytes = {blob.data, blob.length};
    *is_permanent = status == KVF_ERR_BACKEND; /* the store refuses us, as for a wrong password */
    if (!status) {
        status = identify_blob(bytes, name, &peer->instance);
        *is_permanent = status != KVF_OK;
    }
    while (!status) {
        /* A predecessor's bytes must not land after its successor's. */
        struct list fencings;
        pthread_mutex_lock(&follower->lock);
        take_fencings(follower, name, &fencings);
        pthread_mutex_unlock(&follower->lock);
        join_fencings(&fencings);

        pthread_mutex_lock(&follower->lock);
        status = admit(follower, &peer, bytes);
        pthread_mutex_unlock(&follower->lock);
        if (status != KVF_IN_PROGRESS)
            break;
        /* Without the lock, since this waits for a namesake's answer. */
        status = kvf_peer_add(follower->agent, bytes.data, bytes.length, NULL);
    }
    /* Not found may also mean that the addresses are in an entry that is still being fetched. */
    *is_permanent |= status != KVF_ERR_NOT_FOUND && status != KVF_ERR_DISCONNECTED;
    free(blob.data);
    free(peer);
    return status;
}
