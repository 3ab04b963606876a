/* An agent's backends, and which of them and of their workers gets a piece of work. */
#include "backends/builtin.h"
#include "base/text.h"
#include "core/agent.h"
#include "core/peer.h"
#include "metadata/peers.h"
#include "sys/cpus.h"
#include "sys/service.h"

#include <stdlib.h>

#define CPUS_PER_WORKER 4 /* most of them are the application's */
#define MAX_DEFAULT_WORKERS 4

void backend_stop(struct backend *backend)
{
    for (unsigned i = 0; i < backend->worker_count; i++)
        worker_close(&backend->workers[i], conns_close_all);
    storage_stop(backend->storage);
}

void backend_close(struct backend *backend)
{
    if (backend->opened)
        backend->type->ops.close(backend->state);
    own_tcp_close(&backend->own_tcp);
}

void backend_free(struct backend *backend)
{
    for (unsigned i = 0; i < backend->worker_count; i++)
        worker_destroy(&backend->workers[i]);
    free(backend->workers);
    storage_free(backend->storage);
    options_free(backend->options);
    free(backend);
}

static void plan_workers(const kvf_agent *agent, struct backend *backend)
{
    const char *option =
        option_was_given(backend->options, "num_cpus") ? "num_cpus" : "num_workers";
    backend->pool_size = (unsigned)kvf_option_number(backend->options, "num_threads");
    backend->shards_by_peer =
        agent->threaded && !backend->pool_size && !option_was_given(backend->options, option);
    uint64_t wanted = backend->shards_by_peer
                          ? min_u64(agent->cpus / CPUS_PER_WORKER, MAX_DEFAULT_WORKERS)
                          : kvf_option_number(backend->options, option);
    option_set_number(backend->options, "num_workers", max_u64(wanted, backend->pool_size + 1));
}

/* The part of a backend that has sockets. */
struct sockets {
    const struct interface_ops *ops;
    struct interfaces *interfaces; /* NULL if it has none */
    unsigned port;
    void *state;
};

static struct sockets sockets_of(const struct backend *backend)
{
    const struct interface_ops *ops = &tcp_interface_ops;
    void *own = backend->own_tcp.state;
    if (own)
        return (struct sockets){ops, ops->of_backend(own), PORT_OWN_TCP, own};
    if (backend->type->ops.open == spray_backend.open)
        ops = &spray_interface_ops;
    else if (backend->type->ops.open != tcp_backend.open)
        return (struct sockets){0};
    return (struct sockets){ops, ops->of_backend(backend->state), PORT_NETWORK, backend->state};
}

/* A backend that was given no interfaces keeps to those of the agent's other backends. */
static void inherit_interfaces(struct backend *inheritor, const struct backend *other)
{
    struct sockets ours = sockets_of(inheritor);
    struct sockets theirs = sockets_of(other);
    if (!ours.interfaces || !theirs.interfaces)
        return;
    for (unsigned i = 0; i < inheritor->worker_count; i++)
        worker_lock(&inheritor->workers[i]);
    bool narrowed = interfaces_inherit(ours.interfaces, theirs.interfaces);
    for (unsigned i = 0; i < inheritor->worker_count; i++) {
        kvf_port *port = &inheritor->workers[i].ports[ours.port];
        if (narrowed)
            port->address = ours.ops->confine_port(port->state);
        worker_unlock(&inheritor->workers[i]);
    }
}

static void share_listener(const struct backend *backend, const struct backend *earlier)
{
    struct sockets ours = sockets_of(backend);
    struct sockets theirs = sockets_of(earlier);
    if (ours.ops == &tcp_interface_ops && theirs.ops == &tcp_interface_ops)
        tcp_share_listener(ours.state, theirs.state);
}

