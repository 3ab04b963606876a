/* Opens the UDP wire's sockets, and asks the kernel about routes. */
#include "backends/spray/wire/udp.h"

#include "sys/poller.h"

#include <linux/filter.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define SOCKET_BUFFER_BYTES ((int)(8 * MIB))
#define UDP_HEADER_BYTES 8

static bool set(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

static int open_socket(int family)
{
    return kvf_socket(family, SOCK_DGRAM | SOCK_NONBLOCK, 0);
}

/* CAP_NET_ADMIN lifts the system's cap. Without it, the senders get a smaller rwnd. */
static uint32_t enlarge_for_receiving(int fd)
{
    if (!set(fd, SOL_SOCKET, SO_RCVBUFFORCE, SOCKET_BUFFER_BYTES))
        set(fd, SOL_SOCKET, SO_RCVBUF, SOCKET_BUFFER_BYTES);
    int bytes = 0;
    getsockopt(fd, SOL_SOCKET, SO_RCVBUF, &bytes, &(socklen_t){sizeof bytes});
    return (uint32_t)bytes / 2; /* the kernel charges its own overhead to the other half */
}

static int add_listener(void *context, union ip_address *address)
{
    struct spray_port *port = context;
    struct udp *udp = port->udp;
    socklen_t length = address_length(address);
    bool is_v4 = address->any.sa_family == AF_INET;
    int fd = open_socket(address->any.sa_family);
    if (fd < 0 || bind(fd, &address->any, length) || getsockname(fd, &address->any, &length) ||
        !set(fd, is_v4 ? SOL_IP : SOL_IPV6, is_v4 ? IP_RECVERR : IPV6_RECVERR, 1)) {
        int error = errno;
        close_fd(&fd);
        return error;
    }
    /* Both are optional: packets then come one by one, and are timed when they are read. */
    set(fd, SOL_UDP, UDP_GRO, 1);
    set(fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    udp->receive_buffer = enlarge_for_receiving(fd);
    udp->listeners[udp->listener_count++] =
        (struct udp_listener){.watch = {.handle = udp_listener_ready, .fd = fd},
                              .port = port,
                              .backlog_since_ns = NEVER,
                              .address = *address};
    return 0;
}

static void close_listeners(void *context)
{
    struct spray_port *port = context;
    while (port->udp->listener_count)
        watch_close(port->host, &port->udp->listeners[--port->udp->listener_count].watch);
}

static kvf_status open_listeners(struct spray_port *port)
{
    static const struct listen_ops ops = {"UDP", "each worker of SPRAY", add_listener,
                                          close_listeners};
    kvf_status status =
        port_range_listen(&port->backend->range, &port->backend->interfaces, &ops, port);
    for (size_t i = 0; !status && i < port->udp->listener_count; i++)
        status = kvf_port_watch(port->host, &port->udp->listeners[i].watch, EPOLLIN);
    return status;
}

/* Opens a socket that only sends, and drops whatever comes. An IPv6 one serves both families. */
static bool open_sender(int family, int traffic_class, int *fd_out)
{
    struct sock_filter drop_all = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog program = {1, &drop_all};
    int fd = *fd_out = open_socket(family);
    if (fd < 0)
        return false;
    if (setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program))
        set(fd, SOL_SOCKET, SO_RCVBUF, 0);
    if (!set(fd, SOL_SOCKET, SO_SNDBUFFORCE, SOCKET_BUFFER_BYTES))
        set(fd, SOL_SOCKET, SO_SNDBUF, SOCKET_BUFFER_BYTES);
    /* Never fragment: the engine does its own path MTU discovery. */
    return set(fd, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE) &&
           set(fd, SOL_IP, IP_TOS, traffic_class) &&
           (family == AF_INET ||
            (set(fd, SOL_IPV6, IPV6_V6ONLY, 0) &&
             set(fd, SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE) &&
             set(fd, SOL_IPV6, IPV6_DONTFRAG, 1) && set(fd, SOL_IPV6, IPV6_TCLASS, traffic_class)));
}

kvf_status udp_open(struct spray_port *port)
{
    const struct spray_settings *settings = &port->backend->settings;
    struct udp *udp = port->udp = calloc(1, sizeof *udp);
    if (!udp)
        return FAIL_NO_MEMORY("a port");
    udp->route_fds[0] = udp->route_fds[1] = -1;
    udp->buffers = aligned_alloc(CACHE_LINE, UDP_BATCH * UDP_BUFFER_BYTES);
    kvf_status status = udp->buffers ? open_listeners(port) : FAIL_NO_MEMORY("a port");
    if (status)
        return status;
    int family = AF_INET;
    for (size_t i = 0; i < udp->listener_count; i++)
        family = udp->listeners[i].address.any.sa_family == AF_INET6 ? AF_INET6 : family;

    bool opened = open_sender(AF_INET, 0, &udp->route_fds[0]) &&
                  (family == AF_INET || open_sender(AF_INET6, 0, &udp->route_fds[1]));
    while (opened && udp->path_count < settings->paths)
        opened = open_sender(family, settings->traffic_class, &udp->path_fds[udp->path_count++]);
    if (!opened)
        return FAIL_ERRNO(KVF_ERR_BACKEND,
                          "SPRAY cannot open a socket for each of %u paths (see `ulimit -n`)",
                          settings->paths);
    udp->can_segment = set(udp->path_fds[0], SOL_UDP, UDP_SEGMENT, 0);
    return KVF_OK;
}

/* Where several NICs share a subnet, the routing table cannot tell which of them reaches a peer. So
 * a listener that is bound to none answers through the one that the peer came by. */
static void watch_arrivals(const struct udp_listener *listener, const struct interfaces *interfaces)
{
    const struct interface *ours = &listener->interface;
    bool is_wanted = false;
    for (size_t i = 0; !ours->is_bound && i < interfaces->count; i++)
        is_wanted |= interfaces->entries[i].index != ours->index &&
                     interface_has_neighbour(ours, &interfaces->entries[i].address);
    bool is_v4 = ours->address.any.sa_family == AF_INET;
    set(listener->watch.fd, is_v4 ? SOL_IP : SOL_IPV6, is_v4 ? IP_PKTINFO : IPV6_RECVPKTINFO,
        is_wanted && ours->index);
}

void udp_confine(struct spray_port *port, struct address_record *record)
{
    struct udp *udp = port->udp;
    const struct interfaces *interfaces = &port->backend->interfaces;
    for (struct udp_listener *one = udp->listeners; one < udp->listeners + udp->listener_count;
         one++) {
        const struct interface *interface = interfaces_find(interfaces, &one->address);
        if (interface && one->watch.fd >= 0) {
            record->addresses[record->count++] = one->address;
            one->interface = *interface;
            socket_bind_device(one->watch.fd, interface_device(interface));
            watch_arrivals(one, interfaces);
        } else {
            kvf_port_watch(port->host, &one->watch, 0);
            close_fd(&one->watch.fd);
            one->hot_until_ns = 0;
            one->backlog_since_ns = NEVER;
        }
    }
    /* Sockets that serve several interfaces are told one with each packet. */
    unsigned device = interface_device(interfaces->entries);
    for (size_t i = 1; i < interfaces->count; i++)
        device = interface_device(&interfaces->entries[i]) == device ? device : 0;
    for (size_t i = 0; i < udp->path_count; i++)
        socket_bind_device(udp->path_fds[i], device);
    udp->paths_are_bound = device != 0;
}

void udp_close(struct spray_port *port)
{
    struct udp *udp = port->udp;
    close_listeners(port);
    for (size_t i = 0; i < udp->path_count; i++)
        close_fd(&udp->path_fds[i]);
    close_fd(&udp->route_fds[0]);
    close_fd(&udp->route_fds[1]);
    free(udp->buffers);
    free(udp);
}

/* Returns the listener with that address, or else any that reaches the same hosts, or NULL. */
static struct udp_listener *listener_for(struct udp *udp, const union ip_address *source)
{
    struct udp_listener *best = NULL;
    for (struct udp_listener *one = udp->listeners; one < udp->listeners + udp->listener_count;
         one++) {
        if (one->watch.fd < 0)
            continue;
        if (address_same_host(&one->address, source))
            return one;
        if (!best && one->address.any.sa_family == source->any.sa_family &&
            (!address_is_loopback(&one->address) || address_is_loopback(source)))
            best = one;
    }
    return best;
}

static bool is_on_device(struct udp *udp, const union ip_address *address,
                         const struct interface *interface)
{
    const struct udp_listener *listener = listener_for(udp, address);
    return listener && address_same_host(&listener->address, address) &&
           listener->interface.index == interface->index;
}

bool udp_route(struct spray_port *port, const union ip_address *wanted_source, struct rail *rail)
{
    struct udp *udp = port->udp;
    bool is_v4 = rail->remote.any.sa_family == AF_INET;
    int route_fd = udp->route_fds[!is_v4];
    union ip_address source = {.v6 = {0}};
    int mtu = (int)port->backend->settings.mtu;
    if (connect(route_fd, &rail->remote.any, address_length(&rail->remote)) == 0) {
        getsockname(route_fd, &source.any, &(socklen_t){sizeof source});
        getsockopt(route_fd, is_v4 ? SOL_IP : SOL_IPV6, is_v4 ? IP_MTU : IPV6_MTU, &mtu,
                   &(socklen_t){sizeof mtu});
        /* Disconnect, or the socket would keep that source address. */
        if (connect(route_fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)))
            return false;
    }
    if (wanted_source)
        rail->local = listener_for(udp, wanted_source);
    if (!rail->local)
        rail->local = listener_for(udp, &source);
    if (!rail->local)
        return false;

    const struct interface *interface = &rail->local->interface;
    rail->is_local =
        address_is_loopback(&rail->remote) || address_same_host(&source, &rail->remote);
    rail->local_port = address_port(&rail->local->address);
    if (!rail->is_local)
        rail->local_port = advertised_port(&port->backend->advertised, rail->local_port);
    if (interface_device(interface) && !rail->is_local &&
        !address_same_host(&source, &interface->address)) {
        /* The kernel has picked another interface's route. */
        struct ifreq request = {0};
        memcpy(request.ifr_name, interface->name, sizeof interface->name);
        mtu = ioctl(route_fd, SIOCGIFMTU, &request) == 0 ? request.ifr_mtu : mtu;
        /* IPv6 takes a packet's interface as a mere hint if its source is given too. */
        rail->omits_source = !is_v4 && !udp->paths_are_bound &&
                             !is_on_device(udp, &source, interface) &&
                             interface_has_neighbour(interface, &rail->remote);
    }
    size_t headers = UDP_HEADER_BYTES + (is_v4 ? 20 : 40);
    rail->max_pmtu = (uint32_t)(min_u64((uint64_t)mtu, port->backend->settings.mtu) - headers);
    return true;
}
