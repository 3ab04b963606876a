/* Finding out whether a peer is alive. Only a new connection proves that: an open one may lead to a
 * host that has vanished. The handshake names the instance, so a successor cannot answer for it. */
#include "core/peer.h"
#include "sys/clock.h"

#include <stdlib.h>

/* Long enough for one lost SYN, and short enough for two probes within a listener's timeout. */
#define PROBE_TIMEOUT_NS (2 * SECOND)

/* An empty request, which ends as soon as its connection is established. */
struct probe {
    struct endpoint endpoint;
    struct request request;
    atomic_int status;
};

static void probe_ended(struct request *request)
{
    atomic_store(&CONTAINER_OF(request, struct probe, request)->status, request->status);
}

static void probe_start(struct probe *probe, const struct endpoint *endpoint)
{
    probe->request.op = KVF_READ;
    probe->request.on_complete = probe_ended;
    probe->request.endpoint = &probe->endpoint;
    atomic_init(&probe->status, KVF_IN_PROGRESS);
    worker_lock(endpoint->worker);
    probe->endpoint = *endpoint;
    probe->endpoint.conns[ROLE_MAIN] = probe->endpoint.conns[ROLE_RMA] = NULL;
    probe->endpoint.is_first = false;
    request_start(&probe->request);
    worker_unlock(endpoint->worker);
}

static void probe_stop(struct probe *probe)
{
    worker_lock(probe->endpoint.worker);
    endpoint_retire(&probe->endpoint, KVF_ERR_STALLED, "it did not answer");
    worker_unlock(probe->endpoint.worker);
}

/* Such a failure says nothing about the peer. */
static bool is_our_failure(kvf_status status)
{
    return status == KVF_ERR_NO_MEMORY || status == KVF_ERR_BACKEND;
}

static kvf_status check_probes(struct probe *probes, unsigned count)
{
    for (struct probe *probe = probes; probe < probes + count; probe++) {
        kvf_status status = atomic_load(&probe->status);
        if (is_our_failure(status))
            return KVF_FAIL(status, "cannot tell whether agent '%s' is still alive: %s",
                            probe->endpoint.peer->name, probe->request.error);
    }
    return KVF_OK;
}

static kvf_status combined_status(struct probe *probes, unsigned count)
{
    kvf_status combined = KVF_ERR_DISCONNECTED;
    for (unsigned i = 0; i < count; i++) {
        kvf_status status = atomic_load(&probes[i].status);
        /* A peer that refuses us, or has too many connections to take ours, is alive too. */
        if (status == KVF_IN_PROGRESS)
            combined = status;
        else if (status == KVF_OK || status == KVF_ERR_LIMIT || probes[i].request.was_answered)
            return KVF_OK;
    }
    return combined;
}

/* On all backends, since a firewall may let through only the one that the program uses. */
kvf_status peer_probe(kvf_agent *agent, struct peer *peer, bool *is_alive_out)
{
    uint32_t backends = atomic_load(&peer->backends);
    struct probe *probes = calloc((size_t)__builtin_popcount(backends), sizeof *probes);
    if (!probes)
        return FAIL_NO_MEMORY("a probe");
    bool was_broken = atomic_load(&peer->shared.broken);
    unsigned count = 0;
    for (; backends; backends &= backends - 1)
        probe_start(&probes[count++], peer->endpoints[__builtin_ctz(backends)]);

    uint64_t stall_ns = agent->shared.stall_ns;
    uint64_t deadline = clock_ns() + min_u64(PROBE_TIMEOUT_NS, stall_ns ? stall_ns : NEVER);
    while (combined_status(probes, count) == KVF_IN_PROGRESS && clock_ns() < deadline)
        agent_idle(agent, deadline);
    for (unsigned i = 0; i < count; i++)
        probe_stop(&probes[i]);
    *is_alive_out = combined_status(probes, count) == KVF_OK;
    kvf_status status = agent_check_open(agent);
    if (!status && !*is_alive_out)
        status = check_probes(probes, count);
    if (!was_broken && is_our_failure(status))
        atomic_store(&peer->shared.broken, false);
    free(probes);
    return status;
}
