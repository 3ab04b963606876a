#include "telemetry/files.h"

#include "base/error.h"
#include "sys/fork.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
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
    return map_uninherited(fd, bytes);
}
