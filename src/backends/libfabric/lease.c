/* Gets on the tcp provider. It checks a key as a get begins, and would go on reading memory that
 * was deregistered meanwhile. So an initiator first leases the key, and deregistering leased memory
 * closes the endpoint that is read from. The other peers then reconnect and retransmit.
 *
 * Each PING lists the initiator's leases under a serial number, which the target's PONG confirms.
 * It leaves out the keys that are no longer valid, since a get with one breaks the connection. */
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
        lease->is_refused = false;
        lease->serial = announce(channel);
    }
    return lease;
}

static bool is_before(uint32_t serial, uint32_t other)
{
    return (int32_t)(serial - other) < 0;
}

bool lease_is_confirmed(const struct channel *channel, const struct lease *lease)
{
    return !is_before(channel->confirmed_serial, lease->serial);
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
    for (size_t i = 0; i < MAX_LEASES; i++) {
        uint64_t key = channel->leases[i].key;
        bool is_refused =
            key && is_target(channel) && !key_is_leasable(channel->port->backend, key);
        store_u64(to + 4 + 8 * i, is_refused ? 0 : key);
    }
}

void leases_receive(struct channel *channel, const uint8_t *from)
{
    uint32_t serial = load_u32(from);
    uint32_t *latest = is_target(channel) ? &channel->lease_serial : &channel->confirmed_serial;
    if (is_before(serial, *latest))
        return;
    *latest = serial;
    for (size_t i = 0; i < MAX_LEASES; i++) {
        struct lease *lease = &channel->leases[i];
        uint64_t key = load_u64(from + 4 + 8 * i);
        if (is_target(channel)) {
            lease->key = key;
        } else if (lease->users && !is_before(serial, lease->serial)) {
            lease->is_refused |= key != lease->key;
            channel_wake(channel);
        }
    }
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
    /* First, so that no get begins afterwards. */
    registration_revoke(port->backend, registration);
    bool may_be_read = port->has_lost_leases;
    LIST_FOR_EACH (node, &port->channels) {
        struct channel *channel = CONTAINER_OF(node, struct channel, node);
        may_be_read |= is_target(channel) && find(channel, registration->first_key);
    }
    port->has_lost_leases = false;
    for (size_t i = 0; may_be_read && i < port->rail_count; i++)
        rail_reset_receiver(port->rails[i]);
}
