#include "backends/same_host/folder.h"

#include "backends/builtin.h"
#include "base/error.h"
#include "base/settings.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define SETTING "KVFERRY_SOCKET_DIR"
#define OWN_FD_FORMAT "/proc/thread-self/fd/%d"
#define NAME_BYTES 32
#define NAME_DIGITS 16
#define ATTEMPTS 4

static int open_folder(const char *folder)
{
    return open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static kvf_status check_folder(const char *folder)
{
    struct stat file;
    if (*folder != '/')
        return KVF_FAIL(KVF_ERR_INVALID, SETTING " is '%s'; it takes an absolute path", folder);
    if (stat(folder, &file) == 0 && !S_ISDIR(file.st_mode))
        return KVF_FAIL(KVF_ERR_INVALID, SETTING " is '%s', which is no folder", folder);
    if (faccessat(AT_FDCWD, folder, R_OK | W_OK | X_OK, AT_EACCESS))
        return FAIL_ERRNO(KVF_ERR_INVALID, SETTING " is '%s', where this process cannot write",
                          folder);
    return KVF_OK;
}

kvf_status same_host_read_folder(char **folder_out)
{
    char *folder = NULL;
    kvf_status status = kvf_setting(SETTING, &folder);
    bool is_set = folder && *folder;
    if (is_set)
        status = setting_blame(SETTING, check_folder(folder));
    if (is_set && !status)
        *folder_out = folder;
    else
        free(folder);
    return status;
}

/* A socket's path has 107 bytes at most, so the folder is named by its descriptor. */
static struct sockaddr_un address_in(int folder, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, OWN_FD_FORMAT "/%.*s", folder, NAME_BYTES,
             name);
    return address;
}

static bool is_ours(const char *name)
{
    if (strncmp(name, SOCKET_PREFIX, strlen(SOCKET_PREFIX)) != 0)
        return false;
    const char *digits = name + strlen(SOCKET_PREFIX);
    return strspn(digits, "0123456789abcdef") == NAME_DIGITS &&
           (strcmp(digits + NAME_DIGITS, ".sock") == 0 ||
            strcmp(digits + NAME_DIGITS, ".new") == 0);
}

/* A live socket turns down a datagram socket for its type, and its owner sees nothing of that. */
static bool is_stale(int folder, const char *name, int probe)
{
    struct stat file;
    struct sockaddr_un address = address_in(folder, name);
    return fstatat(folder, name, &file, AT_SYMLINK_NOFOLLOW) == 0 && S_ISSOCK(file.st_mode) &&
           connect(probe, (struct sockaddr *)&address, sizeof address) && errno == ECONNREFUSED;
}

static void delete_stale(const char *folder)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return;
    int fd = dirfd(entries);
    int probe = kvf_socket(AF_UNIX, SOCK_DGRAM, 0);
    while (fd >= 0 && probe >= 0) {
        const struct dirent *entry = readdir(entries);
        if (!entry)
            break;
        if (is_ours(entry->d_name) && is_stale(fd, entry->d_name, probe))
            unlinkat(fd, entry->d_name, 0);
    }
    close_fd(&probe);
    closedir(entries);
}

/* Whatever the umask, since peers may be other users: the folder's mode says who gets in. One of
 * them could have put a link in the socket's place. */
static int open_to_all(int folder, const char *name)
{
    int fd = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return errno;
    char path[64];
    snprintf(path, sizeof path, OWN_FD_FORMAT, fd);
    struct stat file;
    int error = ENOTSOCK;
    if (fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) && file.st_nlink <= 1)
        error = chmod(path, 0666) ? errno : 0;
    close(fd);
    return error;
}

/* A socket looks stale for a moment while it is bound. So it gets its name only afterwards, and
 * ENOENT says that another process has deleted it meanwhile. */
static int publish(int folder, uint64_t name, struct listener *listener)
{
    char draft[NAME_BYTES];
    char final[NAME_BYTES];
    snprintf(draft, sizeof draft, SOCKET_NAME_FORMAT ".new", name);
    snprintf(final, sizeof final, SOCKET_NAME_FORMAT ".sock", name);
    struct sockaddr_un address = address_in(folder, draft);
    size_t count = listener->count;
    int error = listener_add(listener, &address, sizeof address, 0);
    if (!error)
        error = open_to_all(folder, draft);
    if (!error && renameat(folder, draft, folder, final))
        error = errno;
    if (error)
        unlinkat(folder, draft, 0);
    if (error && listener->count > count)
        listener_remove(listener, count);
    return error;
}

int folder_listen(const char *folder, uint64_t name, struct listener *listener)
{
    delete_stale(folder);
    int fd = open_folder(folder);
    if (fd < 0)
        return errno;
    int error = ENOENT;
    for (unsigned i = 0; i < ATTEMPTS && error == ENOENT; i++)
        error = publish(fd, name, listener);
    close(fd);
    return error;
}

int folder_connect(const char *folder, uint64_t name, int socket)
{
    int fd = open_folder(folder);
    if (fd < 0)
        return errno;
    char final[NAME_BYTES];
    snprintf(final, sizeof final, SOCKET_NAME_FORMAT ".sock", name);
    struct sockaddr_un address = address_in(fd, final);
    int error = connect(socket, (struct sockaddr *)&address, sizeof address) ? errno : 0;
    close(fd);
    return error;
}

void folder_unlink(const char *folder, uint64_t name)
{
    char path[PATH_MAX + NAME_BYTES];
    snprintf(path, sizeof path, "%s/" SOCKET_NAME_FORMAT ".sock", folder, name);
    unlink(path);
}
