/* A connection's life, and the calls that its sending and receiving halves share. */
#include "spray/engine.h"

#include <stdlib.h>

struct spray_connection *spray_open(struct spray_host *host, const struct spray_config *config)
{
    struct spray_connection *connection = calloc(1, sizeof *connection);
    struct path *paths = calloc(config->paths, sizeof *paths);
    if (!connection || !paths) {
        free(connection);
        free(paths);
        return NULL;
    }
    connection->host = host;
    connection->config = *config;
    connection->steering.paths = paths;
    connection->receiver.arrived[0] = 1; /* no packet has the number 0 */
    list_init(&connection->receiver.wanting_node);
    list_init(&connection->receiver.sharer_node);

    struct sender *sender = &connection->sender;
    struct list *lists[] = {&sender->express,  &sender->bulk, &sender->placements,
                            &sender->settling, &sender->out,  &sender->lost};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    sender->next_number = 1;
    sender->room = UINT32_MAX;
    sender->is_resting = true;
    sender->signals.senders = 1;
    sender->signals.packet = payload_of(config->safe_packet);
    sizing_restart(connection, config->safe_packet);
    return connection;
}

void spray_close(struct spray_connection *connection)
{
    if (!connection)
        return;
    list_remove(&connection->receiver.wanting_node);
    sharer_leave(connection);
    parcels_close(connection);
    assemblies_close(connection);
    free(connection->steering.paths);
    free(connection);
}

void *spray_owner(const struct spray_connection *connection)
{
    return connection->config.owner;
}

bool spray_next_burst(struct spray_connection *connection, uint64_t now_ns,
                      struct spray_burst *burst)
{
    burst->count = 0;
    /* A short answer is what the peer's caller waits for, so it goes before even the ACK. */
    bool answers = !list_is_empty(&connection->sender.express) && !connection->sender.bytes_out;
    if (answers && sender_next_burst(connection, now_ns, burst))
        return true;
    if (!connection->receiver.owes_ack)
        return sender_next_burst(connection, now_ns, burst);
    receiver_write_ack(connection, now_ns, burst);
    return true;
}

uint64_t spray_deadline(const struct spray_connection *connection)
{
    return connection->receiver.owes_ack ? 0 : sender_deadline(connection);
}

bool spray_is_idle(const struct spray_connection *connection)
{
    return !connection->sender.open_parcels;
}

enum drop_reason spray_receive(struct spray_connection *connection, const uint8_t *packet,
                               size_t length, uint64_t arrived_ns, uint64_t now_ns)
{
    struct prefix prefix;
    if (!prefix_load(packet, length, &prefix) || prefix.path >= connection->config.paths)
        return DROP_DAMAGED;
    if (prefix.kind == PACKET_ACK) {
        path_answered(connection, prefix.path);
        return recovery_take_ack(connection, packet, length, arrived_ns, now_ns);
    }
    if (prefix.kind != PACKET_DATA && prefix.kind != PACKET_PING)
        return DROP_DAMAGED;
    sharer_note_arrival(connection, arrived_ns, now_ns);
    return receiver_take(connection, prefix, packet, length, arrived_ns);
}
