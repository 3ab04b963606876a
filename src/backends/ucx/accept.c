/* UCX's TCP transport stops listening for good after any failure to accept, as for want of a
 * descriptor. It accepts through this function, and ours comes first in the plugin's lookup order,
 * unless UCX was loaded before the plugin. */
#include "backends/ucx/ucx.h"

#include <sys/socket.h>

/* Or the connections that were accepted would keep the listener from taking its port again. */
static void share_port(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
}

/* Resets the connections that wait, which takes no descriptor. Their owners then need not wait for
 * a timeout, and UCX's thread does not spin on them. */
static bool turn_away_callers(int fd)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    share_port(fd);
    if (getsockname(fd, (struct sockaddr *)&address, &length) || shutdown(fd, SHUT_RD))
        return false;
    /* A port that the kernel chose has just been let go. One that was asked for is still bound. */
    if (bind(fd, (struct sockaddr *)&address, length) && errno != EINVAL)
        return false;
    return listen(fd, SOMAXCONN) == 0;
}

/* NOLINTNEXTLINE(misc-use-internal-linkage) */
KVF_API ucs_status_t ucs_socket_accept(int fd, struct sockaddr *address, socklen_t *length,
                                       int *accepted_out);

ucs_status_t ucs_socket_accept(int fd, struct sockaddr *address, socklen_t *length,
                               int *accepted_out)
{
    static atomic_bool warned;
    *accepted_out = accept4(fd, address, length, SOCK_CLOEXEC);
    if (*accepted_out >= 0) {
        share_port(*accepted_out);
        atomic_store(&warned, false);
        return UCS_OK;
    }
    int error = errno;
    bool is_starved = error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
    if (is_starved && !atomic_exchange(&warned, true))
        kvf_log(KVF_LOG_WARN, "UCX cannot accept a connection: %s", errno_text(error));
    if (error == EBADF || error == EINVAL || error == ENOTSOCK ||
        (is_starved && !turn_away_callers(fd))) {
        kvf_log(KVF_LOG_ERROR, "UCX has stopped listening on TCP: %s", errno_text(errno));
        return UCS_ERR_IO_ERROR;
    }
    return UCS_ERR_NO_PROGRESS;
}
