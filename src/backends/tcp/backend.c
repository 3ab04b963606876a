#include "backends/tcp/tcp.h"
#include "base/options.h"
#include "sys/identity.h"

#include <stdlib.h>

#define IDLE_CHECK_NS (250 * MILLISECOND)

static const struct kvf_option_spec options[] = {
    {"interfaces", "", "text", "Names or addresses to use, with commas, or all"},
    {"port_range", "", "text", "Ports to listen on, as in 5000-5100; else UCX_TCP_PORT_RANGE"},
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

static kvf_status read_port_range(const char *setting, const char *text,
                                  struct tcp_backend *backend)
{
    if (!text || !*text)
        return KVF_OK;
    char *end;
    unsigned long first = strtoul(text, &end, 10);
    unsigned long last = end > text && *end == '-' ? strtoul(end + 1, &end, 10) : first;
    if (*end || first > last || last > UINT16_MAX)
        return KVF_FAIL(KVF_ERR_BACKEND, "%s is '%s'; it takes a port, or a range as in 5000-5100",
                        setting, text);
    backend->first_port = (uint16_t)(last && !first ? 1 : first);
    backend->last_port = (uint16_t)last;
    return KVF_OK;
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
        *own_range ? read_port_range("option port_range of backend TCP", own_range, backend)
                   : read_port_range("UCX_TCP_PORT_RANGE", port_range, backend);
    if (!status)
        status = network_id(&backend->network);
    if (!status)
        status = interfaces_choose(name, kvf_option_text(values, "ip_version"), filters,
                                   COUNT_OF(filters), &backend->interfaces);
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

static void port_close(void *state)
{
    struct tcp_port *port = state;
    kvf_port_watch(port->host, &port->listener.watch, 0);
    listener_close(&port->listener);
    for (size_t i = 0; i < port->spare_count; i++)
        free(port->spare_buffers[i]);
    free(port->record.data);
    free(port);
}

static kvf_status listen_in_range(struct tcp_port *port, union ip_address address)
{
    unsigned first = port->backend->first_port;
    unsigned last = port->backend->last_port;
    int error = EADDRINUSE;
    for (unsigned number = first; number <= last && error == EADDRINUSE; number++) {
        address_set_port(&address, (uint16_t)number);
        error = listener_add(&port->listener, &address, address_length(&address),
                             first ? LISTEN_REUSE_PORT : 0);
    }
    if (first && error == EADDRINUSE)
        return KVF_FAIL(
            KVF_ERR_LIMIT,
            "all ports from %u to %u are taken, and each worker of each backend needs one. "
            "Widen port_range or UCX_TCP_PORT_RANGE",
            first, last);
    return error ? KVF_FAIL(KVF_ERR_BACKEND, "cannot listen: %s", errno_text(error)) : KVF_OK;
}

/* Skips an address that cannot be bound, such as a tentative IPv6 one. Fails if that leaves only
 * loopback, which peers on other hosts could not reach. */
static kvf_status listen_everywhere(struct tcp_port *port)
{
    const struct interfaces *interfaces = &port->backend->interfaces;
    kvf_status failure = KVF_OK;
    bool is_reachable = false;
    for (size_t i = 0; i < interfaces->count; i++) {
        const union ip_address *address = &interfaces->entries[i].address;
        kvf_status status = listen_in_range(port, *address);
        if (!status) {
            is_reachable |= !address_is_loopback(address);
            continue;
        }
        char text[ADDRESS_TEXT_BYTES];
        kvf_set_error("TCP on %s: %s", address_text(address, text), kvf_last_error());
        if (status == KVF_ERR_LIMIT)
            return status;
        kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
        failure = address_is_loopback(address) ? failure : status;
    }
    if (!port->listener.count)
        return KVF_ERR_BACKEND;
    return is_reachable ? KVF_OK : failure;
}

/* Only the first call allocates, since the address never grows. */
static struct kvf_bytes confine_port(void *state)
{
    struct tcp_port *port = state;
    struct address_record record = {.token = port->token, .network = port->backend->network};
    struct listener *listener = &port->listener;
    while (record.count < listener->count) {
        const struct listening_socket *one = &listener->sockets[record.count];
        const struct interface *interface =
            interfaces_find(&port->backend->interfaces, &one->address);
        if (interface) {
            socket_bind_device(one->fd, interface_device(interface));
            record.nics[record.count].index = interface->index;
            record.nics[record.count].speed_mbit = interface->speed_mbit;
            record.addresses[record.count++] = one->address;
        } else {
            listener_remove(listener, record.count);
        }
    }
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
    kvf_status status = listener_open(&port->listener, tcp_accept, stream_free);
    if (!status)
        status = kvf_port_watch(host, &port->listener.watch, EPOLLIN);
    if (!status)
        status = random_id(&port->token);
    if (!status)
        status = listen_everywhere(port);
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
    bool again = listener_tick(&port->listener, now_ns) != NEVER;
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

static const struct kvf_carrier_ops transport = {
    .size = sizeof transport,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = tcp_progress,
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
    .close = free,
    .chosen_devices = chosen_devices,
};
