/* Decides what to send next, and when: data within cwnd and the pacing rate, and PINGs. */
#include "spray/engine.h"

#define ACKS_PER_WINDOW 4
#define NUMBERS_FOR_PINGS 256 /* packet numbers that data leaves free, for loss detection */
#define IDLE_LOSS_DELAYS 2    /* after so long idle, the queues have drained and cwnd restarts */
#define MIN_PTO_NS 100000
#define MAX_PTO_NS (200 * MS)
#define PROBES_BEFORE_FENCE 32
#define MAX_PACING_GAP_NS (50 * MS)
#define MAX_DEMAND_BYTES (64 * MIB)

static uint64_t oldest_number(const struct sender *sender, const struct list *packets)
{
    return list_is_empty(packets) ? sender->next_number
                                  : CONTAINER_OF(packets->next, struct sent_packet, node)->number;
}

/* Returns how many more packets may be sent before the oldest unresolved one must be resolved. */
static uint64_t free_numbers(const struct sender *sender)
{
    uint64_t oldest =
        min_u64(oldest_number(sender, &sender->in_flight), oldest_number(sender, &sender->lost));
    return oldest + MAX_SENT_PACKETS - sender->next_number;
}

static bool uses_credit(const struct spray_conn *conn)
{
    return conn->config.controller->credit_rate != NULL;
}

/* A sender may exceed its credit by the initial cwnd, so that it starts at once. */
static bool has_credit(const struct spray_conn *conn)
{
    const struct sender *sender = &conn->sender;
    return !uses_credit(conn) ||
           (double)sender->spent < (double)sender->granted + initial_cwnd(&sender->signals);
}

static bool cwnd_allows(const struct sender *sender, double bytes)
{
    return !sender->bytes_in_flight ||
           (double)sender->bytes_in_flight + bytes <= min_double(sender->limits.cwnd, sender->rwnd);
}

/* A stalled host can look like a queue, and only the next RTT sample corrects the pacing rate that
 * results. So the gap is capped, at no less than one RTT for each of the receiver's senders. */
static uint64_t next_send_ns(const struct sender *sender)
{
    const struct spray_signals *signals = &sender->signals;
    if (sender->limits.pacing_rate <= 0)
        return 0;
    double max_gap = max_double(MAX_PACING_GAP_NS,
                                signals->senders * (signals->min_rtt + signals->target_delay));
    return sender->paced_ns +
           (uint64_t)min_double((double)sender->paced_bytes / sender->limits.pacing_rate, max_gap);
}

/* Whether a data packet could be sent, pacing aside. */
static bool may_send(const struct spray_conn *conn)
{
    const struct sender *sender = &conn->sender;
    uint64_t reserve = list_is_empty(&sender->lost) ? NUMBERS_FOR_PINGS : 0;
    return sender->backlog && has_credit(conn) && free_numbers(sender) > reserve &&
           cwnd_allows(sender, min_double(sender->signals.mss / 2, (double)sender->backlog));
}

static struct sent_packet *record_sent(struct sender *sender, const struct sent_packet *piece,
                                       unsigned path, uint64_t now_ns)
{
    struct sent_packet *sent = sent_packet_at(sender, sender->next_number);
    *sent = (struct sent_packet){.request = piece->request,
                                 .number = sender->next_number++,
                                 .sent_ns = now_ns,
                                 .offset = piece->offset,
                                 .length = piece->length,
                                 .block = piece->block,
                                 .path = (uint8_t)path,
                                 .state = SENT_IN_FLIGHT,
                                 .has_data = piece->request != NULL};
    list_append(&sender->in_flight, &sent->node);
    return sent;
}

