#include "conn/inbox.h"

#include "base/error.h"
#include "conn/frame.h"
#include "sys/poller.h"
#include "sys/thread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Past the limit, senders that hold little still get in, so that one's flood shuts out no other. */
#define LIGHT_SENDER_BYTES MIB
#define LIGHT_SENDERS_HEADROOM (256 * MIB)

kvf_status rx_notif_new(const char *sender, const char *backend, uint64_t length,
                        struct rx_notif **notif_out)
{
    if (length > KVF_MAX_NOTIFICATION_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "a notification of %" PRIu64 " bytes is too long", length);

    size_t sender_bytes = strlen(sender) + 1;
    size_t footprint = sizeof(struct rx_notif) + length + sender_bytes;
    struct rx_notif *notif = malloc(footprint);
    if (!notif)
        return FAIL_NO_MEMORY("a notification");
    notif->footprint = footprint;
    notif->repeats = 0;
    notif->notification = (struct kvf_notification){
        .sender = memcpy(notif->message + length, sender, sender_bytes),
        .backend = backend,
        .message = notif->message,
        .length = length,
    };
    *notif_out = notif;
    return KVF_OK;
}

void inbox_init(struct inbox *inbox)
{
    *inbox = (struct inbox){.event_fd = -1, .own.references = 1};
    pthread_mutex_init(&inbox->lock, NULL);
    list_init(&inbox->notifs);
    list_init(&inbox->senders);
}

void inbox_destroy(struct inbox *inbox)
{
    for (struct list *node; (node = list_pop(&inbox->notifs));)
        free(CONTAINER_OF(node, struct rx_notif, node));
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
    bool is_light = sender->bytes + bytes <= LIGHT_SENDER_BYTES;
    bool admitted = used < inbox->limit + (is_light ? LIGHT_SENDERS_HEADROOM : 0);
    if (admitted && reserved_out && bytes > NOTIF_CREDIT) {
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

static bool repeats(const struct rx_notif *notif, const struct rx_notif *earlier)
{
    return earlier && notif->notification.length == earlier->notification.length &&
           notif->notification.backend == earlier->notification.backend &&
           memcmp(notif->message, earlier->message, notif->notification.length) == 0;
}

void inbox_append(struct inbox *inbox, struct sender *sender, struct rx_notif *notif)
{
    pthread_mutex_lock(&inbox->lock);
    if (repeats(notif, sender->newest)) {
        sender->newest->repeats++;
        free(notif);
    } else {
        notif->sender = sender;
        sender->newest = notif;
        sender->references++;
        sender->bytes += notif->footprint;
        list_append(&inbox->notifs, &notif->node);
        atomic_fetch_add(&inbox->bytes, notif->footprint);
    }
    pthread_mutex_unlock(&inbox->lock);
}

static kvf_status take_repeat(struct rx_notif *notif, struct rx_notif **copy_out)
{
    const struct kvf_notification *original = &notif->notification;
    kvf_status status =
        rx_notif_new(original->sender, original->backend, original->length, copy_out);
    if (status)
        return status;
    memcpy((*copy_out)->message, notif->message, original->length);
    notif->repeats--;
    return KVF_OK;
}

static kvf_status take_oldest(struct inbox *inbox, struct rx_notif **notif_out)
{
    struct rx_notif *notif = CONTAINER_OF(inbox->notifs.next, struct rx_notif, node);
    if (notif->repeats) {
        /* A sender that repeats itself as fast as we take must not starve the others. */
        if (notif->sender->newest == notif)
            notif->sender->newest = NULL;
        return take_repeat(notif, notif_out);
    }
    list_remove(&notif->node);
    atomic_fetch_sub(&inbox->bytes, notif->footprint);
    notif->sender->bytes -= notif->footprint;
    if (notif->sender->newest == notif)
        notif->sender->newest = NULL;
    release_sender(notif->sender);
    *notif_out = notif;
    return KVF_OK;
}

kvf_status inbox_take(struct inbox *inbox, struct rx_notif **notif_out)
{
    if (!atomic_load(&inbox->bytes))
        return KVF_IN_PROGRESS;
    pthread_mutex_lock(&inbox->lock);
    kvf_status status =
        list_is_empty(&inbox->notifs) ? KVF_IN_PROGRESS : take_oldest(inbox, notif_out);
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
