/* Choosing the provider and its NICs, and finding out what they can do. */
#include "backends/libfabric/backend.h"

/* A get on a socket takes system calls of its own, so it pays only for blocks this much larger. */
#define SOCKET_FACTOR 16
#define KERNEL_PAYLOAD_BYTES KVF_MAX_PAYLOAD
/* A frame of this size is below 64 KiB, up to which EFA sends without a rendezvous. */
#define HARDWARE_PAYLOAD_BYTES (60 * KIB)
#define RXM_BUFFER_BYTES (16 * KIB) /* by default */

static bool is_provider(const char *name, const char *core)
{
    return word_is((struct word){name, (int)strcspn(name, ";")}, core);
}

bool provider_is(const struct backend *backend, const char *core)
{
    return is_provider(backend->provider, core);
}

/* Asks for no ordering, and accepts each registration mode. */
static struct fi_info *query(const char *provider, uint64_t extra_caps)
{
    struct fi_info *hints = libfabric.dupinfo(NULL);
    if (!hints)
        return NULL;
    hints->caps = FI_MSG | extra_caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                                  FI_MR_HMEM | FI_MR_ENDPOINT | FI_MR_RAW | FI_MR_MMU_NOTIFY |
                                  FI_MR_RMA_EVENT;
    hints->fabric_attr->prov_name = *provider ? strdup(provider) : NULL;
    if (is_provider(provider, "efa")) {
        /* Without FI_LOCAL_COMM it leaves out shm, which checks no key. */
        hints->caps |= FI_REMOTE_COMM;
        /* The fabric efa-direct sends no more than one packet at a time. */
        hints->fabric_attr->name = strdup("efa");
    }
    struct fi_info *found = NULL;
    kvf_rdma_open_begin();
    int result = libfabric.getinfo(libfabric.api_version, NULL, NULL, 0, hints, &found);
    kvf_rdma_open_end();
    libfabric.freeinfo(hints);
    return result ? NULL : found;
}

static struct fi_info *query_best(const char *provider)
{
    bool is_nic = is_provider(provider, "efa") || is_provider(provider, "verbs");
    struct fi_info *found = is_nic ? query(provider, FI_RMA | FI_HMEM) : NULL;
    if (!found && (is_nic || is_provider(provider, "tcp")))
        found = query(provider, FI_RMA);
    return found ? found : query(provider, 0);
}

static kvf_status fail_for_provider(const char *provider)
{
    char names[ERROR_TEXT_BYTES / 2];
    struct fi_info *all = query("", 0);
    libfabric_name_providers(all, names, sizeof names);
    libfabric.freeinfo(all);
    return KVF_FAIL(KVF_ERR_BACKEND,
                    "libfabric %s has no provider '%s' with reliable datagrams on this host; it "
                    "has %s%s",
                    libfabric.release, provider, *names ? names : "none",
                    getenv("FI_PROVIDER") ? ", within FI_PROVIDER" : "");
}

const union ip_address *ip_address_of(const struct fi_info *info)
{
    bool is_ip = info->addr_format == FI_SOCKADDR_IN || info->addr_format == FI_SOCKADDR_IN6;
    return is_ip && !is_provider(info->fabric_attr->prov_name, "verbs") ? info->src_addr : NULL;
}

static bool has_nic(const struct backend *backend, const char *name)
{
    for (size_t i = 0; i < backend->nic_count; i++) {
        if (strcmp(backend->nics[i].name, name) == 0)
            return true;
    }
    return false;
}

/* A domain is listed once for each of its addresses, and the first that is allowed counts. */
static void add_nics(struct backend *backend, const char *devices, const struct interfaces *allowed,
                     bool with_loopback)
{
    for (struct fi_info *info = backend->infos; info; info = info->next) {
        const char *name = libfabric_nic_name(info);
        const union ip_address *address = ip_address_of(info);
        if (backend->nic_count == MAX_NICS || has_nic(backend, name) ||
            strcmp(info->fabric_attr->prov_name, backend->provider) != 0 ||
            (*devices && !names_include(devices, (struct word){name, (int)strlen(name)})))
            continue;
        if (address && (!interfaces_find(allowed, address) ||
                        (address_is_loopback(address) && !with_loopback)))
            continue;
        backend->locations[backend->nic_count] = pci_locate_nic(name);
        backend->nics[backend->nic_count++] = (struct nic){.info = info, .name = name};
    }
}

