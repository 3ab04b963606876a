/* An agent's received notifications, and the descriptor that announces events. */
#ifndef KVF_RELAY_INBOX_H
#define KVF_RELAY_INBOX_H

#include "base/list.h"

#include <kvferry/kvferry.h>

#include <pthread.h>
#include <stdatomic.h>

#define MOST_INBOX_BYTES (1024 * MIB)

/* One allocation, which the user frees through its first member. */
struct letter {
    struct kvf_notification notification;
    struct list node;
    size_t footprint;
    _Alignas(16) char message[];
};

struct inbox {
    pthread_mutex_t lock;
    struct list letters;
    atomic_size_t bytes;
    atomic_uint arrivals; /* a futex */
    atomic_uint sleepers;

    int event_fd;
    atomic_bool event_wanted, event_raised;
};

/* The caller fills in the message. */
kvf_status letter_new(const struct inbox *inbox, const char *sender, const char *backend,
                      uint64_t length, struct letter **letter_out);

void inbox_init(struct inbox *inbox); /* event_fd is then for the caller to open */
void inbox_destroy(struct inbox *inbox);

void inbox_put(struct inbox *inbox, struct letter *letter);
struct letter *inbox_take(struct inbox *inbox); /* NULL when empty */

/* Sleeps unless `arrivals` has moved on from `seen`. */
void inbox_sleep(struct inbox *inbox, unsigned seen, uint64_t deadline_ns);
void inbox_wake(struct inbox *inbox);

void inbox_raise_event(struct inbox *inbox);
void inbox_clear_event(struct inbox *inbox);

#endif
