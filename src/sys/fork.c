/* Descriptors are tracked by their inode from when they are opened. A child drops those that still
 * lead to it, so closing one needs no call, and UCX and libcurl can close theirs as they like. */
#include "sys/fork.h"

#include "base/util.h"
#include "sys/mappings.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RDMA_DEVICES "/dev/infiniband/"

/* The program may open the same device under a number that was ours, so the inode is not enough.
 * Our open files carry this as their F_SETSIG, which does nothing without O_ASYNC. */
#define OUR_MARK SIGURG

struct inode {
    dev_t device;
    ino_t number; /* zero for a descriptor that was never tracked */
    bool is_rdma, is_marked;
    bool is_programs; /* an RDMA device that was open before we began to open ours */
};

unsigned process_forks;

/* Held from opening a descriptor until it is tracked, and across fork(). */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct inode *inodes; /* by descriptor */
static size_t inode_count;
static unsigned rdma_openers;
/* Where the RDMA mappings start that were made while we had no device open. */
static uint64_t *programs_mappings;
static size_t programs_mapping_count;

void hold_forks(void)
{
    pthread_mutex_lock(&lock);
}

void release_forks(void)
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
static int track_and_unlock(int fd)
{
    struct stat file;
    bool is_tracked = fd >= 0 && make_room((size_t)fd) && fstat(fd, &file) == 0;
    int error = errno;
    if (is_tracked) /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): see make_room() */
        inodes[fd] = (struct inode){.device = file.st_dev, .number = file.st_ino};
    else if (fd >= 0)
        close(fd);
    release_forks();
    errno = error;
    return is_tracked ? fd : -1;
}

int kvf_socket(int domain, int type, int protocol)
{
    hold_forks();
    return track_and_unlock(socket(domain, type | SOCK_CLOEXEC, protocol));
}

int kvf_accept(int listener, struct sockaddr *address, socklen_t *length, int flags)
{
    hold_forks();
    return track_and_unlock(accept4(listener, address, length, flags | SOCK_CLOEXEC));
}

int open_uninherited(int directory, const char *name, int flags, mode_t mode)
{
    hold_forks();
    return track_and_unlock(openat(directory, name, flags | O_CLOEXEC, mode));
}

/* It is marked, since a BPF object may share its inode with every eventfd. */
int uninherit(int fd)
{
    struct stat file;
    if (fd >= 0 && !fcntl(fd, F_SETFD, FD_CLOEXEC) && !fcntl(fd, F_SETSIG, OUR_MARK) &&
        make_room((size_t)fd) && !fstat(fd, &file))
        inodes[fd] = (struct inode){file.st_dev, file.st_ino, .is_marked = true};
    return fd;
}

/* A huge page can be mapped only at a multiple of its size. */
static void *map_aligned(int fd, size_t bytes)
{
    const int access = PROT_READ | PROT_WRITE;
    const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    if (bytes < HUGE_PAGE_BYTES)
        return mmap(NULL, bytes, access, flags, fd, 0);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t length = (bytes + page - 1) / page * page;
    char *room =
        mmap(NULL, length + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return room;
    size_t before = -(uintptr_t)room % HUGE_PAGE_BYTES;
    if (before)
        munmap(room, before);
    munmap(room + before + length, HUGE_PAGE_BYTES - before);
    void *memory = mmap(room + before, length, access, flags | MAP_FIXED, fd, 0);
    if (memory == MAP_FAILED)
        munmap(room + before, length);
    return memory;
}

void *map_uninherited(int fd, size_t bytes)
{
    hold_forks();
    void *memory = map_aligned(fd, bytes);
    int error = errno;
    if (memory != MAP_FAILED)
        madvise(memory, bytes, MADV_DONTFORK);
    release_forks();
    errno = error;
    return memory == MAP_FAILED ? NULL : memory;
}

static bool is_tracked(int fd)
{
    struct stat file;
    return inodes[fd].number && fstat(fd, &file) == 0 && file.st_dev == inodes[fd].device &&
           file.st_ino == inodes[fd].number &&
           (!inodes[fd].is_marked || fcntl(fd, F_GETSIG) == OUR_MARK);
}

static bool is_rdma_path(const char *path)
{
    return strncmp(path, RDMA_DEVICES, strlen(RDMA_DEVICES)) == 0;
}

/* Finds the RDMA descriptors that nobody has yet, and gives them to us or to the program. */
static void assign_rdma_descriptors(bool to_us)
{
    for (size_t fd = 0; !to_us && fd < inode_count; fd++)
        inodes[fd].is_programs = false;
    DIR *descriptors = access(RDMA_DEVICES, F_OK) ? NULL : opendir("/proc/thread-self/fd");
    if (!descriptors)
        return;
    int folder = dirfd(descriptors);
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        char path[sizeof RDMA_DEVICES] = "";
        struct stat file;
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (folder < 0 || readlinkat(folder, entry->d_name, path, sizeof path - 1) < 0 ||
            !is_rdma_path(path) || fd < 0 || !make_room((size_t)fd) || is_tracked(fd))
            continue;
        if (!to_us)
            inodes[fd] = (struct inode){.is_programs = true};
        else if (!inodes[fd].is_programs && !fstat(fd, &file) && !fcntl(fd, F_SETSIG, OUR_MARK))
            inodes[fd] =
                (struct inode){file.st_dev, file.st_ino, .is_rdma = true, .is_marked = true};
    }
    closedir(descriptors);
}

