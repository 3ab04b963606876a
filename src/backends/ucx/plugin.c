/* The plugin's entry, its UCX context, and registration. */
#include "backends/ucx/ucx.h"
#include "sys/clock.h"

#include <inttypes.h>
#include <stdlib.h>

#define OLDEST_MINOR 19

#if !KVFERRY_ENABLE_RCACHE
/* Merely loading UCX calls this, to patch mmap() and its kin whether or not a cache will listen.
 * Ours comes first in the plugin's lookup order, so UCX installs hooks only once one is wanted. */
KVF_API void ucm_mmap_init(void);
void ucm_mmap_init(void)
{
}
#endif

static kvf_status probe(const char **version_out)
{
    unsigned major;
    unsigned minor;
    unsigned release;
    ucp_get_version(&major, &minor, &release);
    *version_out = ucx_describe_library();
    if (major == 1 && minor < OLDEST_MINOR)
        return KVF_FAIL(KVF_ERR_BACKEND, "the UCX that was loaded is %s; it takes 1.%d or later",
                        *version_out, OLDEST_MINOR);
    return KVF_OK;
}

static kvf_status create_context(const kvf_options *options, struct ucx_backend *backend)
{
    ucp_config_t *config;
    ucs_status_t result = ucp_config_read(NULL, NULL, &config);
    if (result != UCS_OK)
        return FAIL_UCX(result, "read its UCX_* variables");
    kvf_status status = ucx_configure(options, backend, config);
    if (!status) {
        ucp_params_t params = {
            .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            .features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
            .mt_workers_shared = 1,
        };
        result = ucp_init(&params, config, &backend->context);
        if (result != UCS_OK)
            status = FAIL_UCX(result, "start with these transports and devices");
    }
    ucp_config_release(config);
    return status;
}

static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    ucx_warn_of_undriven_cards();
    struct ucx_backend *backend = calloc(1, sizeof *backend);
    kvf_status status = backend ? create_context(options, backend) : FAIL_NO_MEMORY("UCX");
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

ucs_status_t ucx_map(const struct ucx_backend *backend, void *address, size_t length, bool writable,
                     ucp_mem_h *handle_out)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      (writable ? 0 : UCP_MEM_MAP_PARAM_FIELD_PROT),
        .address = address,
        .length = length,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ,
    };
    return ucp_mem_map(backend->context, &params, handle_out);
}

static void memory_deregister(void *backend, void *handle)
{
    struct ucx_registration *registration = handle;
    if (registration->packed_key)
        ucp_rkey_buffer_release(registration->packed_key);
    ucs_status_t result =
        ucp_mem_unmap(((struct ucx_backend *)backend)->context, registration->handle);
    if (result != UCS_OK)
        kvf_log(KVF_LOG_ERROR, "UCX cannot deregister memory: %s", ucs_status_string(result));
    free(registration);
}

static kvf_status memory_register(void *state, const struct kvf_memory *memory, void **handle_out,
                                  struct kvf_bytes *key_out)
{
    struct ucx_backend *backend = state;
    struct ucx_registration *registration = calloc(1, sizeof *registration);
    if (!registration)
        return FAIL_NO_MEMORY("a registration");

    uint64_t start = clock_ns();
    ucs_status_t result = ucx_map(backend, (void *)(uintptr_t)memory->desc.address,
                                  memory->desc.length, !memory->read_only, &registration->handle);
    uint64_t took = clock_ns() - start;
    if (took > backend->slow_registration_ms * MILLISECOND)
        kvf_log(KVF_LOG_WARN,
                "UCX took %.3f ms to register %" PRIu64 " bytes, over NIXL_UCX_WARNING_TIMEOUT "
                "(%" PRIu64 " ms). Huge pages register faster",
                (double)took / (double)MILLISECOND, memory->desc.length,
                backend->slow_registration_ms);
    if (result != UCS_OK) {
        free(registration);
        return FAIL_UCX(result, "register it (check `ulimit -l`)");
    }

    size_t length;
    /* Its successor, ucp_memh_pack(), aborts when asked for a plain key. */
    result =
        ucp_rkey_pack(backend->context, registration->handle, &registration->packed_key, &length);
    if (result != UCS_OK) {
        registration->packed_key = NULL;
        memory_deregister(backend, registration);
        return FAIL_UCX(result, "pack its key");
    }
    *handle_out = registration;
    *key_out = (struct kvf_bytes){registration->packed_key, length};
    return KVF_OK;
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM,
        .name = "UCX",
        .summary = "InfiniBand, RoCE and TCP through UCX",
        .options = ucx_options,
        .carrier = &ucx_carrier,
        .probe = probe,
        .devices = ucx_list_devices,
        .open = open_backend,
        .close = close_backend,
        .same_host_veto = same_host_veto,
        .memory_register = memory_register,
        .memory_deregister = memory_deregister,
        .cuda_ipc_veto = cuda_ipc_veto,
    };
    return &ops;
}
