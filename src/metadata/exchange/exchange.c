/* The public calls: they check their arguments, and choose between a listener and the store. */
#include "base/error.h"
#include "base/sized.h"
#include "metadata/exchange/client.h"
#include "metadata/exchange/fetcher.h"
#include "metadata/exchange/follower.h"

#include "metadata/exchange/publisher.h"
#include "metadata/exchange/server.h"
#include "sys/fork.h"
#include "sys/poller.h"
#include "sys/secret.h"

#include <kvferry/exchange.h>

#include <stdlib.h>

#define DEFAULT_LABEL "metadata"

struct kvf_exchange {
    kvf_agent *agent;
    unsigned forks;            /* process_forks when it was made */
    char *secret;              /* or NULL */
    uint64_t fetch_timeout_ms; /* 0: the default of each path */
    struct fetcher fetcher;
    struct server *server; /* NULL without a listener */
    struct store store;
    struct publisher *publisher; /* these two are NULL without a store */
    struct follower *follower;
};

static kvf_status attempt_fetch(void *owner, const struct fetch_request *request, int cancel_fd,
                                uint64_t deadline, bool *is_permanent)
{
    kvf_exchange *exchange = owner;
    if (!request->listener.host[0])
        return follower_fetch(exchange->follower, request->peer, request->label, is_permanent);

    struct writer blob = {0};
    uint64_t instance;
    /* A silent listener holds the fetch up for a second past its deadline at most. */
    uint64_t left_ns = min_u64(deadline - min_u64(deadline, clock_ns()), IO_TIMEOUT_NS - 1);
    kvf_status status = client_fetch(&request->listener, exchange->secret, cancel_fd,
                                     (left_ns / SECOND + 1) * SECOND, &blob);
    *is_permanent = status != KVF_ERR_DISCONNECTED && status != KVF_ERR_BUSY;
    if (!status)
        status =
            identify_blob((struct kvf_bytes){blob.data, blob.length}, request->peer, &instance);
    if (!status)
        status = kvf_peer_add(exchange->agent, blob.data, blob.length, NULL);
    free(blob.data);
    return status;
}

static kvf_status start_listening(kvf_exchange *exchange, const struct kvf_exchange_opts *opts)
{
    if (opts->listen_port < 0 || opts->listen_port > UINT16_MAX)
        return KVF_FAIL(KVF_ERR_INVALID, "cannot listen on port %d: ports go from 0 to 65535",
                        opts->listen_port);
    bool is_given = opts->listen_address && *opts->listen_address;
    char *setting = NULL;
    kvf_status status = is_given ? KVF_OK : kvf_setting("KVFERRY_LISTEN_ADDRESS", &setting);
    if (!status)
        status = server_start(exchange->agent, exchange->secret,
                              is_given ? opts->listen_address : setting, opts->listen_port,
                              &exchange->server);
    kvf_free(setting);
    return status;
}

kvf_status kvf_exchange_create(kvf_agent *agent, const struct kvf_exchange_opts *user_opts,
                               kvf_exchange **exchange_out)
{
    if (!agent || !exchange_out)
        return KVF_FAIL(KVF_ERR_INVALID, "agent or exchange_out is NULL");
    struct kvf_exchange_opts opts;
    kvf_status status = sized_read(&opts, sizeof opts, user_opts);
    if (!status)
        status = check_flags(opts.flags, KVF_EXCHANGE_LISTEN);
    if (status)
        return status;

    kvf_exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return FAIL_NO_MEMORY("an exchange");
    exchange->agent = agent;
    exchange->forks = process_forks;
    fetcher_init(&exchange->fetcher, attempt_fetch, exchange);

    struct store *store = &exchange->store;
    status = store_configure(store);
    if (!status)
        status = secret_load(&exchange->secret);
    if (!status)
        status = kvf_setting_number("KVFERRY_FETCH_TIMEOUT_MS", &exchange->fetch_timeout_ms);
    if (opts.fetch_timeout_ms) {
        exchange->fetch_timeout_ms = opts.fetch_timeout_ms;
        store->timeout_ns = opts.fetch_timeout_ms * MILLISECOND;
    }
    if (!status && store->driver)
        status = publisher_create(store, agent, &exchange->publisher);
    if (!status && store->driver)
        status = follower_create(store, agent, &exchange->follower);
    if (!status && (opts.flags & KVF_EXCHANGE_LISTEN))
        status = start_listening(exchange, &opts);
    if (status) {
        kvf_exchange_destroy(exchange);
        return status;
    }
    *exchange_out = exchange;
    return KVF_OK;
}

void kvf_exchange_destroy(kvf_exchange *exchange)
{
    if (!exchange || exchange->forks != process_forks)
        return;
    if (exchange->server)
        server_stop(exchange->server);
    if (exchange->store.cancel_fd >= 0)
        event_raise(exchange->store.cancel_fd);
    fetcher_destroy(&exchange->fetcher);
    if (exchange->follower)
        follower_destroy(exchange->follower);
    if (exchange->publisher)
        publisher_destroy(exchange->publisher);
    store_destroy(&exchange->store);
    secret_free(exchange->secret);
    free(exchange);
}

