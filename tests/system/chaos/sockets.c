/* Cutting a process's connections from inside, which needs no privilege and suits every backend. */
#include "member.h"

#include <dirent.h>
#include <linux/filter.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_DESCRIPTORS 1024

static int lost_fd;
static ino_t lost_inode;

static int socket_option(int fd, int name)
{
    int value = -1;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

static bool is_on_the_network(int fd)
{
    int domain = socket_option(fd, SO_DOMAIN);
    return domain == AF_INET || domain == AF_INET6;
}

/* A worker may close a descriptor meanwhile and get its number again. That is only one more cut. */
static void each_descriptor(void (*act)(int fd, bool how), bool how)
{
    DIR *folder = opendir("/proc/self/fd");
    require(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO)
            act(fd, how);
    }
    closedir(folder);
}

/* A socket pair, with which libfabric wakes its own threads, has no name and leads to no peer. */
static bool is_connected(int fd)
{
    struct sockaddr_storage name;
    socklen_t ours = sizeof name;
    socklen_t theirs = sizeof name;
    return socket_option(fd, SO_TYPE) == SOCK_STREAM &&
           getsockname(fd, (struct sockaddr *)&name, &ours) == 0 &&
           getpeername(fd, (struct sockaddr *)&name, &theirs) == 0 &&
           max_u64(ours, theirs) > sizeof(sa_family_t);
}

static void reset(int fd, bool local_ones_too)
{
    if ((local_ones_too || is_on_the_network(fd)) && is_connected(fd))
        shutdown(fd, SHUT_RDWR);
}

void sockets_reset(bool local_ones_too)
{
    each_descriptor(reset, local_ones_too);
}

static void set_deaf(int fd, bool deaf)
{
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog program = {1, &drop};
    if (!is_on_the_network(fd))
        return;
    if (deaf)
        setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program);
    else
        setsockopt(fd, SOL_SOCKET, SO_DETACH_FILTER, &(int){0}, sizeof(int));
}

void sockets_set_deaf(bool deaf)
{
    each_descriptor(set_deaf, deaf);
}

static ino_t inode_of(int fd)
{
    struct stat about;
    return fd >= 0 && fstat(fd, &about) == 0 ? about.st_ino : 0;
}

/* The TCP backend has the kernel discard what is unsent on the streams that it opens. */
static bool is_initiators(int fd)
{
    return socket_option(fd, SO_LINGER) == 1;
}

bool sockets_lose_stream(void)
{
    uint64_t seen = 0;
    for (int fd = STDERR_FILENO + 1; fd < MAX_DESCRIPTORS; fd++) {
        ino_t inode = inode_of(fd);
        if (inode && is_initiators(fd) && !draw(++seen)) {
            lost_fd = fd;
            lost_inode = inode;
        }
    }
    return seen && sockets_stream_is_still_lost();
}

/* Works on a duplicate, since a worker may close the descriptor meanwhile and get its number again.
 */
bool sockets_stream_is_still_lost(void)
{
    int copy = dup(lost_fd);
    bool is_open = inode_of(copy) == lost_inode;
    if (is_open)
        set_deaf(copy, true); /* again, since healing ends that */
    if (copy >= 0)
        close(copy);
    return is_open;
}

bool sockets_any_connected(void)
{
    for (int fd = STDERR_FILENO + 1; fd < MAX_DESCRIPTORS; fd++) {
        if (is_connected(fd))
            return true;
    }
    return false;
}
