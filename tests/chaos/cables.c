/* Cutting a process's links from inside, which needs no privilege and suits every backend. */
#include "member.h"

#include <dirent.h>
#include <linux/filter.h>
#include <sys/socket.h>
#include <unistd.h>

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

static void reset(int fd, bool local_ones_too)
{
    struct sockaddr_storage peer;
    if ((local_ones_too || is_on_the_network(fd)) && socket_option(fd, SO_TYPE) == SOCK_STREAM &&
        getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0)
        shutdown(fd, SHUT_RDWR);
}

void cables_reset(bool local_ones_too)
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

void cables_set_deaf(bool deaf)
{
    each_descriptor(set_deaf, deaf);
}
