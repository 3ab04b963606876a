/* Passes metadata between agents: through a peer's listener, through etcd, or through PyTorch's
 * TCPStore. The rules at the top of kvferry.h hold here too. See docs/metadata-exchange.md.
 *
 * `host` and `port` name a listener; a host is an IPv4 or IPv6 address, or a name. A host that is
 * NULL or "" means the store that NIXL_ETCD_ENDPOINTS or NIXL_TCPSTORE_ENDPOINT sets, and gives
 * KVF_ERR_INVALID if there is none. `label` tells an agent's entries in the store apart; NULL or ""
 * means "metadata". A listener has no use for labels, nor a store for ports.
 *
 * KVF_ERR_DISCONNECTED: the listener or store cannot be reached, or did not answer in time.
 */
#ifndef KVFERRY_EXCHANGE_H
#define KVFERRY_EXCHANGE_H

#include <kvferry/kvferry.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kvf_exchange kvf_exchange;

enum {
    /* Whoever the listener serves can read and write the agent's registered memory. With
     * KVFERRY_SECRET that is whoever knows it; else, if an address is named, whoever reaches that;
     * else this host alone. */
    KVF_EXCHANGE_LISTEN = 1U << 0,
};

struct kvf_exchange_opts {
    uint32_t size;
    uint32_t flags;
    /* NULL or "": KVFERRY_LISTEN_ADDRESS, else the agent's interfaces. */
    const char *listen_address;
    int32_t listen_port; /* 0: a free one */
    /* Also how long a send waits for the store. 0: 5000, or for a TCPStore its own setting, unless
     * KVFERRY_FETCH_TIMEOUT_MS gives fetches another. */
    uint32_t fetch_timeout_ms;
};

/* Destroy the exchange before its agent. With no listener and no store it starts no thread and
 * opens nothing. KVF_ERR_BACKEND: the port is taken. KVF_ERR_INVALID: a setting is wrong.
 * KVF_ERR_UNSUPPORTED: etcd is set, and this installation lacks its module. */
KVF_API kvf_status kvf_exchange_create(kvf_agent *agent, const struct kvf_exchange_opts *opts,
                                       kvf_exchange **exchange_out);

/* Ends fetches, and withdraws what was sent to the store. NULL is ignored. In a forked child it
 * does nothing, and the calls below that can fail give KVF_ERR_CLOSED. */
KVF_API void kvf_exchange_destroy(kvf_exchange *exchange);

/* The listener's port, or 0 without one. */
KVF_API int kvf_exchange_port(const kvf_exchange *exchange);

/* Exports metadata as kvf_metadata_export() does, and returns once the listener's agent has added
 * us, or the store holds it. Partial metadata needs a label in a store. */
KVF_API kvf_status kvf_exchange_send(kvf_exchange *exchange, const char *host, int port,
                                     const char *label, const struct kvf_metadata_opts *opts);

/* Starts adding `peer` and returns, without waiting for the network. Until the fetch timeout it
 * keeps trying, so the peer may start or publish later. */
KVF_API kvf_status kvf_exchange_fetch(kvf_exchange *exchange, const char *peer, const char *host,
                                      int port, const char *label);

/* The same with a timeout of its own, which a later fetch of the same entry replaces. A negative
 * one means no limit, and zero a single attempt. */
KVF_API kvf_status kvf_exchange_fetch_within(kvf_exchange *exchange, const char *peer,
                                             const char *host, int port, const char *label,
                                             int64_t timeout_ms);

/* Waits for the fetches of `peer`. A failure is returned once, unless the same fetch was started
 * again; KVF_OK means that none is running and none is left to report.
 * KVF_IN_PROGRESS: one is still running after the timeout.
 * KVF_ERR_NOT_FOUND: nothing was published in time, or the listener's agent has another name. */
KVF_API kvf_status kvf_exchange_wait(kvf_exchange *exchange, const char *peer, int64_t timeout_ms);

/* Makes the listener's agent remove us. Or deletes all our entries from the store, after which the
 * agents that fetched them remove us. */
KVF_API kvf_status kvf_exchange_invalidate(kvf_exchange *exchange, const char *host, int port);

#ifdef __cplusplus
}
#endif

#endif
