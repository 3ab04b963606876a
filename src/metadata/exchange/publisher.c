#include "metadata/exchange/publisher.h"

#include "base/error.h"
#include "base/list.h"
#include "metadata/exchange/waiting.h"
#include "metadata/peers.h"
#include "sys/identity.h"
#include "sys/thread.h"

#include <stdlib.h>

#define MAX_KEEPALIVE_NS (10 * SECOND)
#define MAX_BACKOFF_NS (500 * MILLISECOND)
#define WITHDRAW_TIMEOUT_NS SECOND

/* Lets a namesake find out whether we are alive. No label is encoded like this. */
static const struct key_part addresses_label = {"%addresses"};

struct entry {
    struct list node;
    struct key_part label;
    struct writer blob; /* empty when the entry is only left to be erased */
};

struct publisher {
    const struct store *store;
    kvf_agent *owner;
    struct key_part agent;
    pthread_t thread;
    pthread_mutex_t lock; /* for all below; held while the store answers, to keep writes in order */
    void *connection;
    struct list entries;
    uint64_t token;        /* zero outside a session */
    uint64_t marked_token; /* the latest that the marker is known to have had; zero before any */
    bool incomplete;       /* the store may lack some entries */
    bool has_thread;
};

static void forget_entries(struct publisher *publisher)
{
    for (struct list *node; (node = list_pop(&publisher->entries));) {
        struct entry *entry = CONTAINER_OF(node, struct entry, node);
        free(entry->blob.data);
        free(entry);
    }
}

static kvf_status erase_entries(struct publisher *publisher, void *connection, uint64_t token)
{
    LIST_FOR_EACH (node, &publisher->entries) {
        kvf_status status = publisher->store->driver->erase(
            connection, publisher->agent.text, CONTAINER_OF(node, struct entry, node)->label.text,
            token);
        if (status)
            return status;
    }
    return KVF_OK;
}

static kvf_status write_entry(struct publisher *publisher, const struct entry *entry,
                              struct kvf_bytes blob)
{
    return publisher->store->driver->write(publisher->connection, publisher->agent.text,
                                           entry->label.text, publisher->token, blob);
}

/* Makes the store hold our session, given the token that its marker has now. */
static kvf_status restore(struct publisher *publisher, uint64_t found)
{
    const struct store_driver *driver = publisher->store->driver;
    kvf_status status = KVF_OK;
    if (found != publisher->token) {
        publisher->incomplete = true;
        if (found)
            status = driver->erase_marker(publisher->connection, publisher->agent.text, ANY_TOKEN);
        if (!status)
            status = driver->write_marker(publisher->connection, publisher->agent.text,
                                          publisher->token);
    }
    if (!status)
        publisher->marked_token = publisher->token;
    LIST_FOR_EACH (node, &publisher->entries) {
        const struct entry *entry = CONTAINER_OF(node, struct entry, node);
        if (!status && publisher->incomplete && entry->blob.length)
            status = write_entry(publisher, entry,
                                 (struct kvf_bytes){entry->blob.data, entry->blob.length});
    }
    if (!status)
        publisher->incomplete = false;
    return status;
}

static kvf_status refresh(struct publisher *publisher)
{
    const struct store_driver *driver = publisher->store->driver;
    uint64_t found;
    kvf_status status =
        driver->renew ? driver->renew(publisher->connection, publisher->token) : KVF_OK;
    if (!status)
        status = driver->read_marker(publisher->connection, publisher->agent.text, &found);
    if (status)
        return status;
    if (!found || found == publisher->token)
        return restore(publisher, found);
    kvf_log(KVF_LOG_WARN, "another agent named '%s' has taken over its entries in %s",
            publisher->agent.text, publisher->store->name);
    forget_entries(publisher);
    publisher->token = 0;
    return KVF_OK;
}

