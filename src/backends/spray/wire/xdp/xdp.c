/* The AF_XDP wire's operations. A worker has one queue on each interface that has one to spare. */
#include "backends/spray/wire/xdp/xdp.h"

#include <linux/netlink.h>
#include <net/if_arp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>

#define UNSTEERED_BYTES (64 * MIB)

#define QUEUE_AT(place) CONTAINER_OF(place, struct xdp_queue, node)

static struct list *queues_of(const struct spray_port *port)
{
    return &((struct xdp_port *)port->wire_state)->queues;
}

static void list_devices(struct writer *lines)
{
    char line[ERROR_TEXT_BYTES + 32] = "AF_XDP is available, with wire=xdp";
    if (xdp_load() != KVF_OK)
        snprintf(line, sizeof line, "AF_XDP is unavailable: %s", kvf_last_error());
    write_raw(lines, line, strlen(line));
    write_raw(lines, "\n", 1);
}

/* The backend's state is its programs. Ports open, narrow and close one at a time. */
static kvf_status open_backend(struct spray_backend *backend, const char **name)
{
    (void)name;
    kvf_status status = xdp_load();
    if (status)
        return status;
    backend->wire_state = calloc(MAX_ADDRESSES, sizeof(struct xdp_program));
    return backend->wire_state ? KVF_OK : FAIL_NO_MEMORY("the XDP programs");
}

static void close_backend(struct spray_backend *backend)
{
    free(backend->wire_state);
}

static struct xdp_program *program_for(struct spray_backend *backend, const char *label)
{
    char name[IF_NAMESIZE];
    snprintf(name, sizeof name, "%.*s", (int)strcspn(label, ":"), label);
    struct xdp_program *program = backend->wire_state;
    while (*program->name && strcmp(program->name, name) != 0)
        program++;
    memcpy(program->name, name, sizeof name);
    program->ifindex = if_nametoindex(name);
    return program;
}

static void close_queue(struct xdp_queue *queue)
{
    list_remove(&queue->node);
    xdp_queue_close(queue);
    xdp_detach(queue->program);
    free(queue);
}

static kvf_status open_queue(struct spray_port *port, struct xdp_program *program,
                             uint16_t udp_port)
{
    struct ifreq link = {0};
    if (!xdp_ask_interface(port, program->name, SIOCGIFHWADDR, &link))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot read its address");
    if (link.ifr_hwaddr.sa_family != ARPHRD_ETHER && link.ifr_hwaddr.sa_family != ARPHRD_LOOPBACK)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "it is no Ethernet interface");
    struct xdp_queue *queue = calloc(1, sizeof *queue);
    /* Generic XDP turns GRO off for all traffic, so only a chosen interface gets it. */
    kvf_status status = queue ? xdp_attach(program, port->backend->interfaces.is_confined)
                              : FAIL_NO_MEMORY("a queue");
    if (status) {
        free(queue);
        return status;
    }
    queue->port = port;
    queue->program = program;
    list_append(queues_of(port), &queue->node);
    status = xdp_queue_open(queue, udp_port);
    if (!status)
        status = xdp_program_claim(queue);
    if (status)
        close_queue(queue);
    else
        kvf_log(KVF_LOG_INFO, "SPRAY's port %u has AF_XDP on queue %u of %s", udp_port, queue->id,
                program->name);
    return status;
}

static kvf_status open_queues(struct spray_port *port)
{
    const struct udp *udp = port->udp;
    bool any_has_xdp = false;
    for (size_t i = 0; i < udp->listener_count; i++) {
        const struct udp_listener *listener = &udp->listeners[i];
        if (listener->watch.fd < 0)
            continue;
        struct xdp_program *program = program_for(port->backend, listener->interface.name);
        const struct udp_listener *first = udp->listeners;
        while (!listens_on(first, program))
            first++;
        if (first != listener)
            continue;
        kvf_status status = open_queue(port, program, address_port(&listener->address));
        bool is_skipped = status == KVF_ERR_UNSUPPORTED && !port->backend->interfaces.is_confined;
        if (is_skipped || status == KVF_ERR_BUSY)
            kvf_log(is_skipped ? KVF_LOG_INFO : KVF_LOG_WARN,
                    "a worker of SPRAY uses UDP sockets on %s, not AF_XDP: %s", program->name,
                    kvf_last_error());
        else if (status)
            return KVF_FAIL(KVF_ERR_BACKEND, "SPRAY cannot use AF_XDP on %s: %s", program->name,
                            kvf_last_error());
        any_has_xdp |= !is_skipped;
    }
    return any_has_xdp ? KVF_OK
                       : KVF_FAIL(KVF_ERR_BACKEND,
                                  "SPRAY cannot use AF_XDP: no interface's driver takes an XDP "
                                  "program. Name one in the option interfaces to use generic XDP");
}

/* A path has the same source port whichever socket it leaves by. */
static kvf_status bind_paths(struct xdp_port *xdp, const struct udp *udp)
{
    for (unsigned i = 0; i < udp->path_count; i++) {
        union ip_address any = {.v6 = {0}};
        socklen_t length = sizeof any;
        if (getsockname(udp->path_fds[i], &any.any, &length) ||
            bind(udp->path_fds[i], &any.any, length) ||
            getsockname(udp->path_fds[i], &any.any, &length))
            return FAIL_ERRNO(KVF_ERR_BACKEND, "SPRAY cannot get a source port for each path");
        xdp->source_ports[i] = htons(address_port(&any));
    }
    return KVF_OK;
}

