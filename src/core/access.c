/* What every public call begins with: checking an agent, and reaching its workers. */
#include "core/agent.h"

kvf_status agent_check_ours(const kvf_agent *agent)
{
    if (!agent)
        return FAIL_NULL(agent);
    if (agent_is_inherited(agent))
        return KVF_FAIL(KVF_ERR_CLOSED, "agent '%s' belongs to the process that forked this one",
                        agent->shared.name);
    return KVF_OK;
}

kvf_status agent_check_open(const kvf_agent *agent)
{
    kvf_status status = agent_check_ours(agent);
    if (!status && atomic_load(&agent->closed))
        return KVF_FAIL(KVF_ERR_CLOSED, "agent '%s' has been closed", agent->shared.name);
    return status;
}

kvf_status agent_lock_setup(kvf_agent *agent)
{
    kvf_status status = agent_check_ours(agent);
    if (status)
        return status;
    pthread_mutex_lock(&agent->setup_lock);
    status = agent_check_open(agent);
    if (status)
        pthread_mutex_unlock(&agent->setup_lock);
    return status;
}

struct worker *agent_next_worker(const kvf_agent *agent, struct worker_walk *walk)
{
    for (; walk->backend < agent->backend_count; walk->backend++, walk->worker = 0) {
        const struct backend *backend = agent->backends[walk->backend];
        if (walk->worker < backend->worker_count)
            return &backend->workers[walk->worker++];
    }
    return NULL;
}
