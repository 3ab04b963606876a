/* Tells which sockets an agent's backends listen on. */
#include "base/sized.h"
#include "core/agent.h"
#include "sys/address.h"

#include <stdio.h>

struct socket_walk {
    unsigned worker, port;
    size_t index;
};

/* Returns false past the backend's last socket. Start with a zeroed walk. */
static bool next_socket(struct backend *backend, struct socket_walk *walk,
                        struct kvf_port_info *info)
{
    int fd = -1;
    while (fd < 0 && walk->worker < backend->worker_count) {
        struct worker *worker = &backend->workers[walk->worker];
        const kvf_port *port = &worker->ports[walk->port];
        if (port->state && port->transport.listening_socket) {
            worker_lock(worker);
            fd = port->transport.listening_socket(port->state, walk->index++);
            worker_unlock(worker);
        }
        if (fd < 0)
            *walk = (struct socket_walk){walk->worker + (walk->port + 1) / PORTS,
                                         (walk->port + 1) % PORTS, 0};
    }
    if (fd < 0)
        return false;
    union ip_address address = {.v6 = {0}};
    int type = 0;
    getsockname(fd, &address.any, &(socklen_t){sizeof address});
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    *info = (struct kvf_port_info){.number = address_port(&address),
                                   .protocol = type == SOCK_DGRAM ? "udp" : "tcp"};
    address_set_port(&address, 0);
    _Static_assert(sizeof info->address >= ADDRESS_TEXT_BYTES, "room for any address");
    address_text(&address, info->address);
    return true;
}

void backend_log_ports(const kvf_agent *agent, struct backend *backend)
{
    struct socket_walk walk = {0};
    struct kvf_port_info next;
    for (bool has_more = next_socket(backend, &walk, &next); has_more;) {
        struct kvf_port_info first = next;
        char addresses[400] = "";
        while (has_more && next.number == first.number && !strcmp(next.protocol, first.protocol)) {
            size_t used = strlen(addresses);
            snprintf(addresses + used, sizeof addresses - used, "%s%s", used ? ", " : "",
                     next.address);
            has_more = next_socket(backend, &walk, &next);
        }
        kvf_log(KVF_LOG_INFO, "agent '%s' listens on port %u/%s of %s", agent->shared.name,
                first.number, first.protocol, addresses);
    }
}

kvf_status kvf_agent_port(kvf_agent *agent, size_t index, struct kvf_port_info *info)
{
    kvf_status status = agent_lock_setup(agent);
    if (status)
        return status;
    struct kvf_port_info ours;
    bool is_found = false;
    for (unsigned i = 0; !is_found && i < agent->backend_count; i++) {
        struct socket_walk walk = {0};
        while (!is_found && next_socket(agent->backends[i], &walk, &ours))
            is_found = index-- == 0;
    }
    pthread_mutex_unlock(&agent->setup_lock);
    return is_found ? sized_write(info, &ours, sizeof ours)
                    : KVF_FAIL(KVF_ERR_NOT_FOUND, "the agent listens on no more ports");
}
