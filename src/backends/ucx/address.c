/* A port's address, as it travels in the metadata and in a request for a channel. */
#include "backends/ucx/ucx.h"

static void write_sockets(struct ucx_port *port)
{
    struct address_record record = {.count = port->socket_count};
    for (size_t i = 0; i < record.count; i++)
        getsockname(port->sockets[i], &record.addresses[i].any,
                    &(socklen_t){sizeof record.addresses[i]});
    address_record_write(&port->address, &record);
}

kvf_status ucx_address_write(struct ucx_port *port)
{
    ucp_worker_attr_t about = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucs_status_t result = ucp_worker_query(port->worker, &about);
    if (result != UCS_OK)
        return FAIL_UCX(result, "tell its address");
    write_u64(&port->address, port->id);
    write_u32(&port->address, port->backend->reports_peers);
    write_u64(&port->address, port->backend->tcp_segment);
    write_u32(&port->address, port->backend->networks);
    write_bytes(&port->address, (struct kvf_bytes){about.address, about.address_length});
    ucp_worker_release_address(port->worker, about.address);
    write_sockets(port);
    return port->address.failed ? FAIL_NO_MEMORY("a port's address") : KVF_OK;
}

bool ucx_address_parse(struct kvf_bytes encoded, struct ucx_address *address)
{
    struct reader reader = {.data = encoded.data, .left = encoded.length};
    address->id = read_u64(&reader);
    address->reports_peers = read_u32(&reader);
    address->tcp_segment = read_u64(&reader);
    address->networks = read_u32(&reader);
    address->worker = read_bytes(&reader);
    address->sockets = (struct kvf_bytes){reader.data, reader.left};
    return address->worker.length && !reader.failed;
}
