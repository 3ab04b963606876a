/* ACK processing: RTT samples and loss detection.
 *
 * As in RACK (RFC 8985), only a later packet's arrival proves a loss: at once on the same path, and
 * after a time threshold on another. So a slow receiver causes no retransmission. */
#include "spray/engine.h"

#define LOSS_RATE_PACKETS 128
#define FENCE_LOSS_DELAYS 32
#define MIN_FENCE_TIMEOUT_NS (20 * MS)

struct ack {
    struct ack_header header;
    const uint8_t *words, *samples;
    uint64_t end; /* past the newest number that it acknowledges */
};

static bool parse(const struct sender *sender, const uint8_t *packet, size_t length,
                  struct ack *ack)
{
    if (length < ACK_HEADER_BYTES)
        return false;
    const struct ack_header header = ack_header_load(packet);
    if (length != ACK_HEADER_BYTES + 8 * ((size_t)header.words + header.samples) ||
        header.first > sender->next_number)
        return false;
    *ack = (struct ack){header, packet + ACK_HEADER_BYTES,
                        packet + ACK_HEADER_BYTES + 8 * (size_t)header.words, header.first};
    uint64_t last = header.words ? load_u64(ack->samples - 8) : 0;
    if (last)
        ack->end += 64 * (uint64_t)header.words - (unsigned)__builtin_clzll(last);
    return ack->end <= sender->next_number;
}

static bool is_acked(const struct ack *ack, uint64_t number)
{
    if (number < ack->header.first)
        return true;
    uint64_t bit = number - ack->header.first;
    return number < ack->end && (ack->words[bit / 8] >> bit % 8 & 1);
}

static void update_loss_rate(struct sender *sender, bool lost)
{
    sender->signals.loss += (lost - sender->signals.loss) / LOSS_RATE_PACKETS;
}

/* Marks a packet as acknowledged. Returns its bytes of data. */
static uint32_t resolve(struct spray_conn *conn, struct sent_packet *sent)
{
    struct sender *sender = &conn->sender;
    list_remove(&sent->node);
    path_delivered(conn, sent->path, sent->number, !sent->has_data);
    if (sent->has_data && sent->state == SENT_IN_FLIGHT)
        sender->bytes_in_flight -= sent->length;
    else if (sent->has_data)
        sender->backlog -= sent->length;
    sent->state = SENT_RESOLVED;
    if (!sent->has_data) {
        if (sent->length)
            pmtud_probe_ended(conn, sent->length, true);
        return 0;
    }
    update_loss_rate(sender, false);
    pmtud_data_ended(conn, sent->length, true);
    request_on_ack(conn, sent->request, sent->length);
    return sent->length;
}

/* The NIC may still deliver a write that was declared lost, into memory that has been reused by
 * then. So its request completes only once the path is fenced. */
static void await_fence(struct spray_conn *conn, const struct sent_packet *sent, uint64_t now_ns)
{
    struct path *path = &conn->paths[sent->path];
    if (!sent->request->is_write || sent->number < path->newest_acked)
        return;
    if (!path->unfenced) {
        path->unfenced_since_ns = now_ns;
        conn->steering.unfenced_count++;
    }
    path->unfenced = max_u64(path->unfenced, sent->number);
    sent->request->unfenced_paths[sent->path / 64] |= UINT64_C(1) << sent->path % 64;
}

void recovery_declare_lost(struct spray_conn *conn, struct sent_packet *sent, uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    list_remove(&sent->node);
    sent->declared_lost = true;
    sent->state = sent->has_data ? SENT_LOST : SENT_RESOLVED;
    if (!sent->has_data && sent->length) {
        pmtud_probe_ended(conn, sent->length, false);
        return;
    }
    if (sent->has_data) {
        sender->bytes_in_flight -= sent->length;
        sender->backlog += sent->length;
        struct list *later = &sender->lost;
        while (later->previous != &sender->lost &&
               CONTAINER_OF(later->previous, struct sent_packet, node)->number > sent->number)
            later = later->previous;
        list_append(later, &sent->node);
        await_fence(conn, sent, now_ns);
    }
    path_lost(conn, sent->path, !sent->has_data, now_ns);
}

/* Feeds the ACK's RTT samples to the estimator. Returns the latest send time plus RTT among them,
 * without ACK delay. Loss detection uses it as "now", so a slow receiver causes no
 * retransmission. */