static kvf_status open_port(struct spray_port *port)
{
    struct xdp_port *xdp = port->wire_state = calloc(1, sizeof *xdp);
    if (!xdp)
        return FAIL_NO_MEMORY("a port");
    list_init(&xdp->queues);
    xdp->netlink_fd = kvf_socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE);
    if (xdp->netlink_fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "SPRAY cannot open a netlink socket");
    kvf_status status = bind_paths(xdp, port->udp);
    return status ? status : open_queues(port);
}

static void close_port(struct spray_port *port)
{
    struct xdp_port *xdp = port->wire_state;
    LIST_FOR_EACH (node, &xdp->queues)
        close_queue(QUEUE_AT(node));
    close_fd(&xdp->netlink_fd);
    free(xdp);
}

static void confine_port(struct spray_port *port)
{
    LIST_FOR_EACH (node, queues_of(port)) {
        struct xdp_queue *queue = QUEUE_AT(node);
        if (xdp_program_claim(queue) || !xdp_program_is_claimed(queue->program, queue->id))
            close_queue(queue);
    }
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (channel->wire_state)
            memset(channel->wire_state, 0, MAX_RAILS * sizeof(struct next_hop));
    }
}

static bool poll_port(struct spray_port *port, uint64_t now_ns)
{
    (void)now_ns;
    bool worked = false;
    LIST_FOR_EACH (node, queues_of(port)) {
        xdp_transmit(QUEUE_AT(node));
        worked |= xdp_receive(QUEUE_AT(node));
    }
    return worked;
}

/* In copy mode nothing tells when a full NIC has room again. */
static bool arm_port(struct spray_port *port)
{
    LIST_FOR_EACH (node, queues_of(port)) {
        if (xdp_transmit(QUEUE_AT(node)) && clock_ns() < QUEUE_AT(node)->stuck_at_ns)
            return false;
    }
    return true;
}

static uint64_t read_until(const struct spray_port *port, uint64_t now_ns)
{
    LIST_FOR_EACH (node, queues_of(port))
        now_ns = min_u64(now_ns, QUEUE_AT(node)->backlog_since_ns);
    return now_ns;
}

/* A NIC spreads the paths over all its queues, unless it has a rule for our port. */
static void advise_steering(struct spray_port *port)
{
    struct xdp_port *xdp = port->wire_state;
    const struct udp *udp = port->udp;
    if (xdp->has_advised_steering ||
        udp->received_bytes < UNSTEERED_BYTES + xdp->received_bytes / 2)
        return;
    xdp->has_advised_steering = true;
    LIST_FOR_EACH (node, &xdp->queues) {
        const struct xdp_queue *queue = QUEUE_AT(node);
        for (const struct udp_listener *one = udp->listeners;
             queue->queue_count > 1 && one < udp->listeners + udp->listener_count; one++) {
            if (listens_on(one, queue->program))
                kvf_log(
                    KVF_LOG_WARN,
                    "much of SPRAY's traffic misses its AF_XDP socket, and takes the kernel's "
                    "stack; steer it with `ethtool -N %s flow-type udp%c dst-port %u action %u`",
                    queue->program->name, one->address.any.sa_family == AF_INET ? '4' : '6',
                    address_port(&one->address), queue->id);
        }
    }
}

/* A channel's state is the next hop of each rail. */
static kvf_status open_channel(struct spray_channel *channel, struct writer *ours)
{
    (void)ours;
    channel->wire_state = calloc(MAX_RAILS, sizeof(struct next_hop));
    return channel->wire_state ? KVF_OK : FAIL_NO_MEMORY("a connection");
}

static kvf_status connect_channel(struct spray_channel *channel, struct reader *theirs)
{
    (void)theirs;
    xdp_find_next_hop(channel->port, channel->rails, channel->wire_state);
    return KVF_OK;
}

static void close_channel(struct spray_channel *channel)
{
    free(channel->wire_state);
}

static void configure(const struct spray_channel *channel, struct spray_config *config)
{
    udp_wire.configure(channel, config);
    LIST_FOR_EACH (node, queues_of(channel->port)) {
        config->max_pmtu = (uint32_t)min_u64(config->max_pmtu, QUEUE_AT(node)->max_packet);
        config->receive_buffer =
            (uint32_t)min_u64(config->receive_buffer, (size_t)RX_RING_SIZE * UDP_BASE_PMTU);
    }
}

static bool prepare(struct spray_channel *channel)
{
    const struct next_hop *hops = channel->wire_state;
    for (const struct next_hop *hop = hops; hop < hops + channel->rail_count; hop++) {
        if (hop->is_resolved && !xdp_has_room(hop->queue) && clock_ns() < hop->queue->stuck_at_ns)
            return false;
    }
    return true;
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    const struct xdp_queue *queue = ((const struct next_hop *)channel->wire_state)->queue;
    char peer[ADDRESS_TEXT_BYTES];
    address_text(&channel->rails->remote, peer);
    if (queue)
        snprintf(text, size, "AF_XDP in %s mode to %s", queue->is_zero_copy ? "zero-copy" : "copy",
                 peer);
    else
        snprintf(text, size, "UDP to %s, %s", peer,
                 channel->rails->is_local ? "which is on this host"
                                          : "for lack of an AF_XDP queue");
}

const struct spray_wire_ops xdp_wire = {
    .hardware = "AF_XDP socket",
    .only_when_named = true,
    .speaks_udp = true,
    .list_devices = list_devices,
    .open = open_backend,
    .close = close_backend,
    .port_open = open_port,
    .port_close = close_port,
    .port_confine = confine_port,
    .poll = poll_port,
    .read_until = read_until,
    .arm = arm_port,
    .port_tick = advise_steering,
    .channel_open = open_channel,
    .connect = connect_channel,
    .channel_close = close_channel,
    .configure = configure,
    .describe = describe,
    .prepare = prepare,
    .send = xdp_send_burst,
};
