#include "backends/tcp/tcp.h"
#include "base/options.h"
#include "sys/identity.h"

#include <stdlib.h>

#define IDLE_CHECK_NS (250 * MILLISECOND)

static const struct kvf_option_spec options[] = {
    {"interfaces", "", "text", "Names or addresses to use, with commas, or all"},
    {"port_range", "", "text", "Ports to listen on, as in 5000-5100; else KVFERRY_PORT_RANGE"},
    {"ip_version", "any", "any|4|6", "Which kind of address to listen on"},
    {"streams", "4", KVF_TUNING "1 to 16",
     "Connections for bulk data to each peer, for each worker"},
    {NULL, NULL, NULL, NULL},
};

static kvf_status list_devices(char **text_out)
{
    struct writer lines = {0};
    kvf_status status = interfaces_list(&lines);
    return status ? status : writer_take_text(&lines, text_out);
}

static const char *chosen_devices(const kvf_options *values)
{
    return kvf_option_text(values, "interfaces");
}

/* `devices` and `port_range` are those of the backend that TCP serves, which may be TCP itself. */
static kvf_status open_with(const char *name, const kvf_options *values,
                            const struct interface_filter *devices, const char *port_range,
                            void **backend_out)
{
    struct tcp_backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("the TCP backend");
    backend->streams = (unsigned)kvf_option_number(values, "streams");
    const struct interface_filter filters[] = {
        *devices,
        {devices->setting ? "KVFERRY_TCP_INTERFACES" : "option interfaces",
         kvf_option_text(values, "interfaces"), FILTER_OPTION},
    };
    const char *own_range = kvf_option_text(values, "port_range");
    kvf_status status =
        *own_range ? port_range_read("option port_range of backend TCP", own_range, &backend->range)
                   : port_range_read("UCX_TCP_PORT_RANGE", port_range, &backend->range);
    if (!status)
        status = advertised_read(&backend->advertised);
    if (!status)
        status = network_id(&backend->network);
    if (!status)
        status = interfaces_choose(name, kvf_option_text(values, "ip_version"), filters,
                                   COUNT_OF(filters), &backend->interfaces);
    if (!status)
        status = acceptor_new(&backend->acceptor);
    if (status) {
        free(backend);
        return status;
    }
    *backend_out = backend;
    return KVF_OK;
}

static kvf_status open_backend(const kvf_options *values, void **backend_out)
{
    return open_with(tcp_backend.name, values, &(struct interface_filter){0},
                     getenv("UCX_TCP_PORT_RANGE"), backend_out);
}

kvf_status tcp_open_for(const char *backend, const struct interface_filter *devices,
                        const char *port_range, void **state_out)
{
    kvf_options *values = NULL;
    kvf_status status = options_parse(tcp_backend.name, (struct option_tables){options, NULL}, NULL,
                                      0, false, &values);
    if (!status)
        status = open_with(backend, values, devices, port_range, state_out);
    options_free(values);
    return status;
}

static void close_backend(void *state)
{
    struct tcp_backend *backend = state;
    acceptor_drop(backend->acceptor);
    free(backend);
}

static void port_close(void *state)
{
    struct tcp_port *port = state;
    acceptor_leave(port);
    for (size_t i = 0; i < port->spare_count; i++)
        free(port->spare_buffers[i]);
    free(port->record.data);
    free(port);
}

/* Only the first call allocates, since the address never grows. */
static struct kvf_bytes confine_port(void *state)
{
    struct tcp_port *port = state;
    struct address_record record = {.token = port->token, .network = port->backend->network};
    struct listener *listener = &port->backend->acceptor->listener;
    for (size_t i = 0; i < listener->count;) {
        const struct listening_socket *one = &listener->sockets[i];
        const struct interface *interface =
            interfaces_find(&port->backend->interfaces, &one->address);
        if (interface) {
            if (port->is_owner)
                socket_bind_device(one->fd, interface_device(interface));
            record.nics[record.count].index = interface->index;
            record.nics[record.count].speed_mbit = interface->speed_mbit;
            record.addresses[record.count++] = one->address;
        }
        if (!interface && port->is_owner)
            listener_remove(listener, i);
        else
            i++;
    }
    advertised_apply(&port->backend->advertised, &record);
    port->record.length = 0;
    address_record_write(&port->record, &record);
    return (struct kvf_bytes){port->record.data, port->record.length};
}

static struct interfaces *interfaces_of(void *backend)
{
    return &((struct tcp_backend *)backend)->interfaces;
}

const struct interface_ops tcp_interface_ops = {interfaces_of, confine_port};

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct tcp_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->backend = backend;
    port->host = host;
    list_init(&port->channels);
    kvf_status status = random_id(&port->token);
    if (status) {
        free(port);
        return status;
    }
    status = acceptor_join(port);
    if (!status) {
        *address_out = confine_port(port);
        status = port->record.failed ? FAIL_NO_MEMORY("a port's address") : KVF_OK;
    }
    if (status) {
        port_close(port);
        return status;
    }
    *state_out = port;
    return KVF_OK;
}

static void port_tick(void *state, uint64_t now_ns)
{
    struct tcp_port *port = state;
    bool again =
        port->is_owner && listener_tick(&port->backend->acceptor->listener, now_ns) != NEVER;
    bool checks_idle = now_ns >= port->idle_check_ns;
    if (checks_idle)
        port->idle_check_ns = now_ns + IDLE_CHECK_NS;
    LIST_FOR_EACH (node, &port->channels) {
        struct tcp_channel *channel = CONTAINER_OF(node, struct tcp_channel, node);
        again |= handshakes_tick(channel, now_ns);
        again |= channel_tick_zc(channel, now_ns);
        if (checks_idle)
            channel_close_idle(channel);
        if (channel->break_at_ns && now_ns >= channel->break_at_ns)
            kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "one of the TCP streams ended");
        again |= channel->break_at_ns || channel->stream_count > 1;
    }
    if (again)
        kvf_port_request_tick(port->host);
}

static int listening_socket(void *state, size_t index)
{
    const struct tcp_port *port = state;
    const struct listener *listener = &port->backend->acceptor->listener;
    return port->is_owner && index < listener->count ? listener->sockets[index].fd : -1;
}

static bool port_arm(void *state)
{
    struct tcp_port *port = state;
    port->armed_ns = kvf_port_now_ns(port->host);
    return true;
}

static const struct kvf_carrier_ops transport = {
    .size = sizeof transport,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = tcp_progress,
    .port_arm = port_arm,
    .polls_itself = true,
    .port_tick = port_tick,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .frame_begin = tcp_frame_begin,
    .frame_send_from = tcp_frame_send_from,
    .frame_send = tcp_frame_send,
    .frame_sendv = tcp_frame_sendv,
    .fds_per_channel = 1,
    .overdue = tcp_overdue,
    .listening_socket = listening_socket,
    .channel_stats = tcp_channel_stats,
};

const struct kvf_backend_ops tcp_backend = {
    .size = sizeof tcp_backend,
    .mem_types = 1U << KVF_MEM_DRAM,
    .name = "TCP",
    .summary = "Plain sockets, IPv4 and IPv6",
    .options = options,
    .carrier = &transport,
    .devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .chosen_devices = chosen_devices,
};
