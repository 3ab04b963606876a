#include "core/agent.h"

#include "backends/builtin.h"
#include "base/settings.h"
#include "base/sized.h"
#include "core/devices.h"
#include "core/peer.h"
#include "sys/clock.h"
#include "sys/cpus.h"
#include "sys/identity.h"
#include "sys/secret.h"
#include "telemetry/timeline.h"

#include <stdlib.h>

#define MAX_STALL_MS (NEVER / 2 / MILLISECOND)
#define LINGER_NS SECOND

void agent_hold(kvf_agent *agent)
{
    atomic_fetch_add(&agent->references, 1);
}

void agent_drop(kvf_agent *agent)
{
    if (atomic_fetch_sub(&agent->references, 1) != 1)
        return;
    if (agent->self)
        peer_drop(agent->self);
    for (unsigned i = 0; i < agent->backend_count; i++)
        backend_free(agent->backends[i]);
    telemetry_free(agent->telemetry);
    timeline_free(agent->timeline);
    close_fd(&agent->epoll_fd);
    watches_destroy(&agent->watches);
    free(agent->dead_serials.ranges);
    free(agent->socket_dir);
    secret_free(agent->shared.secret);
    peer_counts_destroy(&agent->shared.revoked);
    inbox_destroy(&agent->shared.inbox);
    peer_counts_destroy(&agent->shared.unreported_losses);
    region_map_destroy(&agent->shared.regions);
    pthread_mutex_destroy(&agent->peers_lock);
    pthread_mutex_destroy(&agent->setup_lock);
    free(agent);
}

static kvf_status configure_cpus(kvf_agent *agent)
{
    bool numa = true;
    kvf_status status = planned_cpu_count(&agent->cpus);
    if (!status)
        status = setting_boolean("KVFERRY_NUMA", &numa);
    agent->numa = numa && has_numa_nodes();
    return status;
}

static kvf_status configure(kvf_agent *agent, const struct kvf_agent_opts *opts)
{
    uint64_t stall_ms = 0;
    kvf_status status = KVF_OK;
    if (opts->stall_timeout_ms)
        stall_ms = opts->stall_timeout_ms < 0 ? 0 : (uint64_t)opts->stall_timeout_ms;
    else
        status = kvf_setting_number("KVFERRY_STALL_TIMEOUT_MS", &stall_ms);
    agent->shared.stall_ns = min_u64(stall_ms, MAX_STALL_MS) * MILLISECOND;
    agent->threaded = !(opts->flags & KVF_AGENT_NO_THREADS);
    if (!status)
        status = host_id(&agent->host);
    if (!status)
        status = setting_boolean("KVFERRY_SAME_HOST", &agent->same_host);
    if (!status && agent->same_host)
        status = same_host_read_folder(&agent->socket_dir);
    if (!status)
        status = setting_boolean("KVFERRY_CUDA_IPC", &agent->cuda_ipc);
    if (!status)
        status = kvf_setting_number("KVFERRY_GPU_SMS", &agent->shared.devices.max_sms);
    if (!status)
        status = kvf_setting_number("KVFERRY_GPU_PACK_MIB", &agent->pack_mib);
    if (!status)
        status = configure_cpus(agent);
    if (!status)
        status = random_id(&agent->shared.instance);
    if (!status)
        status = admission_configure(&agent->shared);

    bool telemetry = opts->flags & KVF_AGENT_TELEMETRY;
    if (!status)
        status = setting_boolean("NIXL_TELEMETRY_ENABLE", &telemetry);
    agent->flags = (opts->flags & ~KVF_AGENT_TELEMETRY) | (telemetry ? KVF_AGENT_TELEMETRY : 0);
    return status;
}

static kvf_status add_default_backends(kvf_agent *agent)
{
    const struct backend_type *libfabric;
    if (catalog_find("LIBFABRIC", &libfabric) == KVF_OK && libfabric->is_preferred &&
        kvf_agent_add_backend(agent, "LIBFABRIC", NULL, 0) != KVF_OK)
        kvf_log(KVF_LOG_WARN, "using no LIBFABRIC: %s", kvf_last_error());

    const struct backend_type *ucx;
    kvf_status status = catalog_find("UCX", &ucx);
    if (status) {
        kvf_log(status == KVF_ERR_NOT_FOUND ? KVF_LOG_INFO : KVF_LOG_WARN, "using TCP alone: %s",
                kvf_last_error());
        return kvf_agent_add_backend(agent, "TCP", NULL, 0);
    }
    status = kvf_agent_add_backend(agent, "UCX", NULL, 0);
    if (status)
        return status;
    /* Settings that were meant for UCX may leave TCP no interface, or no port. */
    status = kvf_agent_add_backend(agent, "TCP", NULL, 0);
    if (status != KVF_ERR_UNSUPPORTED && status != KVF_ERR_LIMIT)
        return status;
    kvf_log(status == KVF_ERR_LIMIT ? KVF_LOG_WARN : KVF_LOG_INFO, "using UCX alone: %s",
            kvf_last_error());
    return KVF_OK;
}

