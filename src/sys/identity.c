#include "sys/identity.h"

#include "base/codec.h"
#include "base/error.h"
#include "base/util.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

kvf_status random_id(uint64_t *id_out)
{
    uint64_t id = 0;
    while (!id) {
        if (getrandom(&id, sizeof id, 0) < 0 && errno != EINTR)
            return KVF_FAIL(KVF_ERR_BACKEND, "cannot get random numbers: %s", errno_text(errno));
    }
    *id_out = id;
    return KVF_OK;
}

/* A sandbox may hide /proc. Any other failure would quietly make this host look like another. */
static kvf_status unless_hidden(const char *path)
{
    if (errno == ENOENT || errno == EACCES || errno == EPERM)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND, "cannot read %s: %s", path, errno_text(errno));
}

kvf_status host_id(uint64_t *id_out)
{
    static const char path[] = "/proc/sys/kernel/random/boot_id";
    char boot_id[64];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, boot_id, sizeof boot_id);
    kvf_status status = length < 0 ? unless_hidden(path) : KVF_OK;
    if (fd >= 0)
        close(fd);
    *id_out = length > 0 ? checksum(boot_id, (size_t)length) : 0;
    return status;
}

kvf_status network_id(uint64_t *id_out)
{
    static const char path[] = "/proc/thread-self/ns/net";
    kvf_status status = host_id(id_out);
    if (status)
        return status;
    struct stat namespace;
    if (stat(path, &namespace) != 0)
        return unless_hidden(path);
    *id_out ^= mix_u64(namespace.st_ino);
    return KVF_OK;
}
