/* Chooses between UCX and the library's TCP for each peer. UCX's TCP ports serve its emulated put
 * and get to anyone, so they open only where the user asks for them. */
#include "backends/ucx/ucx.h"
#include "sys/pci.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum device_kind ucx_device_kind(struct word name)
{
    char path[128];
    snprintf(path, sizeof path, RDMA_NICS "/%.*s", name.length, name.text);
    char *device = path + strlen(RDMA_NICS "/");
    device[strcspn(device, ":")] = '\0';
    if (access(path, F_OK) == 0)
        return DEVICE_NIC;
    /* The lookup needs a descriptor, so only ENODEV proves that the device is absent. */
    return if_nametoindex(device) || errno != ENODEV ? DEVICE_INTERFACE : DEVICE_ABSENT;
}

struct device_counts ucx_count_devices(const char *list)
{
    struct device_counts counts = {0};
    if (*list == '^')
        return counts;
    for (struct word name; next_word(&list, ',', &name);) {
        if (word_is(name, "all"))
            return (struct device_counts){0};
        enum device_kind kind = ucx_device_kind(name);
        counts.nics += kind == DEVICE_NIC;
        counts.interfaces += kind == DEVICE_INTERFACE;
        counts.absent += kind == DEVICE_ABSENT;
    }
    return counts;
}

static bool is_listed(const struct writer *list, struct word name)
{
    return !list->failed && names_include((const char *)list->data, name);
}

void ucx_add_name(struct writer *list, struct word name)
{
    if (list->failed || is_listed(list, name))
        return;
    if (list->length)
        list->data[list->length - 1] = ',';
    write_raw(list, name.text, (size_t)name.length);
    write_raw(list, "", 1);
}

#define DEVICE_NAME_BYTES 64

/* Finds a context's next device, as in "flags -- rc_mlx5/mlx5_0:1". */
static bool next_device(const char **resources, char name[DEVICE_NAME_BYTES], struct word *word_out)
{
    while ((*resources = strstr(*resources, " resource "))) {
        if (sscanf((*resources)++, " resource %*[^/\n]/%63s", name) == 1) {
            *word_out = (struct word){name, (int)strlen(name)};
            return true;
        }
    }
    return false;
}

/* Adds the devices that have ports. */
static void add_nics(struct writer *list, const char *resources)
{
    char name[DEVICE_NAME_BYTES];
    for (struct word device; next_device(&resources, name, &device);) {
        if (strchr(name, ':'))
            ucx_add_name(list, device);
    }
}

/* UCX picks a lane for each type of memory from the local NICs that take it. If those differ, the
 * two sides of a connection may pick lanes that do not match, and it fails, for host memory too. */
kvf_status ucx_choose_gpu_devices(struct ucx_backend *backend, const char *resources)
{
    const uint64_t *domains = backend->caps.domains;
    if (!(domains[TRANSPORT_CUDA_COPY] | domains[TRANSPORT_ROCM_COPY]) ||
        __builtin_popcountll(domains[TRANSPORT_RDMA]) < 2)
        return KVF_OK;

    struct writer kept = {0};
    struct writer dropped = {0};
    bool keeps_nic = false;
    char name[DEVICE_NAME_BYTES];
    for (struct word device; next_device(&resources, name, &device);) {
        enum device_kind kind = ucx_device_kind(device);
        if (kind == DEVICE_ABSENT || is_listed(&kept, device) || is_listed(&dropped, device))
            continue;
        char nic[DEVICE_NAME_BYTES];
        snprintf(nic, sizeof nic, "%.*s", (int)strcspn(name, ":"), name);
        bool is_kept = kind == DEVICE_INTERFACE || ucx_nic_takes_gpu_memory(nic);
        keeps_nic |= is_kept && kind == DEVICE_NIC;
        ucx_add_name(is_kept ? &kept : &dropped, device);
    }
    bool is_mixed = keeps_nic && dropped.length && !dropped.failed;
    if (is_mixed)
        kvf_log(KVF_LOG_WARN,
                "UCX leaves out %s, which unlike its other NICs cannot reach GPU memory. To accept "
                "this, name the others in UCX_NET_DEVICES",
                (const char *)dropped.data);
    free(dropped.data);
    if (is_mixed)
        return writer_take_text(&kept, &backend->gpu_devices);
    free(kept.data);
    return KVF_OK;
}

