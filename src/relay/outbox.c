/* The initiator's copies of notifications that the target has not confirmed. When a link breaks, a
 * new one asks how many of them arrived, and sends the rest. See tally.c for the target. */
#include "relay/link.h"

#include <inttypes.h>
#include <stdlib.h>

/* So that a steady flow of short notifications allocates nothing. */
#define FIRST_ROOM (8 * KIB)
#define KEPT_CAPACITY (64 * KIB)
/* In a row, with no notification confirmed. */
#define MOST_RESUMPTIONS 3

static uint64_t unconfirmed(const struct outbox *outbox)
{
    return outbox->sent - outbox->confirmed;
}

static void clear(struct outbox *outbox)
{
    free(outbox->copies.data);
    *outbox = (struct outbox){0};
}

static void confirm(struct outbox *outbox, uint64_t count)
{
    struct writer *copies = &outbox->copies;
    count = min_u64(count, outbox->sent);
    if (count <= outbox->confirmed)
        return;
    struct reader rest = {.data = copies->data, .left = copies->length};
    for (; outbox->confirmed < count; outbox->confirmed++)
        read_bytes(&rest);
    memmove(copies->data, rest.data, rest.left);
    copies->length = rest.left;
    outbox->resumptions = 0;
    if (!copies->length && copies->capacity > KEPT_CAPACITY) {
        free(copies->data);
        *copies = (struct writer){0};
    }
}

bool outbox_make_room(kvf_link *link, const struct note *note)
{
    struct outbox *outbox = &link->out.outbox;
    size_t room = max_u64(sizeof(uint32_t) + note->length, outbox->copies.data ? 0 : FIRST_ROOM);
    return !outbox->ticket || writer_reserve(&outbox->copies, room);
}

void outbox_enter(kvf_link *link, const struct note *note)
{
    struct outbox *outbox = &link->out.outbox;
    if (!outbox->ticket)
        return;
    write_bytes(&outbox->copies, (struct kvf_bytes){note->message, note->length});
    outbox->sent++;
}

void outbox_confirm(kvf_link *link, uint64_t count)
{
    confirm(&link->out.outbox, count);
}

void outbox_close(kvf_link *link, const char *why)
{
    struct initiator *out = &link->out;
    uint64_t unsure = unconfirmed(&out->outbox) + unconfirmed(&out->inheritance.outbox);
    if (unsure && link->failure != KVF_ERR_CLOSED)
        kvf_log(KVF_LOG_INFO, "%" PRIu64 " notifications to peer '%s' may not have arrived: %s",
                unsure, out->peer->name, why);
    clear(&out->outbox);
    clear(&out->inheritance.outbox);
    out->is_final = true;
}

/* ---- From a broken link to the next ---- */

static struct outbox *unsettled_outbox(kvf_link *link)
{
    return outbox_is_resuming(link) ? &link->out.inheritance.outbox : &link->out.outbox;
}

bool outbox_wants_successor(kvf_link *link)
{
    struct initiator *out = &link->out;
    const struct outbox *outbox = unsettled_outbox(link);
    bool is_hopeless = link->failure == KVF_ERR_CLOSED || link->failure == KVF_ERR_MISMATCH ||
                       link->failure == KVF_ERR_NO_MEMORY ||
                       (link->failure == KVF_ERR_STALLED && !out->welcomed);
    bool can_avoid_repeats = outbox->ticket || !out->welcomed; /* none leaves before WELCOME */
    return can_avoid_repeats && !out->is_final && !is_hopeless &&
           outbox->resumptions < MOST_RESUMPTIONS &&
           (unconfirmed(outbox) || !list_is_empty(&out->notes));
}

void outbox_hand_on(kvf_link *link, kvf_link *successor)
{
    struct inheritance *inheritance = &successor->out.inheritance;
    struct outbox *outbox = unsettled_outbox(link);
    /* Without a ticket there is no tally to ask for, and only the count of tries carries over. */
    struct outbox *heir = outbox->ticket ? &inheritance->outbox : &successor->out.outbox;
    *heir = *outbox;
    heir->resumptions++;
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

static kvf_status queue_again(kvf_link *link, const struct outbox *outbox)
{
    struct initiator *out = &link->out;
    struct list *newer = out->notes.next;
    for (struct reader rest = {.data = outbox->copies.data, .left = outbox->copies.length};
         rest.left;) {
        struct kvf_bytes message = read_bytes(&rest);
        struct note *note = malloc(note_footprint(message.length));
        if (!note)
            return FAIL_NO_MEMORY("a notification");
        *note = (struct note){.message = memcpy(note + 1, message.data, message.length),
                              .length = message.length};
        atomic_fetch_add(&out->peer->queued_note_bytes, note_footprint(note->length));
        list_append(newer, &note->node);
    }
    return KVF_OK;
}

static void renounce(kvf_link *link)
{
    struct initiator *out = &link->out;
    for (size_t i = 0; i < out->inheritance.unsent && !list_is_empty(&out->notes); i++)
        note_done(link, CONTAINER_OF(out->notes.next, struct note, node));
    kvf_log(KVF_LOG_WARN,
            "%" PRIu64 " notifications to peer '%s' may not have arrived: it has revoked or "
            "forgotten the connection that they were on",
            unconfirmed(&out->inheritance.outbox) + out->inheritance.unsent, out->peer->name);
}

static void settle_inheritance(kvf_link *link, const struct header *tally)
{
    struct initiator *out = &link->out;
    struct outbox *earlier = &out->inheritance.outbox;
    kvf_status status = KVF_OK;
    confirm(earlier, tally->value);
    if (tally->flags & FLAG_FINAL)
        renounce(link);
    else
        status = queue_again(link, earlier);
    if (status)
        kvf_link_break(link, status, "%s", kvf_last_error());
    out->outbox.resumptions = earlier->resumptions;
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
        confirm(&out->outbox, tally->value);
    else if (outbox_is_resuming(link) && tally->tag == out->inheritance.outbox.ticket)
        settle_inheritance(link, tally);
    else
        link_malformed(link, "a tally of notifications is for no known connection");
}