static struct spray_packet *add_packet(struct spray_conn *conn, struct spray_burst *burst,
                                       const struct sent_packet *sent, struct prefix prefix,
                                       struct data_header header)
{
    struct sender *sender = &conn->sender;
    uint8_t *encoded = burst->headers + burst->count * DATA_HEADER_BYTES;
    prefix.id = conn->config.peer_id;
    prefix.path = sent->path;
    prefix.flags |= burst->count ? 0 : PACKET_TIMED;
    header.number = sent->number;
    header.demand = sender->announced = sender->spent + min_u64(sender->backlog, MAX_DEMAND_BYTES);
    header.queue_ratio = (uint32_t)min_double(
        QUEUE_UNITS * sender->signals.queue_delay / sender->signals.target_delay, UINT32_MAX);
    sender->last_header_ns = sent->sent_ns;
    prefix_store(encoded, prefix);
    data_header_store(encoded, &header);
    burst->packets[burst->count] = (struct spray_packet){
        .number = sent->number, .header = encoded, .header_length = DATA_HEADER_BYTES};
    return &burst->packets[burst->count++];
}

static void add_ping(struct spray_conn *conn, struct spray_burst *burst, uint32_t padded_size,
                     uint64_t now_ns)
{
    static const uint8_t padding[MAX_PACKET_BYTES];
    const struct sent_packet *sent = record_sent(
        &conn->sender, &(struct sent_packet){.length = padded_size}, burst->path, now_ns);
    struct spray_packet *packet = add_packet(
        conn, burst, sent, (struct prefix){.kind = PACKET_PING, .flags = PACKET_ACK_ELICITING},
        (struct data_header){0});
    packet->payload = padding;
    packet->length = padded_size ? padded_size - DATA_HEADER_BYTES : 0;
}

static uint32_t max_piece_bytes(const struct spray_conn *conn,
                                const struct spray_send_request *request)
{
    return request->is_write ? conn->config.write_chunk : payload_of(conn->pmtud.pmtu);
}

/* Takes the next piece to retransmit. The path MTU may have shrunk since it was first sent. */
static struct sent_packet cut_lost(struct spray_conn *conn)
{
    struct sent_packet *lost = CONTAINER_OF(conn->sender.lost.next, struct sent_packet, node);
    struct sent_packet piece = *lost;
    piece.length = (uint32_t)min_u64(lost->length, max_piece_bytes(conn, lost->request));
    lost->offset += piece.length;
    lost->length -= piece.length;
    if (!lost->length) {
        lost->length = piece.length;
        lost->state = SENT_RESOLVED;
        list_remove(&lost->node);
    }
    return piece;
}

static struct sent_packet cut_new(struct spray_conn *conn, struct spray_send_request *request)
{
    size_t left = request->lengths[request->next_block] - request->next_offset;
    struct sent_packet piece = {.request = request,
                                .block = (uint16_t)request->next_block,
                                .offset = request->next_offset,
                                .length = (uint32_t)min_u64(left, max_piece_bytes(conn, request))};
    request->next_offset = piece.length == left ? 0 : piece.offset + piece.length;
    request->next_block += piece.length == left;
    if (request->next_block == request->block_count)
        list_remove(&request->node);
    conn->sender.write_went_last = request->is_write;
    if (!request->is_write)
        conn->sender.unsent_frame_bytes -= piece.length;
    return piece;
}

static void account(struct spray_conn *conn, const struct sent_packet *sent, bool is_retransmit)
{
    struct sender *sender = &conn->sender;
    struct path *path = &conn->paths[sent->path];
    path->changed = true;
    path->traffic.figures[KVF_PATH_SENT_BYTES] += sent->length;
    path->traffic.figures[KVF_PATH_RETRANSMITTED_BYTES] += is_retransmit ? sent->length : 0;
    path->traffic.figures[KVF_PATH_RDMA_WRITE_BYTES] += sent->request->is_write ? sent->length : 0;
    sender->data_packets++;
    sender->retransmits += is_retransmit;
    sender->backlog -= sent->length;
    sender->bytes_in_flight += sent->length;
    sender->bytes_since_ack_request += sent->length;
    sender->spent += sent->length;
    /* A late sender may catch up, but only by the target delay. */
    uint64_t slack = min_u64(sent->sent_ns, (uint64_t)sender->signals.target_delay);
    sender->paced_ns = sender->limits.pacing_rate > 0
                           ? max_u64(next_send_ns(sender), sent->sent_ns - slack)
                           : sent->sent_ns;
    sender->paced_bytes = sent->length;
}

