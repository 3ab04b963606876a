#include "backends/builtin.h"
#include "backends/spray/carrier.h"
#include "backends/spray/verbs/verbs.h"
#include "sys/identity.h"

#include <stdlib.h>

static kvf_status list_devices(char **text_out)
{
    struct writer lines = {0};
    kvf_status status = interfaces_list(&lines);
    if (status)
        return status;
    cards_list(&lines);
    return writer_take_text(&lines, text_out);
}

/* KVF_ERR_NOT_FOUND from the cards only says that this host has none. */
static kvf_status choose_wire(struct spray_backend *backend)
{
    enum wire wanted = backend->settings.wire;
    if (wanted == WIRE_UDP)
        return KVF_OK;
    kvf_status status = cards_open(&backend->settings, &backend->cards, &backend->wire);
    if (!status)
        return KVF_OK;
    if (wanted != WIRE_AUTO || strlen(backend->settings.devices) > 1)
        return KVF_FAIL(KVF_ERR_BACKEND, "SPRAY cannot use queue pairs: %s", kvf_last_error());
    kvf_log(status == KVF_ERR_NOT_FOUND ? KVF_LOG_INFO : KVF_LOG_WARN, "SPRAY uses UDP: %s",
            kvf_last_error());
    return KVF_OK;
}

static void close_backend(void *state)
{
    struct spray_backend *backend = state;
    cards_close(backend->cards);
    pthread_mutex_destroy(&backend->remnants.lock);
    free(backend);
}

static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    struct spray_backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("the SPRAY backend");
    pthread_mutex_init(&backend->remnants.lock, NULL);
    list_init(&backend->remnants.channels);
    kvf_status status = network_id(&backend->network);
    if (!status)
        status = settings_read(options, &backend->settings, &backend->interfaces);
    if (!status)
        status = choose_wire(backend);
    if (status) {
        close_backend(backend);
        return status;
    }
    *backend_out = backend;
    return KVF_OK;
}

static kvf_status register_memory(void *state, const struct kvf_memory *memory, void **handle_out,
                                  struct kvf_bytes *key_out)
{
    const struct spray_backend *backend = state;
    *handle_out = NULL;
    *key_out = (struct kvf_bytes){0};
    return backend->cards ? cards_register(backend->cards, memory, handle_out, key_out) : KVF_OK;
}

static void deregister_memory(void *state, void *handle)
{
    if (handle)
        cards_deregister(((struct spray_backend *)state)->cards, handle);
}

static const char *cuda_ipc_veto(void *state)
{
    return ((struct spray_backend *)state)->settings.forbids_cuda_ipc ? "UCCL_P2P_DISABLE_IPC is on"
                                                                      : NULL;
}

static const struct kvf_carrier_ops carrier = {
    .size = sizeof carrier,
    .port_open = spray_port_open,
    .port_close = spray_port_close,
    .port_progress = spray_port_progress,
    .port_arm = spray_port_arm,
    .connect = spray_connect,
    .disconnect = spray_disconnect,
    .frame_begin = spray_frame_begin,
    .frame_send = spray_frame_send,
    .direct_post = verbs_direct_post,
    .direct_flush = verbs_direct_flush,
};

static const char *chosen_devices(const kvf_options *options)
{
    const char *cards = kvf_option_text(options, "devices");
    return *cards ? cards : kvf_option_text(options, "interfaces");
}

const struct kvf_backend_ops spray_backend = {
    .size = sizeof spray_backend,
    .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM,
    .name = "SPRAY",
    .summary = "Many paths at once, over UDP or RDMA; also answers to UCCL",
    .options = spray_options,
    .carrier = &carrier,
    .devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .memory_register = register_memory,
    .memory_deregister = deregister_memory,
    .cuda_ipc_veto = cuda_ipc_veto,
    .chosen_devices = chosen_devices,
};