static void *keep_alive(void *argument)
{
    struct publisher *publisher = argument;
    const struct store *store = publisher->store;
    uint64_t keepalive_ns = min_u64(store->config.lease_s * SECOND / 3, MAX_KEEPALIVE_NS);
    unsigned failures = 0;
    for (uint64_t wait_ns = keepalive_ns; !readable_by(store->cancel_fd, clock_ns() + wait_ns);) {
        pthread_mutex_lock(&publisher->lock);
        kvf_status status = publisher->token ? refresh(publisher) : KVF_OK;
        pthread_mutex_unlock(&publisher->lock);
        if (status && status != KVF_ERR_CANCELED && !failures)
            kvf_log(KVF_LOG_WARN, "cannot keep the metadata of '%s' published, and will retry: %s",
                    publisher->agent.text, kvf_last_error());
        wait_ns = status ? backoff_ns(MIN_BACKOFF_NS, MAX_BACKOFF_NS, failures) : keepalive_ns;
        failures = status ? failures + 1 : 0;
    }
    return NULL;
}

kvf_status publisher_create(const struct store *store, kvf_agent *agent,
                            struct publisher **publisher_out)
{
    struct publisher *publisher = calloc(1, sizeof *publisher);
    if (!publisher)
        return FAIL_NO_MEMORY("a store's client");
    kvf_status status =
        store->driver->open(&store->config, store->cancel_fd, &publisher->connection);
    if (status) {
        free(publisher);
        return status;
    }
    publisher->store = store;
    publisher->owner = agent;
    publisher->agent = key_part(kvf_agent_name(agent));
    pthread_mutex_init(&publisher->lock, NULL);
    list_init(&publisher->entries);
    *publisher_out = publisher;
    return KVF_OK;
}

/* Nobody should fetch a closed agent. The marker stays, so that peers can still finish with us:
 * collect their last results, and remove us themselves. */
static void withdraw_entries(struct publisher *publisher)
{
    const struct store_driver *driver = publisher->store->driver;
    struct store_config config = publisher->store->config;
    config.timeout_ns = min_u64(config.timeout_ns, WITHDRAW_TIMEOUT_NS);
    void *connection;
    if (driver->open(&config, -1, &connection))
        return;
    uint64_t found;
    if (driver->read_marker(connection, publisher->agent.text, &found) ||
        (found == publisher->token && erase_entries(publisher, connection, found)))
        kvf_log(KVF_LOG_INFO, "cannot withdraw the metadata of '%s': %s", publisher->agent.text,
                kvf_last_error());
    driver->close(connection);
}

void publisher_destroy(struct publisher *publisher)
{
    if (publisher->has_thread)
        pthread_join(publisher->thread, NULL);
    publisher->store->driver->close(publisher->connection);
    if (publisher->token)
        withdraw_entries(publisher);
    forget_entries(publisher);
    pthread_mutex_destroy(&publisher->lock);
    free(publisher);
}

static struct entry *entry_for(struct publisher *publisher, const struct key_part *label)
{
    LIST_FOR_EACH (node, &publisher->entries) {
        struct entry *entry = CONTAINER_OF(node, struct entry, node);
        if (strcmp(entry->label.text, label->text) == 0)
            return entry;
    }
    struct entry *entry = calloc(1, sizeof *entry);
    if (entry) {
        entry->label = *label;
        list_append(&publisher->entries, &entry->node);
    }
    return entry;
}

static kvf_status begin_session(struct publisher *publisher)
{
    const struct kvf_metadata_opts no_regions = {.size = sizeof no_regions,
                                                 .flags = KVF_METADATA_PARTIAL};
    struct entry *entry = entry_for(publisher, &addresses_label);
    uint64_t id;
    void *blob;
    size_t length;
    kvf_status status = entry ? random_id(&id) : FAIL_NO_MEMORY("metadata");
    if (!status)
        status = kvf_metadata_export(publisher->owner, &no_regions, &blob, &length);
    if (status)
        return status;
    writer_reset(&entry->blob);
    entry->blob = (struct writer){.data = blob, .length = length};
    publisher->token = max_u64(id >> 1, 1); /* etcd's lease IDs are signed */
    return KVF_OK;
}

