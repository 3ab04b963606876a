/* Records which packets have arrived and when, and writes the ACKs. */
#include "spray/engine.h"

#define ACK_WORDS (MAX_SENT_PACKETS / 64 + 1)
#define MAX_PACKET_NUMBER (UINT64_MAX / 2)

_Static_assert(ACK_WORDS <= ARRIVAL_WORDS, "an ACK speaks only of what is remembered");
_Static_assert(ACK_HEADER_BYTES + 8 * (ACK_WORDS + MAX_RTT_SAMPLES) <=
                   sizeof(((struct spray_burst *)0)->headers),
               "an ACK is written where a burst's headers go");

static uint64_t *word_of(struct receiver *receiver, uint64_t number)
{
    return &receiver->arrived[number / 64 % ARRIVAL_WORDS];
}

/* A number below the bitmap counts as arrived, since the sender has resolved it. */
static bool has_arrived(struct receiver *receiver, uint64_t number)
{
    return number + MAX_SENT_PACKETS <= receiver->newest ||
           (number <= receiver->newest && (*word_of(receiver, number) >> number % 64 & 1));
}

static void mark(struct receiver *receiver, uint64_t number)
{
    uint64_t old_word = receiver->newest / 64;
    for (uint64_t word = old_word + 1; word <= min_u64(number / 64, old_word + ARRIVAL_WORDS);
         word++)
        receiver->arrived[word % ARRIVAL_WORDS] = 0;
    receiver->newest = max_u64(receiver->newest, number);
    *word_of(receiver, number) |= UINT64_C(1) << number % 64;
}

static void record(struct spray_conn *conn, unsigned path, uint64_t number, unsigned flags,
                   uint64_t arrived_ns)
{
    struct receiver *receiver = &conn->receiver;
    mark(receiver, number);
    if (flags & PACKET_TIMED) {
        receiver->sample_count -= receiver->sample_count == MAX_RTT_SAMPLES;
        receiver->samples[receiver->sample_count++] = (struct timed_arrival){number, arrived_ns};
    }
    receiver->path = path;
    if (flags & PACKET_ACK_ELICITING)
        receiver->newest_ack_eliciting = max_u64(receiver->newest_ack_eliciting, number);
    /* A packet that an ACK-eliciting one has overtaken would otherwise go unacknowledged. */
    receiver->ack_pending |=
        number <= receiver->newest_ack_eliciting || receiver->sample_count == MAX_RTT_SAMPLES;
}

enum kvf_drop_reason receiver_on_packet(struct spray_conn *conn, struct prefix prefix,
                                        const uint8_t *packet, size_t length, uint64_t arrived_ns)
{
    if (length < DATA_HEADER_BYTES)
        return KVF_DROP_DAMAGED;
    const struct data_header header = data_header_load(packet);
    if (!header.number || header.number > MAX_PACKET_NUMBER || header.demand > MAX_PACKET_NUMBER)
        return KVF_DROP_DAMAGED;
    if (has_arrived(&conn->receiver, header.number))
        return KVF_DROP_DUPLICATE;

    enum kvf_drop_reason dropped = KVF_DROP_NONE;
    if (prefix.kind == PACKET_DATA) {
        dropped = reassembly_add(conn, &header, prefix.flags & PACKET_ORDERED,
                                 packet + DATA_HEADER_BYTES, length - DATA_HEADER_BYTES);
        if (dropped && dropped != KVF_DROP_DUPLICATE)
            return dropped;
        meter_count(conn, (uint32_t)(length - DATA_HEADER_BYTES), arrived_ns);
    }
    record(conn, prefix.path, header.number, prefix.flags, arrived_ns);
    credit_on_demand(conn, &header);
    return dropped;
}

void spray_receive_write(struct spray_conn *conn, unsigned path, uint32_t number, uint32_t length,
                         uint64_t arrived_ns)
{
    struct receiver *receiver = &conn->receiver;
    uint64_t whole = receiver->newest + (uint64_t)(int32_t)(number - (uint32_t)receiver->newest);
    if (!whole || whole > MAX_PACKET_NUMBER || has_arrived(receiver, whole))
        return;
    meter_count(conn, length, arrived_ns);
    record(conn, path, whole, PACKET_ACK_ELICITING | PACKET_TIMED, arrived_ns);
}

/* An ACK returns on the path of the last packet. If that direction is dead, the sender gets no RTT
 * sample, and so does not use the path again. */
void receiver_write_ack(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    struct receiver *receiver = &conn->receiver;
    const struct meter *meter = &conn->host->meter;
    uint64_t last_word = receiver->newest / 64;
    uint64_t word = last_word - min_u64(last_word, ACK_WORDS - 1);
    while (word < last_word && *word_of(receiver, word * 64) == UINT64_MAX)
        word++;
    unsigned senders = meter_senders(meter);
    struct ack_header header = {
        .first = word * 64,
        .granted = receiver->granted,
        .bytes_per_ms = (uint32_t)min_double(meter->rx.peak_rate * (double)MS, UINT32_MAX),
        .rwnd = conn->config.receive_buffer /
                (uint32_t)max_u64(senders, conn->host->active_sender_count),
        .senders = (uint16_t)min_u64(senders, UINT16_MAX),
        .words = (uint8_t)(last_word - word + 1),
        .samples = (uint8_t)receiver->sample_count};

    bool is_open = conn->paths[receiver->path].state != PATH_CLOSED;
    burst->path = is_open ? receiver->path : spray_path_rotate(conn);
    prefix_store(burst->headers,
                 (struct prefix){conn->config.peer_id, PACKET_ACK, 0, (uint8_t)burst->path});
    ack_header_store(burst->headers, &header);
    uint8_t *at = burst->headers + ACK_HEADER_BYTES;
    for (; word <= last_word; word++, at += 8)
        store_u64(at, *word_of(receiver, word * 64));
    for (size_t i = 0; i < receiver->sample_count; i++, at += 8) {
        const struct timed_arrival *sample = &receiver->samples[i];
        store_u32(at, (uint32_t)(sample->number - header.first));
        store_u32(at + 4, (uint32_t)min_u64(now_ns - min_u64(now_ns, sample->at_ns), UINT32_MAX));
    }
    burst->packets[burst->count++] = (struct spray_packet){
        .header = burst->headers, .header_length = (uint32_t)(at - burst->headers)};
    receiver->sample_count = 0;
    receiver->ack_pending = false;
}
