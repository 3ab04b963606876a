/* Standalone notifications, and receiving any kind. */
#include "core/peer.h"
#include "sys/clock.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_QUEUED_BYTES (256 * MIB)

struct outgoing {
    struct note note; /* first, since the link frees it */
    struct submission submission;
    struct lane *lane;
    char message[];
};

kvf_status check_notification(const void *message, size_t length)
{
    if (length && !message)
        return FAIL_NULL(message);
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "the notification has %zu bytes, and the limit is %zu",
                        length, KVF_MAX_NOTIFICATION_BYTES);
    return KVF_OK;
}

static void start(struct submission *submission)
{
    struct outgoing *outgoing = CONTAINER_OF(submission, struct outgoing, submission);
    struct lane *lane = outgoing->lane;
    if (lane_connect(lane) == KVF_OK) {
        link_send_note(lane->link, &outgoing->note);
    } else {
        losses_add(&lane->worker->relay.agent->losses, lane->peer->shared.name, 1,
                   kvf_last_error());
        note_free(&lane->peer->shared, &outgoing->note);
    }
    peer_drop(lane->peer);
}

static kvf_status queue(struct lane *lane, const void *message, size_t length)
{
    struct relay_peer *peer = &lane->peer->shared;
    if (atomic_load(&peer->refused_links))
        return KVF_FAIL(KVF_ERR_LIMIT, "cannot notify '%s': " INBOX_IS_FULL, peer->name);
    if (atomic_load(&peer->queued_note_bytes) + length > MOST_QUEUED_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "%zu MiB of notifications already wait for peer '%s'",
                        atomic_load(&peer->queued_note_bytes) / MIB, peer->name);
    struct outgoing *outgoing = malloc(sizeof *outgoing + length);
    if (!outgoing)
        return FAIL_NO_MEMORY("a notification");
    *outgoing = (struct outgoing){
        .note = {.message = outgoing->message, .length = length, .accepted_ns = clock_ns()},
        .submission.take = start,
        .lane = lane};
    if (length)
        memcpy(outgoing->message, message, length);
    atomic_fetch_add(&peer->queued_note_bytes, note_footprint(length));
    relay_peer_hold(peer);
    worker_submit(lane->worker, &outgoing->submission, &lane->link);
    return KVF_OK;
}

kvf_status kvf_notification_send(kvf_agent *agent, const char *peer, const void *message,
                                 size_t length, const char *backends)
{
    struct lane *lane;
    kvf_status status = check_notification(message, length);
    if (!status)
        status = agent_hold_first_lane(agent, peer, backends, &lane);
    if (!status) {
        status = queue(lane, message, length);
        peer_drop(lane->peer);
    }
    return agent_result(agent, status);
}

static bool any_are_unconfirmed(kvf_agent *agent, const char *peer, uint64_t before_ns)
{
    bool any = false;
    struct worker_walk walk = {0};
    for (struct worker *worker; (worker = agent_next_worker(agent, &walk));) {
        worker_lock(worker);
        any |= relay_flush_notes(&worker->relay, peer, before_ns);
        worker_unlock(worker);
    }
    return any;
}

static kvf_status await_confirmations(kvf_agent *agent, const char *peer, int64_t timeout_ms)
{
    uint64_t deadline = deadline_after_ms(timeout_ms);
    uint64_t before_ns = clock_ns() + 1;
    for (bool last_look = false; any_are_unconfirmed(agent, peer, before_ns);) {
        if (last_look)
            return KVF_IN_PROGRESS;
        last_look = clock_ns() >= deadline;
        agent_pause(agent, deadline);
    }
    return KVF_OK;
}

kvf_status kvf_notification_flush(kvf_agent *agent, const char *name, int64_t timeout_ms)
{
    struct peer *peer = NULL;
    kvf_status status = name ? agent_hold_peer(agent, name, &peer) : agent_check_open(agent);
    if (status)
        return status;
    if (peer)
        peer_drop(peer);
    status = await_confirmations(agent, name, timeout_ms);
    uint64_t lost = status ? 0 : losses_take(&agent->shared.losses, name);
    if (!lost)
        return status;
    return KVF_FAIL(KVF_ERR_DISCONNECTED,
                    "%" PRIu64 " notifications to %s%s%s may not have arrived; the log says why",
                    lost, name ? "peer '" : "peers", name ? name : "", name ? "'" : "");
}

uint64_t kvf_notification_losses(const kvf_agent *agent)
{
    return agent ? atomic_load(&agent->shared.losses.total) : 0;
}

static void sleep_for_arrival(kvf_agent *agent, unsigned seen, uint64_t deadline_ns)
{
    if (!agent->threaded) {
        agent_pause(agent, deadline_ns);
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
        struct letter *letter = NULL;
        status = inbox_take(inbox, &letter);
        if (status == KVF_OK)
            *notification_out = &letter->notification;
        if (status != KVF_IN_PROGRESS || last_look)
            return status;
        last_look = !deadline || clock_ns() >= deadline;
        if (!last_look)
            sleep_for_arrival(agent, seen, deadline);
        else if (!agent->threaded || caller_is_spinning())
            agent_help(agent);
    }
}