/* What any of its backends may use. Where none has sockets, the settings tell. */
static kvf_status allowed_interfaces(const kvf_agent *agent, struct interfaces *allowed)
{
    struct interface_filter devices = {"device_list or UCX_NET_DEVICES", NULL, FILTER_UCX};
    bool has_sockets = false;
    *allowed = (struct interfaces){.is_confined = true};
    for (unsigned i = 0; i < agent->backend_count; i++) {
        const struct backend *backend = agent->backends[i];
        const struct kvf_backend_ops *ops = &backend->type->ops;
        const struct interfaces *theirs = sockets_of(backend).interfaces;
        if (theirs)
            interfaces_unite(allowed, theirs);
        else if (ops->tcp_interfaces && ops->chosen_devices)
            devices.names = ops->chosen_devices(backend->options);
        has_sockets |= theirs != NULL;
    }
    return has_sockets ? KVF_OK : interfaces_for_service("the agent", &devices, allowed);
}

kvf_status agent_confine_service(kvf_agent *agent, struct service *service)
{
    struct interfaces allowed;
    pthread_mutex_lock(&agent->setup_lock);
    kvf_status status =
        agent->closed ? agent_check_open(agent) : allowed_interfaces(agent, &allowed);
    int error = status ? 0 : service_confine(service, &allowed);
    service->next = agent->services;
    agent->services = service;
    pthread_mutex_unlock(&agent->setup_lock);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen on port %d: %s", service->port,
                        errno_text(error));
    return status;
}

void agent_release_service(kvf_agent *agent, const struct service *service)
{
    pthread_mutex_lock(&agent->setup_lock);
    struct service **place = &agent->services;
    while (*place && *place != service)
        place = &(*place)->next;
    if (*place)
        *place = service->next;
    pthread_mutex_unlock(&agent->setup_lock);
}

/* A new backend's options may confine ports that were open before it. */
static void confine_services(kvf_agent *agent)
{
    if (!agent->telemetry && !agent->services)
        return;
    struct interfaces allowed;
    if (allowed_interfaces(agent, &allowed)) {
        kvf_log(KVF_LOG_WARN, "the agent's ports stay where they are: %s", kvf_last_error());
        return;
    }
    telemetry_confine(agent->telemetry, &allowed);
    for (struct service *service = agent->services; service; service = service->next) {
        int error = service_confine(service, &allowed);
        if (error)
            kvf_log(KVF_LOG_ERROR, "cannot listen on port %d of every allowed interface: %s",
                    service->port, errno_text(error));
    }
}

static kvf_status check_reachable(const struct backend *backend)
{
    const kvf_port *ports = backend->workers->ports;
    if (!backend->type->ops.tcp_interfaces || ports[PORT_NETWORK].address.length ||
        backend->own_tcp.state)
        return KVF_OK;
    if (backend->own_tcp.why_unused[0]) {
        /* A host's usual setting, in a container that was not given the NIC. */
        const char *devices = backend->type->ops.tcp_interfaces(backend->state);
        if (!ports[PORT_SAME_HOST].state || !names_a_nic(devices))
            return KVF_FAIL(KVF_ERR_BACKEND, "%s", backend->own_tcp.why_unused);
        kvf_log(
            KVF_LOG_WARN,
            "only peers on this host can reach backend %s: it cannot drive the NICs in '%s', and "
            "they have no IP address. For other hosts, name an interface in "
            "KVFERRY_TCP_INTERFACES",
            backend->type->ops.name, devices);
        return KVF_OK;
    }
    if (ports[PORT_SAME_HOST].state)
        return KVF_OK; /* its settings ask for this host alone */
    return KVF_FAIL(KVF_ERR_BACKEND,
                    "no peer could reach backend %s: it has no RDMA NIC, its transports leave out "
                    "tcp, and %s",
                    backend->type->ops.name,
                    backend->shm_disabled_reason ? backend->shm_disabled_reason
                                                 : "shared memory has failed");
}

