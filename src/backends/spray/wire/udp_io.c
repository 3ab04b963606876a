/* Sends and receives on the UDP wire, many packets to a system call. */
#include "backends/spray/wire/udp.h"

#include <netinet/udp.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>

#include <linux/errqueue.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define FROM_THE_LISTENER SPRAY_MAX_PATHS /* in place of a path */
#define HOT_NS (10 * MILLISECOND)
#define BATCHES_PER_TURN 32
#define TURNS_BEFORE_AN_ERROR 64

struct control {
    _Alignas(size_t) char bytes[CMSG_SPACE(sizeof(struct in6_pktinfo)) +
                                CMSG_SPACE(sizeof(struct timespec)) + 128];
};

/* UDP's own checksum has only 16 bits, and is skipped where a NIC or a virtual link vouches for it.
 * `rest` is what follows the first DATA_HEADER_BYTES. */
static uint32_t checksum_of(const uint8_t *packet, size_t length, const void *rest)
{
    uint8_t head[DATA_HEADER_BYTES];
    size_t head_length = min_u64(length, sizeof head);
    memcpy(head, packet, head_length);
    store_u32(head + CHECKSUM_AT, 0);
    uint64_t rest_hash = length > head_length ? XXH3_64bits(rest, length - head_length) : 0;
    return (uint32_t)XXH3_64bits_withSeed(head, head_length, rest_hash);
}

void udp_add_checksum(const struct spray_packet *packet)
{
    const void *rest = packet->length ? packet->payload : packet->header + DATA_HEADER_BYTES;
    store_u32(packet->header + CHECKSUM_AT,
              checksum_of(packet->header, packet->header_length + packet->length, rest));
}

static void add_control(struct msghdr *message, int level, int type, const void *data,
                        size_t length)
{
    struct cmsghdr *entry = (void *)((char *)message->msg_control + message->msg_controllen);
    *entry = (struct cmsghdr){.cmsg_len = CMSG_LEN(length), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(entry), data, length);
    message->msg_controllen += CMSG_SPACE(length);
}

static struct msghdr address_message(const struct rail *rail, struct control *control)
{
    const union ip_address *source = &rail->local->address;
    unsigned device = udp_rail_device(rail);
    *control = (struct control){.bytes = {0}};
    struct msghdr message = {.msg_name = (void *)&rail->remote,
                             .msg_namelen = address_length(&rail->remote),
                             .msg_control = control};
    if (source->any.sa_family == AF_INET)
        add_control(
            &message, SOL_IP, IP_PKTINFO,
            &(struct in_pktinfo){.ipi_ifindex = (int)device, .ipi_spec_dst = source->v4.sin_addr},
            sizeof(struct in_pktinfo));
    else
        add_control(&message, SOL_IPV6, IPV6_PKTINFO,
                    &(struct in6_pktinfo){.ipi6_addr = rail->omits_source ? in6addr_any
                                                                          : source->v6.sin6_addr,
                                          .ipi6_ifindex = device},
                    sizeof(struct in6_pktinfo));
    return message;
}

/* A socket that is bound to a NIC cannot reach this host's other addresses, but an unbound one
 * can. */
static int socket_for(const struct udp *udp, const struct rail *rail, unsigned path)
{
    const struct udp_listener *listener = rail->local;
    bool from_listener = path == FROM_THE_LISTENER;
    bool is_bound = from_listener ? interface_device(&listener->interface) : udp->paths_are_bound;
    if (is_bound && rail->is_local && !address_same_host(&listener->address, &rail->remote))
        return udp->route_fds[rail->remote.any.sa_family == AF_INET6];
    return from_listener ? listener->watch.fd : udp->path_fds[path % udp->path_count];
}

/* Sends with UDP GSO. Returns false if the route's device does not support it. */
static bool send_segmented(int fd, struct msghdr message, struct iovec *parts, size_t count)
{
    uint16_t size = (uint16_t)(parts[0].iov_len + parts[1].iov_len);
    add_control(&message, SOL_UDP, UDP_SEGMENT, &size, sizeof size);
    message.msg_iov = parts;
    message.msg_iovlen = 2 * count;
    return sendmsg(fd, &message, 0) >= 0 || errno != EIO;
}

