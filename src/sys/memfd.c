#include "sys/memfd.h"

#include "base/error.h"
#include "sys/fork.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define FAULT_AROUND_BYTES 65536

kvf_status memfd_open(size_t bytes, int *fd_out)
{
    int fd = memfd_create("kvferry", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && ftruncate(fd, (off_t)bytes) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        *fd_out = fd;
        return KVF_OK;
    }
    kvf_status status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create shared memory");
    if (fd >= 0)
        close(fd);
    return status;
}

/* A file that can shrink, or whose pages can run out, would end in SIGBUS. */
static bool is_safe_to_map(int fd, size_t bytes)
{
    struct stat file;
    struct statfs system;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &file) == 0 &&
           (size_t)file.st_size == bytes && fstatfs(fd, &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
}

kvf_status memfd_map(int fd, size_t bytes, void **memory_out)
{
    if (!is_safe_to_map(fd, bytes))
        return KVF_FAIL(KVF_ERR_MISMATCH, "its shared memory has another layout");
    *memory_out = map_uninherited(fd, bytes);
    return *memory_out ? KVF_OK : FAIL_ERRNO(KVF_ERR_BACKEND, "cannot map shared memory");
}

uint64_t memfd_identify(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && file.st_blocks * S_BLKSIZE >= file.st_size ? file.st_ino : 0;
}

/* A read maps its neighbours too, and shared memory writable at that. */
void memfd_populate(void *start, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += FAULT_AROUND_BYTES)
        (void)((volatile const char *)start)[at];
}