int kvf_exchange_port(const kvf_exchange *exchange)
{
    return exchange && exchange->server ? server_port(exchange->server) : 0;
}

static kvf_status check_usable(const kvf_exchange *exchange)
{
    if (!exchange)
        return FAIL_NULL(exchange);
    if (exchange->forks != process_forks)
        return KVF_FAIL(KVF_ERR_CLOSED, "a forked child cannot use its parent's metadata exchange");
    return KVF_OK;
}

static kvf_status copy_name(const char *kind, const char *text, char copy[KVF_MAX_NAME_BYTES + 1])
{
    if (!text || !*text)
        return KVF_FAIL(KVF_ERR_INVALID, "the %s is empty", kind);
    if (strlen(text) > KVF_MAX_NAME_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the %s '%.40s...' has over %d bytes", kind, text,
                        KVF_MAX_NAME_BYTES);
    memcpy(copy, text, strlen(text) + 1);
    return KVF_OK;
}

/* Fills in either the listener or the label. */
static kvf_status route(const kvf_exchange *exchange, const char *host, int port, const char *label,
                        struct fetch_request *request)
{
    *request = (struct fetch_request){.peer = ""};
    kvf_status status = check_usable(exchange);
    if (status)
        return status;
    if (host && *host) {
        if (port < 1 || port > UINT16_MAX)
            return KVF_FAIL(KVF_ERR_INVALID, "a listener's port is from 1 to 65535, not %d", port);
        return host_port_set(&request->listener, host, strlen(host), port);
    }
    if (!exchange->publisher)
        return KVF_FAIL(KVF_ERR_INVALID, "metadata exchange needs a listener's address, or a store "
                                         "in NIXL_ETCD_ENDPOINTS or NIXL_TCPSTORE_ENDPOINT");
    return copy_name("label", label && *label ? label : DEFAULT_LABEL, request->label);
}

kvf_status kvf_exchange_send(kvf_exchange *exchange, const char *host, int port, const char *label,
                             const struct kvf_metadata_opts *user_opts)
{
    struct fetch_request to;
    struct kvf_metadata_opts opts;
    kvf_status status = route(exchange, host, port, label, &to);
    if (!status)
        status = sized_read(&opts, sizeof opts, user_opts);
    if (!status && to.label[0] && (opts.flags & KVF_METADATA_PARTIAL) && !(label && *label))
        status =
            KVF_FAIL(KVF_ERR_INVALID, "partial metadata needs a label in %s", exchange->store.name);
    void *data;
    size_t length;
    if (!status)
        status = kvf_metadata_export(exchange->agent, user_opts, &data, &length);
    if (status)
        return status;

    struct kvf_bytes blob = {data, length};
    status = to.label[0] ? publisher_send(exchange->publisher, to.label, blob)
                         : client_send(&to.listener, exchange->secret, blob);
    kvf_free(data);
    return status ? KVF_FAIL(status, "cannot send metadata: %s", kvf_last_error()) : KVF_OK;
}

kvf_status kvf_exchange_fetch(kvf_exchange *exchange, const char *peer, const char *host, int port,
                              const char *label)
{
    if (!exchange)
        return FAIL_NULL(exchange);
    uint64_t usual_ns = host && *host ? IO_TIMEOUT_NS : exchange->store.timeout_ns;
    uint64_t timeout_ms =
        exchange->fetch_timeout_ms ? exchange->fetch_timeout_ms : usual_ns / MILLISECOND;
    return kvf_exchange_fetch_within(exchange, peer, host, port, label, (int64_t)timeout_ms);
}

kvf_status kvf_exchange_fetch_within(kvf_exchange *exchange, const char *peer, const char *host,
                                     int port, const char *label, int64_t timeout_ms)
{
    struct fetch_request request;
    kvf_status status = route(exchange, host, port, label, &request);
    if (!status)
        status = copy_name("peer's name", peer, request.peer);
    if (status)
        return status;
    if (strcmp(request.peer, kvf_agent_name(exchange->agent)) == 0)
        return KVF_FAIL(KVF_ERR_INVALID, "cannot fetch '%s', which is this agent's own name", peer);
    return fetcher_add(&exchange->fetcher, &request, deadline_after_ms(timeout_ms));
}

kvf_status kvf_exchange_wait(kvf_exchange *exchange, const char *peer, int64_t timeout_ms)
{
    kvf_status status = peer ? check_usable(exchange) : FAIL_NULL(peer);
    return status ? status : fetcher_wait(&exchange->fetcher, peer, deadline_after_ms(timeout_ms));
}

kvf_status kvf_exchange_invalidate(kvf_exchange *exchange, const char *host, int port)
{
    struct fetch_request to;
    kvf_status status = route(exchange, host, port, NULL, &to);
    if (status)
        return status;
    status = to.label[0] ? publisher_invalidate(exchange->publisher)
                         : client_invalidate(&to.listener, exchange->secret, exchange->agent);
    return status ? KVF_FAIL(status, "cannot invalidate metadata: %s", kvf_last_error()) : KVF_OK;
}
