/* UCX opens and accepts its sockets through these two functions of libucs. Ours come first in the
 * plugin's lookup order, unless UCX was loaded before the plugin. They keep the sockets from a
 * forked child. UCX's own would also stop listening for good after any failure to accept. */
#include "backends/ucx/ucx.h"

#include <dlfcn.h>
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
    *accepted_out = kvf_accept(fd, address, length, 0);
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

/* NOLINTNEXTLINE(misc-use-internal-linkage) */
KVF_API ucs_status_t ucs_socket_create(int domain, int type, uintptr_t protocol, int *fd_out);

ucs_status_t ucs_socket_create(int domain, int type, uintptr_t protocol, int *fd_out)
{
    /* A UCX that is too old for us may serve others in the process, and has other arguments. */
    if (!ucx_is_at_least(19)) {
        ucs_status_t (*theirs)(int, int, uintptr_t, int *);
        void *symbol = dlsym(RTLD_NEXT, "ucs_socket_create");
        memcpy((void *)&theirs, (const void *)&symbol, sizeof theirs);
        return theirs(domain, type, protocol, fd_out);
    }
    int fd = kvf_socket(domain, type, (int)protocol);
    if (fd < 0) {
        int error = errno;
        kvf_log(KVF_LOG_WARN, "UCX cannot create a socket: %s", errno_text(error));
        errno = error;
        return UCS_ERR_IO_ERROR;
    }
    *fd_out = fd;
    return UCS_OK;
}
