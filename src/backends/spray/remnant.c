/* A connection that broke with RDMA writes on their way leaves a remnant, since they can land until
 * the peer has shut its queue pairs. It asks until the peer says so. Meanwhile no worker sends that
 * peer anything that a late write could overwrite. */
#include "backends/spray/carrier.h"

#define LONGEST_PAUSE_NS (100 * MILLISECOND)
#define PACKET_LIFETIME_NS (120 * SECOND) /* as TCP assumes */

void remnant_begin(struct spray_channel *channel)
{
    struct remnants *remnants = &channel->port->backend->remnants;
    channel_send_close(channel, KVF_ERR_DISCONNECTED, "");
    channel->state = CHANNEL_ENDED;
    channel->is_remnant = true;
    channel->attempts = 0;
    channel->attempt_due_ns = 0;
    channel->linger_until_ns = clock_ns() + PACKET_LIFETIME_NS;
    pthread_mutex_lock(&remnants->lock);
    list_append(&remnants->channels, &channel->remnant_node);
    atomic_fetch_add(&remnants->count, 1);
    pthread_mutex_unlock(&remnants->lock);
    channel_wake(channel);
}

bool remnant_ask(struct spray_channel *channel, uint64_t now_ns)
{
    if (channel->peer_has_shut || now_ns >= channel->linger_until_ns)
        return false;
    if (now_ns >= channel->attempt_due_ns) {
        channel_ask_to_shut(channel);
        channel->attempt_due_ns =
            now_ns + min_u64(MILLISECOND << min_u64(++channel->attempts, 16), LONGEST_PAUSE_NS);
    }
    channel->due_ns = channel->attempt_due_ns;
    return true;
}

void remnant_end(struct spray_channel *channel)
{
    struct remnants *remnants = &channel->port->backend->remnants;
    pthread_mutex_lock(&remnants->lock);
    list_remove(&channel->remnant_node);
    atomic_fetch_sub(&remnants->count, 1);
    pthread_mutex_unlock(&remnants->lock);
}

bool remnants_hold_back(const struct spray_channel *channel)
{
    struct remnants *remnants = &channel->port->backend->remnants;
    if (!atomic_load(&remnants->count) || channel->inbound || spray_is_idle(channel->connection))
        return false;
    bool found = false;
    pthread_mutex_lock(&remnants->lock);
    LIST_FOR_EACH (node, &remnants->channels)
        found |= CONTAINER_OF(node, struct spray_channel, remnant_node)->peer_instance ==
                 channel->peer_instance;
    pthread_mutex_unlock(&remnants->lock);
    return found;
}
