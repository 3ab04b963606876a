/* Notifications, cut into ordered frames and put together again. */
#include "relay/link.h"

#include <stdlib.h>

void link_send_note(kvf_link *link, struct note *note)
{
    note->sent = 0;
    list_append(&link->out.notes, &note->node);
    if (note->job)
        link->out.allowance.ask_after_ns = 0; /* its request deserves a fresh answer */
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
            other->out.peer->instance == link->out.peer->instance)
            return true;
    }
    link->follows_another = false;
    return false;
}

bool notes_progress(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (outbox_is_resuming(link))
        return outbox_ask(link);
    if (list_is_empty(&out->notes) || awaits_predecessor(link))
        return false;
    struct note *note = CONTAINER_OF(out->notes.next, struct note, node);
    if (!allowance_covers(link, note))
        return allowance_ask_for(link, note);
    if (!outbox_make_room(link, note)) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for the copy of a notification");
        return true;
    }
    size_t part = min_u64(note->length - note->sent, link->payload_bytes);
    struct header header = {.kind = MESSAGE_NOTE, .tag = note->sent, .value = note->length};
    if (!link_send_message(link, &header, note->message + note->sent, part))
        return false;
    /* A request can still fail. Any other note may have arrived, so the outbox must have it. */
    if (link->state == LINK_BROKEN && note->job)
        return true;

    /* Room in the carrier says nothing about a peer that owes us answers. */
    link->advanced |= !initiator_awaits_data(link);
    out->notes_unconfirmed = true;
    if (!note->sent)
        allowance_spend(link, note);
    note->sent += part;
    if (note->sent == note->length) {
        outbox_enter(link, note);
        note_done(link, note);
        if (link->state != LINK_BROKEN)
            allowance_top_up(link);
    }
    return true;
}

void notes_drop(kvf_link *link, const char *why)
{
    size_t dropped = 0;
    for (struct list *node; (node = list_pop(&link->out.notes)); dropped++)
        note_free(link->out.peer, CONTAINER_OF(node, struct note, node));
    notes_resume(link);
    if (dropped)
        kvf_log(KVF_LOG_WARN, "%zu notifications to peer '%s' were not delivered: %s", dropped,
                link->out.peer->name, why);
}

void notes_refused(kvf_link *link)
{
    struct initiator *out = &link->out;
    LIST_FOR_EACH (node, &out->jobs) {
        struct job *job = CONTAINER_OF(node, struct job, node);
        if (list_is_linked(&job->note.node))
            job_fail(job,
                     KVF_FAIL(KVF_ERR_LIMIT,
                              "the data has arrived, but not the notification: " INBOX_IS_FULL));
    }
    if (out->retired) {
        notes_drop(link, INBOX_IS_FULL);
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

kvf_status notes_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct target *in = &link->in;
    struct inbox *inbox = &link->relay->agent->inbox;
    if (in->is_superseded) {
        read_raw(body, body->left);
        return KVF_OK;
    }
    if (header->tag == 0) {
        free(in->letter); /* its request was cancelled part-way */
        in->letter = NULL;
        in->letter_filled = 0;
        kvf_status status =
            letter_new(in->name, link->relay->backend_name, header->value, &in->letter);
        if (!status)
            status = allowance_charge(link, header->value);
        if (status)
            return status;
    }

    size_t part = body->left;
    if (!in->letter || header->tag != in->letter_filled ||
        part > in->letter->notification.length - in->letter_filled)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the parts of a notification do not fit together");
    memcpy(in->letter->message + in->letter_filled, read_raw(body, part), part);
    in->letter_filled += part;
    if (in->letter_filled < in->letter->notification.length)
        return KVF_OK;
    kvf_status status =
        link->direct_threshold == UINT64_MAX ? KVF_OK : gpus_flush_rdma(&link->relay->agent->gpus);
    if (status)
        return status;
    bool was_reserved = note_cost(in->letter_filled) > NOTE_ALLOWANCE;
    inbox_put(inbox, in->sender, in->letter);
    tally_count(link);
    if (was_reserved)
        inbox_unreserve(inbox, &in->reserved_bytes);
    in->letter = NULL;
    return KVF_OK;
}