void udp_send_burst(struct spray_channel *channel, const struct spray_burst *burst)
{
    struct udp *udp = channel->port->udp;
    const struct rail *rail = &channel->rails[udp_rail_of(channel, burst)];
    struct iovec parts[2 * SPRAY_BURST_PACKETS];
    struct mmsghdr messages[SPRAY_BURST_PACKETS];
    struct control control;
    const struct msghdr addressed = address_message(rail, &control);
    for (size_t i = 0; i < burst->count; i++) {
        const struct spray_packet *packet = &burst->packets[i];
        udp_add_checksum(packet);
        parts[2 * i] = (struct iovec){packet->header, packet->header_length};
        parts[2 * i + 1] = (struct iovec){(void *)packet->payload, packet->length};
        messages[i].msg_hdr = addressed;
        messages[i].msg_hdr.msg_iov = &parts[2 * i];
        messages[i].msg_hdr.msg_iovlen = 2;
    }
    int fd = socket_for(udp, rail, burst->path);
    if (burst->count > 1 && udp->can_segment) {
        udp->can_segment = send_segmented(fd, addressed, parts, burst->count);
        if (udp->can_segment)
            return;
        kvf_log(KVF_LOG_WARN, "SPRAY sends packets one by one, since the network device cannot "
                              "segment them; turn on its checksum offload with ethtool");
    }
    sendmmsg(fd, messages, burst->count, 0);
}

void udp_send(struct spray_port *port, const struct rail *rail, bool from_listener,
              struct prefix prefix, struct kvf_bytes body)
{
    uint8_t packet[UDP_BASE_PMTU];
    size_t length = min_u64(body.length, sizeof packet - PREFIX_BYTES);
    prefix_store(packet, prefix);
    memcpy(packet + PREFIX_BYTES, body.data, length);
    udp_add_checksum(&(struct spray_packet){.header = packet,
                                            .header_length = (uint32_t)(PREFIX_BYTES + length)});

    struct control control;
    struct msghdr message = address_message(rail, &control);
    message.msg_iov = &(struct iovec){packet, PREFIX_BYTES + length};
    message.msg_iovlen = 1;
    unsigned path = (unsigned)(mix_u64(port->udp->control_sent++) % port->udp->path_count);
    int fd = socket_for(port->udp, rail, from_listener ? FROM_THE_LISTENER : path);
    /* On a listener, the first failure may only report an ICMP error for an earlier packet. */
    if (sendmsg(fd, &message, 0) < 0 && from_listener)
        sendmsg(fd, &message, 0);
}

bool udp_is_intact(const uint8_t *packet, size_t length)
{
    return load_u32(packet + CHECKSUM_AT) ==
           checksum_of(packet, length, packet + DATA_HEADER_BYTES);
}

void udp_check_packet(struct spray_port *port, const struct arrival *arrival)
{
    struct prefix prefix;
    if (!prefix_load(arrival->packet, arrival->length, &prefix))
        port_count_drop(port, KVF_DROP_STRAY);
    else if (!udp_is_intact(arrival->packet, arrival->length))
        port_count_drop(port, KVF_DROP_DAMAGED);
    else
        port->events->receive(port, arrival);
}

static void note_interface(struct rail *from, const struct cmsghdr *entry)
{
    bool is_v4 = entry->cmsg_level == SOL_IP;
    if (entry->cmsg_type != (is_v4 ? IP_PKTINFO : IPV6_PKTINFO) ||
        !interface_has_neighbour(&from->local->interface, &from->remote))
        return;
    size_t offset = is_v4 ? offsetof(struct in_pktinfo, ipi_ifindex)
                          : offsetof(struct in6_pktinfo, ipi6_ifindex);
    memcpy(&from->arrived_by, CMSG_DATA(entry) + offset, sizeof from->arrived_by);
}

/* Hands on each packet of a datagram that GRO may have coalesced, and returns when it arrived. The
 * kernel's timestamp keeps our own delay in reading out of the RTT. */
static uint64_t split_datagram(struct mmsghdr *message, struct rail *from, uint64_t now_ns,
                               uint64_t wall_ns)
{
    struct arrival arrival = {.at_ns = now_ns, .now_ns = now_ns, .from = from};
    int segment = (int)message->msg_len;
    for (struct cmsghdr *entry = CMSG_FIRSTHDR(&message->msg_hdr); entry;
         entry = CMSG_NXTHDR(&message->msg_hdr, entry)) {
        struct timespec stamp;
        if (entry->cmsg_level == SOL_UDP && entry->cmsg_type == UDP_GRO) {
            memcpy(&segment, CMSG_DATA(entry), sizeof segment);
        } else if (entry->cmsg_level == SOL_SOCKET && entry->cmsg_type == SCM_TIMESTAMPNS) {
            memcpy(&stamp, CMSG_DATA(entry), sizeof stamp);
            uint64_t age = wall_ns - (uint64_t)stamp.tv_sec * SECOND - (uint64_t)stamp.tv_nsec;
            arrival.at_ns = udp_arrival_time(now_ns, age);
        } else if (entry->cmsg_level == SOL_IP || entry->cmsg_level == SOL_IPV6) {
            note_interface(from, entry);
        }
    }
    size_t left = message->msg_len;
    arrival.packet = message->msg_hdr.msg_iov->iov_base;
    do {
        arrival.length = min_u64(left, (size_t)segment);
        udp_check_packet(from->local->port, &arrival);
        arrival.packet += arrival.length;
        left -= arrival.length;
    } while (left);
    return arrival.at_ns;
}

