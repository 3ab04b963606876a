#include "network.h"

#include "support/testing.h"

#define MAX_REORDER_NS (3000 * US)

enum hop {
    HOP_TO_LEAF,
    HOP_TO_SPINE,
    HOP_FROM_SPINE,
    HOP_TO_HOST,
    HOP_ARRIVED,
    HOP_READ
};

static bool is_before(const struct event *a, const struct event *b)
{
    return a->at_ns != b->at_ns ? a->at_ns < b->at_ns : a->serial < b->serial;
}

static void schedule(struct network *network, struct datagram *datagram, uint64_t at_ns)
{
    if (network->event_count == network->event_capacity) {
        network->event_capacity = 2 * network->event_capacity + 64;
        struct event *events = realloc(network->events, network->event_capacity * sizeof *events);
        require(events);
        network->events = events;
    }
    struct event event = {at_ns, network->serial++, datagram};
    size_t at = network->event_count++;
    for (; at && is_before(&event, &network->events[(at - 1) / 2]); at = (at - 1) / 2)
        network->events[at] = network->events[(at - 1) / 2];
    network->events[at] = event;
}

static struct event take_first(struct network *network)
{
    struct event *events = network->events;
    struct event first = events[0];
    struct event last = events[--network->event_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < network->event_count; at = child) {
        child += child + 1 < network->event_count && is_before(&events[child + 1], &events[child]);
        if (!is_before(&events[child], &last))
            break;
        events[at] = events[child];
    }
    events[at] = last;
    return first;
}

static bool happens(struct network *network, double chance)
{
    return chance > 0 && (double)random_below(&network->random, 1000000) < chance * 1e6;
}

static void cross(struct network *network, struct datagram *datagram, double *free_at, double rate,
                  uint64_t extra_ns)
{
    const struct topology *topology = &network->topology;
    double now = (double)network->now_ns;
    /* A host's own NIC never drops. */
    if (datagram->hop != HOP_TO_LEAF &&
        (*free_at - now) * rate + datagram->wire_length > topology->queue_bytes) {
        network->overflowed++;
        free(datagram);
        return;
    }
    double earliest = now - topology->burst_bytes / rate;
    *free_at = (*free_at > earliest ? *free_at : earliest) + datagram->wire_length / rate;
    datagram->hop++;
    schedule(network, datagram,
             (uint64_t)(*free_at > now ? *free_at : now) + topology->hop_ns + extra_ns);
}

static void cross_spine(struct network *network, struct datagram *datagram)
{
    const struct topology *topology = &network->topology;
    unsigned spine = (unsigned)(mix_u64(datagram->route) % topology->spines);
    const struct spine_faults *faults = &network->faults[spine];
    bool leaving = datagram->hop == HOP_FROM_SPINE;
    double *free_at = &network->spine_free[spine][datagram->from < datagram->to][leaving];
    double rate = faults->rate > 0 ? faults->rate : topology->spine_rate;
    if (!leaving) {
        cross(network, datagram, free_at, rate, 0);
        return;
    }
    uint32_t mtu = faults->mtu ? faults->mtu : topology->mtu;
    if (happens(network, faults->loss) || (!datagram->is_write && datagram->length > mtu)) {
        free(datagram);
        return;
    }
    network->spine_bytes[spine] += datagram->length;
    if (happens(network, faults->duplication)) {
        struct datagram *twin = malloc(sizeof *twin + datagram->length);
        require(twin);
        memcpy(twin, datagram, sizeof *twin + datagram->length);
        cross(network, twin, free_at, rate, random_below(&network->random, MAX_REORDER_NS));
    }
    bool reordered = happens(network, faults->reordering);
    cross(network, datagram, free_at, rate,
          faults->delay_ns + (reordered ? random_below(&network->random, MAX_REORDER_NS) : 0));
}

static void advance(struct network *network, struct datagram *datagram)
{
    const struct topology *topology = &network->topology;
    if (datagram->hop == HOP_TO_LEAF) {
        cross(network, datagram, &network->uplink_free[datagram->from], topology->host_rate, 0);
    } else if (datagram->hop == HOP_TO_HOST) {
        cross(network, datagram, &network->downlink_free[datagram->to], topology->host_rate, 0);
    } else if (datagram->hop == HOP_ARRIVED) {
        uint64_t *free_at = &network->host_free[datagram->to];
        *free_at = max_u64(*free_at, network->now_ns +
                                         random_below(&network->random, topology->host_lag_ns + 1));
        datagram->arrived_ns = network->now_ns;
        datagram->hop++;
        schedule(network, datagram, *free_at);
    } else {
        cross_spine(network, datagram);
    }
}

void network_send(struct network *network, struct datagram *datagram)
{
    network->sent++;
    datagram->hop = HOP_TO_LEAF;
    advance(network, datagram);
}

struct datagram *network_run_until(struct network *network, uint64_t deadline_ns)
{
    while (network->event_count && network->events[0].at_ns <= deadline_ns) {
        struct event event = take_first(network);
        network->now_ns = event.at_ns;
        if (event.datagram->hop == HOP_READ)
            return event.datagram;
        advance(network, event.datagram);
    }
    network->now_ns = max_u64(network->now_ns, deadline_ns);
    return NULL;
}

void network_close(struct network *network)
{
    for (size_t i = 0; i < network->event_count; i++)
        free(network->events[i].datagram);
    free(network->events);
}