/* Returns whether we have that RDMA device open, or with inode number zero any. */
static bool has_rdma_device(ino_t number)
{
    for (int fd = 0; (size_t)fd < inode_count; fd++) {
        if (inodes[fd].is_rdma && (!number || inodes[fd].number == number) && is_tracked(fd))
            return true;
    }
    return false;
}

/* A mapping names its device but not its descriptor, and drivers add them at any time. So on a
 * device that we have open, all count as ours but those that were there first. */
static bool is_our_mapping(const struct vma *vma)
{
    for (size_t i = 0; i < programs_mapping_count; i++) {
        if (programs_mappings[i] == vma->start)
            return false;
    }
    return has_rdma_device(vma->inode);
}

static const struct vma *next_rdma_mapping(struct mappings *mappings, const struct vma *vma)
{
    do
        vma = mappings_open(mappings) ? mappings_next(mappings, vma ? vma->end : 0) : NULL;
    while (vma && !is_rdma_path(vma->path));
    return vma;
}

static void record_programs_mappings(void)
{
    struct mappings mappings = {0};
    uint64_t *starts = NULL;
    size_t count = 0;
    bool has_any = false;
    for (size_t fd = 0; fd < inode_count; fd++)
        has_any |= inodes[fd].is_programs;
    for (const struct vma *vma = has_any ? next_rdma_mapping(&mappings, NULL) : NULL; vma;
         vma = next_rdma_mapping(&mappings, vma)) {
        uint64_t *grown =
            is_our_mapping(vma) ? NULL : reallocarray(starts, count + 1, sizeof *grown);
        if (grown) {
            starts = grown;
            starts[count++] = vma->start;
        }
    }
    mappings_close(&mappings);
    free(programs_mappings);
    programs_mappings = starts;
    programs_mapping_count = count;
}

/* The lock is not held in between, where UCX opens sockets and loads libraries. */
void kvf_rdma_open_begin(void)
{
    hold_forks();
    if (!rdma_openers++) {
        assign_rdma_descriptors(false);
        record_programs_mappings();
    }
    release_forks();
}

void kvf_rdma_open_end(void)
{
    int error = errno;
    hold_forks();
    assign_rdma_descriptors(true);
    rdma_openers--;
    release_forks();
    errno = error;
}

/* Doorbells and queues hold the device's file open as a descriptor does. Their addresses stay
 * taken. The C library's mmap() may be UCX's, whose lock another thread may have held. */
static void drop_rdma_mappings(void)
{
    struct mappings mappings = {0};
    for (const struct vma *vma = NULL; (vma = next_rdma_mapping(&mappings, vma));) {
        if (is_our_mapping(vma))
            syscall(SYS_mmap, vma->start, vma->end - vma->start, PROT_NONE,
                    MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1L, 0L);
    }
    mappings_close(&mappings);
}

/* Only closes: shutdown(), epoll_ctl() or an option would reach the parent's socket too. The
 * numbers stay taken, since inherited structures, and UCX's table of handlers, still have them. */
static void drop_descriptors(void)
{
    process_forks++;
    if (rdma_openers)
        assign_rdma_descriptors(true);
    rdma_openers = 0;
    if (has_rdma_device(0))
        drop_rdma_mappings();
    int placeholder = -1;
    for (int fd = 0; (size_t)fd < inode_count; fd++) {
        if (!is_tracked(fd))
            continue;
        inodes[fd].number = 0;
        if (placeholder < 0)
            placeholder = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (placeholder < 0 || dup3(placeholder, fd, O_CLOEXEC) < 0)
            close(fd);
    }
    if (placeholder >= 0)
        close(placeholder);
    release_forks();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(hold_forks, release_forks, drop_descriptors);
}