static kvf_status open_worker(const kvf_agent *agent, struct backend *backend,
                              const struct worker_config *config)
{
    struct worker *worker = &backend->workers[backend->worker_count++];
    kvf_status status = worker_open(worker, config);
    if (!status)
        status = worker_open_port(worker, PORT_NETWORK, &backend->type->transport, backend->state);
    worker->ports[PORT_OWN_TCP].description_suffix = backend->own_tcp.description_suffix;
    if (!status && backend->own_tcp.state)
        status =
            worker_open_port(worker, PORT_OWN_TCP, tcp_backend.carrier, backend->own_tcp.state);
    if (status)
        return status;
    if (!backend->shm_disabled_reason &&
        worker_open_port(worker, PORT_SAME_HOST, &same_host_transport, agent->socket_dir))
        kvf_log(KVF_LOG_WARN,
                "peers on this host will take the slower network route: %s. "
                "Set KVFERRY_SAME_HOST=0 to accept this",
                kvf_last_error());
    return agent->threaded ? worker_start_thread(worker) : KVF_OK;
}

static kvf_status open_workers(kvf_agent *agent, struct backend *backend)
{
    backend->pool_threshold = kvf_option_number(backend->options, "split_batch_size");
    size_t count = kvf_option_number(backend->options, "num_workers");
    backend->workers = aligned_alloc(_Alignof(struct worker), count * sizeof(struct worker));
    if (!backend->workers)
        return FAIL_NO_MEMORY("workers");

    if (!agent->same_host)
        backend->shm_disabled_reason = "KVFERRY_SAME_HOST is off";
    else if (backend->type->ops.same_host_veto)
        backend->shm_disabled_reason = backend->type->ops.same_host_veto(backend->state);
    kvf_status status = own_tcp_open(&backend->own_tcp, backend->type, backend->state);
    if (status)
        return status;
    for (unsigned i = 0; i < backend->index; i++)
        inherit_interfaces(backend, agent->backends[i]);
    for (unsigned i = 0; i < backend->index; i++)
        share_listener(backend, agent->backends[i]);
    const struct kvf_backend_ops *ops = &backend->type->ops;
    int devices_node = agent->numa && ops->chosen_devices
                           ? node_of_devices(ops->chosen_devices(backend->options))
                           : NO_NODE;
    struct worker_config config = {.agent = &agent->shared,
                                   .agent_name = agent->shared.name,
                                   .backend_name = ops->name,
                                   .backend_index = backend->index,
                                   .has_two_addresses = ops->tcp_interfaces,
                                   .wants_help = !agent->threaded || agent->cpus <= SCARCE_CPUS,
                                   .placement = placement_for(agent->numa, devices_node)};
    if (!agent->cuda_ipc)
        config.ipc_disabled_reason = "KVFERRY_CUDA_IPC is off";
    else if (backend->type->ops.cuda_ipc_veto)
        config.ipc_disabled_reason = backend->type->ops.cuda_ipc_veto(backend->state);
    while (!status && backend->worker_count < count)
        status = open_worker(agent, backend, &config);
    return status ? status : check_reachable(backend);
}

static kvf_status add_backend(kvf_agent *agent, const struct backend_type *type,
                              const struct kvf_param *params, size_t param_count)
{
    unsigned index = agent->backend_count;
    for (unsigned i = 0; i < index; i++) {
        if (agent->backends[i]->type == type)
            return KVF_FAIL(KVF_ERR_INVALID, "agent '%s' already has backend %s",
                            agent->shared.name, type->ops.name);
    }
    if (index == MAX_BACKENDS)
        return KVF_FAIL(KVF_ERR_LIMIT, "an agent can have %d backends", MAX_BACKENDS);

    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("a backend");
    backend->type = type;
    backend->index = index;
    kvf_status status = options_parse(type->ops.name, type->options, params, param_count,
                                      agent->flags & KVF_AGENT_CLAMP_OPTIONS, &backend->options);
    if (!status && !type->ops.storage) /* the backend may need to know when it opens */
        plan_workers(agent, backend);
    if (!status)
        status = type->ops.open(backend->options, &backend->state);
    backend->opened = !status;
    if (!status)
        status =
            type->ops.storage ? backend_open_storage(agent, backend) : open_workers(agent, backend);
    if (!status)
        status = agent_watch_backend(agent, backend);
    if (!status && backend->storage)
        atomic_fetch_or(&agent->self->backends, 1U << index);
    else if (!status)
        status = peer_add_endpoints(agent->self, backend, NULL);
    if (status) {
        backend_stop(backend);
        backend_close(backend);
        backend_free(backend);
        return status;
    }
    for (unsigned i = 0; i < index; i++)
        inherit_interfaces(agent->backends[i], backend);
    agent->backends[index] = backend;
    atomic_store(&agent->backend_count, index + 1);
    backend_log_ports(agent, backend);
    if (!backend->storage)
        confine_services(agent);
    return KVF_OK;
}

