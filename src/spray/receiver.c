/* Records which packets have arrived and when, and writes the acknowledgements. */
#include "spray/engine.h"

#define ACK_WORDS (FLIGHTS / 64 + 1)
#define HIGHEST_NUMBER (UINT64_MAX / 2)

_Static_assert(ACK_WORDS <= ARRIVAL_WORDS, "an ACK speaks only of what is remembered");
_Static_assert(ACK_HEADER_BYTES + 8 * (ACK_WORDS + MOST_SAMPLES) <=
                   sizeof(((struct spray_burst *)0)->headers),
               "an ACK is written where a burst's headers go");

static uint64_t *word_of(struct receiver *receiver, uint64_t number)
{
    return &receiver->arrived[number / 64 % ARRIVAL_WORDS];
}

/* The sender has long since settled one that is too old to remember. */
static bool has_arrived(struct receiver *receiver, uint64_t number)
{
    return number + FLIGHTS <= receiver->newest ||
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

static void record(struct spray_connection *connection, unsigned path, uint64_t number,
                   unsigned flags, uint64_t arrived_ns)
{
    struct receiver *receiver = &connection->receiver;
    mark(receiver, number);
    if (flags & PACKET_TIMED) {
        receiver->sample_count -= receiver->sample_count == MOST_SAMPLES;
        receiver->samples[receiver->sample_count++] = (struct timed_arrival){number, arrived_ns};
    }
    receiver->path = path;
    if (flags & PACKET_WANTS_ACK)
        receiver->newest_asking = max_u64(receiver->newest_asking, number);
    /* One that was overtaken by the packet that asked for it would otherwise go unanswered. */
    receiver->owes_ack |=
        number <= receiver->newest_asking || receiver->sample_count == MOST_SAMPLES;
}

static void measure(struct spray_connection *connection, uint32_t bytes, uint64_t arrived_ns)
{
    connection->receiver.packet = (uint32_t)max_u64(connection->receiver.packet, bytes);
    meter_count(connection, bytes, arrived_ns);
}

enum drop_reason receiver_take(struct spray_connection *connection, struct prefix prefix,
                               const uint8_t *packet, size_t length, uint64_t arrived_ns)
{
    if (length < DATA_HEADER_BYTES)
        return DROP_DAMAGED;
    const struct data_header header = data_header_load(packet);
    if (!header.number || header.number > HIGHEST_NUMBER || header.wanted > HIGHEST_NUMBER)
        return DROP_DAMAGED;
    if (has_arrived(&connection->receiver, header.number))
        return DROP_DUPLICATE;

    enum drop_reason dropped = DROP_NONE;
    if (prefix.kind == PACKET_DATA) {
        dropped = assembly_add(connection, &header, prefix.flags & PACKET_ORDERED,
                               packet + DATA_HEADER_BYTES, length - DATA_HEADER_BYTES);
        if (dropped && dropped != DROP_DUPLICATE)
            return dropped;
        measure(connection, (uint32_t)(length - DATA_HEADER_BYTES), arrived_ns);
    }
    record(connection, prefix.path, header.number, prefix.flags, arrived_ns);
    credit_note_demand(connection, &header);
    return dropped;
}

void spray_receive_placed(struct spray_connection *connection, unsigned path, uint32_t number,
                          uint32_t length, uint64_t arrived_ns)
{
    struct receiver *receiver = &connection->receiver;
    uint64_t whole = receiver->newest + (uint64_t)(int32_t)(number - (uint32_t)receiver->newest);
    if (!whole || whole > HIGHEST_NUMBER || has_arrived(receiver, whole))
        return;
    measure(connection, length, arrived_ns);
    record(connection, path, whole, PACKET_WANTS_ACK | PACKET_TIMED, arrived_ns);
}

/* It goes back on the path that the last packet came by. If that direction is dead, the sender gets
 * no sample, and so does not use the path again. */
void receiver_write_ack(struct spray_connection *connection, uint64_t now_ns,
                        struct spray_burst *burst)
{
    struct receiver *receiver = &connection->receiver;
    const struct meter *meter = &connection->host->meter;
    uint64_t last_word = receiver->newest / 64;
    uint64_t word = last_word - min_u64(last_word, ACK_WORDS - 1);
    while (word < last_word && *word_of(receiver, word * 64) == UINT64_MAX)
        word++;
    unsigned senders = meter_senders(meter);
    struct ack_header header = {
        .first = word * 64,
        .granted = receiver->granted,
        .bytes_per_ms = (uint32_t)lesser(meter->intake.peak_rate * (double)MS, UINT32_MAX),
        .room =
            connection->config.room / (uint32_t)max_u64(senders, connection->host->sharer_count),
        .senders = (uint16_t)min_u64(senders, UINT16_MAX),
        .words = (uint8_t)(last_word - word + 1),
        .samples = (uint8_t)receiver->sample_count};

    bool is_open = connection->steering.paths[receiver->path].state != PATH_CLOSED;
    burst->path = is_open ? receiver->path : path_rotate(connection);
    prefix_store(burst->headers,
                 (struct prefix){connection->config.peer_id, PACKET_ACK, 0, (uint8_t)burst->path});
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
    receiver->owes_ack = false;
}