static bool elicits_ack(struct spray_conn *conn)
{
    struct sender *sender = &conn->sender;
    double cwnd = min_double(sender->limits.cwnd, sender->rwnd);
    if (sender->backlog && has_credit(conn) &&
        (double)sender->bytes_since_ack_request + sender->signals.mss / 2 < cwnd / ACKS_PER_WINDOW)
        return false;
    sender->bytes_since_ack_request = 0;
    return true;
}

/* Adds a data packet to the burst. Returns whether it is full-sized, so that another may follow. */
static bool add_data(struct spray_conn *conn, struct spray_burst *burst, uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    bool is_retransmit = !list_is_empty(&sender->lost);
    struct sent_packet piece = is_retransmit ? cut_lost(conn) : cut_new(conn, request_next(sender));
    const struct sent_packet *sent = record_sent(sender, &piece, burst->path, now_ns);
    account(conn, sent, is_retransmit);
    if (piece.request->is_write) {
        burst->packets[burst->count++] = (struct spray_packet){.number = sent->number,
                                                               .length = piece.length,
                                                               .write = piece.request,
                                                               .block = piece.block,
                                                               .offset = piece.offset};
        return false;
    }
    const struct message *message = CONTAINER_OF(piece.request, struct message, request);
    struct prefix prefix = {.kind = PACKET_DATA,
                            .flags = (uint8_t)((message->ordered ? PACKET_ORDERED : 0) |
                                               (elicits_ack(conn) ? PACKET_ACK_ELICITING : 0))};
    struct spray_packet *packet =
        add_packet(conn, burst, sent, prefix,
                   (struct data_header){.message = message->id,
                                        .order = message->order,
                                        .offset = piece.offset,
                                        .message_length = (uint32_t)message->length,
                                        .tag = message->tag});
    packet->payload = message->data + piece.offset;
    packet->length = piece.length;
    return piece.length == payload_of(conn->pmtud.pmtu);
}

static void restart_after_idle(struct spray_conn *conn, uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    if (!sender->is_idle)
        return;
    sender->is_idle = false;
    if (sender->last_active_ns &&
        now_ns - sender->last_active_ns < IDLE_LOSS_DELAYS * rtt_loss_delay(conn))
        return;
    conn->rtt.count = 0;
    rtt_update_signals(conn, now_ns);
    conn->config.controller->restart(sender->controller_state, &sender->signals, &sender->limits);
    sender->paced_ns = now_ns;
    sender->paced_bytes = 0;
}

/* Those of the packet that add_data() would add. */
static const uint64_t *preferred_paths(const struct sender *sender)
{
    const struct spray_send_request *request =
        list_is_empty(&sender->lost)
            ? request_next(sender)
            : CONTAINER_OF(sender->lost.next, struct sent_packet, node)->request;
    return request->preferred_paths;
}

static bool send_data(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    struct sender *sender = &conn->sender;
    if (!sender->backlog)
        return false;
    restart_after_idle(conn, now_ns);
    if (!may_send(conn) || now_ns < next_send_ns(sender)) {
        if (has_credit(conn) && sender->limits.cwnd < sender->rwnd)
            sender->cwnd_limited_until = sender->next_number;
        return false;
    }
    burst->path = path_choose(conn, preferred_paths(sender));
    uint32_t max_packets =
        (uint32_t)min_u64(sender_burst_bytes(conn) / payload_of(conn->pmtud.pmtu),
                          SPRAY_BURST_BYTES / conn->pmtud.pmtu);
    while (add_data(conn, burst, now_ns) &&
           burst->count < min_u64(max_packets, SPRAY_BURST_PACKETS) && may_send(conn) &&
           path_is_among(preferred_paths(sender), burst->path)) {
    }
    return true;
}

