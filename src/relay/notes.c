/* Sending notifications, cut into ordered frames. See delivery.c for the target.
 *
 * A WRITE's notification is part of its request: it takes a slot of the window, and the request
 * ends with its answer. Any other is on its own once it has left, and the outbox sees to the rest.
 */
#include "relay/link.h"

#include "sys/clock.h"

#include <stdlib.h>

#define MOST_TAGS_BYTES (sizeof(uint32_t) + KVF_MAX_WINDOW * sizeof(uint64_t))

static size_t longest_part(const kvf_link *link)
{
    return link->payload_bytes - MOST_TAGS_BYTES;
}

static bool is_of_write(const struct note *note)
{
    return note->job && note->job->op == KVF_WRITE;
}

/* The target then holds it until the frames have landed, which saves a round trip. */
bool note_may_precede_acks(const struct job *job)
{
    return job->op == KVF_WRITE && job->note.length && job->note.length <= longest_part(job->link);
}

void link_send_note(kvf_link *link, struct note *note)
{
    note->sent = 0;
    list_append(&link->out.notes, &note->node);
    if (note->job) {
        note->accepted_ns = link->relay->now_ns;
        link->out.allowance.ask_after_ns = 0; /* its request deserves a fresh answer */
    }
    link_activate(link);
}

void note_done(kvf_link *link, struct note *note)
{
    list_remove(&note->node);
    if (note->job)
        job_finish(note->job);
    else
        note_free(link->out.peer, note);
}

void note_free(struct relay_peer *peer, struct note *note)
{
    atomic_fetch_sub(&peer->queued_note_bytes, note_footprint(note->length));
    free(note);
}

/* The link of a peer that was removed and added again still delivers what it was given. */
static bool awaits_predecessor(kvf_link *link)
{
    for (struct list *node = link->node.previous;
         link->follows_another && node != &link->relay->links; node = node->previous) {
        const kvf_link *other = CONTAINER_OF(node, kvf_link, node);
        if (!other->inbound && other->is_first_lane && other->out.retired && !other->closing &&
            other->out.peer->instance == link->out.peer->instance &&
            outbox_oldest_ns(other) != NEVER)
            return true;
    }
    link->follows_another = false;
    return false;
}

static void list_unanswered_tags(const struct job *job, char *to)
{
    size_t bytes = 0;
    for (size_t i = 0, left = job->frames_out; left; i++) {
        const struct flight *flight = &job->link->out.flights[i];
        if (flight->job != job)
            continue;
        store_u64(to + sizeof(uint32_t) + bytes, flight->tag);
        bytes += sizeof(uint64_t);
        left--;
    }
    store_u32(to, (uint32_t)bytes);
}

/* Returns false when the channel or the window is full. */
static bool send_part(kvf_link *link, struct note *note, size_t part)
{
    struct initiator *out = &link->out;
    bool takes_slot = is_of_write(note) && note->sent + part == note->length;
    if (takes_slot && out->flights_out == KVF_MAX_WINDOW)
        return false;
    size_t tags_bytes =
        takes_slot ? sizeof(uint32_t) + note->job->frames_out * sizeof(uint64_t) : 0;
    char *frame = link_frame_begin(link, HEADER_BYTES + tags_bytes + part, true);
    if (!frame)
        return false;
    struct header header = {
        .kind = MESSAGE_NOTE, .count = (uint32_t)note->sent, .value = note->length};
    if (takes_slot) {
        list_unanswered_tags(note->job, frame + HEADER_BYTES);
        header.tag = flight_start(note->job, 0);
        header.epoch = atomic_load(&out->peer->epoch);
        header.code = (uint16_t)out->generation;
    }
    header_store(frame, &header);
    memcpy(frame + HEADER_BYTES + tags_bytes, note->message + note->sent, part);
    link_frame_send(link, HEADER_BYTES + tags_bytes + part);
    out->note_frames_sent++;
    return true;
}

static void note_has_left(kvf_link *link, struct note *note)
{
    if (is_of_write(note)) {
        list_remove(&note->node);
        note->job->note_is_sent = true;
    } else {
        outbox_enter(link, note);
        note_done(link, note);
    }
    if (link->state != LINK_BROKEN)
        allowance_top_up(link);
}

bool notes_progress(kvf_link *link)
{
    struct initiator *out = &link->out;
    out->note_is_blocked = false;
    if (outbox_is_resuming(link))
        return outbox_ask(link);
    if (list_is_empty(&out->notes) || awaits_predecessor(link))
        return false;
    struct note *note = CONTAINER_OF(out->notes.next, struct note, node);
    if (!allowance_covers(link, note))
        return allowance_ask_for(link, note);
    if (!is_of_write(note) && !outbox_make_room(link, note)) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for the copy of a notification");
        return true;
    }
    size_t part = min_u64(note->length - note->sent, longest_part(link));
    out->note_is_blocked = !send_part(link, note, part);
    /* A request can still fail. Any other note may have arrived, so the outbox must have it. */
    if (out->note_is_blocked || (link->state == LINK_BROKEN && note->job))
        return !out->note_is_blocked;

    /* Room in the carrier says nothing about a peer that owes us answers. */
    link->advanced |= !initiator_awaits_data(link);
    if (!note->sent)
        allowance_spend(link, note);
    note->sent += part;
    if (note->sent == note->length)
        note_has_left(link, note);
    return true;
}

bool relay_flush_notes(struct relay *relay, const char *peer, uint64_t before_ns)
{
    bool any = false;
    LIST_FOR_EACH (node, &relay->links) {
        kvf_link *link = CONTAINER_OF(node, kvf_link, node);
        if (link->inbound || outbox_oldest_ns(link) >= before_ns ||
            (peer && strcmp(peer, link->out.peer->name) != 0))
            continue;
        link->out.wants_tally = any = true;
        link_activate(link);
    }
    return any;
}

void notes_refused(kvf_link *link)
{
    struct initiator *out = &link->out;
    LIST_FOR_EACH (node, &out->jobs) {
        struct job *job = CONTAINER_OF(node, struct job, node);
        if (job->frames_out)
            list_remove(&job->note.node); /* it is queued again once the data has arrived */
        else if (list_is_linked(&job->note.node))
            job_fail(job,
                     KVF_FAIL(KVF_ERR_LIMIT,
                              "the data has arrived, but not the notification: " INBOX_IS_FULL));
    }
    if (out->retired) {
        outbox_expire(link, NEVER, INBOX_IS_FULL);
    } else if (!list_is_empty(&out->notes) && !out->notes_refused) {
        out->notes_refused = true;
        atomic_fetch_add(&out->peer->refused_links, 1);
    }
}

void notes_resume(kvf_link *link)
{
    if (link->out.notes_refused)
        atomic_fetch_sub(&link->out.peer->refused_links, 1);
    link->out.notes_refused = false;
}
