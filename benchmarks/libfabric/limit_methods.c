/* For speed/limits.c: one fi_read or fi_write for each block, on libfabric's tcp provider. Each
 * thread has a domain of its own, as two processes would, and polls it without a pause. */
#include "../speed/limit_methods.h"
#include "../speed/support.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <string.h>
#include <sys/socket.h>

#define KEY 1

static struct side {
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    struct sockaddr_storage name;
    fi_addr_t peer;
} sides[2];
static atomic_uint arrivals;

/* All of the address space is one region, so that offsets are addresses. */
static void open_side(struct side *side)
{
    struct fi_info *hints = fi_allocinfo();
    require(hints, "allocate hints");
    hints->caps = FI_RMA | FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->fabric_attr->prov_name = strdup("tcp");
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *region;
    require(!fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &info) &&
                !fi_fabric(info->fabric_attr, &fabric, NULL) &&
                !fi_domain(fabric, info, &domain, NULL) &&
                !fi_mr_reg(domain, NULL, SIZE_MAX / 2, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, KEY, 0,
                           &region, NULL) &&
                !fi_av_open(domain, &(struct fi_av_attr){0}, &side->av, NULL) &&
                !fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &side->cq,
                            NULL) &&
                !fi_endpoint(domain, info, &side->ep, NULL) &&
                !fi_ep_bind(side->ep, &side->av->fid, 0) &&
                !fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV) &&
                !fi_enable(side->ep) &&
                !fi_getname(&side->ep->fid, &side->name, &(size_t){sizeof side->name}),
            "open an endpoint of libfabric's tcp provider");
    fi_freeinfo(hints);
}

static size_t count_completions(const struct side *side)
{
    struct fi_cq_entry entries[64];
    ssize_t count = fi_cq_read(side->cq, entries, sizeof entries / sizeof *entries);
    require(count > 0 || count == -FI_EAGAIN, "complete a get or put");
    return count > 0 ? (size_t)count : 0;
}

static bool post(const struct side *side, const struct request *request, size_t i, bool is_write)
{
    const struct iovec local = {is_write ? request->from[i] : request->to[i], request->block};
    const struct fi_rma_iov remote = {(uintptr_t)(is_write ? request->to[i] : request->from[i]),
                                      request->block, KEY};
    const struct fi_msg_rma message = {.msg_iov = &local,
                                       .iov_count = 1,
                                       .addr = side->peer,
                                       .rma_iov = &remote,
                                       .rma_iov_count = 1};
    /* The provider keeps their order, so the last put's delivery proves that of all. */
    uint64_t flags = FI_COMPLETION | (i + 1 == request->count ? FI_DELIVERY_COMPLETE : 0);
    ssize_t result = is_write ? fi_writemsg(side->ep, &message, flags)
                              : fi_readmsg(side->ep, &message, FI_COMPLETION);
    require(!result || result == -FI_EAGAIN, "post a get or put");
    return !result;
}

static void run(struct request *request, unsigned thread, bool is_write, size_t depth)
{
    struct side *side = &sides[thread];
    if (!side->ep) {
        open_side(side);
        barrier_wait(&arrivals);
        require(fi_av_insert(side->av, &sides[!thread].name, 1, &side->peer, 0, NULL) == 1,
                "insert an address");
    }
    while (thread == 1 && !atomic_load(&request->claimed_bytes))
        count_completions(side);
    for (size_t posted = 0, done = 0; thread == 0 && done < request->count;) {
        while (posted < request->count && posted - done < depth &&
               post(side, request, posted, is_write))
            posted++;
        done += count_completions(side);
    }
    atomic_store(&request->claimed_bytes, request->count * request->block);
}

static void read_few(struct request *request, unsigned thread)
{
    run(request, thread, false, 4);
}

static void read_many(struct request *request, unsigned thread)
{
    run(request, thread, false, 128);
}

static void write_many(struct request *request, unsigned thread)
{
    run(request, thread, true, 128);
}

const struct method methods[] = {
    {"read", "4 at once", read_few, true},
    {"read", "128 at once", read_many, true},
    {"write", "128 at once", write_many, true},
    {NULL, NULL, NULL, false},
};