kvf_status kvf_agent_add_backend(kvf_agent *agent, const char *backend,
                                 const struct kvf_param *params, size_t param_count)
{
    if (param_count && !params)
        return FAIL_NULL(params);
    const struct backend_type *type;
    kvf_status status = catalog_find(backend, &type);
    if (!status)
        status = agent_lock_setup(agent);
    if (status)
        return status;
    status = add_backend(agent, type, params, param_count);
    pthread_mutex_unlock(&agent->setup_lock);
    return status;
}

const char *kvf_agent_backend(kvf_agent *agent, size_t index)
{
    return agent && index < agent->backend_count ? agent->backends[index]->type->ops.name : NULL;
}

static void choose(struct backend_choice *choice, unsigned index)
{
    if (choice->mask & (1U << index))
        return;
    choice->mask |= 1U << index;
    choice->order[choice->count++] = (uint8_t)index;
}

kvf_status agent_choose_backends(const kvf_agent *agent, const char *names,
                                 struct backend_choice *choice)
{
    unsigned count = agent->backend_count;
    *choice = (struct backend_choice){0};
    for (struct word name; next_word(&names, ',', &name);) {
        unsigned index = 0;
        while (index < count && !backend_is_called(agent->backends[index]->type, name))
            index++;
        if (index == count)
            return KVF_FAIL(KVF_ERR_NOT_FOUND, "agent '%s' has no backend '%.*s'",
                            agent->shared.name, name.length, name.text);
        choose(choice, index);
    }
    if (choice->count)
        return KVF_OK;

    for (unsigned index = 0; index < count; index++) {
        if (agent->backends[index]->type->is_preferred)
            choose(choice, index);
    }
    for (unsigned index = 0; index < count; index++) {
        if (strcmp(agent->backends[index]->type->ops.name, "UCX") == 0)
            choose(choice, index);
    }
    for (unsigned index = 0; index < count; index++)
        choose(choice, index);
    return KVF_OK;
}

kvf_status agent_choose_network(const kvf_agent *agent, const char *names,
                                struct backend_choice *choice)
{
    struct backend_choice all;
    kvf_status status = agent_choose_backends(agent, names, &all);
    *choice = (struct backend_choice){0};
    for (unsigned i = 0; !status && i < all.count; i++) {
        if (!agent->backends[all.order[i]]->storage)
            choose(choice, all.order[i]);
    }
    return status;
}

struct endpoint_choice backend_pick_endpoints(struct backend *backend, uint64_t descriptors)
{
    static atomic_uint threads_seen;
    static _Thread_local unsigned thread_number;

    unsigned shared = backend->worker_count - backend->pool_size;
    if (backend->pool_size && descriptors >= backend->pool_threshold)
        return (struct endpoint_choice){shared, backend->pool_size,
                                        atomic_fetch_add(&backend->pool_turn, 1) %
                                            backend->pool_size};
    if (shared == 1 || backend->shards_by_peer)
        return (struct endpoint_choice){0, shared, 0};
    if (!thread_number)
        thread_number = atomic_fetch_add(&threads_seen, 1) + 1;
    return (struct endpoint_choice){0, shared, (thread_number - 1) % shared};
}
