/* Finds the largest packet that passes, with padded pings (RFC 8899). It needs no ICMP. */
#include "spray/engine.h"

#define TRIES 3
#define CLOSE_ENOUGH 16
#define BLACK_HOLE_LOSSES 64
#define RETRY_NS (60000 * MS)

static void use_size(struct spray_connection *connection, uint32_t size)
{
    struct sender *sender = &connection->sender;
    connection->sizing.size = size;
    connection->sizing.full_losses = 0;
    connection->delays.bases[1] = (struct rolling_minimum){0};
    delay_refresh_signals(connection, (uint64_t)sender->signals.now);
}

void sizing_restart(struct spray_connection *connection, uint32_t known_size)
{
    uint32_t largest = connection->config.largest_packet;
    connection->sizing = (struct sizing){.size = connection->sizing.size,
                                         .is_wanted = connection->sizing.is_wanted,
                                         .too_large = largest + 1,
                                         .trying = largest > known_size ? largest : 0};
    if (known_size != connection->sizing.size)
        use_size(connection, known_size);
}

/* Once, and beside the search, which goes on when there is room. */
static uint32_t try_what_fits(struct sizing *sizing, uint32_t size)
{
    if (sizing->stopgap || size < 2 * sizing->size)
        return 0;
    sizing->stopgap = size;
    return size;
}

uint32_t sizing_next_probe(struct spray_connection *connection, uint64_t now_ns)
{
    struct sizing *sizing = &connection->sizing;
    if (!sizing->trying && sizing->retry_ns && now_ns > sizing->retry_ns)
        sizing_restart(connection, sizing->size);
    if (!sizing->trying || sizing->probe_is_out || !sizing->is_wanted)
        return 0;
    /* A probe is outside the window, and those of many senders would overflow the receiver. */
    if (sizing->trying > connection->sender.room)
        return try_what_fits(sizing, connection->sender.room / 2);
    sizing->probe_is_out = true;
    sizing->retry_ns = now_ns + RETRY_NS;
    return sizing->trying;
}

void sizing_probe_ended(struct spray_connection *connection, uint32_t size, bool arrived)
{
    struct sizing *sizing = &connection->sizing;
    if (arrived && size == sizing->stopgap && size > sizing->size && size < sizing->trying)
        use_size(connection, size);
    if (size != sizing->trying)
        return;
    sizing->probe_is_out = false;
    if (!arrived && ++sizing->misses < TRIES)
        return;
    if (arrived)
        use_size(connection, size);
    else
        sizing->too_large = size;
    sizing->misses = 0;
    uint32_t span = sizing->too_large - sizing->size;
    sizing->trying = span > CLOSE_ENOUGH ? sizing->size + span / 2 : 0;
}

/* Losses are found only when something else arrives, so a dead peer does not look like this. */
void sizing_data_ended(struct spray_connection *connection, uint32_t length, bool arrived)
{
    struct sizing *sizing = &connection->sizing;
    if (length + DATA_HEADER_BYTES <= connection->config.safe_packet ||
        sizing->size == connection->config.safe_packet)
        return;
    if (!arrived)
        sizing->longest_lost =
            sizing->full_losses++ ? (uint32_t)max_u64(sizing->longest_lost, length) : length;
    else if (length >= sizing->longest_lost)
        sizing->full_losses = 0;
    if (sizing->full_losses == BLACK_HOLE_LOSSES)
        sizing_restart(connection, connection->config.safe_packet);
}

void spray_set_largest_packet(struct spray_connection *connection, uint32_t bytes)
{
    connection->config.largest_packet = (uint32_t)max_u64(bytes, connection->config.safe_packet);
    sizing_restart(connection,
                   (uint32_t)min_u64(connection->sizing.size, connection->config.largest_packet));
}
