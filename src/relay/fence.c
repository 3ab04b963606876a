/* Keeping the late frames of a cancelled or failed WRITE from landing on later data.
 *
 * A cancel names the window slots of its own frames, in a FENCE and in each later WRITE frame of
 * the link, so no other request sends anything again. Hardware and other links carry no such news,
 * so their later WRITEs wait for the answer to that FENCE.
 *
 * If the link breaks first, or falls silent while others wait for it, the peer's epoch rises
 * instead. The target then drops all older frames on any link, and the requests that still run send
 * theirs again. Cancels and epochs are numbered from one counter, so a confirmed epoch covers each
 * cancel up to it. */
#include "relay/link.h"

#include "sys/clock.h"

#define RECENT_NS (100 * MILLISECOND)

void fence_init(struct relay_peer *peer)
{
    pthread_mutex_init(&peer->fence_lock, NULL);
    list_init(&peer->fencing_links);
}

static uint64_t next_epoch(const kvf_link *link)
{
    return atomic_fetch_add(&link->relay->agent->last_epoch, 1) + 1;
}

void fence_cancel(struct job *job, uint64_t slots)
{
    struct relay_peer *peer = job->link->out.peer;
    struct fence *fence = &job->link->out.fence;
    if (!job->cancel_epoch)
        atomic_fetch_add(&peer->cancelled_jobs, 1);
    fence->slots |= slots;

    pthread_mutex_lock(&peer->fence_lock);
    job->cancel_epoch = next_epoch(job->link);
    atomic_store(&peer->last_cancel, job->cancel_epoch);
    if (!fence->oldest) {
        fence->oldest = job->cancel_epoch;
        list_append(&peer->fencing_links, &fence->node);
    }
    pthread_mutex_unlock(&peer->fence_lock);
    if (!fence->oldest_unannounced)
        fence->oldest_unannounced = job->cancel_epoch;
}

void fence_forget_job(struct relay_peer *peer, const struct job *job)
{
    if (job->cancel_epoch)
        atomic_fetch_sub(&peer->cancelled_jobs, 1);
}

void fence_orphan_cancels(kvf_link *link)
{
    struct relay_peer *peer = link->out.peer;
    struct fence *fence = &link->out.fence;
    if (!fence->oldest)
        return;
    pthread_mutex_lock(&peer->fence_lock);
    if (!fence->is_needless) {
        raise_to(&peer->epoch, next_epoch(link));
        if (!peer->oldest_orphan || fence->oldest < peer->oldest_orphan)
            peer->oldest_orphan = fence->oldest;
    }
    fence->oldest = fence->oldest_unannounced = 0;
    list_remove(&fence->node);
    pthread_mutex_unlock(&peer->fence_lock);
}

void fence_go_round(kvf_link *link)
{
    if (clock_ns() < atomic_load(&link->out.peer->blocked_ns) + RECENT_NS)
        fence_orphan_cancels(link);
}

void fence_confirm_epoch(kvf_link *link)
{
    struct relay_peer *peer = link->out.peer;
    struct fence *fence = &link->out.fence;
    pthread_mutex_lock(&peer->fence_lock);
    raise_to(&peer->fenced_epoch, fence->announced_epoch);
    if (fence->announced_epoch >= atomic_load(&peer->epoch))
        peer->oldest_orphan = 0;
    fence->oldest = fence->oldest_unannounced;
    if (!fence->oldest)
        list_remove(&fence->node);
    if (!peer->oldest_orphan && list_is_empty(&peer->fencing_links))
        atomic_store(&peer->last_cancel, 0);
    pthread_mutex_unlock(&peer->fence_lock);
}

/* Whether a cancel up to that epoch is unconfirmed. Frames on `by_frames`, unless that is NULL,
 * carry the news of its own cancels and of the orphans, so those do not count. */
static bool is_unconfirmed(struct relay_peer *peer, uint64_t epoch, const kvf_link *by_frames)
{
    pthread_mutex_lock(&peer->fence_lock);
    bool any = !by_frames && peer->oldest_orphan && peer->oldest_orphan <= epoch;
    LIST_FOR_EACH (node, &peer->fencing_links) {
        const kvf_link *link = CONTAINER_OF(node, kvf_link, out.fence.node);
        any |= link != by_frames && link->out.fence.oldest <= epoch;
    }
    pthread_mutex_unlock(&peer->fence_lock);
    return any;
}

bool fence_has_passed(struct relay_peer *peer, uint64_t epoch)
{
    return atomic_load(&peer->fenced_epoch) >= epoch || !is_unconfirmed(peer, epoch, NULL);
}

bool frames_await_fence(const struct job *job)
{
    struct relay_peer *peer = job->link->out.peer;
    if (!job->earlier_cancel || !is_unconfirmed(peer, job->earlier_cancel, job->link))
        return false;
    atomic_store(&peer->blocked_ns, clock_ns());
    job->link->relay->must_poll = true;
    return true;
}

bool job_awaits_fence(const struct job *job)
{
    return frames_await_fence(job) || !fence_has_passed(job->link->out.peer, job->earlier_cancel);
}

static bool epoch_is_unconfirmed(const struct relay_peer *peer)
{
    return atomic_load(&peer->fenced_epoch) < atomic_load(&peer->epoch);
}

/* FENCE is ordered, so its answer also confirms all earlier notifications. */
bool fence_is_due(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    bool wants_tally = (out->wants_tally || out->retired) &&
                       out->outbox.confirmed < out->outbox.sent && list_is_empty(&out->notes);
    return out->fence.oldest_unannounced || wants_tally || epoch_is_unconfirmed(out->peer);
}

bool fence_wants_connection(const kvf_link *link)
{
    struct relay_peer *peer = link->out.peer;
    return atomic_load(&peer->cancelled_jobs) && atomic_load(&peer->last_cancel) &&
           epoch_is_unconfirmed(peer);
}

bool fence_send(kvf_link *link)
{
    struct initiator *out = &link->out;
    struct fence *fence = &out->fence;
    if (fence_is_out(link) || out->dismissed || !fence_is_due(link))
        return false;
    struct header header = {.kind = MESSAGE_FENCE,
                            .tag = (out->frames_sent + 1) * KVF_MAX_WINDOW,
                            .epoch = atomic_load(&out->peer->epoch),
                            .value = fence->slots};
    if (!link_send_message(link, &header, NULL, 0))
        return false;
    fence->announced_epoch = header.epoch;
    fence->oldest_unannounced = 0;
    fence->sent++;
    out->wants_tally = false;
    return true;
}

void fence_take_answer(kvf_link *link, const struct header *answer)
{
    link->advanced = true;
    link->out.fence.answered++;
    fence_confirm_epoch(link);
    outbox_confirm(link, answer->value);
}
