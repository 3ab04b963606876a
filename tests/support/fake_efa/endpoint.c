/* Opening and closing endpoints, address vectors and completion queues. An endpoint receives on a
 * local datagram socket, and sends from one for each peer, so that no peer fills another's. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/un.h>

static int open_socket(void)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    DEMAND(fd >= 0);
    return fd;
}

/* It spells out the whole name, so a name that is wrong in any byte leads nowhere. */
static struct sockaddr_un address_of(const struct name *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
             "fake-efa-%d-%u-%" PRIx64 "-%" PRIx64 "-%" PRIx64, name->pid, name->bus, name->qpn,
             name->qkey, name->records);
    return address;
}

bool peer_exists(const struct peer *peer)
{
    struct sockaddr_un address = address_of(&peer->name);
    return connect(peer->socket, (struct sockaddr *)&address, sizeof address) == 0;
}

static int insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *out,
                  uint64_t flags, void *context)
{
    struct address_vector *av = (struct address_vector *)fid;
    LOCK(av->domain);
    DEMAND(count == 1 && !flags && !context);
    struct peer peer = {0};
    memcpy(&peer.name, name, sizeof peer.name);
    if (peer.name.bus >= EFA_BUSES)
        return 0;
    peer.socket = open_socket();
    /* With a name, which the kernel picks, it can be greeted. */
    DEMAND(bind(peer.socket, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) == 0);
    peer.host = peer_exists(&peer) ? efa_host_open(peer.name.pid) : NULL;
    struct peer *peers = realloc(av->peers, (av->count + 1) * sizeof peer);
    DEMAND(peers);
    av->peers = peers;
    av->peers[av->count] = peer;
    *out = av->count++;
    return 1;
}

static int close_av(struct fid *fid)
{
    struct address_vector *av = (struct address_vector *)fid;
    DEMAND(!av->is_bound);
    for (size_t i = 0; i < av->count; i++) {
        close(av->peers[i].socket);
        if (av->peers[i].host)
            efa_host_close(av->peers[i].host);
    }
    av->domain->children--;
    free(av->peers);
    free(av);
    return 0;
}

static struct domain *adopt(struct fid_domain *fid)
{
    struct domain *domain = (struct domain *)fid;
    domain->children++;
    return domain;
}

int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **out, void *context)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_av};
    static struct fi_ops_av calls = {.size = sizeof calls, .insert = insert};
    DEMAND(attr->type == FI_AV_TABLE && !attr->flags && !attr->name);
    struct address_vector *av = allocate(sizeof *av);
    av->fid = (struct fid_av){{FI_CLASS_AV, context, &base}, &calls};
    av->domain = adopt(domain);
    *out = &av->fid;
    return 0;
}

static int close_cq(struct fid *fid)
{
    struct completion_queue *cq = (struct completion_queue *)fid;
    DEMAND(!cq->endpoint);
    cq->domain->children--;
    free(cq);
    return 0;
}

int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_cq};
    /* The real one gives a descriptor, but fi_trywait() does not arm it. */
    DEMAND(attr->wait_obj == FI_WAIT_NONE && attr->format == FI_CQ_FORMAT_MSG);
    struct completion_queue *cq = allocate(sizeof *cq);
    cq->fid = (struct fid_cq){{FI_CLASS_CQ, context, &base}, &queue_calls};
    cq->domain = adopt(domain);
    *out = &cq->fid;
    return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    DEMAND(endpoint->socket < 0);
    if (other->fclass == FI_CLASS_AV) {
        endpoint->av = (struct address_vector *)other;
        DEMAND(endpoint->av->domain == endpoint->domain && !endpoint->av->is_bound);
        endpoint->av->is_bound = true;
    } else if (other->fclass == FI_CLASS_CQ) {
        endpoint->cq = (struct completion_queue *)other;
        DEMAND(endpoint->cq->domain == endpoint->domain && flags == (FI_TRANSMIT | FI_RECV));
        endpoint->cq->endpoint = endpoint;
    } else {
        DEMAND(other->fclass == FI_CLASS_EQ);
        endpoint->eq = (struct event_queue *)other;
        endpoint->eq->users++;
    }
    return 0;
}

