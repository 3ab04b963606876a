#include "core/own_tcp.h"

#include "backends/builtin.h"

#include <stdio.h>

void own_tcp_open(struct own_tcp *own, const struct backend_type *type, void *backend)
{
    const char *name = type->ops.name;
    const char *interfaces = type->ops.tcp_interfaces ? type->ops.tcp_interfaces(backend) : NULL;
    if (!interfaces)
        return;
    struct interface_filter devices = {"its list of devices", interfaces, FILTER_UCX};
    if (tcp_open_for(name, &devices, NULL, &own->state))
        kvf_log(KVF_LOG_WARN, "%s keeps to its own, slower TCP transport: %s", name,
                kvf_last_error());
    snprintf(own->name, sizeof own->name, "%s/TCP", name);
    snprintf(own->remark, sizeof own->remark, ", in place of %s over tcp, without RDMA", name);
}

void own_tcp_close(struct own_tcp *own)
{
    if (own->state)
        tcp_backend.close(own->state);
}

bool own_tcp_take_addresses(const struct own_tcp *own, const struct blob *blob,
                            struct blob_backend *theirs)
{
    for (size_t i = 0; own->state && i < blob->backend_count; i++) {
        const struct blob_backend *entry = &blob->backends[i];
        if (entry->port_count != theirs->port_count ||
            !word_is((struct word){entry->name.data, (int)entry->name.length}, own->name))
            continue;
        for (size_t port = 0; port < entry->port_count; port++)
            theirs->ports[port].network = entry->ports[port].network;
        return true;
    }
    return false;
}
