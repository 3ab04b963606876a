/* Descriptors are noted with their inode when they are opened. A child drops those that still lead
 * to it, so closing one needs no call, and UCX and libcurl can close theirs as they like. */
#include "sys/fork.h"

#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct inode {
    dev_t device;
    ino_t number; /* zero for a descriptor that was never noted */
};

unsigned process_forks;

/* Held from opening a descriptor until it is noted, and across fork(). */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct inode *inodes; /* by descriptor */
static size_t inode_count;

static void lock_descriptors(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_descriptors(void)
{
    pthread_mutex_unlock(&lock);
}

static bool make_room(size_t fd)
{
    if (fd < inode_count)
        return true;
    size_t count = 2 * fd + 64;
    struct inode *grown = reallocarray(inodes, count, sizeof *grown);
    if (!grown)
        return false;
    memset(grown + inode_count, 0, (count - inode_count) * sizeof *grown);
    inodes = grown;
    inode_count = count;
    return true;
}

/* Takes and returns the result of a call that opens a descriptor, with its errno. */
static int note_and_unlock(int fd)
{
    struct stat file;
    bool is_noted = fd >= 0 && make_room((size_t)fd) && fstat(fd, &file) == 0;
    int error = errno;
    if (is_noted) /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): make_room() has checked */
        inodes[fd] = (struct inode){file.st_dev, file.st_ino};
    else if (fd >= 0)
        close(fd);
    unlock_descriptors();
    errno = error;
    return is_noted ? fd : -1;
}

int kvf_socket(int domain, int type, int protocol)
{
    lock_descriptors();
    return note_and_unlock(socket(domain, type | SOCK_CLOEXEC, protocol));
}

int kvf_accept(int listener, struct sockaddr *address, socklen_t *length, int flags)
{
    lock_descriptors();
    return note_and_unlock(accept4(listener, address, length, flags | SOCK_CLOEXEC));
}

int open_uninherited(int directory, const char *name, int flags, mode_t mode)
{
    lock_descriptors();
    return note_and_unlock(openat(directory, name, flags | O_CLOEXEC, mode));
}

void *map_uninherited(int fd, size_t bytes)
{
    lock_descriptors();
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int error = errno;
    if (memory != MAP_FAILED)
        madvise(memory, bytes, MADV_DONTFORK);
    unlock_descriptors();
    errno = error;
    return memory == MAP_FAILED ? NULL : memory;
}

static bool is_noted(int fd)
{
    struct stat file;
    return inodes[fd].number && fstat(fd, &file) == 0 && file.st_dev == inodes[fd].device &&
           file.st_ino == inodes[fd].number;
}

/* Only closes: shutdown(), epoll_ctl() or an option would reach the parent's socket too. The
 * numbers stay taken, since inherited structures, and UCX's table of handlers, still have them. */
static void drop_descriptors(void)
{
    process_forks++;
    int placeholder = -1;
    for (int fd = 0; (size_t)fd < inode_count; fd++) {
        if (!is_noted(fd))
            continue;
        inodes[fd].number = 0;
        if (placeholder < 0)
            placeholder = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (placeholder < 0 || dup3(placeholder, fd, O_CLOEXEC) < 0)
            close(fd);
    }
    if (placeholder >= 0)
        close(placeholder);
    unlock_descriptors();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_descriptors, unlock_descriptors, drop_descriptors);
}
