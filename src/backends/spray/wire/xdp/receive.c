/* Reads the RX ring. The kernel has checked none of these packets. */
#include "backends/spray/wire/xdp/xdp.h"

#define FRAMES_PER_TURN 64

/* Finds the listener and the sender, and returns the UDP payload. That is empty on failure. */
static struct kvf_bytes strip_headers(const struct xdp_queue *queue, const uint8_t *frame,
                                      size_t length, struct rail *from)
{
    struct udp *sockets = queue->port->udp;
    struct ether_header ethernet;
    struct udphdr udp;
    if (length < UDP4_AT + sizeof udp)
        return (struct kvf_bytes){0};
    memcpy(&ethernet, frame, sizeof ethernet);
    bool is_v4 = ethernet.ether_type == htons(ETHERTYPE_IP);
    size_t udp_at = is_v4 ? UDP4_AT : UDP6_AT;
    if (length < udp_at + sizeof udp)
        return (struct kvf_bytes){0};
    memcpy(&udp, frame + udp_at, sizeof udp);

    /* Either header ends with the source and the destination. */
    *from = (struct rail){.remote.any.sa_family = is_v4 ? AF_INET : AF_INET6};
    const struct kvf_bytes source = address_bytes(&from->remote);
    const uint8_t *destination = frame + udp_at - source.length;
    memcpy((void *)source.data, destination - source.length, source.length);
    for (size_t i = 0; !from->local && i < sockets->listener_count; i++) {
        const struct kvf_bytes ours = address_bytes(&sockets->listeners[i].address);
        if (sockets->listeners[i].watch.fd >= 0 && ours.length == source.length &&
            memcmp(ours.data, destination, ours.length) == 0)
            from->local = &sockets->listeners[i];
    }
    if (!from->local || ntohs(udp.len) < sizeof udp || ntohs(udp.len) > length - udp_at)
        return (struct kvf_bytes){0};
    return (struct kvf_bytes){frame + udp_at + sizeof udp, ntohs(udp.len) - sizeof udp};
}

/* On a virtual link, generic XDP sees a GSO batch whole, and is not told its segments' size. Each
 * segment starts with the same connection id. */
static size_t segment_size(struct kvf_bytes datagram)
{
    const uint8_t *first = datagram.data;
    if (datagram.length < 2 * (size_t)PREFIX_BYTES || udp_is_intact(first, datagram.length))
        return datagram.length;
    const uint8_t *second =
        memmem(first + PREFIX_BYTES, datagram.length - PREFIX_BYTES, first, sizeof(uint64_t));
    return second ? (size_t)(second - first) : datagram.length;
}

/* Returns when it arrived. */
static uint64_t receive_packet(struct xdp_queue *queue, const uint8_t *frame, size_t length,
                               uint64_t now_ns)
{
    struct spray_port *port = queue->port;
    struct rail from;
    const struct kvf_bytes datagram = strip_headers(queue, frame, length, &from);
    if (!datagram.length) {
        port_count_drop(port, KVF_DROP_STRAY);
        return now_ns;
    }
    uint64_t stamp_ns; /* from the XDP program */
    memcpy(&stamp_ns, frame, sizeof stamp_ns);
    struct arrival arrival = {.packet = datagram.data,
                              .at_ns = udp_arrival_time(now_ns, now_ns - stamp_ns),
                              .now_ns = now_ns,
                              .from = &from};
    size_t segment = queue->program->is_generic ? segment_size(datagram) : datagram.length;
    for (size_t left = datagram.length; left; left -= arrival.length) {
        struct prefix prefix;
        arrival.length = min_u64(left, segment);
        /* A control packet counts only if it has come through the firewall. */
        if (prefix_load(arrival.packet, arrival.length, &prefix) &&
            prefix.kind < PACKET_FIRST_CONTROL)
            udp_check_packet(port, &arrival);
        else
            port_count_drop(port, KVF_DROP_STRAY);
        arrival.packet += arrival.length;
    }
    ((struct xdp_port *)port->wire_state)->received_bytes += datagram.length;
    return arrival.at_ns;
}

/* Returns when the packet arrived, or NEVER until its last frame. */
static uint64_t receive_frame(struct xdp_queue *queue, const struct xdp_desc *frame,
                              uint64_t now_ns)
{
    const uint8_t *bytes = queue->frames + frame->addr;
    bool is_last = !(frame->options & XDP_PKT_CONTD);
    if (is_last && !queue->joined_length)
        return receive_packet(queue, bytes, frame->len, now_ns);
    /* What does not fit lies past the UDP length, which the XDP program has checked. */
    size_t piece = min_u64(frame->len, sizeof queue->joined - queue->joined_length);
    memcpy(queue->joined + queue->joined_length, bytes, piece);
    size_t length = queue->joined_length + piece;
    queue->joined_length = is_last ? 0 : length;
    return is_last ? receive_packet(queue, queue->joined, length, now_ns) : NEVER;
}

bool xdp_receive(struct xdp_queue *queue)
{
    uint32_t at = 0;
    uint32_t fill_at = 0;
    uint32_t count = xsk_ring_cons__peek(&queue->rx, FRAMES_PER_TURN, &at);
    queue->backlog_since_ns = NEVER;
    if (!count)
        return false;
    uint64_t now_ns = clock_ns();
    uint64_t last_ns = NEVER;
    xsk_ring_prod__reserve(&queue->fill, count, &fill_at); /* it has room for every frame */
    for (uint32_t i = 0; i < count; i++) {
        const struct xdp_desc *frame = xsk_ring_cons__rx_desc(&queue->rx, at + i);
        uint64_t at_ns = receive_frame(queue, frame, now_ns);
        last_ns = at_ns == NEVER ? last_ns : at_ns;
        *xsk_ring_prod__fill_addr(&queue->fill, fill_at + i) =
            frame->addr - frame->addr % FRAME_BYTES;
    }
    xsk_ring_cons__release(&queue->rx, count);
    xsk_ring_prod__submit(&queue->fill, count);
    if (xsk_ring_prod__needs_wakeup(&queue->fill))
        recv(queue->watch.fd, NULL, 0, MSG_DONTWAIT);
    if (xsk_cons_nb_avail(&queue->rx, 1) && last_ns <= now_ns - UDP_MIN_BACKLOG_NS)
        queue->backlog_since_ns = last_ns;
    queue->port->events->receive(queue->port, NULL);
    return true;
}
