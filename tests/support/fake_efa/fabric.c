/* The library's exports, and fabrics, domains and event queues. */
#include "internal.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>

#define EXPORT __attribute__((visibility("default")))
#define NIC_BITS_PER_SECOND 100000000000

struct whole_info {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
    struct fid_nic nic;
    struct fi_device_attr device;
    struct fi_link_attr link;
    char nic_name[32], domain_name[40];
};

void misuse(const char *condition, const char *function)
{
    fprintf(stderr, "fake EFA: %s needs %s\n", function, condition);
    abort();
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    DEMAND(memory);
    return memory;
}

bool has_switch(const char *name)
{
    const char *switches = getenv("FAKE_EFA");
    return switches && strstr(switches, name);
}

EXPORT uint32_t fi_version(void)
{
    return FI_VERSION(2, 6);
}

EXPORT const char *fi_strerror(int error)
{
    return strerror(error);
}

EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    DEMAND(!info);
    struct whole_info *whole = allocate(sizeof *whole);
    whole->info = (struct fi_info){.tx_attr = &whole->tx,
                                   .rx_attr = &whole->rx,
                                   .ep_attr = &whole->ep,
                                   .domain_attr = &whole->domain,
                                   .fabric_attr = &whole->fabric};
    return &whole->info;
}

EXPORT void fi_freeinfo(struct fi_info *info)
{
    for (struct fi_info *next; info; info = next) {
        next = info->next;
        free(info->fabric_attr->name);
        free(info->fabric_attr->prov_name);
        free(info);
    }
}

static int mr_mode_for(const struct fi_info *hints)
{
    return FI_MR_ALLOCATED | (has_switch("offsets") ? 0 : FI_MR_VIRT_ADDR | FI_MR_PROV_KEY) |
           (hints->caps & FI_HMEM ? FI_MR_HMEM : 0) | (hints->domain_attr->mr_mode & FI_MR_LOCAL);
}

static bool is_met(const struct fi_info *hints)
{
    const char *provider = hints->fabric_attr->prov_name;
    return (!provider || strcmp(provider, "efa") == 0) && hints->ep_attr->type == FI_EP_RDM &&
           !(mr_mode_for(hints) & ~hints->domain_attr->mr_mode) &&
           !((hints->caps & FI_HMEM) && has_switch("no_cuda")) &&
           hints->tx_attr->size <= MAX_TX_SIZE && hints->rx_attr->size <= MAX_RX_SIZE;
}

static struct fi_info *describe(const char *nic, const char *fabric, const struct fi_info *hints)
{
    struct whole_info *whole = (struct whole_info *)fi_dupinfo(NULL);
    snprintf(whole->nic_name, sizeof whole->nic_name, "%s", nic);
    snprintf(whole->domain_name, sizeof whole->domain_name, "%s-rdm", nic);
    whole->info.caps = hints->caps | (hints->caps & FI_REMOTE_COMM ? 0 : FI_LOCAL_COMM);
    whole->info.addr_format = FI_ADDR_EFA;
    whole->info.nic = &whole->nic;
    whole->nic = (struct fid_nic){.device_attr = &whole->device, .link_attr = &whole->link};
    whole->device.name = whole->nic_name;
    whole->link.speed = NIC_BITS_PER_SECOND;
    whole->tx.size = hints->tx_attr->size ? hints->tx_attr->size : MAX_TX_SIZE;
    whole->rx.size = hints->rx_attr->size ? hints->rx_attr->size : MAX_RX_SIZE;
    whole->ep.protocol = FI_PROTO_EFA;
    whole->ep.max_msg_size = SIZE_MAX;
    whole->domain = *hints->domain_attr;
    whole->domain.name = whole->domain_name;
    whole->domain.mr_mode = mr_mode_for(hints);
    whole->fabric.name = strdup(fabric);
    whole->fabric.prov_name = strdup("efa");
    return &whole->info;
}

