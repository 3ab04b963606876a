#include "backends/builtin.h"
#include "backends/tcp/tcp.h"
#include "sys/identity.h"

#include <stdlib.h>

static const struct kvf_option_spec options[] = {
    {"interfaces", "", "text", "Names or addresses to listen on, with commas; empty for all"},
    {"ip_version", "any", "any|4|6", "Which kind of address to listen on"},
    {"streams", "4", "1 to 16", "Connections to each peer, for each worker"},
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

static kvf_status open_backend(const kvf_options *values, void **backend_out)
{
    struct tcp_backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return FAIL_NO_MEMORY("the TCP backend");
    backend->streams = (unsigned)kvf_option_number(values, "streams");
    kvf_status status = network_id(&backend->network);
    if (!status)
        status = interfaces_choose("TCP", values, &backend->interfaces);
    if (status) {
        free(backend);
        return status;
    }
    *backend_out = backend;
    return KVF_OK;
}

static void port_close(void *state)
{
    struct tcp_port *port = state;
    for (size_t i = 0; i < port->listener_count; i++)
        listener_close(&port->listeners[i]);
    for (struct list *node; (node = list_pop(&port->strangers));)
        stream_free(CONTAINER_OF(node, struct stream, node));
    for (size_t i = 0; i < port->spare_count; i++)
        free(port->spare_buffers[i]);
    free(port->card.data);
    free(port);
}

/* An address that cannot be bound, as a new IPv6 one at first, is left out. */
static kvf_status listen_everywhere(struct tcp_port *port)
{
    const struct interfaces *interfaces = &port->backend->interfaces;
    struct port_card card = {.token = port->token, .network = port->backend->network};
    for (size_t i = 0; i < interfaces->count; i++) {
        union ip_address *address = &card.addresses[card.count];
        struct listener *listener = &port->listeners[card.count];
        *address = interfaces->entries[i].address;
        *listener = (struct listener){.port = port->host, .accepted = tcp_accepted, .owner = port};
        if (listener_open(listener, &address->any, address_length(address)) == KVF_OK) {
            port->listener_count = ++card.count;
        } else {
            char text[ADDRESS_TEXT_BYTES];
            kvf_set_error("TCP on %s: %s", address_text(address, text), kvf_last_error());
            kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
        }
    }
    if (!card.count)
        return KVF_ERR_BACKEND;
    card_write(&port->card, &card);
    return port->card.failed ? FAIL_NO_MEMORY("a port's address") : KVF_OK;
}

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct tcp_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->backend = backend;
    port->host = host;
    list_init(&port->channels);
    list_init(&port->strangers);
    kvf_status status = random_id(&port->token);
    if (!status)
        status = listen_everywhere(port);
    if (status) {
        port_close(port);
        return status;
    }
    *state_out = port;
    *address_out = (struct kvf_bytes){port->card.data, port->card.length};
    return KVF_OK;
}

static const struct kvf_carrier_ops carrier = {
    .size = sizeof carrier,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = tcp_progress,
    .port_tick = tcp_tick,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .frame_begin = tcp_frame_begin,
    .frame_send = tcp_frame_send,
};

const struct kvf_backend_ops tcp_backend = {
    .size = sizeof tcp_backend,
    .mem_types = 1U << KVF_MEM_DRAM,
    .name = "TCP",
    .summary = "Plain sockets, IPv4 and IPv6",
    .options = options,
    .carrier = &carrier,
    .devices = list_devices,
    .open = open_backend,
    .close = free,
    .chosen_devices = chosen_devices,
};
