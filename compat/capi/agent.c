#include "failure.h"
#include "handles.h"

#include <stdlib.h>

bool nixl_capi_is_stub(void)
{
    return false;
}

/* The rest of the configuration tunes NIXL's threads and locks. Here every agent has progress
 * threads, which sleep when idle, and every call is thread-safe. */
static capi_status create(const char *call, const char *name, const struct capi_config *config,
                          struct capi_agent **agent_out)
{
    REQUIRE_IN(call, name, config, agent_out);
    struct capi_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return NO_MEMORY_IN(call);
    struct kvf_agent_opts opts = {
        .size = sizeof opts,
        .flags = KVF_AGENT_NO_BACKENDS | KVF_AGENT_CLAMP_OPTIONS |
                 (config->telemetry ? KVF_AGENT_TELEMETRY : 0),
    };
    struct kvf_exchange_opts exchange_opts = {
        .size = sizeof exchange_opts,
        .flags = config->listen ? KVF_EXCHANGE_LISTEN : 0,
        .listen_port = config->listen ? config->listen_port : 0,
    };
    capi_status status = report(call, kvf_agent_create(name, &opts, &agent->core));
    if (!status) {
        status = report(call, kvf_exchange_create(agent->core, &exchange_opts, &agent->exchange));
        if (status)
            kvf_agent_destroy(agent->core);
    }
    if (status) {
        free(agent);
        return status;
    }
    agent->has_telemetry =
        config->telemetry || (kvf_agent_flags(agent->core) & KVF_AGENT_TELEMETRY);
    pthread_mutex_init(&agent->backends_lock, NULL);
    pthread_mutex_init(&agent->inbox_lock, NULL);
    *agent_out = agent;
    return CAPI_OK;
}

capi_status nixl_capi_create_agent(const char *name, struct capi_agent **agent_out)
{
    return create(__func__, name, &(struct capi_config){0}, agent_out);
}

capi_status nixl_capi_create_configured_agent(const char *name, const struct capi_config *config,
                                              struct capi_agent **agent_out)
{
    return create(__func__, name, config, agent_out);
}

capi_status nixl_capi_destroy_agent(struct capi_agent *agent)
{
    REQUIRE(agent);
    kvf_exchange_destroy(agent->exchange);
    kvf_agent_destroy(agent->core);
    while (agent->backends) {
        struct capi_backend *backend = agent->backends;
        agent->backends = backend->next;
        nixl_capi_destroy_params(backend->params);
        free(backend);
    }
    for (size_t i = 0; i < agent->inbox.count; i++)
        kvf_free(agent->inbox.items[i]);
    free(agent->inbox.items);
    pthread_mutex_destroy(&agent->backends_lock);
    pthread_mutex_destroy(&agent->inbox_lock);
    free(agent);
    return CAPI_OK;
}

capi_status nixl_capi_register_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                   const struct capi_options *options)
{
    REQUIRE(agent, regions);
    struct kvf_register_opts opts = {
        .size = sizeof opts, .backends = backends_of(options), .names = names_of(regions)};
    return REPORT(kvf_memory_register(agent->core, regions->type, regions->descs.items,
                                      regions->descs.count, &opts));
}

capi_status nixl_capi_deregister_mem(struct capi_agent *agent, const struct capi_descs *regions,
                                     const struct capi_options *options)
{
    (void)options; /* The memory is deregistered from every backend, so that no peer can reach it
                      afterwards. */
    REQUIRE(agent, regions);
    return REPORT(kvf_memory_deregister(agent->core, regions->type, regions->descs.items,
                                        regions->descs.count));
}

capi_status nixl_capi_agent_make_connection(struct capi_agent *agent, const char *peer,
                                            const struct capi_options *options)
{
    REQUIRE(agent, peer);
    return REPORT(kvf_peer_connect(agent->core, peer, backends_of(options)));
}