/* Lists the NICs in KVFERRY_SYSFS, for each fabric. */
EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **info)
{
    static const char *const fabrics[] = {"efa-direct", "efa"};
    DEMAND(version <= fi_version() && !node && !service);
    const char *sysfs = getenv("KVFERRY_SYSFS");
    *info = NULL;
    if ((flags & FI_PROV_ATTR_ONLY) || !sysfs || !is_met(hints))
        return -FI_ENODATA;
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/class/infiniband/rdmap*", sysfs);
    glob_t nics = {0};
    glob(pattern, 0, NULL, &nics);
    struct fi_info **end = info;
    for (size_t i = 0; i < COUNT_OF(fabrics) * nics.gl_pathc; i++) {
        const char *fabric = fabrics[i / nics.gl_pathc];
        if (hints->fabric_attr->name && strcmp(hints->fabric_attr->name, fabric) != 0)
            continue;
        *end = describe(strrchr(nics.gl_pathv[i % nics.gl_pathc], '/') + 1, fabric, hints);
        end = &(*end)->next;
    }
    globfree(&nics);
    return *info ? 0 : -FI_ENODATA;
}

static int close_domain(struct fid *fid)
{
    struct domain *domain = (struct domain *)fid;
    DEMAND(!domain->children && list_is_empty(&domain->regions));
    records_close(domain);
    efa_host_close(domain->host);
    free(domain);
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out,
                       void *context)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_domain};
    static struct fi_ops_domain calls = {
        .size = sizeof calls, .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
    (void)fabric;
    /* Otherwise shared memory would stand in for the NIC, and a cache for descriptors. */
    DEMAND(!(info->caps & FI_LOCAL_COMM) && (info->domain_attr->mr_mode & FI_MR_LOCAL));
    struct domain *domain = allocate(sizeof *domain);
    *domain = (struct domain){.fid = {{FI_CLASS_DOMAIN, context, &base}, &calls, &region_calls},
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .host = efa_host_open(getpid()),
                              .bus = efa_bus(info->domain_attr->name),
                              .has_hmem = info->caps & FI_HMEM,
                              .has_offsets = !(info->domain_attr->mr_mode & FI_MR_VIRT_ADDR),
                              .has_cache = has_switch("mr_cache"),
                              .can_read = !has_switch("no_read"),
                              .can_write = !has_switch("no_read") && !has_switch("no_write"),
                              .has_dmabuf = !has_switch("no_dmabuf"),
                              .has_peermem = !has_switch("no_peermem")};
    list_init(&domain->regions);
    records_open(domain);
    *out = &domain->fid;
    return 0;
}

static int close_eq(struct fid *fid)
{
    DEMAND(!((struct event_queue *)fid)->users);
    free(fid);
    return 0;
}

static ssize_t read_event_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags)
{
    DEMAND(!flags && !entry->err_data_size);
    if (!atomic_exchange(&((struct event_queue *)fid)->errors, 0))
        return -FI_EAGAIN;
    entry->err = FI_ECONNABORTED;
    return sizeof *entry;
}

static int open_eq(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out,
                   void *context)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_eq};
    static struct fi_ops_eq calls = {.size = sizeof calls, .readerr = read_event_error};
    (void)fabric;
    DEMAND(attr->wait_obj == FI_WAIT_NONE);
    struct event_queue *eq = allocate(sizeof *eq);
    eq->fid = (struct fid_eq){{FI_CLASS_EQ, context, &base}, &calls};
    *out = &eq->fid;
    return 0;
}

static int close_fabric(struct fid *fid)
{
    free(fid);
    return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_fabric};
    static struct fi_ops_fabric calls = {
        .size = sizeof calls, .domain = open_domain, .eq_open = open_eq};
    DEMAND(strcmp(attr->name, "efa") == 0); /* efa-direct sends single packets */
    *fabric = allocate(sizeof **fabric);
    **fabric = (struct fid_fabric){.fid = {FI_CLASS_FABRIC, context, &base}, .ops = &calls};
    return 0;
}
