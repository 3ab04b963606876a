/* Whole messages on a stream socket. */
#ifndef CLI_BENCH_CHANNEL_H
#define CLI_BENCH_CHANNEL_H

#include <stdbool.h>
#include <stddef.h>

/* On failure both return false and set errno: to ECONNRESET when the other end has closed, and to
 * ETIMEDOUT when no byte comes within the timeout. A negative one means no limit. */
bool channel_send(int fd, const void *bytes, size_t length);
bool channel_receive(int fd, void *bytes, size_t length, int timeout_ms);

/* Whether something, or the end, can be read within the timeout. */
bool channel_is_ready(int fd, int timeout_ms);

#endif
