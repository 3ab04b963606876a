#include "backends/tcp/zerocopy.h"

#include "sys/address.h"
#include "sys/fork.h"
#include "sys/pipe_signal.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define ALL_SLOTS_BYTES (ZC_SLOTS * SLOT_BYTES)

static bool is_within_host(int socket)
{
    union ip_address ours = {0};
    union ip_address theirs = {0};
    return !getsockname(socket, &ours.any, &(socklen_t){sizeof ours}) &&
           !getpeername(socket, &theirs.any, &(socklen_t){sizeof theirs}) &&
           (address_is_loopback(&theirs) || address_same_host(&ours, &theirs));
}

/* A spliced frame is a burst of packets, which BBR spaces out with a timer for each. In a virtual
 * machine those cost more than a copy. Within a host nothing can be congested, so Reno will do. */
bool zc_prepare_socket(int socket)
{
    char algorithm[16] = "";
    getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, algorithm, &(socklen_t){sizeof algorithm});
    return strncmp(algorithm, "bbr", strlen("bbr")) != 0 ||
           (is_within_host(socket) &&
            !setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno")));
}

/* The kernel takes references to huge pages much faster. */
static char *map_slots(void)
{
    char *slots = map_uninherited(-1, ALL_SLOTS_BYTES);
    if (slots)
        madvise(slots, ALL_SLOTS_BYTES, MADV_HUGEPAGE);
    return slots;
}

bool zc_open(struct zc_sender *zc)
{
    if (pipe2(zc->pipe, O_CLOEXEC | O_NONBLOCK))
        return false;
    fcntl(zc->pipe[1], F_SETPIPE_SZ, (int)SLOT_BYTES); /* a smaller pipe only costs more calls */
    zc->slots = map_slots();
    if (!zc->slots) {
        close(zc->pipe[0]);
        close(zc->pipe[1]);
    }
    return zc->slots;
}

void zc_close(struct zc_sender *zc)
{
    munmap(zc->slots, ALL_SLOTS_BYTES);
    close(zc->pipe[0]);
    close(zc->pipe[1]);
    *zc = (struct zc_sender){.generation = (zc->generation + 1) % ZC_GENERATIONS};
}

unsigned zc_free_slot(const struct zc_sender *zc)
{
    return (unsigned)__builtin_ctz(~zc->in_flight);
}

/* splice() has no MSG_NOSIGNAL, and this may be one of the application's threads. */
static ssize_t splice_quietly(int pipe, int socket, size_t length)
{
    const sigset_t broken_pipe = pipe_signal_alone();
    bool was_blocked = pipe_signal_hold();
    sigset_t pending;
    bool is_the_applications =
        was_blocked && !sigpending(&pending) && sigismember(&pending, SIGPIPE);
    ssize_t sent = splice(pipe, NULL, socket, NULL, length, SPLICE_F_NONBLOCK);
    int error = errno;
    if (!is_the_applications && sent != (ssize_t)length && (sent >= 0 || error != EAGAIN))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    if (!was_blocked)
        pthread_sigmask(SIG_UNBLOCK, &broken_pipe, NULL);
    errno = error;
    return sent;
}

ssize_t zc_send(struct zc_sender *zc, int socket, const char *rest, size_t length)
{
    size_t done = 0;
    do {
        if (!zc->piped) {
            struct iovec pages = {(char *)rest + done, length - done};
            ssize_t piped = vmsplice(zc->pipe[1], &pages, 1, SPLICE_F_NONBLOCK);
            if (piped <= 0) {
                errno = EOPNOTSUPP;
                break;
            }
            zc->piped = (size_t)piped;
        }
        ssize_t sent = splice_quietly(zc->pipe[0], socket, zc->piped);
        if (sent < 0 && (errno == EPERM || errno == ENOSYS || errno == EINVAL))
            errno = EOPNOTSUPP;
        if (sent <= 0)
            break;
        zc->piped -= (size_t)sent;
        done += (size_t)sent;
    } while (!zc->piped && done < length);
    return done ? (ssize_t)done : -1;
}
