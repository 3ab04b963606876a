/* The initiator's copies of notifications that the target has not confirmed. When a link breaks, a
 * new one asks how many of them arrived, and sends the rest. See tally.c for the target. */
#include "relay/link.h"

#include "sys/clock.h"

#include <stdlib.h>

/* So that a steady flow of short notifications allocates nothing. */
#define FIRST_ROOM (8 * KIB)
#define KEPT_CAPACITY (64 * KIB)

static uint64_t unconfirmed(const struct outbox *outbox)
{
    return outbox->sent - outbox->confirmed;
}

static void clear(struct outbox *outbox)
{
    free(outbox->copies.data);
    *outbox = (struct outbox){0};
}

static struct note read_copy(struct reader *copies)
{
    uint64_t accepted_ns = read_u64(copies);
    struct kvf_bytes message = read_bytes(copies);
    return (struct note){
        .message = message.data, .length = message.length, .accepted_ns = accepted_ns};
}

static uint64_t oldest_copy_ns(const struct outbox *outbox)
{
    return unconfirmed(outbox) ? load_u64(outbox->copies.data) : NEVER;
}

/* Those among the link's first `count` that were accepted before then. Returns how many. */
static uint64_t drop_copies(struct outbox *outbox, uint64_t count, uint64_t before_ns)
{
    struct writer *copies = &outbox->copies;
    struct reader rest = {.data = copies->data, .left = copies->length};
    uint64_t dropped = 0;
    for (; outbox->confirmed + dropped < count && rest.left && load_u64(rest.data) < before_ns;
         dropped++)
        read_copy(&rest);
    if (!dropped)
        return 0;
    outbox->confirmed += dropped;
    memmove(copies->data, rest.data, rest.left);
    copies->length = rest.left;
    if (!copies->length && copies->capacity > KEPT_CAPACITY) {
        free(copies->data);
        *copies = (struct writer){0};
    }
    return dropped;
}

static void confirm(kvf_link *link, struct outbox *outbox, uint64_t count)
{
    if (drop_copies(outbox, count, NEVER))
        retry_reset(link);
}

bool outbox_make_room(kvf_link *link, const struct note *note)
{
    struct writer *copies = &link->out.outbox.copies;
    size_t room = sizeof(uint64_t) + sizeof(uint32_t) + note->length;
    return writer_reserve(copies, max_u64(room, copies->data ? 0 : FIRST_ROOM));
}

void outbox_enter(kvf_link *link, const struct note *note)
{
    struct outbox *outbox = &link->out.outbox;
    write_u64(&outbox->copies, note->accepted_ns);
    write_bytes(&outbox->copies, (struct kvf_bytes){note->message, note->length});
    outbox->sent++;
}

void outbox_confirm(kvf_link *link, uint64_t count)
{
    confirm(link, &link->out.outbox, count);
}

uint64_t outbox_oldest_ns(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    uint64_t oldest_ns =
        min_u64(oldest_copy_ns(&out->outbox), oldest_copy_ns(&out->inheritance.outbox));
    LIST_FOR_EACH (node, &out->notes) {
        const struct note *note = CONTAINER_OF(node, struct note, node);
        if (!note->job)
            return min_u64(oldest_ns, note->accepted_ns);
    }
    return oldest_ns;
}

static struct outbox *unsettled_outbox(kvf_link *link)
{
    return outbox_is_resuming(link) ? &link->out.inheritance.outbox : &link->out.outbox;
}

void outbox_expire(kvf_link *link, uint64_t before_ns, const char *why)
{
    struct initiator *out = &link->out;
    uint64_t lost = drop_copies(unsettled_outbox(link), UINT64_MAX, before_ns);
    LIST_FOR_EACH (node, &out->notes) {
        struct note *note = CONTAINER_OF(node, struct note, node);
        if (note->accepted_ns >= before_ns)
            break;
        note_done(link, note);
        lost++;
    }
    notes_resume(link);
    losses_add(&link->relay->agent->losses, out->peer->name, lost, why);
}

void outbox_close(kvf_link *link, const char *why)
{
    struct initiator *out = &link->out;
    outbox_expire(link, NEVER, why);
    clear(&out->outbox);
    clear(&out->inheritance.outbox);
    out->is_final = true;
}

/* ---- From a broken link to the next ---- */

void outbox_hand_on(kvf_link *link, kvf_link *successor)
{
    struct inheritance *inheritance = &successor->out.inheritance;
    struct outbox *outbox = unsettled_outbox(link);
    if (outbox_oldest_ns(link) == NEVER)
        return;
    inheritance->outbox = *outbox;
    *outbox = (struct outbox){0};
    for (struct list *node; (node = list_pop(&link->out.notes)); inheritance->unsent++)
        link_send_note(successor, CONTAINER_OF(node, struct note, node));
}

bool outbox_ask(kvf_link *link)
{
    struct inheritance *inheritance = &link->out.inheritance;
    if (inheritance->has_asked)
        return false;
    struct header resume = {.kind = MESSAGE_RESUME, .tag = inheritance->outbox.ticket};
    inheritance->has_asked = link_send_message(link, &resume, NULL, 0);
    return inheritance->has_asked;
}

/* Returns how many there was memory for. */
static uint64_t queue_again(kvf_link *link, const struct outbox *outbox)
{
    uint64_t queued = 0;
    struct initiator *out = &link->out;
    struct list *newer = out->notes.next;
    for (struct reader rest = {.data = outbox->copies.data, .left = outbox->copies.length};
         rest.left; queued++) {
        struct note copy = read_copy(&rest);
        struct note *note = malloc(note_footprint(copy.length));
        if (!note)
            return queued;
        *note = copy;
        note->message = memcpy(note + 1, copy.message, copy.length);
        atomic_fetch_add(&out->peer->queued_note_bytes, note_footprint(note->length));
        list_append(newer, &note->node);
    }
    return queued;
}

static void renounce(kvf_link *link)
{
    struct initiator *out = &link->out;
    for (size_t i = 0; i < out->inheritance.unsent && !list_is_empty(&out->notes); i++)
        note_done(link, CONTAINER_OF(out->notes.next, struct note, node));
    losses_add(&link->relay->agent->losses, out->peer->name,
               unconfirmed(&out->inheritance.outbox) + out->inheritance.unsent,
               "it has revoked or forgotten the connection that they were on");
}

static void settle_inheritance(kvf_link *link, const struct header *tally)
{
    struct initiator *out = &link->out;
    struct outbox *earlier = &out->inheritance.outbox;
    confirm(link, earlier, tally->value);
    if (tally->flags & FLAG_FINAL)
        renounce(link);
    else
        losses_add(&link->relay->agent->losses, out->peer->name,
                   unconfirmed(earlier) - queue_again(link, earlier), "out of memory");
    link->advanced = true;
    clear(earlier);
}

void outbox_take_tally(kvf_link *link, const struct header *tally)
{
    struct initiator *out = &link->out;
    if (out->is_final)
        return;
    if (!out->outbox.ticket)
        out->outbox.ticket = tally->tag;
    else if (tally->tag == out->outbox.ticket)
        outbox_confirm(link, tally->value);
    else if (outbox_is_resuming(link) && tally->tag == out->inheritance.outbox.ticket)
        settle_inheritance(link, tally);
    else
        link_malformed(link, "a tally of notifications is for no known connection");
}