static int enable(struct fid *fid, int command, void *argument)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    DEMAND(command == FI_ENABLE && !argument && endpoint->av && endpoint->cq);
    struct domain *domain = endpoint->domain;
    struct efa_nic *nic = &domain->host->nics[domain->bus];
    if (nic->fault == EFA_UNUSABLE)
        return -FI_EIO;
    struct name *name = &endpoint->name;
    *name = (struct name){(uintptr_t)domain->records, 0, ++nic->endpoints, getpid(), domain->bus};
    DEMAND(getrandom(&name->qkey, sizeof name->qkey, 0) == sizeof name->qkey);
    struct sockaddr_un address = address_of(name);
    endpoint->socket = open_socket();
    DEMAND(bind(endpoint->socket, (struct sockaddr *)&address, sizeof address) == 0);
    return 0;
}

/* What is under way ends with no completion. */
static int close_endpoint(struct fid *fid)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    LOCK(endpoint->domain);
    for (size_t i = 0; i < endpoint->pending_count; i++)
        endpoint->pending[i].region->operations--;
    for (size_t i = 0; i < endpoint->receive_count; i++)
        endpoint->receives[i].region->operations--;
    if (endpoint->av)
        endpoint->av->is_bound = false;
    if (endpoint->cq)
        endpoint->cq->endpoint = NULL;
    if (endpoint->eq)
        endpoint->eq->users--;
    if (endpoint->socket >= 0)
        close(endpoint->socket);
    endpoint->domain->children--;
    free(endpoint->pending);
    free(endpoint->receives);
    free(endpoint);
    return 0;
}

static int get_option(struct fid *fid, int level, int option, void *value, size_t *length)
{
    const struct domain *domain = ((struct endpoint *)fid)->domain;
    DEMAND(level == FI_OPT_ENDPOINT && *length == sizeof(bool));
    bool is_read = option == (int)FI_OPT_EFA_EMULATED_READ;
    DEMAND(is_read || option == (int)FI_OPT_EFA_EMULATED_WRITE);
    *(bool *)value = !(is_read ? domain->can_read : domain->can_write);
    return 0;
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t length)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    DEMAND(level == FI_OPT_ENDPOINT && option == FI_OPT_CUDA_API_PERMITTED &&
           length == sizeof(bool) && endpoint->socket < 0);
    if (!endpoint->domain->has_dmabuf && !endpoint->domain->has_peermem)
        return -FI_EOPNOTSUPP;
    endpoint->may_use_cuda = *(const bool *)value;
    return 0;
}

static int get_name(struct fid *fid, void *name, size_t *length)
{
    const struct endpoint *endpoint = (struct endpoint *)fid;
    DEMAND(endpoint->socket >= 0 && *length >= sizeof endpoint->name);
    *length = sizeof endpoint->name;
    memcpy(name, &endpoint->name, *length);
    return 0;
}

int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out,
                  void *context)
{
    static struct fi_ops base = {
        .size = sizeof base, .close = close_endpoint, .bind = bind_endpoint, .control = enable};
    static struct fi_ops_ep options = {
        .size = sizeof options, .getopt = get_option, .setopt = set_option};
    static struct fi_ops_cm naming = {.size = sizeof naming, .getname = get_name};
    size_t tx_size = info->tx_attr->size;
    size_t rx_size = info->rx_attr->size;
    DEMAND(tx_size && tx_size <= MAX_TX_SIZE && rx_size && rx_size <= MAX_RX_SIZE);
    const char *seed = getenv("FAKE_EFA_SEED");
    struct endpoint *endpoint = allocate(sizeof *endpoint);
    *endpoint = (struct endpoint){.fid = {.fid = {FI_CLASS_EP, context, &base},
                                          .ops = &options,
                                          .cm = &naming,
                                          .msg = &message_calls,
                                          .rma = &rma_calls},
                                  .domain = adopt(domain),
                                  .socket = -1,
                                  .may_use_cuda = true,
                                  .random = seed ? strtoull(seed, NULL, 10) << 32 : 0,
                                  .tx_size = tx_size,
                                  .rx_size = rx_size,
                                  .pending = allocate(tx_size * sizeof(struct operation)),
                                  .receives = allocate(rx_size * sizeof(struct operation))};
    DEMAND(efa_bus(info->domain_attr->name) == endpoint->domain->bus);
    *out = &endpoint->fid;
    return 0;
}