static kvf_status check_name(const char *name)
{
    if (!name || !*name)
        return KVF_FAIL(KVF_ERR_INVALID, "an agent needs a name");
    if (strlen(name) > KVF_MAX_NAME_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the agent name '%.40s...' has over %d bytes", name,
                        KVF_MAX_NAME_BYTES);
    return KVF_OK;
}

kvf_status kvf_agent_create(const char *name, const struct kvf_agent_opts *user_opts,
                            kvf_agent **agent_out)
{
    struct kvf_agent_opts opts;
    kvf_status status = agent_out ? check_name(name) : FAIL_NULL(agent_out);
    if (!status)
        status = sized_read(&opts, sizeof opts, user_opts);
    if (!status)
        status = check_flags(opts.flags, KVF_AGENT_NO_THREADS | KVF_AGENT_NO_BACKENDS |
                                             KVF_AGENT_TELEMETRY | KVF_AGENT_CLAMP_OPTIONS);
    if (status)
        return status;

    kvf_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return FAIL_NO_MEMORY("an agent");
    memcpy(agent->shared.name, name, strlen(name) + 1);
    agent->references = 1;
    agent->forks = process_forks;
    agent->started_ns = wall_clock_ns();
    agent->epoll_fd = -1;
    pthread_mutex_init(&agent->setup_lock, NULL);
    pthread_mutex_init(&agent->peers_lock, NULL);
    list_init(&agent->peers);
    watches_init(&agent->watches);
    list_init(&agent->shared.initiators);
    region_map_init(&agent->shared.regions);
    inbox_init(&agent->shared.inbox);
    peer_counts_init(&agent->shared.unreported_losses);
    peer_counts_init(&agent->shared.revoked);
    agent->shared.protocols = protocols;
    agent->shared.filters = filters;
    agent->shared.progress_conn = conn_progress;
    agent->shared.tick_conn = conn_tick;
    agent->shared.devices = DEVICE_SET(device_kinds);

    status = configure(agent, &opts);
    if (!status)
        status = timeline_open(name, &agent->timeline);
    if (!status)
        status = peer_new_self(agent, &agent->self);
    if (!status && !(opts.flags & KVF_AGENT_NO_BACKENDS))
        status = add_default_backends(agent);
    if (!status && (agent->flags & KVF_AGENT_TELEMETRY))
        status = telemetry_open(name, &agent->telemetry);
    agent->shared.traffic_sink = telemetry_traffic_sink(agent->telemetry);
    if (status) {
        kvf_agent_destroy(agent);
        return status;
    }
    *agent_out = agent;
    return KVF_OK;
}

const char *kvf_agent_name(const kvf_agent *agent)
{
    return agent ? agent->shared.name : NULL;
}

uint32_t kvf_agent_flags(const kvf_agent *agent)
{
    return agent ? agent->flags : 0;
}

int kvf_agent_is_inherited(const kvf_agent *agent)
{
    return agent && agent_is_inherited(agent);
}

void kvf_agent_close(kvf_agent *agent)
{
    if (!agent || agent_is_inherited(agent))
        return;
    pthread_mutex_lock(&agent->setup_lock);
    if (!atomic_exchange(&agent->closed, true)) {
        agent_retire_peers(agent);
        agent_await_workers(agent, conns_linger, (struct conn_query){0}, clock_ns() + LINGER_NS);
        for (unsigned i = 0; i < agent->backend_count; i++)
            backend_stop(agent->backends[i]);
        agent_deregister_all(agent);
        agent_free_pools(agent);
        for (unsigned i = 0; i < agent->backend_count; i++)
            backend_close(agent->backends[i]);
        device_set_close(&agent->shared.devices);
        telemetry_close(agent->telemetry);
        inbox_wake(&agent->shared.inbox);
        timeline_close(agent->timeline);
    }
    pthread_mutex_unlock(&agent->setup_lock);
}

void kvf_agent_destroy(kvf_agent *agent)
{
    if (!agent || agent_is_inherited(agent))
        return;
    kvf_agent_close(agent);
    agent_drop(agent);
}
