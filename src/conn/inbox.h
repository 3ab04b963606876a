/* An agent's received notifications, and the descriptor that announces events. */
#ifndef KVF_CONN_INBOX_H
#define KVF_CONN_INBOX_H

#include "base/list.h"

#include <kvferry/kvferry.h>

#include <pthread.h>
#include <stdatomic.h>

#define INBOX_IS_FULL                                                                              \
    "the peer's inbox is full of notifications that it has yet to receive (KVFERRY_INBOX_MIB)"

/* One allocation, which the user frees through its first member. */
struct rx_notif {
    struct kvf_notification notification;
    struct list node;
    struct sender *sender;
    uint64_t repeats; /* identical ones that followed it */
    size_t footprint;
    _Alignas(16) char message[];
};

/* All initiators of one name. Guarded by the inbox's lock. */
struct sender {
    struct list node;
    size_t references; /* connections and notifications */
    size_t bytes;
    struct rx_notif *newest; /* NULL once it has been taken */
    char name[KVF_MAX_NAME_BYTES + 1];
};

struct inbox {
    pthread_mutex_t lock;
    struct list notifs, senders;
    struct sender own;
    atomic_size_t bytes;
    atomic_size_t reserved_bytes; /* for large notifications that are on their way */
    size_t limit;
    atomic_uint arrivals; /* a futex */
    atomic_uint sleepers;

    int event_fd;
    atomic_bool event_wanted, event_raised;
};

/* The caller fills in the message. */
kvf_status rx_notif_new(const char *sender, const char *backend, uint64_t length,
                        struct rx_notif **notif_out);

void inbox_init(struct inbox *inbox); /* event_fd is then for the caller to open */
void inbox_destroy(struct inbox *inbox);

/* NULL when out of memory. */
struct sender *inbox_hold_sender(struct inbox *inbox, const char *name);
void inbox_drop_sender(struct inbox *inbox, struct sender *sender);

/* Whether there is room for so many more bytes from the sender. Unless `reserved_out` is NULL, more
 * than a NOTIF_CREDIT of them stay reserved until inbox_unreserve(), which zeroes the number. */
bool inbox_admit(struct inbox *inbox, const struct sender *sender, uint64_t bytes,
                 uint64_t *reserved_out);
void inbox_unreserve(struct inbox *inbox, uint64_t *reserved);

/* Takes the notification over. One that repeats the sender's last is only counted. Sleepers notice
 * it only after inbox_wake(). */
void inbox_append(struct inbox *inbox, struct sender *sender, struct rx_notif *notif);
/* KVF_IN_PROGRESS when it is empty. */
kvf_status inbox_take(struct inbox *inbox, struct rx_notif **notif_out);

/* Sleeps unless `arrivals` has moved on from `seen`. */
void inbox_sleep(struct inbox *inbox, unsigned seen, uint64_t deadline_ns);
void inbox_wake(struct inbox *inbox);

void inbox_raise_event(struct inbox *inbox);
void inbox_clear_event(struct inbox *inbox);

#endif
