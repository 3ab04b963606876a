/* An endpoint, with an address vector and a completion queue of its own. */
#include "backends/libfabric/backend.h"

static int open_queue(struct fid_domain *domain, size_t depth, struct endpoint *endpoint)
{
    struct fi_cq_attr attr = {.size = depth, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    if (fi_cq_open(domain, &attr, &endpoint->cq, NULL) == 0) {
        if (fi_control(&endpoint->cq->fid, FI_GETWAIT, &endpoint->watch.fd))
            endpoint->watch.fd = -1;
        return 0;
    }
    endpoint->cq = NULL;
    attr.wait_obj = FI_WAIT_NONE;
    return fi_cq_open(domain, &attr, &endpoint->cq, NULL);
}

static int open_parts(struct backend *backend, struct fi_info *info, struct fid_domain *domain,
                      struct endpoint *endpoint)
{
    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    int result = fi_av_open(domain, &av_attr, &endpoint->av, NULL);
    if (!result)
        result = open_queue(domain, 2 * (size_t)backend->queue_depth, endpoint);
    if (!result)
        result = fi_endpoint(domain, info, &endpoint->ep, NULL);
    /* A copy by CUDA inside the provider could wait for the application's kernels. The call fails
     * where the provider would make none. */
    if (!result && (info->caps & FI_HMEM))
        (void)fi_setopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED,
                        &(bool){false}, sizeof(bool));
    if (!result)
        result = fi_ep_bind(endpoint->ep, &endpoint->av->fid, 0);
    if (!result)
        result = fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV);
    return result ? result : fi_enable(endpoint->ep);
}

kvf_status endpoint_open(struct backend *backend, struct fi_info *info, struct fid_domain *domain,
                         struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){.watch.fd = -1};
    kvf_rdma_open_begin();
    int result = open_parts(backend, info, domain, endpoint);
    kvf_rdma_open_end();
    if (result)
        endpoint_close(endpoint);
    return result ? FAIL_FABRIC(result, "open an endpoint on %s%s", info->domain_attr->name,
                                backend->has_hardware ? " (check `ulimit -l`)" : "")
                  : KVF_OK;
}

kvf_status endpoint_listen_at(struct backend *backend, const struct nic *nic,
                              struct fid_domain *domain, uint16_t port, struct endpoint *endpoint)
{
    struct fi_info *info = libfabric.dupinfo(nic->info);
    if (!info)
        return FAIL_NO_MEMORY("an endpoint");
    address_set_port(info->src_addr, port);
    kvf_status status = endpoint_open(backend, info, domain, endpoint);
    libfabric.freeinfo(info);
    return status;
}

kvf_status endpoint_listen(struct backend *backend, const struct nic *nic,
                           struct fid_domain *domain, struct endpoint *endpoint)
{
    if (!backend->first_port || !ip_address_of(nic->info))
        return endpoint_open(backend, nic->info, domain, endpoint);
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
