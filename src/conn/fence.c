/* Keeps the late frames of a cancelled or failed WRITE from landing on later data. See epoch.c for
 * the target.
 *
 * A cancel names the window slots of its own frames, in a FENCE and in each later WRITE frame of
 * the connection, so no other request retransmits anything. RMA and other connections carry no such
 * list, so their later WRITEs wait for the answer to that FENCE.
 *
 * If the connection fails first, or falls silent while others wait for it, the peer's epoch rises
 * instead. The target then drops all older frames on any connection, and the requests that still
 * run retransmit theirs. Cancels and epochs are numbered from one counter, so a confirmed epoch
 * covers each cancel up to it. */
#include "conn/internal.h"

#define RECENT_NS (100 * MILLISECOND)

static uint64_t next_epoch(const struct conn *conn)
{
    return atomic_fetch_add(&conn->agent->last_epoch, 1) + 1;
}

void fence_cancel(struct request *request, uint64_t slots)
{
    struct conn *conn = request->conn;
    struct peer_state *peer = conn->out.peer;
    struct fence *fence = &conn->out.fence;
    fence->slots |= slots;
    while (request->parent)
        request = request->parent;

    pthread_mutex_lock(&peer->fence_lock); /* stripes on other workers have the same parent */
    if (!request->cancel_epoch)
        atomic_fetch_add(&peer->cancelled_requests, 1);
    request->cancel_epoch = next_epoch(conn);
    atomic_store(&peer->last_cancel, request->cancel_epoch);
    if (!fence->oldest) {
        fence->oldest = request->cancel_epoch;
        list_append(&peer->fencing_conns, &fence->node);
    }
    if (!fence->oldest_unannounced)
        fence->oldest_unannounced = request->cancel_epoch;
    pthread_mutex_unlock(&peer->fence_lock);
}

void fence_orphan_cancels(struct conn *conn)
{
    struct peer_state *peer = conn->out.peer;
    struct fence *fence = &conn->out.fence;
    if (!fence->oldest)
        return;
    pthread_mutex_lock(&peer->fence_lock);
    if (!fence->target_has_quiesced) {
        raise_to(&peer->epoch, next_epoch(conn));
        if (!peer->oldest_orphan || fence->oldest < peer->oldest_orphan)
            peer->oldest_orphan = fence->oldest;
    }
    fence->oldest = fence->oldest_unannounced = 0;
    list_remove(&fence->node);
    pthread_mutex_unlock(&peer->fence_lock);

    /* Any of the peer's connections can confirm the raised epoch, but an idle one would not look.
     */
    LIST_FOR_EACH (node, &conn->worker->conns) {
        struct conn *other = CONN_OF(node);
        if (!other->inbound && other->out.peer == peer)
            conn_activate(other);
    }
}

void fence_bypass(struct conn *conn)
{
    if (clock_ns() < atomic_load(&conn->out.peer->blocked_ns) + RECENT_NS)
        fence_orphan_cancels(conn);
}

void fence_confirm_epoch(struct conn *conn)
{
    struct peer_state *peer = conn->out.peer;
    struct fence *fence = &conn->out.fence;
    pthread_mutex_lock(&peer->fence_lock);
    raise_to(&peer->fenced_epoch, fence->announced_epoch);
    if (fence->announced_epoch >= atomic_load(&peer->epoch))
        peer->oldest_orphan = 0;
    fence->oldest = fence->oldest_unannounced;
    if (!fence->oldest)
        list_remove(&fence->node);
    if (!peer->oldest_orphan && list_is_empty(&peer->fencing_conns))
        atomic_store(&peer->last_cancel, 0);
    pthread_mutex_unlock(&peer->fence_lock);
}

/* Whether a cancel up to that epoch is unconfirmed. Frames on `by_frames`, unless that is NULL,
 * announce that connection's cancels and the peer's epoch, so only other cancels count. */
static bool is_unconfirmed(struct peer_state *peer, uint64_t epoch, const struct conn *by_frames)
{
    pthread_mutex_lock(&peer->fence_lock);
    bool any = !by_frames && peer->oldest_orphan && peer->oldest_orphan <= epoch;
    LIST_FOR_EACH (node, &peer->fencing_conns) {
        const struct conn *conn = CONTAINER_OF(node, struct conn, out.fence.node);
        any |= conn != by_frames && conn->out.fence.oldest <= epoch;
    }
    pthread_mutex_unlock(&peer->fence_lock);
    return any;
}

bool fence_has_passed(struct peer_state *peer, uint64_t epoch)
{
    return atomic_load(&peer->fenced_epoch) >= epoch || !is_unconfirmed(peer, epoch, NULL);
}

bool frames_need_fence(const struct request *request)
{
    struct peer_state *peer = request->conn->out.peer;
    if (!request->earlier_cancel || !is_unconfirmed(peer, request->earlier_cancel, request->conn))
        return false;
    atomic_store(&peer->blocked_ns, clock_ns());
    request->conn->worker->must_poll = true;
    return true;
}

bool request_needs_fence(const struct request *request)
{
    return frames_need_fence(request) ||
           !fence_has_passed(request->conn->out.peer, request->earlier_cancel);
}

static bool epoch_is_unconfirmed(const struct peer_state *peer)
{
    return atomic_load(&peer->fenced_epoch) < atomic_load(&peer->epoch);
}

/* FENCE is ordered, so its answer also confirms all earlier notifications. */
bool fence_is_due(const struct conn *conn)
{
    const struct initiator *out = &conn->out;
    const struct notif_sender *notifs = &out->notifs;
    bool wants_ack = (notifs->wants_ack || conn_is_retired(conn)) &&
                     notifs->buffer.confirmed < notifs->buffer.sent &&
                     list_is_empty(&notifs->queue);
    return out->fence.oldest_unannounced || wants_ack || epoch_is_unconfirmed(out->peer);
}

bool fence_wants_connection(const struct conn *conn)
{
    struct peer_state *peer = conn->out.peer;
    return atomic_load(&peer->cancelled_requests) && atomic_load(&peer->last_cancel) &&
           epoch_is_unconfirmed(peer);
}

bool fence_send(struct conn *conn)
{
    struct initiator *out = &conn->out;
    struct fence *fence = &out->fence;
    if (fence_is_out(conn) || out->got_goodbye || !fence_is_due(conn))
        return false;
    struct header header = {.kind = MESSAGE_FENCE,
                            .tag = (out->window.frames_sent + 1) * MAX_WINDOW_FRAMES,
                            .epoch = atomic_load(&out->peer->epoch),
                            .value = fence->slots};
    if (!conn_send_message(conn, &header, NULL, 0))
        return false;
    fence->announced_epoch = header.epoch;
    fence->oldest_unannounced = 0;
    fence->sent++;
    out->notifs.wants_ack = false;
    return true;
}
