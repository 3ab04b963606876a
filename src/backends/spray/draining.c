/* The DRAINING state, like TCP's TIME_WAIT. RDMA writes in flight can land until the peer shuts its
 * QPs, so we ask it to, with backoff, until its CLOSE arrives or 120 s pass. Until then no worker
 * sends data to that peer. */
#include "backends/spray/transport.h"

#define PACKET_LIFETIME_NS (120 * SECOND) /* as TCP assumes */

void draining_begin(struct spray_channel *channel)
{
    struct spray_backend *backend = channel->port->backend;
    channel->linger_until_ns = clock_ns() + PACKET_LIFETIME_NS;
    pthread_mutex_lock(&backend->draining_lock);
    list_append(&backend->draining, &channel->draining_node);
    atomic_fetch_add(&backend->draining_count, 1);
    pthread_mutex_unlock(&backend->draining_lock);
}

void draining_end(struct spray_channel *channel)
{
    struct spray_backend *backend = channel->port->backend;
    pthread_mutex_lock(&backend->draining_lock);
    list_remove(&channel->draining_node);
    atomic_fetch_sub(&backend->draining_count, 1);
    pthread_mutex_unlock(&backend->draining_lock);
}

bool draining_blocks(const struct spray_channel *channel)
{
    struct spray_backend *backend = channel->port->backend;
    if (!atomic_load(&backend->draining_count) || channel->inbound ||
        spray_is_idle(channel->engine))
        return false;
    bool found = false;
    pthread_mutex_lock(&backend->draining_lock);
    LIST_FOR_EACH (node, &backend->draining)
        found |= CONTAINER_OF(node, struct spray_channel, draining_node)->peer_instance ==
                 channel->peer_instance;
    pthread_mutex_unlock(&backend->draining_lock);
    return found;
}
