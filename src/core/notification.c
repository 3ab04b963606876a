/* Standalone notifications, and receiving any kind. */
#include "core/peer.h"
#include "sys/clock.h"

#include <inttypes.h>

kvf_status check_notification(const void *message, size_t length)
{
    if (length && !message)
        return FAIL_NULL(message);
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the notification has %zu bytes, and the limit is %zu",
                        length, KVF_MAX_NOTIFICATION_BYTES);
    return KVF_OK;
}

kvf_status kvf_notification_send(kvf_agent *agent, const char *peer, const void *message,
                                 size_t length, const char *backends)
{
    struct endpoint *endpoint;
    kvf_status status = check_notification(message, length);
    if (!status)
        status = agent_hold_first_endpoint(agent, peer, backends, &endpoint);
    if (!status) {
        status = endpoint_notify(endpoint, message, length);
        peer_state_drop(endpoint->peer);
    }
    return agent_result(agent, status);
}

kvf_status kvf_notification_flush(kvf_agent *agent, const char *name, int64_t timeout_ms)
{
    struct peer *peer = NULL;
    kvf_status status = name ? agent_hold_peer(agent, name, &peer) : agent_check_open(agent);
    if (status)
        return status;
    if (peer)
        peer_drop(peer);
    if (!agent_await_workers(agent, conns_flush_notifs, (struct conn_query){name, clock_ns() + 1},
                             deadline_after_ms(timeout_ms)))
        return KVF_IN_PROGRESS;
    uint64_t lost = peer_counts_take(&agent->shared.unreported_losses, name) +
                    atomic_exchange(&agent->shared.unnamed_losses, 0);
    if (!lost)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_DISCONNECTED,
                    "%" PRIu64 " notifications to %s%s%s may not have arrived; the log says why",
                    lost, name ? "peer '" : "peers", name ? name : "", name ? "'" : "");
}

uint64_t kvf_notification_losses(const kvf_agent *agent)
{
    return agent ? atomic_load(&agent->shared.total_losses) : 0;
}

static void sleep_for_arrival(kvf_agent *agent, unsigned seen, uint64_t deadline_ns)
{
    if (!agent->threaded) {
        agent_idle(agent, deadline_ns);
        return;
    }
    agent_hand_back(agent);
    inbox_sleep(&agent->shared.inbox, seen, deadline_ns);
}

kvf_status kvf_notification_receive(kvf_agent *agent, int64_t timeout_ms,
                                    struct kvf_notification **notification_out)
{
    if (!agent || !notification_out)
        return KVF_FAIL(KVF_ERR_INVALID, "agent or notification_out is NULL");
    struct inbox *inbox = &agent->shared.inbox;
    uint64_t deadline = timeout_ms ? deadline_after_ms(timeout_ms) : 0;
    for (bool last_look = false;;) {
        unsigned seen = atomic_load(&inbox->arrivals);
        kvf_status status = agent_check_open(agent);
        if (status)
            return status;
        struct rx_notif *notif = NULL;
        status = inbox_take(inbox, &notif);
        if (status == KVF_OK)
            *notification_out = &notif->notification;
        if (status != KVF_IN_PROGRESS || last_look)
            return status;
        last_look = !deadline || clock_ns() >= deadline;
        if (!last_look)
            sleep_for_arrival(agent, seen, deadline);
        else if (!agent->threaded || caller_is_spinning())
            agent_help(agent);
    }
}
