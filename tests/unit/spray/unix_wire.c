/* A wire for tests: one Unix datagram socket for each port, whose address is a channel's offer. */
#include "unix_wire.h"

#include "backends/spray/wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/un.h>
#include <unistd.h>

#define PACKET_BYTES 8192

_Atomic enum unix_wire_fault unix_wire_fault;
atomic_size_t unix_wire_received_bytes;

struct unix_address {
    struct sockaddr_un name;
    socklen_t length;
};

struct unix_port {
    struct kvf_watch watch;
    struct spray_port *port;
    struct unix_address address;
};

static bool poll_port(struct spray_port *port, uint64_t now_ns)
{
    const struct unix_port *state = port->wire_state;
    uint8_t packet[PACKET_BYTES];
    bool worked = false;
    for (ssize_t length; (length = recv(state->watch.fd, packet, sizeof packet, 0)) >= 0;) {
        unix_wire_received_bytes += (size_t)length;
        now_ns = clock_ns();
        port->events->receive(port,
                              &(struct arrival){packet, (size_t)length, now_ns, now_ns, NULL});
        worked = true;
    }
    if (worked)
        port->events->receive(port, NULL);
    return worked;
}

static bool on_readable(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    return poll_port(CONTAINER_OF(watch, struct unix_port, watch)->port, 0);
}

static kvf_status open_port(struct spray_port *port)
{
    struct unix_port *state = port->wire_state = malloc(sizeof *state);
    if (!state)
        return FAIL_NO_MEMORY("a port");
    int fd = kvf_socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    *state =
        (struct unix_port){{on_readable, fd, 0}, port, {{AF_UNIX, ""}, sizeof state->address.name}};
    struct sockaddr *name = (struct sockaddr *)&state->address.name;
    /* Without a name, bind() picks a free abstract one. */
    if (fd < 0 || bind(fd, name, sizeof(sa_family_t)) ||
        getsockname(fd, name, &state->address.length))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot open a Unix socket");
    return kvf_port_watch(port->host, &state->watch, EPOLLIN);
}

static void close_port(struct spray_port *port)
{
    struct unix_port *state = port->wire_state;
    kvf_port_watch(port->host, &state->watch, 0);
    close(state->watch.fd);
    free(state);
}

static kvf_status open_channel(struct spray_channel *channel, struct writer *ours)
{
    const struct unix_port *state = channel->port->wire_state;
    channel->wire_state = calloc(1, sizeof(struct unix_address));
    if (!channel->wire_state)
        return FAIL_NO_MEMORY("a channel");
    if (unix_wire_fault == UNIX_WIRE_INITIATOR_CANNOT_OPEN)
        return KVF_FAIL(KVF_ERR_BACKEND, "the test forbids it");
    write_bytes(ours, (struct kvf_bytes){&state->address.name, state->address.length});
    return KVF_OK;
}

static kvf_status connect_channel(struct spray_channel *channel, struct reader *theirs)
{
    struct unix_address *peer = channel->wire_state;
    struct kvf_bytes name = read_bytes(theirs);
    if (theirs->failed || name.length > sizeof peer->name)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's offer is malformed");
    if (unix_wire_fault ==
        (channel->inbound ? UNIX_WIRE_TARGET_CANNOT_CONNECT : UNIX_WIRE_INITIATOR_CANNOT_CONNECT))
        return KVF_FAIL(KVF_ERR_BACKEND, "the test forbids it");
    memcpy(&peer->name, name.data, name.length);
    peer->length = (socklen_t)name.length;
    return KVF_OK;
}

static void close_channel(struct spray_channel *channel)
{
    free(channel->wire_state);
}

static void configure(const struct spray_channel *channel, struct spray_config *config)
{
    (void)channel;
    config->base_pmtu = config->max_pmtu = PACKET_BYTES;
    config->receive_buffer = 8 * PACKET_BYTES; /* such a socket may queue only ten datagrams */
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    (void)channel;
    snprintf(text, size, "a Unix socket");
}

static void send_burst(struct spray_channel *channel, const struct spray_burst *burst)
{
    const struct unix_port *state = channel->port->wire_state;
    struct unix_address *peer = channel->wire_state;
    for (size_t i = 0; i < burst->count && unix_wire_fault != UNIX_WIRE_DROPS_ALL; i++) {
        const struct spray_packet *packet = &burst->packets[i];
        struct iovec parts[] = {{packet->header, packet->header_length},
                                {(void *)packet->payload, packet->length}};
        const struct msghdr message = {.msg_name = &peer->name,
                                       .msg_namelen = peer->length,
                                       .msg_iov = parts,
                                       .msg_iovlen = COUNT_OF(parts)};
        sendmsg(state->watch.fd, &message, 0);
    }
}

const struct spray_wire_ops unix_wire = {
    .hardware = "Unix socket",
    .port_open = open_port,
    .port_close = close_port,
    .poll = poll_port,
    .channel_open = open_channel,
    .connect = connect_channel,
    .channel_close = close_channel,
    .configure = configure,
    .describe = describe,
    .send = send_burst,
};