/* Returns the number of reads, or -1 with errno set. */
static int receive_batch(struct udp_listener *listener, size_t *bytes)
{
    struct udp *udp = listener->port->udp;
    struct mmsghdr messages[UDP_BATCH];
    struct iovec parts[UDP_BATCH];
    struct rail senders[UDP_BATCH];
    struct control controls[UDP_BATCH];
    for (size_t i = 0; i < UDP_BATCH; i++) {
        /* A payload then starts on a cache line. */
        size_t lead = CACHE_LINE - DATA_HEADER_BYTES;
        parts[i] =
            (struct iovec){udp->buffers + i * UDP_BUFFER_BYTES + lead, UDP_BUFFER_BYTES - lead};
        senders[i] = (struct rail){.local = listener};
        messages[i].msg_hdr = (struct msghdr){.msg_name = &senders[i].remote,
                                              .msg_namelen = sizeof senders[i].remote,
                                              .msg_iov = &parts[i],
                                              .msg_iovlen = 1,
                                              .msg_control = &controls[i],
                                              .msg_controllen = sizeof controls[i]};
    }
    int count = recvmmsg(listener->watch.fd, messages, UDP_BATCH, 0, NULL);
    listener->backlog_since_ns = NEVER;
    if (count <= 0)
        return count;

    uint64_t wall_ns = wall_clock_ns();
    uint64_t now_ns = clock_ns();
    for (int i = 0; i < count; i++) {
        *bytes += messages[i].msg_len;
        uint64_t at_ns = split_datagram(&messages[i], &senders[i], now_ns, wall_ns);
        if (i == UDP_BATCH - 1 && now_ns - at_ns >= UDP_MIN_BACKLOG_NS)
            listener->backlog_since_ns = at_ns;
    }
    listener->hot_until_ns = now_ns + HOT_NS;
    return count;
}

/* The work after each turn grows with the number of peers, so short packets are read many at a
 * time. */
static bool receive_turn(struct udp_listener *listener)
{
    size_t bytes = 0;
    int count = receive_batch(listener, &bytes);
    if (count <= 0)
        return count < 0 && errno != EAGAIN;
    for (int i = 1; i < BATCHES_PER_TURN && count == UDP_BATCH && bytes < UDP_BUFFER_BYTES; i++)
        count = receive_batch(listener, &bytes);
    listener->port->udp->received_bytes += bytes;
    listener->port->events->receive(listener->port, NULL);
    return true;
}

static bool read_error(struct udp_listener *listener)
{
    uint8_t packet[64];
    struct control control;
    struct msghdr message = {.msg_iov = &(struct iovec){packet, sizeof packet},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t length = recvmsg(listener->watch.fd, &message, MSG_ERRQUEUE);
    if (length < 0)
        return false;
    for (struct cmsghdr *entry = CMSG_FIRSTHDR(&message); entry;
         entry = CMSG_NXTHDR(&message, entry)) {
        struct sock_extended_err error;
        if (!(entry->cmsg_level == SOL_IP && entry->cmsg_type == IP_RECVERR) &&
            !(entry->cmsg_level == SOL_IPV6 && entry->cmsg_type == IPV6_RECVERR))
            continue;
        memcpy(&error, CMSG_DATA(entry), sizeof error);
        if (error.ee_errno == ECONNREFUSED)
            listener->port->events->unreachable(listener->port, packet, (size_t)length);
    }
    return true;
}

/* What a peer sent before it died is read before its ICMP error, unless other traffic keeps coming.
 * A first packet after a silence does not count as work, so the worker does not spin. */
bool udp_listener_ready(struct kvf_watch *watch, uint32_t events)
{
    struct udp_listener *listener = CONTAINER_OF(watch, struct udp_listener, watch);
    bool was_hot = kvf_port_now_ns(listener->port->host) < listener->hot_until_ns;
    bool worked = receive_turn(listener) && was_hot;
    if (!(events & EPOLLERR))
        return worked;
    for (int turns = 0; turns < TURNS_BEFORE_AN_ERROR && receive_turn(listener); turns++) {
    }
    return read_error(listener) || worked;
}

bool udp_poll(struct spray_port *port, uint64_t now_ns)
{
    struct udp *udp = port->udp;
    bool worked = false;
    for (size_t i = 0; i < udp->listener_count; i++) {
        if (now_ns < udp->listeners[i].hot_until_ns || udp->listeners[i].backlog_since_ns != NEVER)
            worked |= receive_turn(&udp->listeners[i]);
    }
    return worked;
}

uint64_t udp_read_until(const struct spray_port *port, uint64_t now_ns)
{
    for (size_t i = 0; i < port->udp->listener_count; i++)
        now_ns = min_u64(now_ns, port->udp->listeners[i].backlog_since_ns);
    return now_ns;
}
