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

ucs_status_t ucs_socket_create(int domain, int type, uintptr_t protocol, int *fd_out)
{
    /* A UCX that is too old for us may serve others in the process, and has other arguments. */
    if (!ucx_is_at_least(19)) {
        ucs_status_t (*theirs)(int, int, uintptr_t, int *);
        dynlib_bind(RTLD_NEXT, &(struct dynlib_symbol){"ucs_socket_create", (void *)&theirs, false},
                    1);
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
