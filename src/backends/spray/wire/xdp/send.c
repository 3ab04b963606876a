/* Puts Ethernet, IP and UDP headers before a burst's packets, and hands them to the TX ring. */
#include "backends/spray/wire/xdp/xdp.h"

#define HOP_LIMIT 64
#define STUCK_NS (2 * MILLISECOND)

/* The Internet checksum (RFC 1071), before folding. Only a last part may have an odd length. */
static uint64_t sum_of(const void *data, size_t length)
{
    const uint8_t *bytes = data;
    uint64_t sum = 0;
    uint32_t word;
    for (size_t i = 0; i < length / sizeof word; i++) {
        memcpy(&word, bytes + i * sizeof word, sizeof word);
        sum += word;
    }
    size_t rest = length % sizeof word;
    word = 0;
    if (rest)
        memcpy(&word, bytes + length - rest, rest);
    return sum + word;
}

static uint16_t checksum_from(uint64_t sum)
{
    while (sum >> 16)
        sum = (sum & 0xFFFF) + (sum >> 16);
    return sum == 0xFFFF ? 0xFFFF : (uint16_t)~sum; /* to UDP, 0 would mean none */
}

/* Returns the header's length. */
static size_t write_ip(uint8_t *to, const struct rail *rail, const struct udphdr *udp,
                       uint8_t traffic_class)
{
    const union ip_address *local = &rail->local->address;
    if (local->any.sa_family == AF_INET6) {
        /* Some switches choose the path by the flow label. */
        uint32_t label = mix_u64(udp->source) & 0xFFFFF;
        struct ip6_hdr ip = {.ip6_src = local->v6.sin6_addr, .ip6_dst = rail->remote.v6.sin6_addr};
        ip.ip6_flow = htonl(6U << 28 | (uint32_t)traffic_class << 20 | label);
        ip.ip6_plen = udp->len;
        ip.ip6_nxt = IPPROTO_UDP;
        ip.ip6_hlim = HOP_LIMIT;
        memcpy(to, &ip, sizeof ip);
        return sizeof ip;
    }
    struct iphdr ip = {.version = IPVERSION,
                       .ihl = sizeof ip / 4,
                       .tos = traffic_class,
                       .tot_len = htons((uint16_t)(sizeof ip + ntohs(udp->len))),
                       .frag_off = htons(IP_DF),
                       .ttl = HOP_LIMIT,
                       .protocol = IPPROTO_UDP,
                       .saddr = local->v4.sin_addr.s_addr,
                       .daddr = rail->remote.v4.sin_addr.s_addr};
    ip.check = checksum_from(sum_of(&ip, sizeof ip));
    memcpy(to, &ip, sizeof ip);
    return sizeof ip;
}

static struct udphdr udp_header(const struct rail *rail, uint16_t source_port,
                                const struct spray_packet *packet)
{
    struct udphdr udp = {
        .source = source_port,
        .dest = htons(address_port(&rail->remote)),
        .len = htons((uint16_t)(sizeof udp + packet->header_length + packet->length))};
    const struct kvf_bytes local = address_bytes(&rail->local->address);
    uint64_t pseudo_header = sum_of(local.data, local.length) + htons(IPPROTO_UDP) + udp.len +
                             sum_of(address_bytes(&rail->remote).data, local.length);
    udp.check = checksum_from(pseudo_header + sum_of(&udp, sizeof udp) +
                              sum_of(packet->header, packet->header_length) +
                              sum_of(packet->payload, packet->length));
    return udp;
}

static void reclaim_frames(struct xdp_queue *queue)
{
    uint32_t at = 0;
    uint32_t count = xsk_ring_cons__peek(&queue->completion, TX_FRAMES, &at);
    for (uint32_t i = 0; i < count; i++)
        queue->spare[queue->spare_count++] = *xsk_ring_cons__comp_addr(&queue->completion, at + i);
    xsk_ring_cons__release(&queue->completion, count);
}

/* Copies the parts into as many frames as they need. Drops the packet if there are too few. */
static void add_packet(struct xdp_queue *queue, struct kvf_bytes *parts, size_t part_count)
{
    size_t left = 0;
    for (size_t i = 0; i < part_count; i++)
        left += parts[i].length;
    uint32_t at = 0;
    uint32_t count = (uint32_t)((left + FRAME_ROOM - 1) / FRAME_ROOM);
    if (count > queue->spare_count || !xsk_ring_prod__reserve(&queue->tx, count, &at))
        return;
    while (left) {
        uint64_t frame = queue->spare[--queue->spare_count];
        size_t length = min_u64(left, FRAME_ROOM);
        for (size_t i = 0, filled = 0; i < part_count; i++) {
            size_t piece = min_u64(parts[i].length, length - filled);
            if (!piece)
                continue;
            memcpy(queue->frames + frame + filled, parts[i].data, piece);
            parts[i] = (struct kvf_bytes){(char *)parts[i].data + piece, parts[i].length - piece};
            filled += piece;
        }
        left -= length;
        *xsk_ring_prod__tx_desc(&queue->tx, at++) =
            (struct xdp_desc){frame, (uint32_t)length, left ? XDP_PKT_CONTD : 0};
    }
    xsk_ring_prod__submit(&queue->tx, count);
    queue->stuck_at_ns = kvf_port_now_ns(queue->port->host) + STUCK_NS;
}

static uint32_t unsent(struct xdp_queue *queue)
{
    return TX_FRAMES - xsk_prod_nb_free(&queue->tx, TX_FRAMES);
}

bool xdp_transmit(struct xdp_queue *queue)
{
    uint32_t left = unsent(queue);
    while (left && xsk_ring_prod__needs_wakeup(&queue->tx)) {
        send(queue->watch.fd, NULL, 0, MSG_DONTWAIT);
        if (queue->is_zero_copy)
            break; /* the driver goes on by itself */
        if (unsent(queue) == left)
            return true;
        left = unsent(queue);
    }
    return false;
}

bool xdp_has_room(struct xdp_queue *queue)
{
    if (queue->spare_count < SPRAY_BURST_PACKETS)
        reclaim_frames(queue);
    return queue->spare_count >= SPRAY_BURST_PACKETS;
}

void xdp_send_burst(struct spray_channel *channel, const struct spray_burst *burst)
{
    struct spray_port *port = channel->port;
    const struct xdp_port *xdp = port->wire_state;
    const uint64_t now_ns = kvf_port_now_ns(port->host);
    const unsigned index = udp_rail_of(channel, burst);
    const struct rail *rail = &channel->rails[index];
    struct next_hop *hop = (struct next_hop *)channel->wire_state + index;
    if (now_ns >= hop->expires_ns)
        xdp_find_next_hop(port, rail, hop);
    if (!hop->is_resolved) {
        udp_send_burst(channel, burst); /* which also has the kernel resolve it */
        return;
    }
    const uint16_t source_port = xdp->source_ports[burst->path % port->udp->path_count];
    reclaim_frames(hop->queue);
    for (const struct spray_packet *one = burst->packets; one < burst->packets + burst->count;
         one++) {
        udp_add_checksum(one);
        uint8_t ip[sizeof(struct ip6_hdr)];
        const struct udphdr udp = udp_header(rail, source_port, one);
        struct kvf_bytes parts[] = {
            {&hop->ethernet, sizeof hop->ethernet},
            {ip, write_ip(ip, rail, &udp, port->backend->settings.traffic_class)},
            {&udp, sizeof udp},
            {one->header, one->header_length},
            {one->payload, one->length},
        };
        add_packet(hop->queue, parts, COUNT_OF(parts));
    }
    xdp_transmit(hop->queue);
}
