/* Device memory itself, and who still holds it. */
#include "internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The device follows, as one digit. */
#define NAME "fake_cuda-vram-"
#define LINK "/memfd:" NAME

/* One with no references is ours but held elsewhere, and its descriptor has no lock. */
static struct physical *all;

static struct physical *adopt(int fd, int device)
{
    struct stat status;
    if (flock(fd, LOCK_SH) != 0 || fstat(fd, &status) != 0) {
        close(fd);
        return NULL;
    }
    struct physical *physical = allocate(sizeof *physical);
    *physical = (struct physical){.next = all,
                                  .fd = fd,
                                  .device = device,
                                  .size = (size_t)status.st_size,
                                  .inode = status.st_ino,
                                  .references = 1};
    all = physical;
    return physical;
}

cuda_result physical_create(int device, size_t size, struct physical **created)
{
    size_t total = (size_t)settings.memory_mib * MIB;
    if (size > total || physical_used(device) + size > total)
        return CUDA_OUT_OF_MEMORY;
    char name[32];
    snprintf(name, sizeof name, NAME "%d", device);
    int fd = memfd_create(name, MFD_CLOEXEC);
    if (fd < 0)
        return CUDA_OUT_OF_MEMORY;
    if (ftruncate(fd, (off_t)size) != 0) {
        close(fd);
        return CUDA_OUT_OF_MEMORY;
    }
    *created = adopt(fd, device);
    return *created ? CUDA_OK : CUDA_OUT_OF_MEMORY;
}

struct physical *physical_open(const char *path)
{
    char link[64] = "";
    if (readlink(path, link, sizeof link - 1) < 0 || strncmp(link, LINK, strlen(LINK)) != 0)
        return NULL;
    int device = link[strlen(LINK)] - '0';
    int fd = is_device(device) ? open(path, O_RDWR | O_CLOEXEC) : -1;
    struct physical *physical = fd < 0 ? NULL : adopt(fd, device);
    if (physical)
        physical->imported = true;
    return physical;
}

struct physical *physical_find(cuda_allocation handle)
{
    for (struct physical *physical = all; physical; physical = physical->next)
        if ((uintptr_t)physical == handle && physical->handles)
            return physical;
    return NULL;
}

static void sweep(void)
{
    for (struct physical **link = &all; *link;) {
        struct physical *physical = *link;
        if (physical->references || (physical->fd >= 0 && flock(physical->fd, LOCK_EX | LOCK_NB))) {
            link = &physical->next;
            continue;
        }
        if (physical->fd >= 0)
            close(physical->fd);
        *link = physical->next;
        free(physical);
    }
}

void physical_release(struct physical *physical)
{
    if (--physical->references)
        return;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", physical->fd);
    int watch = physical->imported ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    close(physical->fd);
    physical->fd = watch;
    sweep();
}

size_t physical_used(int device)
{
    sweep();
    size_t used = 0;
    for (struct physical *physical = all; physical; physical = physical->next)
        if (!physical->imported && (device < 0 || physical->device == device))
            used += physical->size;
    return used;
}

void physical_close_all(void)
{
    for (struct physical *physical = all; physical; physical = physical->next) {
        close(physical->fd);
        physical->fd = -1;
    }
}
