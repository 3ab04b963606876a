/* Back-pressure on notifications. A link sends only as many bytes of them as the target has
 * allowed, and asks for more before it runs out. So a full inbox loses none and stalls no data. */
#include "relay/link.h"

#include "sys/clock.h"

#define ASKING_PAUSE_NS (50 * MILLISECOND)
/* For what an earlier connection still holds, if its end was never reported. */
#define PREDECESSOR_PATIENCE_NS SECOND

/* ---- The initiator ---- */

static bool ask(kvf_link *link, uint64_t bytes)
{
    struct allowance *allowance = &link->out.allowance;
    if (allowance->is_asking)
        return false;
    if (link->relay->now_ns < allowance->ask_after_ns) {
        link->relay->tick_wanted = true;
        return false;
    }
    struct header request = {.kind = MESSAGE_ASK, .value = max_u64(bytes, NOTE_ALLOWANCE)};
    allowance->is_asking = link_send_message(link, &request, NULL, 0);
    allowance->asks++;
    allowance->spent_since_asking = 0;
    allowance->notes_before_asking = link->out.outbox.sent;
    return allowance->is_asking;
}

bool allowance_covers(const kvf_link *link, const struct note *note)
{
    return note->sent || note_cost(note->length) <= link->out.allowance.bytes;
}

bool allowance_ask_for(kvf_link *link, const struct note *note)
{
    return ask(link, note_cost(note->length));
}

void allowance_spend(kvf_link *link, const struct note *note)
{
    link->out.allowance.bytes -= min_u64(note_cost(note->length), link->out.allowance.bytes);
    link->out.allowance.spent_since_asking += note_cost(note->length);
}

void allowance_top_up(kvf_link *link)
{
    if (link->out.allowance.bytes < NOTE_ALLOWANCE / 2)
        ask(link, NOTE_ALLOWANCE);
}

void allowance_take_answer(kvf_link *link, const struct header *answer)
{
    struct initiator *out = &link->out;
    struct allowance *allowance = &out->allowance;
    allowance->is_asking = false;
    link->advanced |= !initiator_awaits_data(link);
    /* Whatever the target says, the outbox then holds no more than an allowance or two. */
    outbox_confirm(link, allowance->notes_before_asking);
    uint64_t allowed = min_u64(answer->value, note_cost(KVF_MAX_NOTIFICATION_BYTES));
    if (allowed) {
        allowance->bytes = allowed - min_u64(allowance->spent_since_asking, allowed);
        notes_resume(link);
        return;
    }
    retry_reset(link);
    allowance->ask_after_ns = link->relay->now_ns + ASKING_PAUSE_NS;
    if (!list_is_empty(&out->notes) &&
        !allowance_covers(link, CONTAINER_OF(out->notes.next, struct note, node)))
        notes_refused(link);
}

/* ---- The target ---- */

/* A link that the initiator has given up, whose notifications must arrive before this one's. */
static kvf_link *find_predecessor(const kvf_link *link)
{
    for (struct list *node = link->node.previous; node != &link->relay->links;
         node = node->previous) {
        kvf_link *other = CONTAINER_OF(node, kvf_link, node);
        if (other->inbound && other->is_first_lane && other->state == LINK_READY &&
            other->in.origin == link->in.origin && other->in.hello.epoch <= link->in.hello.epoch)
            return other;
    }
    return NULL;
}

static bool allow(kvf_link *link, uint64_t bytes)
{
    struct target *in = &link->in;
    struct inbox *inbox = &link->relay->agent->inbox;
    inbox_unreserve(inbox, &in->reserved_bytes);
    if (!inbox_admit(inbox, in->sender, bytes, &in->reserved_bytes))
        return false;
    in->allowed_bytes = bytes;
    return true;
}

bool allowance_begin(kvf_link *link)
{
    link->follows_another = link->is_first_lane && find_predecessor(link);
    return !link->follows_another && allow(link, NOTE_ALLOWANCE);
}

void allowance_take_request(kvf_link *link, const struct header *request)
{
    struct target *in = &link->in;
    if (in->asked_bytes || !request->value ||
        request->value > note_cost(KVF_MAX_NOTIFICATION_BYTES)) {
        link_malformed(link, "a request to send notifications is out of turn");
        return;
    }
    in->asked_bytes = request->value;
    in->asked_ns = link->relay->now_ns;
    if (!allowance_answer(link))
        link_activate(link);
}

bool allowance_answer(kvf_link *link)
{
    struct target *in = &link->in;
    while (link->follows_another) {
        kvf_link *earlier = find_predecessor(link);
        if (!earlier)
            break;
        if (link->relay->now_ns - in->asked_ns < PREDECESSOR_PATIENCE_NS) {
            link->relay->tick_wanted = true;
            return false;
        }
        link_supersede(earlier);
    }
    link->follows_another = false;
    uint64_t allowed = allow(link, in->asked_bytes) ? in->asked_bytes : 0;
    in->asked_bytes = 0;
    target_reply(link, (struct header){.kind = MESSAGE_ALLOW, .value = allowed});
    return true;
}

kvf_status allowance_charge(kvf_link *link, uint64_t length)
{
    struct target *in = &link->in;
    if (note_cost(length) > in->allowed_bytes)
        return KVF_FAIL(KVF_ERR_MISMATCH, "more notifications came than were allowed");
    in->allowed_bytes -= note_cost(length);
    return KVF_OK;
}
