/* Opens and closes a worker's endpoints, each with its queue and buffers. */
#include "backends/spray/wire/libfabric/dgram.h"

#include <sys/mman.h>

#define SLOTS (DGRAM_RECEIVES + DGRAM_SENDS)

static size_t slot_bytes(const struct dgram_port *dgram)
{
    return align_to_line(dgram->prefix_bytes + dgram->packet_bytes);
}

static void init_slots(const struct dgram_port *dgram, struct dgram_endpoint *endpoint)
{
    uint8_t *buffer = endpoint->buffers;
    for (size_t i = 0; i < DGRAM_RECEIVES; i++) {
        endpoint->receives[i] =
            (struct dgram_slot){.next = endpoint->free_receives, .buffer = buffer};
        endpoint->free_receives = &endpoint->receives[i];
        buffer += slot_bytes(dgram);
    }
    for (size_t i = 0; i < DGRAM_SENDS; i++) {
        endpoint->sends[i] = (struct dgram_slot){.next = endpoint->free_sends, .buffer = buffer};
        endpoint->free_sends = &endpoint->sends[i];
        endpoint->free_send_count++;
        buffer += slot_bytes(dgram);
    }
}

static kvf_status open_buffers(const struct dgram_port *dgram, struct dgram_endpoint *endpoint)
{
    size_t bytes = SLOTS * slot_bytes(dgram);
    void *buffers = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return FAIL_NO_MEMORY("an endpoint's buffers");
    endpoint->buffers = buffers;
    madvise(buffers, bytes, MADV_DONTFORK);
    init_slots(dgram, endpoint);
    uint64_t key = (uint64_t)(endpoint - dgram->endpoints);
    int error = fi_mr_reg(endpoint->nic->domain, buffers, bytes, FI_SEND | FI_RECV, 0, key, 0,
                          &endpoint->mr, NULL);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "SPRAY cannot register its buffers with %s (each worker locks up to %zu "
                        "MiB; see `ulimit -l`): %s",
                        libfabric_nic_name(endpoint->nic->info), DGRAM_ENDPOINTS * bytes / MIB + 1,
                        libfabric.strerror(-error));
    return KVF_OK;
}

static int open_nic(struct dgram_nic *nic)
{
    int error = libfabric.fabric(nic->info->fabric_attr, &nic->fabric, NULL);
    return error ? error : fi_domain(nic->fabric, nic->info, &nic->domain, NULL);
}

/* The queue has no wait object, since EFA's datagram endpoints take none. */
static int start_endpoint(const struct dgram_port *dgram, struct dgram_endpoint *endpoint)
{
    struct dgram_nic *nic = endpoint->nic;
    struct fi_cq_attr cq = {.size = SLOTS, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_NONE};
    struct fi_av_attr av = {.type = FI_AV_TABLE};
    int error = fi_cq_open(nic->domain, &cq, &endpoint->cq, NULL);
    if (!error)
        error = fi_av_open(nic->domain, &av, &endpoint->av, NULL);
    if (!error)
        error = fi_endpoint(nic->domain, nic->info, &endpoint->ep, NULL);
    if (!error)
        error = fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV);
    if (!error)
        error = fi_ep_bind(endpoint->ep, &endpoint->av->fid, 0);
    if (!error)
        error = fi_enable(endpoint->ep);
    endpoint->address.length = DGRAM_ADDRESS_BYTES;
    if (!error)
        error = fi_getname(&endpoint->ep->fid, endpoint->address.bytes, &endpoint->address.length);
    return error ? error : dgram_post_receives(dgram, endpoint);
}

static kvf_status open_endpoint(const struct dgram_port *dgram, struct dgram_endpoint *endpoint)
{
    struct dgram_nic *nic = endpoint->nic;
    int error = nic->domain ? 0 : open_nic(nic);
    kvf_status status = error ? KVF_OK : open_buffers(dgram, endpoint);
    if (!error && !status)
        error = start_endpoint(dgram, endpoint);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "SPRAY cannot open a datagram endpoint on %s (each worker has one for each "
                        "path, up to %d): %s",
                        libfabric_nic_name(nic->info), DGRAM_ENDPOINTS, libfabric.strerror(-error));
    return status;
}

kvf_status dgram_open_endpoints(struct spray_port *port)
{
    struct dgram_port *dgram = port->wire_state;
    kvf_status status = dgram_choose_nics(port);
    kvf_rdma_open_begin();
    for (unsigned i = 0; !status && i < min_u64(DGRAM_ENDPOINTS, port->backend->settings.paths);
         i++) {
        dgram->endpoints[i].nic = &dgram->nics[i % dgram->nic_count];
        dgram->endpoint_count++;
        status = open_endpoint(dgram, &dgram->endpoints[i]);
    }
    kvf_rdma_open_end();
    if (status)
        dgram_close_endpoints(dgram);
    return status;
}

#define CLOSE(object) ((object) ? (void)fi_close(&(object)->fid) : (void)0)

/* Every channel must have released its peers. */
void dgram_close_endpoints(struct dgram_port *dgram)
{
    struct dgram_endpoint *end = dgram->endpoints + dgram->endpoint_count;
    for (struct dgram_endpoint *endpoint = dgram->endpoints; endpoint < end; endpoint++) {
        CLOSE(endpoint->ep);
        for (size_t i = 0; i < DGRAM_SENDS; i++) {
            if (endpoint->sends[i].peer)
                dgram_peer_release(dgram, endpoint->sends[i].peer);
        }
    }
    assert(list_is_empty(&dgram->peers));
    for (struct dgram_endpoint *endpoint = dgram->endpoints; endpoint < end; endpoint++) {
        CLOSE(endpoint->av);
        CLOSE(endpoint->cq);
        CLOSE(endpoint->mr);
        if (endpoint->buffers)
            munmap(endpoint->buffers, SLOTS * slot_bytes(dgram));
    }
    for (unsigned i = 0; i < dgram->nic_count; i++) {
        CLOSE(dgram->nics[i].domain);
        CLOSE(dgram->nics[i].fabric);
    }
    memset(dgram, 0, sizeof *dgram);
    list_init(&dgram->peers);
}
