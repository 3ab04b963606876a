/* The SPRAY backend's entry points, and the choice of its wire. */
#include "backends/spray/transport.h"
#include "sys/identity.h"

#include <stdlib.h>

/* Returns the first row of the next wire, past the further modes of this one. */
static const struct spray_wire *next_wire(const struct spray_wire *wire)
{
    while (wire[1].ops == wire->ops)
        wire++;
    return wire + 1;
}

static kvf_status list_devices(char **text_out)
{
    struct writer lines = {0};
    kvf_status status = interfaces_list(&lines);
    if (status)
        return status;
    for (const struct spray_wire *wire = spray_wires; !wire->ops->control; wire = next_wire(wire)) {
        if (wire->ops->list_devices)
            wire->ops->list_devices(&lines);
    }
    return writer_take_text(&lines, text_out);
}

/* Opens the wire that the settings name, or else the best that works. */
static kvf_status choose_wire(struct spray_backend *backend)
{
    const struct spray_settings *settings = &backend->settings;
    kvf_status status = KVF_OK;
    for (const struct spray_wire *wire = settings->wire ? settings->wire : spray_wires;
         wire != backend->udp; wire = next_wire(wire)) {
        if (!settings->wire && wire->ops->only_when_named)
            continue;
        const char *name = wire->name;
        status = wire->ops->open ? wire->ops->open(backend, &name) : KVF_OK;
        if (!status) {
            backend->wire = wire_named(name);
            return KVF_OK;
        }
        if (settings->wire || strlen(settings->devices) > 1)
            return KVF_FAIL(KVF_ERR_BACKEND, "SPRAY cannot use any %s: %s", wire->ops->hardware,
                            kvf_last_error());
    }
    if (status)
        kvf_log(status == KVF_ERR_NOT_FOUND ? KVF_LOG_INFO : KVF_LOG_WARN, "SPRAY uses UDP: %s",
                kvf_last_error());
    return KVF_OK;
}

static void close_backend(void *state)
{
    struct spray_backend *backend = state;
    if (backend->wire_state)
        backend->wire->ops->close(backend);
    pthread_mutex_destroy(&backend->draining_lock);
    free(backend);
}

static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    struct spray_backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("the SPRAY backend");
    pthread_mutex_init(&backend->draining_lock, NULL);
    list_init(&backend->draining);
    backend->udp = backend->wire = wire_named("udp");
    kvf_status status = network_id(&backend->network);
    if (!status)
        status = settings_read(options, &backend->settings, &backend->interfaces);
    if (!status)
        status = port_range_read(NULL, NULL, &backend->range);
    if (!status)
        status = advertised_read(&backend->advertised);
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
    const struct wire_rma_ops *rma = ((struct spray_backend *)state)->wire->ops->rma;
    *handle_out = NULL;
    *key_out = (struct kvf_bytes){0};
    return rma ? rma->memory_register(state, memory, handle_out, key_out) : KVF_OK;
}

static void deregister_memory(void *state, void *handle)
{
    if (handle)
        ((struct spray_backend *)state)->wire->ops->rma->memory_deregister(state, handle);
}

static void post_batch(void *channel, struct kvf_direct_batch *batch)
{
    ((struct spray_channel *)channel)->wire->ops->rma->post(channel, batch);
}

static const char *cuda_ipc_disabled_reason(void *state)
{
    return ((struct spray_backend *)state)->settings.forbids_cuda_ipc ? "UCCL_P2P_DISABLE_IPC is on"
                                                                      : NULL;
}

static int listening_socket(void *state, size_t index)
{
    return ((struct spray_port *)state)->control->listening_socket(state, index);
}

static void channel_stats(void *state, struct kvf_channel_stats *stats)
{
    const struct spray_channel *channel = state;
    uint64_t now_ns = clock_ns();
    if (channel->engine)
        spray_read_stats(channel->engine, now_ns, stats);
    if (now_ns > channel->heard_ns + stats->rtt_ns + TICK_NS / 5)
        stats->moving_packets = 0;
}

static const struct kvf_carrier_ops transport = {
    .size = sizeof transport,
    .port_open = spray_port_open,
    .port_close = spray_port_close,
    .port_progress = spray_port_progress,
    .polls_itself = true,
    .port_arm = spray_port_arm,
    .connect = spray_connect,
    .disconnect = spray_disconnect,
    .frame_begin = spray_frame_begin,
    .frame_send = spray_frame_send,
    .direct_post = post_batch,
    .direct_flush = post_batch,
    .listening_socket = listening_socket,
    .channel_stats = channel_stats,
};

static const char *chosen_devices(const kvf_options *options)
{
    const char *nics = kvf_option_text(options, "devices");
    return *nics ? nics : kvf_option_text(options, "interfaces");
}

const struct kvf_backend_ops spray_backend = {
    .size = sizeof spray_backend,
    .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM,
    .name = "SPRAY",
    .summary = "Many paths at once, over UDP or RDMA; also answers to UCCL",
    .options = spray_options,
    .carrier = &transport,
    .devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .memory_register = register_memory,
    .memory_deregister = deregister_memory,
    .cuda_ipc_veto = cuda_ipc_disabled_reason,
    .chosen_devices = chosen_devices,
};
