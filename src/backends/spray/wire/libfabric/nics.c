/* Asks libfabric for a provider's datagram NICs, and chooses among them. */
#include "backends/spray/wire/libfabric/dgram.h"

#include <limits.h>
#include <stdio.h>
#include <strings.h>

#define MAX_CANDIDATES 64
#define MAX_PMTU (16 * KIB) /* bounds the buffers; EFA's is under 9 KiB */
#define IP_AND_UDP_HEADERS 48

/* Without a provider it finds those of all. */
static kvf_status find(const char *provider, struct fi_info **found_out)
{
    *found_out = NULL;
    kvf_status status = libfabric_load();
    if (status)
        return status;
    struct fi_info *hints = libfabric.dupinfo(NULL);
    if (!hints)
        return FAIL_NO_MEMORY("libfabric's hints");
    hints->caps = FI_MSG;
    hints->mode = FI_MSG_PREFIX | FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_DGRAM;
    hints->tx_attr->size = DGRAM_SENDS;
    hints->rx_attr->size = DGRAM_RECEIVES;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = (char *)provider;
    kvf_rdma_open_begin();
    int error = libfabric.getinfo(libfabric.api_version, NULL, NULL, 0, hints, found_out);
    kvf_rdma_open_end();
    hints->fabric_attr->prov_name = NULL;
    libfabric.freeinfo(hints);
    if (error)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "%s", libfabric.strerror(-error));
    return KVF_OK;
}

/* A NIC comes once for each of its addresses. */
static bool is_repeated(const struct fi_info *list, const struct fi_info *info)
{
    while (strcmp(list->fabric_attr->prov_name, info->fabric_attr->prov_name) != 0 ||
           strcmp(libfabric_nic_name(list), libfabric_nic_name(info)) != 0)
        list = list->next;
    return list != info;
}

void dgram_list_nics(struct writer *lines)
{
    struct fi_info *all;
    if (find(NULL, &all) != KVF_OK)
        return;
    for (const struct fi_info *info = all; info; info = info->next) {
        char line[128];
        snprintf(line, sizeof line, "%.60s libfabric %.40s\n", libfabric_nic_name(info),
                 info->fabric_attr->prov_name);
        if (!is_repeated(all, info))
            write_raw(lines, line, strlen(line));
    }
    libfabric.freeinfo(all);
}

static kvf_status refuse_provider(const char *provider)
{
    char others[128] = "";
    struct fi_info *all;
    if (find(NULL, &all) == KVF_OK) {
        libfabric_name_providers(all, others, sizeof others);
        libfabric.freeinfo(all);
    }
    return KVF_FAIL(KVF_ERR_NOT_FOUND,
                    "option provider is '%.60s', for which libfabric %s finds no NIC with datagram "
                    "endpoints. It finds some for: %s%s",
                    provider, libfabric.release, *others ? others : "no provider",
                    getenv("FI_PROVIDER") ? ". FI_PROVIDER is set, and may hide others" : "");
}

kvf_status dgram_find_nics(struct spray_backend *backend, const char **name)
{
    (void)name;
    const char *provider = backend->settings.provider;
    kvf_status status = libfabric_load();
    if (status)
        return status;
    struct fi_info *found;
    status = find(provider, &found);
    if (status)
        return status == KVF_ERR_NOT_FOUND ? refuse_provider(provider) : status;
    /* libfabric takes "" for any provider, and "^efa" for any other. */
    if (strcasecmp(found->fabric_attr->prov_name, provider) != 0) {
        libfabric.freeinfo(found);
        return refuse_provider(provider);
    }
    backend->wire_state = found;
    return KVF_OK;
}

void dgram_forget_nics(struct spray_backend *backend)
{
    libfabric.freeinfo(backend->wire_state);
    backend->wire_state = NULL;
}

static union ip_address ip_address_of(const struct fi_info *info)
{
    union ip_address address = {.v6 = {0}};
    if (info->src_addr)
        memcpy(&address, info->src_addr, min_u64(info->src_addrlen, sizeof address));
    return address;
}

bool dgram_nic_is_allowed(const struct spray_backend *backend, const struct fi_info *info)
{
    if (!dgram_is_on_ip(info))
        return port_passes(backend->settings.devices, libfabric_nic_name(info), 1);
    union ip_address address = ip_address_of(info);
    return interfaces_find(&backend->interfaces, &address) != NULL;
}

/* Any endpoint must reach any of the peer's, so all are of one rank. Lower is better: loopback only
 * if nothing else is allowed, and IPv4 before IPv6. */
static unsigned rank_of(const struct spray_backend *backend, const struct fi_info *info)
{
    if (!dgram_nic_is_allowed(backend, info) || info->ep_attr->max_msg_size < DGRAM_BASE_PMTU)
        return UINT_MAX;
    if (!dgram_is_on_ip(info))
        return 0;
    union ip_address address = ip_address_of(info);
    return 2U * address_is_loopback(&address) + (address.any.sa_family == AF_INET6);
}

/* Returns how many it found, each once. */
static unsigned find_best(const struct spray_backend *backend,
                          struct fi_info *found[MAX_CANDIDATES])
{
    unsigned best = UINT_MAX - 1;
    unsigned count = 0;
    for (struct fi_info *info = backend->wire_state; info; info = info->next) {
        unsigned rank = rank_of(backend, info);
        if (rank < best) {
            best = rank;
            count = 0;
        }
        bool is_wanted = rank == best && count < MAX_CANDIDATES;
        for (unsigned i = 0; i < count; i++)
            is_wanted &= strcmp(libfabric_nic_name(found[i]), libfabric_nic_name(info)) != 0;
        if (is_wanted)
            found[count++] = info;
    }
    return count;
}

kvf_status dgram_choose_nics(struct spray_port *port)
{
    const struct spray_settings *settings = &port->backend->settings;
    const struct fi_info *any = port->backend->wire_state;
    struct dgram_port *dgram = port->wire_state;
    struct fi_info *found[MAX_CANDIDATES];
    unsigned count = find_best(port->backend, found);
    if (!count)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "SPRAY's option %s allows no NIC of libfabric's provider %s, such as %s",
                        dgram_is_on_ip(any) ? "interfaces" : "devices", settings->provider,
                        libfabric_nic_name(any));

    dgram->nic_count = (unsigned)min_u64(count, min_u64(DGRAM_ENDPOINTS, settings->paths));
    /* A host's workers share out its NICs by chance. IP interfaces may not all reach each other. */
    uint64_t start =
        dgram->nic_count < count && !dgram_is_on_ip(any) ? port->initiator_id % count : 0;
    dgram->packet_bytes = (uint32_t)min_u64(MAX_PMTU, settings->mtu - IP_AND_UDP_HEADERS);
    for (unsigned i = 0; i < dgram->nic_count; i++) {
        const struct fi_info *info = dgram->nics[i].info = found[(start + i) % count];
        dgram->packet_bytes = (uint32_t)min_u64(dgram->packet_bytes, info->ep_attr->max_msg_size);
        dgram->prefix_bytes = (uint32_t)info->ep_attr->msg_prefix_size;
    }
    return KVF_OK;
}
