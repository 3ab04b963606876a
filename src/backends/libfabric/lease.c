/* Gets on the tcp provider. It checks a key as a get begins, and would go on reading memory that
 * was deregistered meanwhile. So an initiator first leases the key, and deregistering leased memory
 * closes the endpoint that is read from. The other peers then reconnect and retransmit.
 *
 * Each PING lists the initiator's leases under a serial number, which the target's PONG confirms.
 */
#include "backends/libfabric/backend.h"

static struct lease *find(struct channel *channel, uint64_t key)
{
    for (size_t i = 0; i < MAX_LEASES; i++) {
        if (channel->leases[i].key == key)
            return &channel->leases[i];
    }
    return NULL;
}

/* At once, so that the end of a lease goes before the request's notification. */
static uint32_t announce(struct channel *channel)
{
    channel->lease_serial++;
    struct path *path = path_for_frames(channel);
    if (path && !channel->has_ended) {
        path->owes_ping = true;
        if (!path_flush(path))
            channel_wake(channel);
    }
    return channel->lease_serial;
}

struct lease *lease_take(struct channel *channel, uint64_t key)
{
    struct lease *lease = find(channel, key);
    lease = lease ? lease : find(channel, 0);
    if (lease && !lease->users++) {
        lease->key = key;
        lease->serial = announce(channel);
    }
    return lease;
}

bool lease_is_confirmed(const struct channel *channel, const struct lease *lease)
{
    return (int32_t)(channel->confirmed_serial - lease->serial) >= 0;
}

void lease_drop(struct channel *channel, struct lease *lease)
{
    if (--lease->users)
        return;
    lease->key = 0;
    announce(channel);
}

void leases_store(const struct channel *channel, uint8_t *to)
{
    store_u32(to, channel->lease_serial);
    for (size_t i = 0; i < MAX_LEASES; i++)
        store_u64(to + 4 + 8 * i, channel->leases[i].key);
}

void leases_receive(struct channel *channel, const uint8_t *from)
{
    uint32_t serial = load_u32(from);
    uint32_t *latest = is_target(channel) ? &channel->lease_serial : &channel->confirmed_serial;
    if ((int32_t)(serial - *latest) <= 0)
        return;
    *latest = serial;
    for (size_t i = 0; is_target(channel) && i < MAX_LEASES; i++)
        channel->leases[i].key = load_u64(from + 4 + 8 * i);
    channel_wake(channel);
}

void leases_close(struct channel *channel)
{
    for (size_t i = 0; is_target(channel) && i < MAX_LEASES; i++)
        channel->port->has_lost_leases |= channel->leases[i].key != 0;
}

void leases_revoke(void *state, void *handle)
{
    struct port *port = state;
    struct registration *registration = handle;
    if (!port->backend->needs_leases || !registration->count)
        return;
    registration_close(registration); /* first, so that no get begins afterwards */
    bool may_be_read = port->has_lost_leases;
    LIST_FOR_EACH (node, &port->channels) {
        struct channel *channel = CONTAINER_OF(node, struct channel, node);
        may_be_read |= is_target(channel) && find(channel, registration->first_key);
    }
    port->has_lost_leases = false;
    for (size_t i = 0; may_be_read && i < port->rail_count; i++)
        rail_reset_receiver(port->rails[i]);
}
