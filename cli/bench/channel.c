#include "bench/channel.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

bool channel_send(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t sent = send(fd, (const char *)bytes + done, length - done, MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

bool channel_is_ready(int fd, int timeout_ms)
{
    struct pollfd watched = {.fd = fd, .events = POLLIN};
    int ready;
    do
        ready = poll(&watched, 1, timeout_ms);
    while (ready < 0 && errno == EINTR);
    return ready != 0;
}

bool channel_receive(int fd, void *bytes, size_t length, int timeout_ms)
{
    for (size_t done = 0; done < length;) {
        if (timeout_ms >= 0 && !channel_is_ready(fd, timeout_ms)) {
            errno = ETIMEDOUT;
            return false;
        }
        ssize_t received =
            recv(fd, (char *)bytes + done, length - done, timeout_ms < 0 ? MSG_WAITALL : 0);
        if (received == 0)
            errno = ECONNRESET;
        if (received > 0)
            done += (size_t)received;
        else if (errno != EINTR)
            return false;
    }
    return true;
}
