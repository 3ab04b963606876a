/* An endpoint, with an address vector and a completion queue of its own. */
#include "backends/libfabric/backend.h"

#include "sys/identity.h"

#include <inttypes.h>
#include <stdio.h>

#define EFA_PACKETS_PER_FRAME 8

static int open_queue(const struct backend *backend, struct fid_domain *domain,
                      struct endpoint *endpoint)
{
    struct fi_cq_attr attr = {.size = 2 * (size_t)backend->queue_depth,
                              .format = FI_CQ_FORMAT_MSG,
                              .wait_obj = FI_WAIT_FD};
    /* EFA would give a descriptor that never wakes us, since fi_trywait() does not arm it. */
    if (!provider_is(backend, "efa") && fi_cq_open(domain, &attr, &endpoint->cq, NULL) == 0) {
        if (fi_control(&endpoint->cq->fid, FI_GETWAIT, &endpoint->watch.fd))
            endpoint->watch.fd = -1;
        return 0;
    }
    endpoint->cq = NULL;
    attr.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(domain, &attr, &endpoint->cq, NULL);
}

/* EFA's sizes count packets, and by default pin over 100 MiB. With too few for frames, a peer that
 * is not reading would hold them all. */
static int open_sized(const struct backend *backend, struct fi_info info, struct fid_domain *domain,
                      uint64_t frames, struct fid_ep **ep_out)
{
    struct fi_tx_attr tx = *info.tx_attr;
    struct fi_rx_attr rx = *info.rx_attr;
    size_t depth = backend->queue_depth;
    tx.size = min_u64(tx.size, frames == FI_SEND ? EFA_PACKETS_PER_FRAME * depth : depth);
    rx.size = min_u64(rx.size, frames == FI_RECV ? EFA_PACKETS_PER_FRAME * depth : depth);
    info.tx_attr = &tx;
    info.rx_attr = &rx;
    return fi_endpoint(domain, &info, ep_out, NULL);
}

/* By default shm names its file after the process id, and fails on one that a dead process with
 * the same id has left. */
static int name_randomly(struct fid_ep *ep)
{
    uint64_t id;
    if (random_id(&id))
        return -FI_EIO;
    char name[MAX_NAME_BYTES];
    snprintf(name, sizeof name, "fi_shm://kvferry-%016" PRIx64, id);
    return fi_setname(&ep->fid, name, strlen(name) + 1);
}

static int open_parts(struct backend *backend, struct fi_info *info, const struct domain *domain,
                      uint64_t frames, struct endpoint *endpoint)
{
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    int result = fi_av_open(domain->domain, &av_attr, &endpoint->av, NULL);
    if (!result)
        result = open_queue(backend, domain->domain, endpoint);
    if (!result)
        result = provider_is(backend, "efa")
                     ? open_sized(backend, *info, domain->domain, frames, &endpoint->ep)
                     : fi_endpoint(domain->domain, info, &endpoint->ep, NULL);
    if (!result && provider_is(backend, "shm"))
        result = name_randomly(endpoint->ep);
    /* A copy by CUDA inside the provider could wait for the application's kernels. The call fails
     * where the provider would make none. */
    if (!result && (info->caps & FI_HMEM))
        (void)fi_setopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED,
                        &(bool){false}, sizeof(bool));
    if (!result)
        result = fi_ep_bind(endpoint->ep, &endpoint->av->fid, 0);
    if (!result)
        result = fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV);
    if (!result && domain->eq)
        result = fi_ep_bind(endpoint->ep, &domain->eq->fid, 0);
    return result ? result : fi_enable(endpoint->ep);
}

kvf_status endpoint_open(struct backend *backend, struct fi_info *info, const struct domain *domain,
                         uint64_t frames, struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){.watch.fd = -1};
    kvf_rdma_open_begin();
    int result = open_parts(backend, info, domain, frames, endpoint);
    kvf_rdma_open_end();
    if (result)
        endpoint_close(endpoint);
    return result ? FAIL_FABRIC(result, "open an endpoint on %s%s", info->domain_attr->name,
                                backend->has_hardware ? " (check `ulimit -l`)" : "")
                  : KVF_OK;
}

kvf_status endpoint_listen_at(struct backend *backend, const struct nic *nic,
                              const struct domain *domain, uint16_t port, struct endpoint *endpoint)
{
    struct fi_info *info = libfabric.dupinfo(nic->info);
    if (!info)
        return FAIL_NO_MEMORY("an endpoint");
    address_set_port(info->src_addr, port);
    kvf_status status = endpoint_open(backend, info, domain, FI_RECV, endpoint);
    libfabric.freeinfo(info);
    return status;
}

kvf_status endpoint_listen(struct backend *backend, const struct nic *nic,
                           const struct domain *domain, uint64_t frames, struct endpoint *endpoint)
{
    if (!backend->first_port || !ip_address_of(nic->info))
        return endpoint_open(backend, nic->info, domain, frames, endpoint);
    for (unsigned port = backend->first_port; port <= backend->last_port; port++) {
        if (endpoint_listen_at(backend, nic, domain, (uint16_t)port, endpoint) == KVF_OK)
            return KVF_OK;
    }
    return KVF_FAIL(KVF_ERR_LIMIT,
                    "no port of KVFERRY_PORT_RANGE, %u-%u, is free, and each worker takes one: %s",
                    backend->first_port, backend->last_port, kvf_last_error());
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->ep)
        fi_close(&endpoint->ep->fid);
    if (endpoint->cq)
        fi_close(&endpoint->cq->fid);
    if (endpoint->av)
        fi_close(&endpoint->av->fid);
    *endpoint = (struct endpoint){.watch.fd = -1};
}
