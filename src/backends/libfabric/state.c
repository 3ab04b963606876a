/* What all parts of a channel use: waking and ending it, its header, and its port's timer. */
#include "backends/libfabric/backend.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/timerfd.h>

void port_tick_by(struct port *port, uint64_t due_ns)
{
    if (due_ns >= port->timer_ns)
        return;
    struct itimerspec once = {.it_value = to_timespec(due_ns)};
    if (timerfd_settime(port->timer.fd, TFD_TIMER_ABSTIME, &once, NULL) == 0)
        port->timer_ns = due_ns;
}

void channel_wake(struct channel *channel)
{
    channel->port->was_woken = true;
    if (!list_is_linked(&channel->backlog_node))
        list_append(&channel->port->backlog, &channel->backlog_node);
}

void channel_end(struct channel *channel, kvf_status status, const char *format, ...)
{
    char reason[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (channel->link)
        kvf_link_break(channel->link, status, "%s", reason);
    channel->has_ended = true;
    frames_drop(channel);
    channel_wake(channel);
}

void header_store(const struct path *path, struct header header, void *to)
{
    uint8_t *bytes = to;
    store_u64(bytes, path->channel->id ^ 1);
    store_u32(bytes + 8, header.sequence);
    store_u32(bytes + 12, path->channel->received);
    memcpy(bytes + 16, (uint8_t[]){header.kind, header.flags, path->rail->index, path->remote_nic},
           4);
    store_u32(bytes + 20, PROTOCOL_VERSION);
}
