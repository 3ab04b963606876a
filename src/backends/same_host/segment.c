#include "backends/same_host/segment.h"

#include "base/error.h"
#include "sys/fork.h"
#include "sys/poller.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define LAYOUT_VERSION 1

/* Room for one descriptor. */
union control {
    struct cmsghdr rights;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static struct msghdr message_of(struct iovec *data, union control *control)
{
    memset(control, 0, sizeof *control);
    return (struct msghdr){.msg_iov = data,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = CMSG_LEN(sizeof(int))};
}

static kvf_status map(int fd, struct shared_segment **segment_out)
{
    void *segment = map_uninherited(fd, sizeof **segment_out);
    if (!segment)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot map shared memory");
    *segment_out = segment;
    return KVF_OK;
}

bool send_descriptor(int socket, int fd)
{
    struct iovec version = {&(char){LAYOUT_VERSION}, 1};
    union control control;
    struct msghdr message = message_of(&version, &control);
    control.rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.rights), &fd, sizeof fd);
    return sendmsg(socket, &message, MSG_NOSIGNAL) == 1;
}

kvf_status segment_offer(int socket, struct shared_segment **segment_out)
{
    int fd = memfd_create("kvferry", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create shared memory");
    kvf_status status;
    if (ftruncate(fd, sizeof **segment_out) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) || !send_descriptor(socket, fd))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot share memory");
    else
        status = map(fd, segment_out);
    close(fd);
    return status;
}

/* A file that can shrink, or whose pages can run out, would end in SIGBUS. */
static bool is_safe_to_map(int fd)
{
    struct stat file;
    struct statfs system;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
           file.st_size == sizeof(struct shared_segment) && fstatfs(fd, &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
}

ssize_t receive_descriptor(int socket, struct iovec bytes, int *fd)
{
    union control control;
    struct msghdr message = message_of(&bytes, &control);
    ssize_t received = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    struct cmsghdr *rights = received > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof *fd)) {
        close_fd(fd);
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
    } else if (received > 0 && !rights && (message.msg_flags & MSG_CTRUNC)) {
        kvf_log(KVF_LOG_WARN, "cannot take memory that a peer on this host shares: %s",
                errno_text(EMFILE));
    }
    return received;
}

kvf_status segment_take(int socket, struct shared_segment **segment_out)
{
    char version = 0;
    int fd = -1;
    if (receive_descriptor(socket, (struct iovec){&version, 1}, &fd) < 0 && errno == EAGAIN)
        return KVF_IN_PROGRESS;
    if (fd < 0)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "no shared memory came with the connection");
    kvf_status status = version == LAYOUT_VERSION && is_safe_to_map(fd)
                            ? map(fd, segment_out)
                            : KVF_FAIL(KVF_ERR_MISMATCH, "its shared memory has another layout");
    close(fd);
    return status;
}

void segment_unmap(struct shared_segment *segment)
{
    if (segment)
        munmap(segment, sizeof *segment);
}
