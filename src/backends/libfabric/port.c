/* A worker's rails, its address, and its part in the event loop. */
#include "backends/libfabric/backend.h"
#include "sys/identity.h"
#include "sys/poller.h"

#include <sys/timerfd.h>

/* An endpoint on a NIC takes megabytes, and two such NICs carry more than a worker can copy. */
#define HARDWARE_FRAME_RAILS 2
#define CLOSE_TIMEOUT_NS (200 * MILLISECOND)
#define TRIM_NS (5 * SECOND)

static void complete(struct operation *done, int error)
{
    struct path *path = done->path;
    if (done->frame)
        frame_done(done, error);
    if (done->batch)
        rma_done(done, error);
    if (error && error != FI_ECANCELED && !done->batch)
        path_fail(path, error);
    if (error || !path->channel->link)
        channel_wake(path->channel);
}

static const struct rail_events rail_events = {channel_receive, complete, path_fail, path_give_up};

static bool port_progress(void *state)
{
    struct port *port = state;
    bool worked = false;
    for (size_t i = 0; i < port->rail_count; i++)
        worked |= rail_progress(port->rails[i]);
    port->was_woken = false;
    /* Those that are appended meanwhile wait for the next round. */
    struct list end;
    list_append(&port->backlog, &end);
    for (struct list *node; (node = list_pop(&port->backlog)) != &end;) {
        if (!channel_flush(CONTAINER_OF(node, struct channel, backlog_node)) &&
            !list_is_linked(node))
            list_append(&port->backlog, node);
    }
    return worked;
}

static bool tick(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct port *port = CONTAINER_OF(watch, struct port, timer);
    if (!event_clear(watch->fd))
        return false;
    port->timer_ns = NEVER;
    uint64_t now_ns = now_of(port);
    uint64_t next_ns = NEVER;
    LIST_FOR_EACH (node, &port->channels)
        next_ns = min_u64(next_ns, channel_tick(CONTAINER_OF(node, struct channel, node), now_ns));
    if (now_ns - port->borrowed_ns >= TRIM_NS)
        buffers_trim(port);
    else
        next_ns = min_u64(next_ns, port->borrowed_ns + TRIM_NS);
    /* Aligned, so that one wake-up serves all channels. */
    if (next_ns != NEVER)
        port_tick_by(port, (next_ns / TICK_NS + 1) * TICK_NS);
    return port_progress(port);
}

static bool port_arm(void *state)
{
    struct port *port = state;
    if (!list_is_empty(&port->backlog))
        kvf_port_limit_sleep(port->host);
    for (size_t i = 0; i < port->rail_count; i++) {
        if (!rail_arm(port->rails[i]))
            return false;
    }
    return !port->was_woken;
}

static void port_close(void *state)
{
    struct port *port = state;
    /* The last frames and CLOSE may still have to leave. */
    port->is_closing = true;
    uint64_t deadline_ns = clock_ns() + CLOSE_TIMEOUT_NS;
    while (port->channel_count && clock_ns() < deadline_ns) {
        if (!port_progress(port))
            nanosleep(&(struct timespec){.tv_nsec = 50 * MICROSECOND}, NULL);
    }
    for (size_t i = 0; i < port->rail_count; i++)
        rail_stop(port->rails[i]);
    LIST_FOR_EACH (node, &port->channels)
        channel_free(CONTAINER_OF(node, struct channel, node));
    buffers_trim(port);
    for (size_t i = 0; i < port->rail_count; i++)
        rail_free(port->rails[i]);
    kvf_port_watch(port->host, &port->timer, 0);
    close_fd(&port->timer.fd);
    close_fd(&port->presence_fd);
    writer_reset(&port->address);
    free(port);
}

static struct kvf_bytes text_bytes(const char *text)
{
    return (struct kvf_bytes){text, strlen(text)};
}

static kvf_status open_frame_rails(struct port *port)
{
    struct backend *backend = port->backend;
    uint8_t nics[MAX_FRAME_RAILS];
    struct pci_location here = pci_locate_memory(
        &(struct kvf_memory){.type = KVF_MEM_DRAM, .desc = {(uintptr_t)port, sizeof *port, 0}});
    size_t count = nics_nearest(
        backend, &here, provider_is(backend, "efa") ? HARDWARE_FRAME_RAILS : MAX_FRAME_RAILS, nics);
    write_u32(&port->address, PROTOCOL_VERSION);
    write_bytes(&port->address, text_bytes(backend->provider));
    write_u64(&port->address, port->token);
    write_u64(&port->address, port->network);
    for (size_t i = 0; i < count; i++) {
        const struct rail *rail = rail_get(port, nics[i], true);
        if (!rail)
            return KVF_ERR_BACKEND;
        write_u32(&port->address, rail->index);
        write_bytes(&port->address, text_bytes(rail->nic->info->fabric_attr->name));
        write_bytes(&port->address, (struct kvf_bytes){rail->name.bytes, rail->name.length});
    }
    port->frame_rail_count = count;
    return port->address.failed ? FAIL_NO_MEMORY("an address") : KVF_OK;
}

static kvf_status open_timer(struct port *port)
{
    port->timer.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return port->timer.fd < 0 ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a timer")
                              : kvf_port_watch(port->host, &port->timer, EPOLLIN);
}

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct port *port = malloc(sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    *port = (struct port){.backend = backend,
                          .host = host,
                          .events = &rail_events,
                          .presence_fd = -1,
                          .timer = {.handle = tick, .fd = -1},
                          .timer_ns = NEVER};
    list_init(&port->channels);
    list_init(&port->backlog);
    for (size_t i = 0; i < COUNT_OF(port->spare_buffers); i++)
        list_init(&port->spare_buffers[i]);
    kvf_status status = random_id(&port->token);
    if (!status)
        status = network_id(&port->network);
    if (!status)
        status = show_presence(port);
    if (!status)
        status = open_timer(port);
    if (!status)
        status = open_frame_rails(port);
    if (status) {
        port_close(port);
        return status;
    }
    *state_out = port;
    *address_out = (struct kvf_bytes){port->address.data, port->address.length};
    return KVF_OK;
}

const struct kvf_carrier_ops libfabric_transport = {
    .size = sizeof libfabric_transport,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = port_progress,
    .port_arm = port_arm,
    .connect = channel_connect,
    .disconnect = channel_disconnect,
    .frame_begin = frame_begin,
    .frame_send = frame_send,
    .direct_post = rma_post,
    .direct_flush = rma_post,
    .direct_veto = rma_veto,
    .polls_itself = true,
    .port_revoke = leases_revoke,
};
