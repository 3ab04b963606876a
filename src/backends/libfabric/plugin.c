/* The plugin's entry, and its options. */
#include "backends/libfabric/backend.h"
#include "sys/identity.h"

#include <stdio.h>

static const struct kvf_option_spec options[] = {
    {"provider", "", "text", "As fi_info names it; empty for the first of efa, verbs and tcp"},
    {"devices", "", "text", "NICs, with commas; empty for all"},
    {"interfaces", "", "text", "Names or addresses for providers on sockets, with commas, or all"},
    {"direct_threshold", "16384", KVF_TUNING "0 to 9223372036854775807",
     "Where the NIC can, blocks of this size and more go by put or get; 0 for none"},
    {"striping_threshold", "131072", KVF_TUNING "4096 to 9223372036854775807",
     "A block of this size and more is split among the NICs"},
    {"post_queue_size", "256", KVF_TUNING "64 to 4096", "Operations in flight on each NIC"},
    {"max_bw_per_dram_seg", "0", KVF_TUNING "0 to 1000000",
     "Gbit/s of the NICs that host memory is registered on; 0 for up to eight NICs"},
    {NULL, NULL, NULL, NULL},
};

/* As in NIXL, its variable wins over the parameter. */
static kvf_status read_dram_limit(const kvf_options *given, uint64_t *gbit_out)
{
    static const char variable[] = "NIXL_LIBFABRIC_MAX_BW_PER_DRAM_SEG";
    const char *text = getenv(variable);
    *gbit_out = kvf_option_number(given, "max_bw_per_dram_seg");
    if (text && *text && !parse_number(text, gbit_out))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is '%s'; it takes a number of Gbit/s", variable, text);
    return KVF_OK;
}

static void close_backend(void *state)
{
    nics_close(state);
    free(state);
}

/* rxm reads these for each endpoint, so they stay set. Without them it can crash when a connection
 * closes: on verbs with messages unread, and on 1.17's tcp under the get of a rendezvous. */
static void configure_rxm(const struct backend *backend)
{
    if (strcmp(backend->provider, "verbs;ofi_rxm") == 0)
        setenv("FI_OFI_RXM_USE_SRX", "1", 0);
    if (strcmp(backend->provider, "tcp;ofi_rxm") == 0)
        setenv("FI_OFI_RXM_EAGER_LIMIT", "524288", 0);
}

static kvf_status start(const kvf_options *given, struct backend *backend)
{
    const char *provider = kvf_option_text(given, "provider");
    backend->direct_threshold = kvf_option_number(given, "direct_threshold");
    backend->striping_threshold = kvf_option_number(given, "striping_threshold");
    backend->queue_depth = (uint32_t)kvf_option_number(given, "post_queue_size");
    uint64_t seed = 0;
    kvf_status status = read_dram_limit(given, &backend->max_dram_gbit);
    if (!status)
        status = kvf_setting_port_range(&backend->first_port, &backend->last_port);
    if (!status)
        status = random_id(&seed);
    backend->turn = (unsigned)seed;
    if (!status)
        status = nics_find(backend, provider, kvf_option_text(given, "devices"),
                           kvf_option_text(given, "interfaces"));
    if (!status)
        configure_rxm(backend);
    if (!status)
        status = nics_open(backend);
    if (!status && !*provider && host_has_efa() && !provider_is(backend, "efa"))
        kvf_log(KVF_LOG_WARN,
                "LIBFABRIC uses the provider %s, though this host has EFA. Give the container "
                "the EFA devices, and use the libfabric of Amazon's EFA installer",
                backend->provider);
    if (!status && provider_is(backend, "shm"))
        kvf_log(KVF_LOG_WARN, "libfabric's provider shm hangs if a peer dies or freezes with its "
                              "lock. Leave it out: peers on one host share memory anyway");
    return status;
}

static kvf_status open_backend(const kvf_options *given, void **backend_out)
{
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("LIBFABRIC");
    backend->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    kvf_status status = start(given, backend);
    if (status)
        close_backend(backend);
    else
        *backend_out = backend;
    return status;
}

/* Those of the provider that an agent would use. */
static kvf_status list_devices(char **text_out)
{
    const char *provider = getenv("KVFERRY_LIBFABRIC_PROVIDER");
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("a list of devices");
    struct writer lines = {0};
    kvf_status status = nics_find(backend, provider ? provider : "", "", "");
    for (size_t i = 0; !status && i < backend->nic_count; i++) {
        char line[256];
        snprintf(line, sizeof line, "%s (provider %s of libfabric %s%s)\n", backend->nics[i].name,
                 backend->provider, libfabric.release,
                 backend->nics[i].info->caps & FI_HMEM ? ", with GPU memory" : "");
        write_raw(&lines, line, strlen(line));
    }
    close_backend(backend);
    return status ? status : writer_take_text(&lines, text_out);
}

static bool is_preferred(void)
{
    struct backend *backend = host_has_efa() ? calloc(1, sizeof *backend) : NULL;
    if (!backend)
        return false;
    kvf_status status = nics_find(backend, "efa", "", "");
    if (status)
        kvf_log(KVF_LOG_WARN, "this host has EFA, but LIBFABRIC cannot use it: %s",
                kvf_last_error());
    close_backend(backend);
    return !status;
}

static kvf_status probe(const char **version_out)
{
    (void)version_out; /* libfabric's is in the list of devices, for which it is loaded */
    return libfabric_find();
}

static const char *chosen_devices(const kvf_options *given)
{
    return kvf_option_text(given, "devices");
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM,
        .name = "LIBFABRIC",
        .summary = "Amazon's EFA, and libfabric's other providers",
        .options = options,
        .carrier = &libfabric_transport,
        .probe = probe,
        .devices = list_devices,
        .open = open_backend,
        .close = close_backend,
        .memory_register = memory_register,
        .memory_deregister = memory_deregister,
        .chosen_devices = chosen_devices,
        .is_preferred = is_preferred,
    };
    return &ops;
}
