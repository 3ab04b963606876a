/* The socket by which the two sides swap metadata and keep in step. No payload crosses it. */
#ifndef CLI_BENCH_CHANNEL_H
#define CLI_BENCH_CHANNEL_H

#include <stddef.h>

struct channel {
    int fd;
    const char *peer; /* the other side's name */
};

void channel_create(struct channel *to_target, struct channel *to_initiator);

/* These fail when the other side is gone, or the target stays silent. `awaited` says, for
 * that message, what the other side was to do. */
void channel_send(const struct channel *channel, const void *bytes, size_t length);
void channel_receive(const struct channel *channel, void *bytes, size_t length,
                     const char *awaited);

/* Returns once both sides have called it. */
void channel_meet(const struct channel *channel, const char *awaited);

#endif
