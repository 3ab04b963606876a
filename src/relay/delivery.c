/* The target's side of notifications: putting their parts together, and holding a WRITE's until its
 * frames have landed. See notes.c for the initiator. */
#include "relay/link.h"

#include <stdlib.h>

struct held_note {
    struct list node;
    struct header header;
    struct letter *letter;
    size_t tag_count;
    uint64_t tags[KVF_MAX_WINDOW]; /* of the frames that have yet to land */
};

static void fail(kvf_link *link, kvf_status status)
{
    link->in.tally.is_final = true; /* it would break the next link too */
    kvf_link_break(link, status, "%s", kvf_last_error());
}

/* Takes the letter over. */
static void deliver(kvf_link *link, const struct header *header, struct letter *letter)
{
    struct relay_agent *agent = link->relay->agent;
    kvf_status status =
        link->direct_threshold == UINT64_MAX ? KVF_OK : gpus_flush_rdma(&agent->gpus);
    if (status) {
        free(letter);
        fail(link, status);
        return;
    }
    inbox_append(&agent->inbox, link->in.sender, letter);
    /* Before the wake, since a program that was waiting for this may exit at once. */
    if (header->tag)
        target_reply(link, (struct header){.kind = MESSAGE_ACK, .tag = header->tag});
    else
        tally_count(link);
    inbox_wake(&agent->inbox);
}

/* Delivers or rejects it, and returns true, unless one of its frames is still to come. */
static bool settle(kvf_link *link, struct held_note *note)
{
    const struct target *in = &link->in;
    bool is_fenced = target_has_fenced(link, &note->header);
    for (size_t i = note->tag_count; i--;) {
        uint64_t tag = note->tags[i];
        is_fenced |= tag < in->lowest_tags[slot_of_tag(tag)];
        if (tag <= in->landed_tags[slot_of_tag(tag)])
            note->tags[i] = note->tags[--note->tag_count];
    }
    if (is_fenced) {
        free(note->letter);
        target_reject(link, note->header.tag, REJECT_FENCED, 0);
    } else if (!note->tag_count) {
        deliver(link, &note->header, note->letter);
    }
    return is_fenced || !note->tag_count;
}

void delivery_release(kvf_link *link)
{
    LIST_FOR_EACH (node, &link->in.held_notes) {
        struct held_note *note = CONTAINER_OF(node, struct held_note, node);
        if (link->state == LINK_BROKEN || !settle(link, note))
            continue;
        list_remove(node);
        link->in.held_note_count--;
        free(note);
    }
}

/* Takes the letter over. */
static void deliver_after(kvf_link *link, const struct header *header, struct letter *letter,
                          struct kvf_bytes tags)
{
    struct target *in = &link->in;
    struct held_note note;
    note.header = *header;
    note.letter = letter;
    note.tag_count = tags.length / sizeof(uint64_t);
    for (size_t i = 0; i < note.tag_count; i++)
        note.tags[i] = load_u64((const char *)tags.data + i * sizeof(uint64_t));
    if (settle(link, &note))
        return;
    struct held_note *held = malloc(sizeof *held);
    if (!held) {
        free(letter);
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for a notification");
        return;
    }
    *held = note;
    list_append(&in->held_notes, &held->node);
    in->held_note_count++;
}

static kvf_status begin_letter(kvf_link *link, uint64_t length)
{
    struct target *in = &link->in;
    free(in->letter); /* its request was cancelled part-way */
    in->letter = NULL;
    in->letter_filled = 0;
    kvf_status status = letter_new(in->name, link->relay->backend_name, length, &in->letter);
    return status ? status : allowance_charge(link, length);
}

static kvf_status take_part(kvf_link *link, const struct header *header, struct reader *body)
{
    struct target *in = &link->in;
    struct kvf_bytes tags = header->tag ? read_bytes(body) : (struct kvf_bytes){NULL, 0};
    kvf_status status = header->count ? KVF_OK : begin_letter(link, header->value);
    if (status)
        return status;
    size_t part = body->left;
    if (body->failed || !in->letter || header->count != in->letter_filled ||
        part > in->letter->notification.length - in->letter_filled)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the parts of a notification do not fit together");
    /* This bounds what is held: a window of notifications, each of one frame. */
    if (tags.length && (tags.length > KVF_MAX_WINDOW * sizeof(uint64_t) || header->count ||
                        in->held_note_count == KVF_MAX_WINDOW))
        return KVF_FAIL(KVF_ERR_MISMATCH, "a notification waits for more than a window allows");
    memcpy(in->letter->message + in->letter_filled, read_raw(body, part), part);
    in->letter_filled += part;
    if (in->letter_filled < in->letter->notification.length)
        return KVF_OK;

    struct letter *letter = in->letter;
    in->letter = NULL;
    if (header->tag)
        deliver_after(link, header, letter, tags);
    else
        deliver(link, header, letter);
    if (note_cost(in->letter_filled) > NOTE_ALLOWANCE)
        inbox_unreserve(&link->relay->agent->inbox, &in->reserved_bytes);
    return KVF_OK;
}

void delivery_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    kvf_status status = take_part(link, header, body);
    if (status)
        fail(link, status);
}

void delivery_close(kvf_link *link)
{
    for (struct list *node; (node = list_pop(&link->in.held_notes));) {
        struct held_note *note = CONTAINER_OF(node, struct held_note, node);
        free(note->letter);
        free(note);
    }
    free(link->in.letter);
}