static uint64_t update_rtt(struct spray_conn *conn, const struct ack *ack, uint64_t arrived_ns,
                           uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    uint64_t seen_until_ns = 0;
    uint64_t min_ack_delay = SPRAY_NEVER;
    for (size_t i = 0; i < ack->header.samples; i++) {
        uint64_t number = ack->header.first + (uint64_t)(int32_t)load_u32(ack->samples + 8 * i);
        uint64_t ack_delay = load_u32(ack->samples + 8 * i + 4);
        const struct sent_packet *sent = sent_packet_at(sender, number);
        if (!number || sent->number != number)
            continue;
        uint64_t whole = arrived_ns - min_u64(arrived_ns, sent->sent_ns);
        uint64_t rtt = max_u64(whole - min_u64(whole, ack_delay), 1);
        seen_until_ns = max_u64(seen_until_ns, sent->sent_ns + rtt);
        if (ack_delay >= whole) /* the two clocks disagree */
            continue;
        uint64_t queue = rtt_add_sample(conn, number, rtt, sent->length, now_ns);
        path_sampled(conn, sent->path, rtt, queue, sent->has_data && !sent->declared_lost);
        if (sent->declared_lost)
            path_delivered(conn, sent->path, number, false);
        if (sent->declared_lost && sent->has_data)
            path_was_late(conn, sent->path, now_ns);
        else if (sent->declared_lost && sent->length > conn->pmtud.pmtu &&
                 sent->length <= conn->config.max_pmtu)
            pmtud_restart(conn, sent->length);
        min_ack_delay = min_u64(min_ack_delay, ack_delay);
    }
    /* The least ACK delay is the receiver's reading time, without the wait for further packets. It
     * is capped, since a rare long stall says little about the next. */
    if (min_ack_delay != SPRAY_NEVER) {
        sender->host_delay_ns = min_ack_delay + now_ns - min_u64(now_ns, arrived_ns);
        double capped = min_double((double)sender->host_delay_ns, 4 * sender->signals.target_delay);
        sender->signals.host_delay += (capped - sender->signals.host_delay) / 8;
    }
    return seen_until_ns;
}

static uint64_t resolve_all(struct spray_conn *conn, const struct ack *ack,
                            struct list *sent_packets)
{
    struct sender *sender = &conn->sender;
    uint64_t bytes = 0;
    LIST_FOR_EACH (node, sent_packets) {
        struct sent_packet *sent = CONTAINER_OF(node, struct sent_packet, node);
        if (sent->number >= ack->end)
            break;
        if (!is_acked(ack, sent->number))
            continue;
        sender->signals.cwnd_limited |= sent->number < sender->cwnd_limited_until;
        bytes += resolve(conn, sent);
    }
    return bytes;
}

static void detect_losses(struct spray_conn *conn, const struct ack *ack, uint64_t seen_until_ns,
                          uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    uint64_t limit = rtt_loss_delay(conn);
    LIST_FOR_EACH (node, &sender->in_flight) {
        struct sent_packet *sent = CONTAINER_OF(node, struct sent_packet, node);
        const struct path *path = &conn->paths[sent->path];
        if (sent->number >= ack->end)
            break;
        if (sent->number > path->newest_acked && sent->sent_ns + limit > seen_until_ns)
            continue;
        /* A timeout on a path that is already suspect is no sign of congestion. */
        bool was_good = path->state == PATH_GOOD;
        if (sent->has_data && !sent->request->is_write)
            pmtud_data_ended(conn, sent->length, false);
        recovery_declare_lost(conn, sent, now_ns);
        if (sent->has_data && (was_good || sent->number <= path->newest_acked)) {
            update_loss_rate(sender, true);
            conn->config.controller->on_loss(sender->controller_state, &sender->signals,
                                             &sender->limits);
        }
    }
}

static void fence_silent_paths(struct spray_conn *conn, uint64_t seen_until_ns)
{
    uint64_t timeout = max_u64(FENCE_LOSS_DELAYS * rtt_loss_delay(conn), MIN_FENCE_TIMEOUT_NS);
    for (unsigned i = 0; conn->steering.unfenced_count && i < conn->config.paths; i++) {
        struct path *path = &conn->paths[i];
        if (!path->unfenced || path->fence_requested ||
            path->unfenced_since_ns + timeout > seen_until_ns)
            continue;
        path->fence_requested = true;
        conn->config.events.fence(conn->config.owner, i);
    }
}

enum kvf_drop_reason recovery_on_ack(struct spray_conn *conn, const uint8_t *packet, size_t length,
                                     uint64_t arrived_ns, uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    struct ack ack;
    if (!parse(sender, packet, length, &ack))
        return KVF_DROP_DAMAGED;
    sender->granted = max_u64(sender->granted, ack.header.granted);
    sender->rwnd = ack.header.rwnd;
    sender->reported_rate = (double)ack.header.bytes_per_ms / (double)MS;
    sender->signals.senders = max_double(ack.header.senders, 1);
    sender->signals.cwnd_limited = false;

    uint64_t bytes = resolve_all(conn, &ack, &sender->in_flight);
    bytes += resolve_all(conn, &ack, &sender->lost);
    uint64_t seen_until_ns = update_rtt(conn, &ack, arrived_ns, now_ns);
    rtt_update_signals(conn, now_ns);
    if (bytes)
        conn->config.controller->on_ack(sender->controller_state, &sender->signals, (double)bytes,
                                        &sender->limits);
    detect_losses(conn, &ack, seen_until_ns, now_ns);
    fence_silent_paths(conn, seen_until_ns);
    /* Only an ACK of the newest probe resets the backoff. Otherwise each late ACK would set off
     * several more probes. */
    if (seen_until_ns && conn->rtt.newest_number >= sender->last_probe)
        sender->pto_count = 0;
    if (bytes && !sender->bytes_in_flight && !sender->backlog) {
        sender->is_idle = true;
        sender->last_active_ns = now_ns;
    }
    requests_complete_writes(conn);
    if (!sender->open_requests)
        sender->pto_ns = 0;
    return KVF_DROP_NONE;
}
