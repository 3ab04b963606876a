#include "core/own_tcp.h"

#include "backends/builtin.h"

#include <stdio.h>

kvf_status own_tcp_open(struct own_tcp *own, const struct backend_type *type, void *backend)
{
    const struct kvf_backend_ops *ops = &type->ops;
    struct interface_filter devices = {"device_list or UCX_NET_DEVICES", NULL, FILTER_UCX};
    devices.names = ops->tcp_interfaces ? ops->tcp_interfaces(backend) : NULL;
    if (!devices.names)
        return KVF_OK;
    snprintf(own->description_suffix, sizeof own->description_suffix,
             ", in place of %s over tcp, without RDMA", ops->name);
    const char *port_range = ops->tcp_port_range ? ops->tcp_port_range(backend) : NULL;
    kvf_status status = tcp_open_for(ops->name, &devices, port_range, &own->state);
    if (status != KVF_ERR_UNSUPPORTED)
        return status;
    snprintf(own->why_unused, sizeof own->why_unused, "%s", kvf_last_error());
    return KVF_OK;
}

void own_tcp_close(struct own_tcp *own)
{
    if (own->state)
        tcp_backend.close(own->state);
}
