#include "relay/inbox.h"

#include "base/error.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

kvf_status letter_new(const struct inbox *inbox, const char *sender, const char *backend,
                      uint64_t length, struct letter **letter_out)
{
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "a notification of %" PRIu64 " bytes is too long", length);
    if (atomic_load(&inbox->bytes) > MOST_INBOX_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "over %zu MiB of notifications wait to be received",
                        MOST_INBOX_BYTES / MIB);

    size_t sender_bytes = strlen(sender) + 1;
    size_t footprint = sizeof(struct letter) + length + sender_bytes;
    struct letter *letter = malloc(footprint);
    if (!letter)
        return FAIL_NO_MEMORY("a notification");
    letter->footprint = footprint;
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
    *inbox = (struct inbox){.event_fd = -1};
    pthread_mutex_init(&inbox->lock, NULL);
    list_init(&inbox->letters);
}

void inbox_destroy(struct inbox *inbox)
{
    for (struct letter *letter; (letter = inbox_take(inbox));)
        free(letter);
    close_fd(&inbox->event_fd);
    pthread_mutex_destroy(&inbox->lock);
}

void inbox_put(struct inbox *inbox, struct letter *letter)
{
    pthread_mutex_lock(&inbox->lock);
    list_append(&inbox->letters, &letter->node);
    atomic_fetch_add(&inbox->bytes, letter->footprint);
    pthread_mutex_unlock(&inbox->lock);
    inbox_wake(inbox);
}

struct letter *inbox_take(struct inbox *inbox)
{
    if (!atomic_load(&inbox->bytes))
        return NULL;
    pthread_mutex_lock(&inbox->lock);
    struct list *node = list_pop(&inbox->letters);
    struct letter *letter = node ? CONTAINER_OF(node, struct letter, node) : NULL;
    if (letter)
        atomic_fetch_sub(&inbox->bytes, letter->footprint);
    pthread_mutex_unlock(&inbox->lock);
    return letter;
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
