/* What a port's connections share: message buffers, the receive rate estimate, the receive buffer,
 * and the credit scheduler. */
#include "spray/engine.h"

#include <stdlib.h>

#define SHORT_MESSAGE (5 * KIB)
#define SPARE_BUFFERS 48
#define METERED_PACKET 1024 /* shorter packets say nothing of the link rate */
#define ROUND_PACKETS 16
#define MIN_ROUND_NS 20000
#define PEAK_DECAY (1.0 / 64)

struct spray_host *spray_host_open(void)
{
    struct spray_host *host = calloc(1, sizeof *host);
    if (!host)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(host->pools); i++)
        list_init(&host->pools[i].spare);
    list_init(&host->credit_queue);
    list_init(&host->active_senders);
    return host;
}

void spray_host_close(struct spray_host *host)
{
    for (size_t i = 0; host && i < COUNT_OF(host->pools); i++) {
        for (struct list *node; (node = list_pop(&host->pools[i].spare));)
            free(node);
    }
    free(host);
}

void *buffer_get(struct spray_host *host, size_t message_length)
{
    bool is_long = message_length > SHORT_MESSAGE;
    struct buffer_pool *pool = &host->pools[is_long];
    if (!pool->count)
        return aligned_alloc(CACHE_LINE,
                             BUFFER_OVERHEAD + (is_long ? SPRAY_MAX_MESSAGE_BYTES : SHORT_MESSAGE));
    struct list *newest = pool->spare.previous;
    list_remove(newest);
    pool->count--;
    return newest;
}

void buffer_put(struct spray_host *host, void *buffer, size_t message_length)
{
    struct buffer_pool *pool = &host->pools[message_length > SHORT_MESSAGE];
    if (pool->count == SPARE_BUFFERS) {
        free(buffer);
        return;
    }
    list_append(&pool->spare, buffer);
    pool->count++;
}

unsigned meter_senders(const struct meter *meter)
{
    return (unsigned)max_u64(max_u64(meter->senders, meter->senders_before), 1);
}

static void end_round(struct meter *meter, uint64_t now_ns)
{
    struct spray_rx_stats *rx = &meter->rx;
    double rate = (double)meter->bytes / (double)(now_ns - meter->started_ns);
    rx->rate = rx->rate > 0 ? (rx->rate + rate) / 2 : rate;
    rx->peak_rate = max_double(rx->rate, rx->peak_rate * (1 - PEAK_DECAY));
    meter->senders_before = meter->senders;
    meter->senders = 0;
    meter->round++;
}

void meter_count(struct spray_conn *conn, uint32_t bytes, uint64_t arrived_ns)
{
    struct meter *meter = &conn->host->meter;
    conn->receiver.max_payload = (uint32_t)max_u64(conn->receiver.max_payload, bytes);
    if (bytes < METERED_PACKET)
        return;
    arrived_ns = max_u64(arrived_ns, meter->last_ns);
    double gap = (double)(arrived_ns - meter->last_ns);
    /* An idle gap is left out of the rate. It still decays the estimate, in case the link is that
     * slow. */
    bool was_idle = gap > MIN_ROUND_NS && gap * meter->rx.rate > ROUND_PACKETS * bytes;
    if (was_idle)
        meter->rx.rate *= 1 - PEAK_DECAY;
    meter->last_ns = arrived_ns;
    meter->bytes += bytes;
    meter->packets++;
    meter->senders += conn->receiver.round != meter->round + 1;
    conn->receiver.round = meter->round + 1;

    unsigned packets = meter->round ? ROUND_PACKETS + 2 * meter_senders(meter) : ROUND_PACKETS / 4;
    bool starts = was_idle || !meter->started_ns;
    bool ends =
        !starts && meter->packets >= packets && arrived_ns - meter->started_ns >= MIN_ROUND_NS;
    if (ends)
        end_round(meter, arrived_ns);
    if (starts || ends) {
        meter->started_ns = arrived_ns;
        meter->bytes = 0;
        meter->packets = 0;
    }
}

void active_sender_remove(struct spray_conn *conn)
{
    conn->host->active_sender_count -= list_is_linked(&conn->receiver.active_node);
    list_remove(&conn->receiver.active_node);
}

/* Tracks the senders that share the receive buffer. One that is blocked on our ACKs is heard only
 * once in the time that a packet lies unread, and the meter's rounds are too short to count it. */
void active_sender_touch(struct spray_conn *conn, uint64_t arrived_ns, uint64_t now_ns)
{
    struct spray_host *host = conn->host;
    active_sender_remove(conn);
    uint64_t memory_ns = 2 * (now_ns - min_u64(now_ns, arrived_ns));
    LIST_FOR_EACH (node, &host->active_senders) {
        struct spray_conn *oldest = CONTAINER_OF(node, struct spray_conn, receiver.active_node);
        if (oldest->receiver.arrived_ns + memory_ns >= arrived_ns)
            break;
        active_sender_remove(oldest);
    }
    conn->receiver.arrived_ns = arrived_ns;
    list_append(&host->active_senders, &conn->receiver.active_node);
    host->active_sender_count++;
}

void credit_on_demand(struct spray_conn *conn, const struct data_header *header)
{
    struct receiver *receiver = &conn->receiver;
    if (!conn->config.controller->credit_rate)
        return;
    receiver->demand = max_u64(receiver->demand, header->demand);
    if (receiver->demand <= receiver->granted)
        return;
    /* Following reports down fast and up slowly leaves the queueing delay common to all senders. */
    struct spray_rx_stats *rx = &conn->host->meter.rx;
    double change = (double)header->queue_ratio / QUEUE_UNITS - rx->queue_ratio;
    if (receiver->demand - receiver->granted >= METERED_PACKET)
        rx->queue_ratio += (change < 0 ? 0.5 : 0.25) * change;
    if (!list_is_linked(&receiver->credit_node))
        list_append(&conn->host->credit_queue, &receiver->credit_node);
}

void *spray_host_grant(struct spray_host *host, uint64_t now_ns)
{
    if (now_ns < spray_host_deadline(host))
        return NULL;
    struct spray_conn *conn =
        CONTAINER_OF(list_pop(&host->credit_queue), struct spray_conn, receiver.credit_node);
    struct receiver *receiver = &conn->receiver;
    struct spray_rx_stats *rx = &host->meter.rx;

    /* Until the link rate is known, the senders' cwnd is the only limit. */
    uint64_t grant = receiver->demand - receiver->granted;
    double packet = max_double(receiver->max_payload, METERED_PACKET);
    if (rx->peak_rate > 0) {
        double target = queue_target(conn->sender.signals.min_rtt, packet, rx->peak_rate);
        double rate = conn->config.controller->credit_rate(rx);
        grant = min_u64(grant, (uint64_t)max_double(packet, rate * target / 8));
        /* A late grant may catch up, but only by the target delay. */
        uint64_t earliest = now_ns - min_u64(now_ns, (uint64_t)target);
        host->next_grant_ns =
            max_u64(host->next_grant_ns, earliest) + (uint64_t)((double)grant / rate);
    } else {
        grant = min_u64(grant, ROUND_PACKETS * (uint64_t)packet);
        host->next_grant_ns = now_ns + MIN_ROUND_NS;
    }
    receiver->granted += grant;
    receiver->ack_pending = true;
    if (receiver->granted < receiver->demand)
        list_append(&host->credit_queue, &receiver->credit_node);
    return conn->config.owner;
}

uint64_t spray_host_deadline(const struct spray_host *host)
{
    return list_is_empty(&host->credit_queue) ? SPRAY_NEVER : host->next_grant_ns;
}
