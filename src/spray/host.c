/* What a port's connections share: buffers, the measure of its link, the wire's room, and the turns
 * for credit. */
#include "spray/engine.h"

#include <stdlib.h>

#define SHORT_MESSAGE (5 * KIB)
#define SPARE_BUFFERS 48
#define METERED_PACKET 1024 /* shorter ones say nothing of the link's speed */
#define ROUND_PACKETS 16
#define SHORTEST_ROUND_NS 20000
#define PEAK_DECAY (1.0 / 64)

struct spray_host *spray_host_open(void)
{
    struct spray_host *host = calloc(1, sizeof *host);
    if (!host)
        return NULL;
    for (size_t i = 0; i < COUNT_OF(host->pools); i++)
        list_init(&host->pools[i].spare);
    list_init(&host->wanting);
    list_init(&host->sharers);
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

void *buffer_take(struct spray_host *host, size_t message_length)
{
    bool is_long = message_length > SHORT_MESSAGE;
    struct buffer_pool *pool = &host->pools[is_long];
    if (!pool->count)
        return aligned_alloc(CACHE_LINE,
                             BUFFER_OVERHEAD + (is_long ? SPRAY_LONGEST_MESSAGE : SHORT_MESSAGE));
    struct list *warmest = pool->spare.previous;
    list_remove(warmest);
    pool->count--;
    return warmest;
}

void buffer_give_back(struct spray_host *host, void *buffer, size_t message_length)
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
    struct spray_intake *intake = &meter->intake;
    double rate = (double)meter->bytes / (double)(now_ns - meter->started_ns);
    intake->rate = intake->rate > 0 ? (intake->rate + rate) / 2 : rate;
    intake->peak_rate = greater(intake->rate, intake->peak_rate * (1 - PEAK_DECAY));
    meter->senders_before = meter->senders;
    meter->senders = 0;
    meter->round++;
}

void meter_count(struct spray_connection *connection, uint32_t bytes, uint64_t arrived_ns)
{
    struct meter *meter = &connection->host->meter;
    if (bytes < METERED_PACKET)
        return;
    arrived_ns = max_u64(arrived_ns, meter->last_ns);
    double gap = (double)(arrived_ns - meter->last_ns);
    /* A pause is not the link's doing. A link that really is that slow wears the estimate down. */
    bool paused = gap > SHORTEST_ROUND_NS && gap * meter->intake.rate > ROUND_PACKETS * bytes;
    if (paused)
        meter->intake.rate *= 1 - PEAK_DECAY;
    meter->last_ns = arrived_ns;
    meter->bytes += bytes;
    meter->packets++;
    meter->senders += connection->receiver.round != meter->round + 1;
    connection->receiver.round = meter->round + 1;

    unsigned packets = meter->round ? ROUND_PACKETS + 2 * meter_senders(meter) : ROUND_PACKETS / 4;
    bool starts = paused || !meter->started_ns;
    bool ends =
        !starts && meter->packets >= packets && arrived_ns - meter->started_ns >= SHORTEST_ROUND_NS;
    if (ends)
        end_round(meter, arrived_ns);
    if (starts || ends) {
        meter->started_ns = arrived_ns;
        meter->bytes = 0;
        meter->packets = 0;
    }
}

void sharer_leave(struct spray_connection *connection)
{
    connection->host->sharer_count -= list_is_linked(&connection->receiver.sharer_node);
    list_remove(&connection->receiver.sharer_node);
}

/* A sender that waits for our answers is heard once in the time that a packet lies unread. The
 * meter's rounds are too short to see them all. */
void sharer_note_arrival(struct spray_connection *connection, uint64_t arrived_ns, uint64_t now_ns)
{
    struct spray_host *host = connection->host;
    sharer_leave(connection);
    uint64_t memory_ns = 2 * (now_ns - min_u64(now_ns, arrived_ns));
    LIST_FOR_EACH (node, &host->sharers) {
        struct spray_connection *oldest =
            CONTAINER_OF(node, struct spray_connection, receiver.sharer_node);
        if (oldest->receiver.arrived_ns + memory_ns >= arrived_ns)
            break;
        sharer_leave(oldest);
    }
    connection->receiver.arrived_ns = arrived_ns;
    list_append(&host->sharers, &connection->receiver.sharer_node);
    host->sharer_count++;
}

/* Reports are followed down at once and up slowly, which leaves the queue that all senders share.
 */
static void note_queue(struct meter *meter, double queue)
{
    double gain = queue < meter->intake.queue ? 0.5 : 0.25;
    meter->intake.queue += gain * (queue - meter->intake.queue);
}

void credit_note_demand(struct spray_connection *connection, const struct data_header *header)
{
    struct receiver *receiver = &connection->receiver;
    if (!connection->config.controller->credit_rate)
        return;
    receiver->wanted = max_u64(receiver->wanted, header->wanted);
    if (receiver->wanted <= receiver->granted)
        return;
    if (receiver->wanted - receiver->granted >= METERED_PACKET)
        note_queue(&connection->host->meter, (double)header->queue / QUEUE_UNITS);
    if (!list_is_linked(&receiver->wanting_node))
        list_append(&connection->host->wanting, &receiver->wanting_node);
}

struct spray_connection *spray_host_grant(struct spray_host *host, uint64_t now_ns)
{
    if (now_ns < spray_host_deadline(host))
        return NULL;
    struct spray_connection *connection =
        CONTAINER_OF(list_pop(&host->wanting), struct spray_connection, receiver.wanting_node);
    struct receiver *receiver = &connection->receiver;
    struct spray_intake *intake = &host->meter.intake;

    /* Until the link has been measured, the senders' windows are the only limit. */
    uint64_t grant = receiver->wanted - receiver->granted;
    double packet = greater(receiver->packet, METERED_PACKET);
    if (intake->peak_rate > 0) {
        double target = queue_target(connection->sender.signals.base, packet, intake->peak_rate);
        double rate = connection->config.controller->credit_rate(intake);
        grant = min_u64(grant, (uint64_t)greater(packet, rate * target / 8));
        /* A late turn may be made up for, but only by as much as the queue should hold. */
        uint64_t earliest = now_ns - min_u64(now_ns, (uint64_t)target);
        host->next_grant_ns =
            max_u64(host->next_grant_ns, earliest) + (uint64_t)((double)grant / rate);
    } else {
        grant = min_u64(grant, ROUND_PACKETS * (uint64_t)packet);
        host->next_grant_ns = now_ns + SHORTEST_ROUND_NS;
    }
    receiver->granted += grant;
    receiver->owes_ack = true;
    if (receiver->granted < receiver->wanted)
        list_append(&host->wanting, &receiver->wanting_node);
    return connection;
}

uint64_t spray_host_deadline(const struct spray_host *host)
{
    return list_is_empty(&host->wanting) ? SPRAY_NEVER : host->next_grant_ns;
}
