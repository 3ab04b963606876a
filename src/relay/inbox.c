#include "relay/inbox.h"

#include "base/error.h"
#include "relay/frame.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Past the limit, senders that hold little still get in, so that one's flood shuts out no other. */
#define MODEST_BYTES MIB
#define ROOM_FOR_THE_MODEST (256 * MIB)

kvf_status letter_new(const char *sender, const char *backend, uint64_t length,
                      struct letter **letter_out)
{
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "a notification of %" PRIu64 " bytes is too long", length);

    size_t sender_bytes = strlen(sender) + 1;
    size_t footprint = sizeof(struct letter) + length + sender_bytes;
    struct letter *letter = malloc(footprint);
    if (!letter)
        return FAIL_NO_MEMORY("a notification");
    letter->footprint = footprint;
    letter->repeats = 0;
    letter->notification = (struct kvf_notification){
        .sender = memcpy(letter->message + length, sender, sender_bytes),
        .backend = backend,
        .message = letter->message,
        .length = length,
    };
    *letter_out = letter;
    return KVF_OK;
}

void inbox_init(struct inbox *inbox)
{
    *inbox = (struct inbox){.event_fd = -1, .own.references = 1};
    pthread_mutex_init(&inbox->lock, NULL);
    list_init(&inbox->letters);
    list_init(&inbox->senders);
}

void inbox_destroy(struct inbox *inbox)
{
    for (struct list *node; (node = list_pop(&inbox->letters));)
        free(CONTAINER_OF(node, struct letter, node));
    for (struct list *node; (node = list_pop(&inbox->senders));)
        free(CONTAINER_OF(node, struct sender, node));
    close_fd(&inbox->event_fd);
    pthread_mutex_destroy(&inbox->lock);
}

static struct sender *find_or_add_sender(struct inbox *inbox, const char *name)
{
    LIST_FOR_EACH (node, &inbox->senders) {
        struct sender *sender = CONTAINER_OF(node, struct sender, node);
        if (strcmp(sender->name, name) == 0)
            return sender;
    }
    struct sender *sender = calloc(1, sizeof *sender);
    if (sender) {
        snprintf(sender->name, sizeof sender->name, "%s", name);
        list_append(&inbox->senders, &sender->node);
    }
    return sender;
}

struct sender *inbox_hold_sender(struct inbox *inbox, const char *name)
{
    pthread_mutex_lock(&inbox->lock);
    struct sender *sender = find_or_add_sender(inbox, name);
    if (sender)
        sender->references++;
    pthread_mutex_unlock(&inbox->lock);
    return sender;
}

static void release_sender(struct sender *sender)
{
    if (--sender->references)
        return;
    list_remove(&sender->node);
    free(sender);
}

void inbox_drop_sender(struct inbox *inbox, struct sender *sender)
{
    pthread_mutex_lock(&inbox->lock);
    release_sender(sender);
    pthread_mutex_unlock(&inbox->lock);
}

bool inbox_admit(struct inbox *inbox, const struct sender *sender, uint64_t bytes,
                 uint64_t *reserved_out)
{
    pthread_mutex_lock(&inbox->lock);
    size_t used = atomic_load(&inbox->bytes) + atomic_load(&inbox->reserved_bytes);
    bool is_modest = sender->bytes + bytes <= MODEST_BYTES;
    bool admitted = used < inbox->limit + (is_modest ? ROOM_FOR_THE_MODEST : 0);
    if (admitted && reserved_out && bytes > NOTE_ALLOWANCE) {
        atomic_fetch_add(&inbox->reserved_bytes, bytes);
        *reserved_out = bytes;
    }
    pthread_mutex_unlock(&inbox->lock);
    return admitted;
}

void inbox_unreserve(struct inbox *inbox, uint64_t *reserved)
{
    if (*reserved)
        atomic_fetch_sub(&inbox->reserved_bytes, *reserved);
    *reserved = 0;
}

static bool repeats(const struct letter *letter, const struct letter *earlier)
{
    return earlier && letter->notification.length == earlier->notification.length &&
           letter->notification.backend == earlier->notification.backend &&
           memcmp(letter->message, earlier->message, letter->notification.length) == 0;
}

void inbox_append(struct inbox *inbox, struct sender *sender, struct letter *letter)
{
    pthread_mutex_lock(&inbox->lock);
    if (repeats(letter, sender->newest)) {
        sender->newest->repeats++;
        free(letter);
    } else {
        letter->sender = sender;
        sender->newest = letter;
        sender->references++;
        sender->bytes += letter->footprint;
        list_append(&inbox->letters, &letter->node);
        atomic_fetch_add(&inbox->bytes, letter->footprint);
    }
    pthread_mutex_unlock(&inbox->lock);
}

void inbox_put(struct inbox *inbox, struct sender *sender, struct letter *letter)
{
    inbox_append(inbox, sender, letter);
    inbox_wake(inbox);
}

static kvf_status take_repeat(struct letter *letter, struct letter **copy_out)
{
    const struct kvf_notification *original = &letter->notification;
    kvf_status status = letter_new(original->sender, original->backend, original->length, copy_out);
    if (status)
        return status;
    memcpy((*copy_out)->message, letter->message, original->length);
    letter->repeats--;
    return KVF_OK;
}

static kvf_status take_oldest(struct inbox *inbox, struct letter **letter_out)
{
    struct letter *letter = CONTAINER_OF(inbox->letters.next, struct letter, node);
    if (letter->repeats) {
        /* Or a sender that repeats itself as fast as we take would starve the others. */
        if (letter->sender->newest == letter)
            letter->sender->newest = NULL;
        return take_repeat(letter, letter_out);
    }
    list_remove(&letter->node);
    atomic_fetch_sub(&inbox->bytes, letter->footprint);
    letter->sender->bytes -= letter->footprint;
    if (letter->sender->newest == letter)
        letter->sender->newest = NULL;
    release_sender(letter->sender);
    *letter_out = letter;
    return KVF_OK;
}

kvf_status inbox_take(struct inbox *inbox, struct letter **letter_out)
{
    if (!atomic_load(&inbox->bytes))
        return KVF_IN_PROGRESS;
    pthread_mutex_lock(&inbox->lock);
    kvf_status status =
        list_is_empty(&inbox->letters) ? KVF_IN_PROGRESS : take_oldest(inbox, letter_out);
    pthread_mutex_unlock(&inbox->lock);
    return status;
}

void inbox_sleep(struct inbox *inbox, unsigned seen, uint64_t deadline_ns)
{
    /* Pairs with inbox_wake(): it sees a sleeper, or the futex sees its arrival. */
    atomic_fetch_add(&inbox->sleepers, 1);
    futex_wait(&inbox->arrivals, seen, deadline_ns);
    atomic_fetch_sub(&inbox->sleepers, 1);
}

void inbox_wake(struct inbox *inbox)
{
    atomic_fetch_add(&inbox->arrivals, 1);
    if (atomic_load(&inbox->sleepers))
        futex_wake(&inbox->arrivals);
    inbox_raise_event(inbox);
}

void inbox_raise_event(struct inbox *inbox)
{
    if (atomic_load(&inbox->event_wanted) && !atomic_exchange(&inbox->event_raised, true))
        event_raise(inbox->event_fd);
}

/* An event between the two steps is not announced again: the caller looks after clearing. */
void inbox_clear_event(struct inbox *inbox)
{
    /* The flag stays while its raiser has yet to write, or nobody would ever clear that write. */
    if (atomic_load(&inbox->event_raised) && event_clear(inbox->event_fd))
        atomic_store(&inbox->event_raised, false);
}
