/* Which backend and which carrier reach a peer. */
#include "core/peer.h"

kvf_status peer_pick_backend(const kvf_agent *agent, const struct peer *peer,
                             const struct backend_choice *choice, uint32_t usable,
                             struct backend **backend_out)
{
    uint32_t shared = atomic_load(&peer->backends) & choice->mask;
    for (unsigned i = 0; i < choice->count; i++) {
        if (shared & usable & (1U << choice->order[i])) {
            *backend_out = agent->backends[choice->order[i]];
            return KVF_OK;
        }
    }
    if (!choice->count)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "agent '%s' has no backend%s", agent->shared.name,
                        agent->backend_count ? " for that, among those that it may use" : "");
    return KVF_FAIL(KVF_ERR_NOT_FOUND, "backend %s%s %s peer '%s'",
                    agent->backends[choice->order[0]]->type->ops.name,
                    choice->count > 1 ? ", like the others," : "",
                    shared ? "does not cover the memory on both sides of a request to"
                           : "is not in the metadata of",
                    peer->shared.name);
}

kvf_status agent_hold_first_lane(kvf_agent *agent, const char *name, const char *backends,
                                 struct lane **lane_out)
{
    struct peer *peer;
    kvf_status status = agent_hold_peer(agent, name, &peer);
    if (status)
        return status;
    struct backend_choice choice;
    struct backend *backend;
    status = agent_choose_network(agent, backends, &choice);
    if (!status)
        status = peer_pick_backend(agent, peer, &choice, choice.mask, &backend);
    if (status) {
        peer_drop(peer);
        return status;
    }
    *lane_out = peer->lanes[backend->index];
    return KVF_OK;
}

const char *lane_why_not_shared(const struct lane *lane)
{
    if (!lane->peer->on_this_host)
        return "the peer is on another host";
    if (lane->needs_hardware)
        return "the GPU memory is not CUDA's";
    if (lane->backend->same_host_veto)
        return lane->backend->same_host_veto;
    if (!lane->worker->ports[PORT_SAME_HOST].state)
        return "shared memory is not available here";
    return lane->addresses.same_host.length ? NULL : "the peer offers no shared memory";
}

/* The backend's own carrier, or the library's TCP in its place. */
static kvf_status choose_network(const struct lane *lane, bool is_fallback, struct way *way_out)
{
    kvf_port *ports = lane->worker->ports;
    const struct kvf_backend_ops *ops = &lane->backend->type->ops;
    struct way carrier = {&ports[PORT_NETWORK], lane->addresses.network};
    if (!ops->tcp_interfaces) {
        *way_out = carrier;
        return KVF_OK;
    }
    struct reader both = {.data = carrier.address.data, .left = carrier.address.length};
    carrier.address = read_bytes(&both);
    struct way tcp = {&ports[PORT_OWN_TCP], read_bytes(&both)};
    if (both.failed || both.left)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the address of peer '%s' is malformed",
                        lane->peer->shared.name);

    bool has_tcp = tcp.port->state && tcp.address.length;
    if (!has_tcp && !(carrier.port->address.length && carrier.address.length))
        return KVF_FAIL(KVF_ERR_DISCONNECTED,
                        "backend %s has no network in common with peer '%s': %s has no RDMA NIC, "
                        "and %s no TCP. Check the lists of transports and devices on both",
                        ops->name, lane->peer->shared.name,
                        carrier.address.length ? "this agent" : "the peer",
                        tcp.port->state ? "the peer has" : "this agent has");
    const struct kvf_carrier_ops *own = &carrier.port->carrier;
    bool takes_tcp = has_tcp && !(own->reaches &&
                                  own->reaches(carrier.port->state, carrier.address, is_fallback));
    *way_out = takes_tcp ? tcp : carrier;
    return KVF_OK;
}

kvf_status lane_connect(struct lane *lane)
{
    if (lane->retired || atomic_load(&lane->worker->closed)) {
        kvf_status status = peer_check_present(lane->peer);
        return status ? status : KVF_FAIL(KVF_ERR_CLOSED, "the agent has been closed");
    }
    if (lane->link)
        return KVF_OK;

    struct itinerary itinerary = {.is_first_lane = lane == lane->peer->lanes[lane->backend->index]};
    if (!lane->peer->is_self) {
        kvf_port *ports = lane->worker->ports;
        itinerary.why_not_shared = lane_why_not_shared(lane);
        kvf_status status = choose_network(lane, !itinerary.why_not_shared, &itinerary.first);
        if (status && itinerary.why_not_shared)
            return status;
        if (!itinerary.why_not_shared) {
            itinerary.fallback = itinerary.first;
            itinerary.first = (struct way){&ports[PORT_SAME_HOST], lane->addresses.same_host};
        }
    }
    return link_open(&lane->worker->relay, &lane->peer->shared, &itinerary, &lane->link);
}

void lane_start(struct lane *lane, struct job *job)
{
    kvf_status status = lane_connect(lane);
    if (status)
        job_refuse(job, status);
    else
        job_start(lane->link, job);
}

kvf_status kvf_peer_connect(kvf_agent *agent, const char *peer, const char *backends)
{
    struct lane *lanes;
    kvf_status status = agent_hold_first_lane(agent, peer, backends, &lanes);
    if (status)
        return status;
    /* The other lanes of a peer that was dealt to one worker may never be needed. */
    unsigned count = lanes->backend->deals_peers ? 1 : lanes->backend->worker_count;
    for (unsigned i = 0; !status && i < count; i++) {
        worker_lock(lanes[i].worker);
        status = lane_connect(&lanes[i]);
        if (!status)
            link_connect_now(lanes[i].link);
        worker_unlock(lanes[i].worker);
    }
    peer_drop(lanes->peer);
    return status;
}