static kvf_status choose_nics(struct backend *backend, const char *devices, const char *interfaces)
{
    struct interfaces allowed = {0};
    const struct interface_filter filter = {"option interfaces", interfaces, FILTER_OPTION};
    kvf_status status = ip_address_of(backend->infos)
                            ? interfaces_choose("LIBFABRIC", "any", &filter, 1, &allowed)
                            : KVF_OK;
    if (status)
        return status;
    add_nics(backend, devices, &allowed, false);
    if (!backend->nic_count)
        add_nics(backend, devices, &allowed, true);
    if (!backend->nic_count)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "libfabric's provider %s has no NIC that the options devices ('%s') and "
                        "interfaces allow; `kvferry info` lists them",
                        backend->provider, devices);
    return KVF_OK;
}

kvf_status nics_find(struct backend *backend, const char *provider, const char *devices,
                     const char *interfaces)
{
    static const char *const best_first[] = {"efa", "verbs;ofi_rxm", "tcp", ""};
    kvf_status status = libfabric_load();
    if (status)
        return KVF_ERR_BACKEND;
    status = KVF_ERR_NOT_FOUND;
    for (size_t i = 0; status && i < (*provider ? 1 : COUNT_OF(best_first)); i++) {
        struct fi_info *found = query_best(*provider ? provider : best_first[i]);
        /* The last row is for a FI_PROVIDER that leaves none of the others. */
        if (!found || (backend->infos && !*best_first[i])) {
            libfabric.freeinfo(found);
            continue;
        }
        libfabric.freeinfo(backend->infos);
        backend->infos = found;
        backend->provider = found->fabric_attr->prov_name;
        status = choose_nics(backend, devices, interfaces);
    }
    return backend->infos ? status : fail_for_provider(provider);
}

kvf_status domain_open(const struct nic *nic, struct domain *domain)
{
    kvf_rdma_open_begin();
    int result = libfabric.fabric(nic->info->fabric_attr, &domain->fabric, NULL);
    if (!result)
        result = fi_domain(domain->fabric, nic->info, &domain->domain, NULL);
    /* Without one, EFA aborts the process at an error of its own, such as a handshake's. */
    if (!result && is_provider(nic->info->fabric_attr->prov_name, "efa"))
        result = fi_eq_open(domain->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_NONE},
                            &domain->eq, NULL);
    kvf_rdma_open_end();
    return result ? FAIL_FABRIC(result, "open %s", nic->name) : KVF_OK;
}

void domain_drain(const struct domain *domain)
{
    for (struct fi_eq_err_entry entry = {0}; domain->eq && fi_eq_readerr(domain->eq, &entry, 0) > 0;
         entry = (struct fi_eq_err_entry){0})
        kvf_log(KVF_LOG_INFO, "EFA reports its error %d: %s", entry.prov_errno,
                libfabric.strerror(abs(entry.err)));
}

void domain_close(struct domain *domain)
{
    if (domain->eq)
        fi_close(&domain->eq->fid);
    if (domain->domain)
        fi_close(&domain->domain->fid);
    if (domain->fabric)
        fi_close(&domain->fabric->fid);
    *domain = (struct domain){0};
}

static bool is_native(const struct endpoint *endpoint, int emulation_option)
{
    bool is_emulated = true;
    return fi_getopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, emulation_option, &is_emulated,
                     &(size_t){sizeof is_emulated}) == 0 &&
           !is_emulated;
}

/* EFA emulates what the NIC lacks: p4d's can get but not put, and older ones neither. */
static kvf_status ask_efa_for_rma(struct backend *backend)
{
    struct endpoint trial;
    kvf_status status =
        endpoint_open(backend, backend->nics->info, &backend->nics->shared, 0, &trial);
    if (!status && is_native(&trial, FI_OPT_EFA_EMULATED_READ))
        backend->rma = RMA_GETS | (is_native(&trial, FI_OPT_EFA_EMULATED_WRITE) ? RMA_PUTS : 0);
    endpoint_close(&trial);
    return status;
}

/* Only a NIC stops a put or get that is under way when its key is closed. On tcp, leases make up
 * for that with gets, but a failed put could still land from the target's socket. */
