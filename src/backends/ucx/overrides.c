/* The functions of UCX's libraries that the backend replaces. Ours come first in the plugin's
 * lookup order, unless UCX was loaded before the plugin.
 *
 * UCX opens and accepts all its sockets through two of them. Ours keep the sockets from a forked
 * child, and go on listening after a failed accept, where UCX would stop for good. */
#include "backends/ucx/ucx.h"
#include "sys/dynlib.h"
#include "sys/listener.h"

/* NOLINTBEGIN(misc-use-internal-linkage) */
KVF_API void ucm_mmap_init(void);
KVF_API ucs_status_t ucs_socket_create(int domain, int type, uintptr_t protocol, int *fd_out);
KVF_API ucs_status_t ucs_socket_accept(int fd, struct sockaddr *address, socklen_t *length,
                                       int *accepted_out);
/* NOLINTEND(misc-use-internal-linkage) */

#if !KVFERRY_ENABLE_RCACHE
/* Loading UCX calls this to patch mmap() and related functions, even if no registration cache will
 * listen. With this empty version, UCX installs its hooks only once a cache asks for them. */
void ucm_mmap_init(void)
{
}
#endif

/* Without SO_REUSEADDR, accepted connections would keep reset_backlog() from binding again. */
static void share_port(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
}

/* UCX's thread polls the listening socket, so accepting cannot be suspended as in sys/listener.c.
 * Resetting the waiting connections takes no descriptor, and keeps that thread from spinning. */
static bool reset_backlog(int fd)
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
    bool is_starved = errno_is_shortage(error);
    if (is_starved && !atomic_exchange(&warned, true))
        kvf_log(KVF_LOG_WARN, "UCX cannot accept a connection: %s", errno_text(error));
    if (error == EBADF || error == EINVAL || error == ENOTSOCK ||
        (is_starved && !reset_backlog(fd))) {
        kvf_log(KVF_LOG_ERROR, "UCX has stopped listening on TCP: %s", errno_text(errno));
        return UCS_ERR_IO_ERROR;
    }
    return UCS_ERR_NO_PROGRESS;
}

static _Thread_local struct ucx_port *collector;

static void note_socket(struct ucx_port *port, int fd)
{
    for (size_t i = 0; i < port->socket_count; i++) {
        if (port->sockets[i] == fd)
            return;
    }
    if (port->socket_count < COUNT_OF(port->sockets))
        port->sockets[port->socket_count++] = fd;
}

/* UCX draws ports of its range at random, each with a new socket, until one is free. */
static bool has_tried_enough(struct ucx_port *port)
{
    const struct ucx_backend *backend = port->backend;
    return backend->first_port &&
           ++port->sockets_tried > 1024 + 32 * (size_t)(backend->last_port - backend->first_port);
}

void ucx_collect_sockets(struct ucx_port *port)
{
    size_t kept = 0;
    for (size_t i = 0; collector && i < collector->socket_count; i++) {
        int listens = 0;
        getsockopt(collector->sockets[i], SOL_SOCKET, SO_ACCEPTCONN, &listens,
                   &(socklen_t){sizeof listens});
        if (listens)
            collector->sockets[kept++] = collector->sockets[i];
    }
    if (collector)
        collector->socket_count = kept;
    collector = port;
}

ucs_status_t ucs_socket_create(int domain, int type, uintptr_t protocol, int *fd_out)
{
    /* A UCX that is too old for us may serve others in the process, and has other arguments. */
    if (!ucx_is_at_least(19)) {
        ucs_status_t (*theirs)(int, int, uintptr_t, int *);
        dynlib_bind(RTLD_NEXT, &(struct dynlib_symbol){"ucs_socket_create", (void *)&theirs, false},
                    1);
        return theirs(domain, type, protocol, fd_out);
    }
    if (collector && type == SOCK_STREAM && has_tried_enough(collector))
        return UCS_ERR_IO_ERROR;
    int fd = kvf_socket(domain, type, (int)protocol);
    if (fd < 0) {
        int error = errno;
        kvf_log(KVF_LOG_WARN, "UCX cannot create a socket: %s", errno_text(error));
        errno = error;
        return UCS_ERR_IO_ERROR;
    }
    if (collector && type == SOCK_STREAM)
        note_socket(collector, fd);
    *fd_out = fd;
    return UCS_OK;
}
