/* The UDP wire. A path is a source port, and path i takes rail i modulo their count. */
#include "backends/spray/wire/udp.h"

#include <stdio.h>

static void configure(const struct spray_channel *channel, struct spray_config *config)
{
    uint64_t max_pmtu = MAX_PACKET_BYTES;
    for (size_t i = 0; i < channel->rail_count; i++)
        max_pmtu = min_u64(max_pmtu, channel->rails[i].max_pmtu);
    config->base_pmtu = UDP_BASE_PMTU;
    config->max_pmtu = (uint32_t)max_u64(max_pmtu, UDP_BASE_PMTU);
    config->receive_buffer = channel->port->udp->receive_buffer;
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    char peer[ADDRESS_TEXT_BYTES];
    snprintf(text, size, "UDP to %s", address_text(&channel->rails[0].remote, peer));
}

static int listening_socket(const struct spray_port *port, size_t index)
{
    for (size_t i = 0; i < port->udp->listener_count; i++) {
        int fd = port->udp->listeners[i].watch.fd;
        if (fd >= 0 && index-- == 0)
            return fd;
    }
    return -1;
}

static const struct wire_control_ops control = {udp_confine, udp_route, udp_send, listening_socket};

const struct spray_wire_ops udp_wire = {
    .port_open = udp_open,
    .port_close = udp_close,
    .poll = udp_poll,
    .read_until = udp_read_until,
    .configure = configure,
    .describe = describe,
    .send = udp_send_burst,
    .control = &control,
};
