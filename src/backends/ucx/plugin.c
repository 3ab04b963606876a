/* The plugin's entry, and its UCX context. */
#include "backends/ucx/ucx.h"

#include <stdio.h>
#include <stdlib.h>

#define OLDEST_MINOR 19
#define FIRST_MINOR_THAT_IGNORES_UNUSED_SETTINGS 21

#if !KVFERRY_ENABLE_RCACHE
/* Merely loading UCX calls this, to patch mmap() and its kin whether or not a cache will listen.
 * Ours comes first in the plugin's lookup order, so UCX installs hooks only once one is wanted. */
KVF_API void ucm_mmap_init(void); /* NOLINT(misc-use-internal-linkage) */
void ucm_mmap_init(void)
{
}
#endif

static kvf_status probe(const char **version_out)
{
    *version_out = ucx_describe_library();
    if (!ucx_is_at_least(OLDEST_MINOR))
        return KVF_FAIL(KVF_ERR_BACKEND, "the UCX that was loaded is %s; it takes 1.%d or later",
                        *version_out, OLDEST_MINOR);
    return KVF_OK;
}

static kvf_status take_stock(struct ucx_backend *backend)
{
    char *text = NULL;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (stream)
        ucp_context_print_info(backend->context, stream);
    bool printed = stream && fclose(stream) == 0 && text;
    if (printed)
        equipment_parse(text, &backend->equipment);
    free(text);
    return printed ? KVF_OK : FAIL_NO_MEMORY("UCX's list of transports");
}

static kvf_status create_context(const kvf_options *options, unsigned absent,
                                 struct ucx_backend *backend)
{
    ucp_config_t *config;
    ucs_status_t result = ucp_config_read(NULL, NULL, &config);
    if (result != UCS_OK)
        return FAIL_UCX(result, "read its UCX_* variables");
    kvf_status status = ucx_configure(options, absent, backend, config);
    if (!status) {
        ucp_params_t params = {
            .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            .mt_workers_shared = 1,
        };
        result = ucp_init_version(1, OLDEST_MINOR, &params, config, &backend->context);
        if (result != UCS_OK)
            status = FAIL_UCX(result, "start with these transports and devices");
    }
    ucp_config_release(config);
    if (status)
        return status;
    status = take_stock(backend);
    if (status)
        ucp_cleanup(backend->context);
    return status;
}

static kvf_status start(const kvf_options *options, struct ucx_backend *backend)
{
    struct equipment *equipment = &backend->equipment;
    kvf_status status = create_context(options, 0, backend);
    /* An older UCX's first worker warns of each setting that no transport took, and it takes a
     * context to learn which transports there are. */
    if (!status && !ucx_is_at_least(FIRST_MINOR_THAT_IGNORES_UNUSED_SETTINGS)) {
        unsigned absent = 0;
        for (unsigned i = 0; i < TRANSPORTS; i++)
            absent |= equipment->domains[i] ? 0 : 1U << i;
        ucp_cleanup(backend->context);
        status = create_context(options, absent, backend);
    }
    if (status)
        return status;
    if (equipment->domains[TRANSPORT_CUDA_COPY] || equipment->domains[TRANSPORT_CUDA_IPC])
        nvidia_find(&backend->nvidia);
    /* With cards, a key promises only that they reach the memory. UCX still prefers NVLink. */
    if (equipment->domains[TRANSPORT_CUDA_IPC] && !equipment->domains[TRANSPORT_RDMA])
        equipment->fabric = nvidia_fabric();
    return KVF_OK;
}

static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    ucx_warn_of_undriven_cards();
    struct ucx_backend *backend = calloc(1, sizeof *backend);
    kvf_status status = backend ? start(options, backend) : FAIL_NO_MEMORY("UCX");
    if (status)
        free(backend);
    else
        *backend_out = backend;
    return status;
}

static void close_backend(void *backend)
{
    ucp_cleanup(((struct ucx_backend *)backend)->context);
    free(backend);
}

static const char *same_host_veto(void *backend)
{
    return ((struct ucx_backend *)backend)->same_host_veto;
}

static const char *cuda_ipc_veto(void *backend)
{
    return ((struct ucx_backend *)backend)->cuda_ipc_veto;
}

static const char *chosen_devices(const kvf_options *options)
{
    const char *listed = kvf_option_text(options, "device_list");
    const char *named = *listed ? listed : getenv("UCX_NET_DEVICES");
    return named && strcmp(named, "all") != 0 ? named : "";
}

/* A host with a card keeps to UCX, whose endpoints warn that they leave it unused. */
static const char *tcp_interfaces(void *state)
{
    const struct ucx_backend *backend = state;
    bool yields =
        backend->allows_own_tcp && has_only_tcp(&backend->equipment) && !host_has_rdma_device();
    return yields ? backend->equipment.tcp_interfaces : NULL;
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM,
        .name = "UCX",
        .summary = "InfiniBand, RoCE and TCP through UCX",
        .options = ucx_options,
        .carrier = &ucx_carrier,
        .probe = probe,
        .devices = ucx_list_devices,
        .open = open_backend,
        .close = close_backend,
        .same_host_veto = same_host_veto,
        .memory_register = ucx_memory_register,
        .memory_deregister = ucx_memory_deregister,
        .cuda_ipc_veto = cuda_ipc_veto,
        .chosen_devices = chosen_devices,
        .tcp_interfaces = tcp_interfaces,
    };
    return &ops;
}
