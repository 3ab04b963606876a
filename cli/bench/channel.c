#include "bench/channel.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "fail.h"

/* Ample for the target's longest step, which is to register or check its whole buffer. */
#define TARGET_TIMEOUT_S 120

void channel_create(struct channel *to_target, struct channel *to_initiator)
{
    int fds[2];
    struct timeval timeout = {.tv_sec = TARGET_TIMEOUT_S};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) != 0 ||
        setsockopt(fds[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) != 0)
        fail("cannot create a socket pair: %s", strerror(errno));
    *to_target = (struct channel){fds[0], "target"};
    *to_initiator = (struct channel){fds[1], "initiator"};
}

void channel_send(const struct channel *channel, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t sent = send(channel->fd, (const char *)bytes + done, length - done, MSG_NOSIGNAL);
        if (sent >= 0)
            done += (size_t)sent;
        else if (errno != EINTR)
            fail("lost the %s process: %s", channel->peer, strerror(errno));
    }
}

void channel_receive(const struct channel *channel, void *bytes, size_t length, const char *awaited)
{
    for (size_t done = 0; done < length;) {
        ssize_t received = recv(channel->fd, (char *)bytes + done, length - done, 0);
        if (received > 0)
            done += (size_t)received;
        else if (received == 0)
            fail("the %s process ended before it could %s", channel->peer, awaited);
        else if (errno == EAGAIN)
            fail("the %s process did not %s within %d s", channel->peer, awaited, TARGET_TIMEOUT_S);
        else if (errno != EINTR)
            fail("lost the %s process: %s", channel->peer, strerror(errno));
    }
}

void channel_meet(const struct channel *channel, const char *awaited)
{
    char token = 0;
    channel_send(channel, &token, sizeof token);
    channel_receive(channel, &token, sizeof token, awaited);
}