static kvf_status find_rma(struct backend *backend)
{
    const struct fi_info *info = backend->nics->info;
    /* Before 1.18, tcp frees a get twice if its connection closes under it. */
    backend->needs_leases =
        provider_is(backend, "tcp") && libfabric.api_version >= FI_VERSION(1, 18);
    if (provider_is(backend, "tcp") && !backend->needs_leases)
        kvf_log(KVF_LOG_INFO,
                "LIBFABRIC copies every block. libfabric 1.18 and later read large ones in place");
    /* In the last two modes a key belongs to one endpoint, or takes more than 64 bits. */
    if (!(backend->has_hardware || backend->needs_leases) || !(info->caps & FI_RMA) ||
        !backend->direct_threshold || (info->domain_attr->mr_mode & (FI_MR_ENDPOINT | FI_MR_RAW)))
        return KVF_OK;
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < backend->nic_count; i++)
        status = domain_open(&backend->nics[i], &backend->nics[i].shared);
    if (!status && provider_is(backend, "efa"))
        status = ask_efa_for_rma(backend);
    else
        backend->rma = RMA_GETS | (backend->has_hardware ? RMA_PUTS : 0);
    if (backend->needs_leases)
        backend->direct_threshold =
            min_u64(backend->direct_threshold, INT64_MAX / SOCKET_FACTOR) * SOCKET_FACTOR;
    if (status)
        return status;

    if (!backend->rma) {
        kvf_log(KVF_LOG_WARN,
                "LIBFABRIC copies every block, since this EFA does not put or get. Those from "
                "p4d on do, with libfabric 1.18 or later and without FI_EFA_USE_DEVICE_RDMA=0");
    } else if (keys_are_cached(backend)) {
        backend->rma = 0;
        kvf_log(KVF_LOG_WARN, "LIBFABRIC copies every block, since libfabric's cache would keep "
                              "keys valid after deregistering. Set FI_MR_CACHE_MAX_COUNT=0");
    }
    return KVF_OK;
}

/* rxm segments a message that is longer than its buffer, and spins for ever or crashes if the
 * connection closes before the last segment. Only 1.17's tcp receives such a message in place. */
static kvf_status fit_frames_to_rxm(struct backend *backend)
{
    if (!strstr(backend->provider, ";ofi_rxm") ||
        (provider_is(backend, "tcp") && libfabric.api_version < FI_VERSION(1, 18)))
        return KVF_OK;
    /* No call gives the size, so this reads the variable as libfabric does. */
    const char *text = getenv("FI_OFI_RXM_BUFFER_SIZE");
    size_t buffer_bytes = text ? strtoul(text, NULL, 0) : RXM_BUFFER_BYTES;
    while (longest_message(backend) > buffer_bytes && backend->payload_bytes > KVF_MIN_PAYLOAD)
        backend->payload_bytes -= KIB;
    if (longest_message(backend) > buffer_bytes)
        return KVF_FAIL(KVF_ERR_BACKEND, "FI_OFI_RXM_BUFFER_SIZE is '%s', and a frame needs %zu",
                        text, longest_message(backend));
    return KVF_OK;
}

kvf_status nics_open(struct backend *backend)
{
    const struct fi_info *info = backend->nics->info;
    backend->has_hardware = provider_is(backend, "efa") || provider_is(backend, "verbs");
    backend->payload_bytes = backend->has_hardware ? HARDWARE_PAYLOAD_BYTES : KERNEL_PAYLOAD_BYTES;
    backend->queue_depth = (uint32_t)min_u64(backend->queue_depth, info->tx_attr->size);
    if (longest_message(backend) > info->ep_attr->max_msg_size)
        return KVF_FAIL(KVF_ERR_BACKEND, "libfabric's provider %s sends only %zu bytes at a time",
                        backend->provider, info->ep_attr->max_msg_size);
    const int bound = FI_MR_LOCAL | FI_MR_ENDPOINT;
    if ((info->domain_attr->mr_mode & bound) == bound)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "libfabric's provider %s needs each buffer bound to one endpoint",
                        backend->provider);
    kvf_status status = fit_frames_to_rxm(backend);
    return status ? status : find_rma(backend);
}

void nics_close(struct backend *backend)
{
    for (size_t i = 0; i < backend->nic_count; i++)
        domain_close(&backend->nics[i].shared);
    if (backend->infos)
        libfabric.freeinfo(backend->infos);
}

size_t nics_nearest(struct backend *backend, const struct pci_location *from, size_t most,
                    uint8_t *chosen)
{
    uint64_t mask = pci_nearest(from, backend->locations, backend->nic_count);
    uint8_t nearest[MAX_NICS];
    size_t count = 0;
    for (size_t i = 0; i < backend->nic_count; i++) {
        if (mask >> i & 1)
            nearest[count++] = (uint8_t)i;
    }
    /* Neighbours in the list share a PCIe switch, so a choice among them is spread out. */
    size_t wanted = min_u64(most, count);
    size_t first = wanted < count ? atomic_fetch_add(&backend->turn, 1) : 0;
    for (size_t i = 0; i < wanted; i++)
        chosen[i] = nearest[(first + i * count / wanted) % count];
    return wanted;
}