static bool is_foreign(const struct publisher *publisher, uint64_t token)
{
    return token && token != publisher->token && token != publisher->marked_token;
}

/* Refuses the name while the agent that has the marker answers. */
static kvf_status check_name_is_free(struct publisher *publisher, uint64_t found)
{
    if (!is_foreign(publisher, found))
        return KVF_OK;
    struct writer blob = {0};
    kvf_status status = publisher->store->driver->read(publisher->connection, publisher->agent.text,
                                                       addresses_label.text, &blob);
    bool is_alive = false;
    if (!status)
        status = agent_probe_blob(publisher->owner, (struct kvf_bytes){blob.data, blob.length},
                                  &is_alive);
    if (!status && is_alive)
        status = KVF_FAIL(KVF_ERR_NAME_TAKEN,
                          "another agent named '%s' has published in %s, and is still alive. "
                          "Give each agent its own name",
                          kvf_agent_name(publisher->owner), publisher->store->name);
    free(blob.data);
    return status;
}

static kvf_status send_once(struct publisher *publisher, const struct key_part *label,
                            struct kvf_bytes blob)
{
    uint64_t found;
    kvf_status status =
        publisher->store->driver->read_marker(publisher->connection, publisher->agent.text, &found);
    if (!status)
        status = check_name_is_free(publisher, found);
    if (!status && !publisher->has_thread) {
        status = thread_start("kvf-publish", keep_alive, publisher, &publisher->thread);
        publisher->has_thread = !status;
    }
    if (!status && !publisher->token)
        status = begin_session(publisher);
    if (!status)
        status = restore(publisher, found);
    if (status)
        return status;

    struct writer copy = {0};
    write_raw(&copy, blob.data, blob.length);
    struct entry *entry = copy.failed ? NULL : entry_for(publisher, label);
    status = entry ? write_entry(publisher, entry, blob) : FAIL_NO_MEMORY("metadata");
    if (status) {
        free(copy.data);
        return status;
    }
    writer_reset(&entry->blob);
    entry->blob = copy;
    return KVF_OK;
}

kvf_status publisher_send(struct publisher *publisher, const char *label, struct kvf_bytes blob)
{
    struct key_part part = key_part(label);
    uint64_t deadline = clock_ns() + publisher->store->timeout_ns;
    for (unsigned attempts = 0;; attempts++) {
        pthread_mutex_lock(&publisher->lock);
        kvf_status status = send_once(publisher, &part, blob);
        pthread_mutex_unlock(&publisher->lock);
        if (status != KVF_ERR_DISCONNECTED || clock_ns() >= deadline)
            return status;
        uint64_t wait_ns = backoff_ns(MIN_BACKOFF_NS, MAX_BACKOFF_NS, attempts);
        poll_until(NULL, 0, min_u64(clock_ns() + wait_ns, deadline));
    }
}

/* The session ends even if the store cannot be told, so that a lease runs out. */
kvf_status publisher_invalidate(struct publisher *publisher)
{
    const struct store_driver *driver = publisher->store->driver;
    uint64_t found = 0;
    pthread_mutex_lock(&publisher->lock);
    kvf_status status = driver->read_marker(publisher->connection, publisher->agent.text, &found);
    bool is_replaced = is_foreign(publisher, found);
    /* An agent that has never held the name clears what an earlier run left, if that has ended. */
    if (!status && !publisher->marked_token) {
        status = check_name_is_free(publisher, found);
        is_replaced = status == KVF_ERR_NAME_TAKEN;
        status = is_replaced ? KVF_OK : status;
    }
    publisher->token = 0;
    LIST_FOR_EACH (node, &publisher->entries)
        writer_reset(&CONTAINER_OF(node, struct entry, node)->blob);
    if (!status && !is_replaced && !driver->has_transactions)
        status = erase_entries(publisher, publisher->connection, found);
    if (!status)
        forget_entries(publisher);
    if (!status && !is_replaced)
        status = driver->erase_marker(publisher->connection, publisher->agent.text, found);
    pthread_mutex_unlock(&publisher->lock);
    return status;
}
