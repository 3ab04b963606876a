#include "telemetry/files.h"

#include "base/error.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

kvf_status directory_open(const char *path, mode_t mode, int *fd_out)
{
    char above[PATH_MAX];
    for (const char *slash = strchr(path + 1, '/'); slash && slash[1];
         slash = strchr(slash + 1, '/')) {
        snprintf(above, sizeof above, "%.*s", (int)(slash - path), path);
        mkdir(above, 0755);
    }
    bool exists = mkdir(path, mode) == 0 || errno == EEXIST;
    *fd_out = exists ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (*fd_out < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot use %s for telemetry", path);
    return KVF_OK;
}

void *file_map(int fd, size_t bytes)
{
    int error = posix_fallocate(fd, 0, (off_t)bytes);
    if (error) {
        errno = error;
        return NULL;
    }
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_DONTFORK);
    return memory;
}
