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
            return KVF_FAIL(KVF_ERR_BACKEND, "getrandom failed with error %d", errno);
    }
    *id_out = id;
    return KVF_OK;
}

uint64_t host_id(void)
{
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    char boot_id[64];
    ssize_t length = read(fd, boot_id, sizeof boot_id);
    close(fd);
    return length > 0 ? checksum(boot_id, (size_t)length) : 0;
}

uint64_t network_id(void)
{
    struct stat namespace;
    if (stat("/proc/thread-self/ns/net", &namespace) != 0)
        return host_id();
    return host_id() ^ mix_u64(namespace.st_ino);
}