/* Arms the probe timeout (PTO), whose PING elicits an ACK that shows tail losses. A peer that is
 * slow to read gets longer, since the PINGs of many senders would make it slower still. */
static void set_pto(struct spray_conn *conn, uint64_t now_ns)
{
    struct sender *sender = &conn->sender;
    uint64_t wait = max_u64(rtt_loss_delay(conn), MIN_PTO_NS);
    wait = max_u64(wait, min_u64(2 * sender->host_delay_ns, MAX_PTO_NS));
    /* Back off every second probe only, since a probe may have taken a dead path. */
    sender->pto_ns = now_ns + max_u64(wait, backoff_ns(wait, MAX_PTO_NS, sender->pto_count / 2));
}

static bool send_probe(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    struct sender *sender = &conn->sender;
    if (now_ns < sender->pto_ns)
        return false;
    burst->path = path_for_probe(conn, sender->pto_count++);
    sender->last_probe = sender->next_number;
    /* Only an ACK shows which paths to fence, and none comes if every QP has stopped receiving, as
     * Soft-RoCE's UC does after a loss inside a write. One new QP is enough to bring ACKs back. */
    if (conn->config.events.fence && sender->pto_count % PROBES_BEFORE_FENCE == 0)
        conn->config.events.fence(conn->config.owner, burst->path);
    if (!free_numbers(sender)) {
        struct sent_packet *oldest = sent_packet_at(sender, sender->next_number);
        if (oldest->state == SENT_IN_FLIGHT)
            recovery_declare_lost(conn, oldest, now_ns);
    }
    if (free_numbers(sender)) {
        add_ping(conn, burst, 0, now_ns);
        return true;
    }
    /* No number is free for a PING. Retransmit the oldest packet unsplit, which frees one. */
    struct pmtud pmtud = conn->pmtud;
    conn->pmtud.pmtu = MAX_PACKET_BYTES;
    sender->bytes_since_ack_request = UINT32_MAX;
    add_data(conn, burst, now_ns);
    conn->pmtud = pmtud;
    return true;
}

/* Demand travels in DATA headers. RDMA writes have none, and a sender without credit sends no DATA,
 * so both report their demand by PING. */
static bool must_report_demand(const struct spray_conn *conn, uint64_t now_ns)
{
    const struct sender *sender = &conn->sender;
    if (!uses_credit(conn) || !sender->backlog)
        return false;
    return (!has_credit(conn) && sender->announced <= sender->spent) ||
           (sender->last_sent_ns > sender->last_header_ns &&
            (double)(now_ns - sender->last_header_ns) > sender->signals.target_delay);
}

static bool send_ping(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    if (free_numbers(&conn->sender) < NUMBERS_FOR_PINGS / 2)
        return false;
    uint32_t padded_size = 0;
    if (!path_take_due(conn, now_ns, &burst->path)) {
        padded_size = pmtud_next_probe(conn, now_ns);
        if (!padded_size && !must_report_demand(conn, now_ns))
            return false;
        burst->path = path_choose(conn, NULL);
    }
    add_ping(conn, burst, padded_size, now_ns);
    return true;
}

bool sender_next_burst(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    struct sender *sender = &conn->sender;
    if (!sender->open_requests)
        return false;
    if (send_data(conn, now_ns, burst))
        sender->last_sent_ns = now_ns;
    else if (!sender->pto_ns || !send_probe(conn, now_ns, burst)) {
        if (!sender->pto_ns)
            set_pto(conn, now_ns);
        return send_ping(conn, now_ns, burst);
    }
    set_pto(conn, now_ns);
    return true;
}

uint64_t spray_deadline(const struct spray_conn *conn)
{
    const struct sender *sender = &conn->sender;
    if (conn->receiver.ack_pending)
        return 0;
    if (!sender->open_requests)
        return SPRAY_NEVER;
    return may_send(conn) ? min_u64(next_send_ns(sender), sender->pto_ns) : sender->pto_ns;
}
