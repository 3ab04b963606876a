/* What a broken link still owes its peer passes to a successor: notifications, for the stall
 * timeout, and a fence, for as long as a request's owner may ask about it. */
#include "relay/link.h"

#include "sys/clock.h"

#define FIRST_BACKOFF_NS (50 * MILLISECOND)
#define MAX_BACKOFF_NS SECOND
#define MAX_ATTEMPTS_AFTER_REMOVAL 32 /* for a fence alone */
/* By then the kernel's own retransmits of a handshake are seconds apart. */
#define STALE_ATTEMPT_NS SECOND

void retry_reset(kvf_link *link)
{
    link->out.retry.attempts = 0;
    link->out.retry.contact_ns = link->relay->now_ns;
}

static uint64_t backoff_ns(const kvf_link *link)
{
    unsigned attempts = link->out.retry.attempts;
    uint64_t longest = min_u64(MAX_BACKOFF_NS, link->relay->agent->greeting_ns / 8);
    return attempts ? min_u64(FIRST_BACKOFF_NS << min_u64(attempts - 1, 16), longest) : 0;
}

static void expire_notes(kvf_link *link, const char *why)
{
    const struct initiator *out = &link->out;
    uint64_t stall_ns = link->relay->agent->stall_ns;
    uint64_t now_ns = clock_ns();
    /* A connection that worked may have been lost alone, however long it took to notice. */
    bool was_working = out->welcomed && !out->retry.attempts;
    if (stall_ns && !was_working && now_ns - out->retry.contact_ns >= stall_ns)
        outbox_expire(link, now_ns - stall_ns, why);
}

static bool is_owed_anything(const kvf_link *link, bool is_retired)
{
    if (outbox_oldest_ns(link) != NEVER)
        return true;
    return fence_wants_connection(link) &&
           (!is_retired || link->out.retry.attempts < MAX_ATTEMPTS_AFTER_REMOVAL);
}

static void open_successor(kvf_link *link, kvf_link **slot)
{
    struct initiator *out = &link->out;
    kvf_link *successor = link_new_outbound(link->relay, out->peer, &out->itinerary, slot);
    if (!successor)
        return;
    /* In the same place, since the order of the links is that of their notifications. */
    list_remove(&successor->node);
    list_append(link->node.next, &successor->node);
    successor->out.retired = !slot;
    successor->out.retry = (struct retry){.attempts = out->retry.attempts + 1,
                                          .contact_ns = out->retry.contact_ns,
                                          .connect_ns = clock_ns() + backoff_ns(link),
                                          .is_unattended = true};
    outbox_hand_on(link, successor);
    link_activate(successor);
}

void link_hand_over(kvf_link *link, kvf_status status, const char *why)
{
    struct initiator *out = &link->out;
    kvf_link **slot = out->slot;
    if (status != KVF_ERR_CLOSED && !atomic_exchange(&out->peer->broken, true))
        kvf_log(KVF_LOG_INFO, "lost peer '%s': %s", out->peer->name, why);
    link_retire(link, status, why);
    fence_orphan_cancels(link);

    if (out->is_final)
        outbox_close(link, why);
    expire_notes(link, why);
    bool may_heal =
        status != KVF_ERR_CLOSED && status != KVF_ERR_MISMATCH && !link->relay->is_closing;
    if (may_heal && is_owed_anything(link, !slot))
        open_successor(link, slot);
    outbox_close(link, why);
}

bool backoff_progress(kvf_link *link)
{
    if (clock_ns() < link->out.retry.connect_ns) {
        link->relay->tick_wanted = true;
        return false;
    }
    link_connect(link);
    return true;
}

void link_connect_now(kvf_link *link)
{
    struct retry *retry = &link->out.retry;
    if (!retry->is_unattended || link->out.welcomed || link->state == LINK_BROKEN)
        return;
    retry->is_unattended = false;
    link->waits[WAIT_HANDSHAKE].waited_ns = 0;
    if (link->state == LINK_BACKOFF || clock_ns() - retry->connect_ns >= STALE_ATTEMPT_NS)
        link_connect(link);
}
