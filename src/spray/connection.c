/* Opens and closes a connection, and dispatches to its sender and receiver. */
#include "spray/engine.h"

#include <stdlib.h>

struct spray_conn *spray_open(struct spray_host *host, const struct spray_config *config)
{
    struct spray_conn *conn = calloc(1, sizeof *conn + config->paths * sizeof conn->paths[0]);
    if (!conn)
        return NULL;
    conn->host = host;
    conn->config = *config;
    conn->receiver.arrived[0] = 1; /* no packet has the number 0 */
    list_init(&conn->receiver.credit_node);
    list_init(&conn->receiver.active_node);

    struct sender *sender = &conn->sender;
    struct list *lists[] = {&sender->short_messages, &sender->long_messages, &sender->writes,
                            &sender->awaiting_fence, &sender->in_flight,     &sender->lost};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    sender->next_number = 1;
    sender->rwnd = UINT32_MAX;
    sender->is_idle = true;
    sender->signals.senders = 1;
    sender->signals.mss = payload_of(config->base_pmtu);
    pmtud_restart(conn, config->base_pmtu);
    return conn;
}

void spray_close(struct spray_conn *conn)
{
    if (!conn)
        return;
    list_remove(&conn->receiver.credit_node);
    active_sender_remove(conn);
    requests_close(conn);
    reassemblies_close(conn);
    free(conn);
}

bool spray_next_burst(struct spray_conn *conn, uint64_t now_ns, struct spray_burst *burst)
{
    burst->count = 0;
    /* A short message is often the response that the peer waits for, so it goes before the ACK. */
    bool answers = !list_is_empty(&conn->sender.short_messages) && !conn->sender.bytes_in_flight;
    if (answers && sender_next_burst(conn, now_ns, burst))
        return true;
    if (!conn->receiver.ack_pending)
        return sender_next_burst(conn, now_ns, burst);
    receiver_write_ack(conn, now_ns, burst);
    return true;
}

bool spray_is_idle(const struct spray_conn *conn)
{
    return !conn->sender.open_requests;
}

void spray_read_stats(const struct spray_conn *conn, uint64_t now_ns,
                      struct kvf_channel_stats *stats)
{
    const struct sender *sender = &conn->sender;
    stats->rtt_ns = (uint64_t)conn->rtt.srtt;
    stats->min_rtt_ns = min_u64((uint64_t)sender->signals.min_rtt, stats->rtt_ns);
    stats->window_bytes = (uint64_t)sender->limits.cwnd;
    stats->sent_packets = sender->data_packets;
    stats->retransmitted_packets = sender->retransmits;
    stats->unacknowledged_packets = sender->open_requests; /* each has one at least */
    stats->send_idle_ns = now_ns - min_u64(now_ns, sender->last_sent_ns);
    stats->moving_packets = sender->bytes_in_flight / (uint64_t)sender->signals.mss;
    stats->receive_idle_ns = now_ns - min_u64(now_ns, conn->receiver.arrived_ns);
}

enum kvf_drop_reason spray_receive(struct spray_conn *conn, const uint8_t *packet, size_t length,
                                   uint64_t arrived_ns, uint64_t now_ns)
{
    struct prefix prefix;
    if (!prefix_load(packet, length, &prefix) || prefix.path >= conn->config.paths)
        return KVF_DROP_DAMAGED;
    if (prefix.kind == PACKET_ACK) {
        path_answered(conn, prefix.path);
        return recovery_on_ack(conn, packet, length, arrived_ns, now_ns);
    }
    if (prefix.kind != PACKET_DATA && prefix.kind != PACKET_PING)
        return KVF_DROP_DAMAGED;
    active_sender_touch(conn, arrived_ns, now_ns);
    return receiver_on_packet(conn, prefix, packet, length, arrived_ns);
}
