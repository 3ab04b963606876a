/* Notifications, cut into ordered frames and put together again. */
#include "relay/link.h"

#include <stdlib.h>

void link_send_note(kvf_link *link, struct note *note)
{
    note->sent = 0;
    list_append(&link->out.notes, &note->node);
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

bool notes_progress(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (list_is_empty(&out->notes))
        return false;
    struct note *note = CONTAINER_OF(out->notes.next, struct note, node);
    size_t part = min_u64(note->length - note->sent, link->payload_bytes);
    struct header header = {.kind = MESSAGE_NOTE, .tag = note->sent, .value = note->length};
    if (!link_send_message(link, &header, note->message + note->sent, part))
        return false;
    if (link->state == LINK_BROKEN)
        return true;

    /* Room in the carrier says nothing about a peer that owes us answers. */
    link->advanced |= !out->flights_out && !out->batches_out && !out->fence_out;
    out->notes_unconfirmed = true;
    note->sent += part;
    if (note->sent == note->length)
        note_done(link, note);
    return true;
}

void notes_drop(kvf_link *link)
{
    size_t dropped = 0;
    for (struct list *node; (node = list_pop(&link->out.notes)); dropped++)
        note_free(link->out.peer, CONTAINER_OF(node, struct note, node));
    if (dropped)
        kvf_log(KVF_LOG_WARN, "%zu notifications to peer '%s' were not delivered: %s", dropped,
                link->out.peer->name, link->error);
}

kvf_status notes_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct target *in = &link->in;
    struct inbox *inbox = &link->relay->agent->inbox;
    if (header->tag == 0) {
        free(in->letter); /* its request was cancelled part-way */
        in->letter = NULL;
        in->letter_filled = 0;
        kvf_status status =
            letter_new(inbox, in->name, link->relay->backend_name, header->value, &in->letter);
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
    inbox_put(inbox, in->letter);
    in->letter = NULL;
    return KVF_OK;
}