static kvf_status choose_interfaces(const struct ucx_backend *backend, struct interfaces *allowed)
{
    const struct interface_filter filters[] = {
        {backend->devices_setting, backend->devices, FILTER_UCX},
        {"KVFERRY_TCP_INTERFACES", getenv("KVFERRY_TCP_INTERFACES"), FILTER_OPTION},
    };
    return interfaces_choose("UCX", "any", filters, COUNT_OF(filters), allowed);
}

kvf_status ucx_plan_tcp(struct ucx_backend *backend, const char *resources, char **devices_out)
{
    const struct capabilities *caps = &backend->caps;
    *devices_out = NULL;
    struct device_counts named = ucx_count_devices(backend->devices);
    if (named.absent && !named.interfaces && !named.nics && !has_nics(caps)) {
        struct interfaces allowed; /* another setting may still allow some */
        kvf_status status =
            backend->allows_tcp ? choose_interfaces(backend, &allowed) : KVF_ERR_UNSUPPORTED;
        if (status == KVF_ERR_UNSUPPORTED)
            return KVF_FAIL(KVF_ERR_BACKEND,
                            "no peer could reach backend UCX: %s is '%s', which this host lacks",
                            backend->devices_setting, backend->devices);
        if (status)
            return status;
        kvf_log(KVF_LOG_WARN, "%s is '%s', which this host lacks, so TCP carries the data",
                backend->devices_setting, backend->devices);
    }
    if (named.absent && named.interfaces)
        kvf_log(KVF_LOG_WARN, "%s is '%s', of which this host lacks some", backend->devices_setting,
                backend->devices);

    if (!backend->allows_tcp || !backend->wants_ucx_tcp || (named.nics && !named.interfaces))
        return KVF_OK;

    struct interfaces allowed;
    kvf_status status = choose_interfaces(backend, &allowed);
    if (status)
        return status == KVF_ERR_UNSUPPORTED && has_nics(caps) ? KVF_OK : status;
    struct writer list = {0};
    for (const struct interface *one = allowed.entries; one < allowed.entries + allowed.count;
         one++) {
        backend->needs_more_than_loopback |= !address_is_loopback(&one->address);
        if (allowed.is_confined)
            ucx_add_name(&list, (struct word){one->name, (int)strcspn(one->name, ":")});
    }
    if (allowed.is_confined)
        add_nics(&list, resources);
    return writer_take_text(&list, devices_out);
}

void ucx_find_networks(struct ucx_backend *backend)
{
    const struct capabilities *caps = &backend->caps;
    bool has_tcp = caps->domains[TRANSPORT_TCP];
    bool is_stranded = backend->needs_more_than_loopback && !caps->tcp_leaves_host;
    if (is_stranded)
        kvf_log(KVF_LOG_WARN,
                "UCX's TCP has no interface that leads to other hosts, since it passes "
                "over bridges and labelled addresses; kvferry's TCP is used instead");
    backend->needs_worker = has_tcp || has_nics(caps) ||
                            (backend->wants_ucx_tcp && !backend->same_host_disabled_reason);
    /* On EFA neither SRD nor UD has events, and ucp_worker_arm() passes over them in silence. */
    backend->must_poll = caps->domains[TRANSPORT_SRD] || (has_nics(caps) && host_has_efa());
    backend->networks = (has_nics(caps) ? NETWORK_NICS : 0) |
                        (has_tcp && backend->wants_ucx_tcp && !is_stranded ? NETWORK_TCP : 0);
}

/* NULL, or why the library's TCP must carry the frames. */
static const char *why_unreached(struct ucx_port *port, const struct ucx_address *peer,
                                 bool is_fallback)
{
    unsigned common = port->backend->networks & peer->networks;
    if (!port->worker)
        return "UCX uses no RDMA NIC here";
    if (!peer->worker.length)
        return "the peer's UCX uses no RDMA NIC";
    if (common & NETWORK_TCP)
        return NULL;
    if (!(common & NETWORK_NICS))
        return "only one side's UCX uses an RDMA NIC";
    /* NICs may be on different fabrics, which only making the endpoint tells. */
    struct ucx_endpoint *endpoint;
    return !is_fallback && endpoint_get(port, peer, &endpoint) && port->found_no_lane
               ? "UCX finds no lane between the NICs"
               : NULL;
}

bool ucx_reaches(void *state, struct kvf_bytes address, bool is_fallback)
{
    struct ucx_port *port = state;
    struct ucx_address peer = {0};
    if (address.length && !ucx_address_parse(address, &peer))
        return true; /* connecting reports it */
    const char *why = why_unreached(port, &peer, is_fallback);
    if (why && !is_fallback)
        ucx_warn_of_tcp(port->backend, why);
    return !why;
}
