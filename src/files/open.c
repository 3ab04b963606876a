/* Opening files, and finding out what they can take. */
#include "base/text.h"
#include "files/files.h"
#include "sys/clock.h"
#include "sys/cpus.h"
#include "sys/thread.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define DEFAULT_THREADS 16
/* More threads than this only compete for the memory bus. */
#define MOST_COPYING_THREADS 8
/* While one thread's ring drains, the others keep the device busy. */
#define RING_THREADS 4
#define USUAL_ALIGNMENT 4096

kvf_status files_open(struct files *files, const kvf_options *options, unsigned threads,
                      unsigned queue_depth)
{
    const char *engine = kvf_option_text(options, "engine");
    *files = (struct files){.syncs = kvf_option_number(options, "sync"),
                            .threads = threads ? threads : DEFAULT_THREADS,
                            .queue_depth = queue_depth,
                            .threads_how = "thread pool"};
    kvf_status status = planned_cpu_count(&files->cpus);
    if (!status)
        status = env_file_mode(&files->mode);
    if (status)
        return status;
    if (strcmp(engine, "threads") == 0) {
        files->engine = ENGINE_THREADS;
        return KVF_OK;
    }
    files->engine = strcmp(engine, "uring") == 0 ? ENGINE_URING : ENGINE_AUTO;
    struct ring *ring;
    status = ring_open(queue_depth, &ring);
    if (!status)
        ring_close(ring);
    if (!status)
        return KVF_OK;
    if (files->engine == ENGINE_URING)
        return KVF_FAIL(status,
                        "%s. Allow it in the seccomp profile and kernel.io_uring_disabled, or set "
                        "engine=threads",
                        kvf_last_error());
    files->engine = ENGINE_THREADS;
    snprintf(files->threads_how, sizeof files->threads_how, "thread pool, since %s",
             kvf_last_error());
    kvf_log(KVF_LOG_INFO, "files go through a %s", files->threads_how);
    return KVF_OK;
}

void files_describe(const struct files *files, struct storage_traits *traits)
{
    traits->threads = files->threads;
    /* Without a ring a batch is one operation after another, so it is kept short. */
    traits->batch_extents = files->engine == ENGINE_THREADS ? 32 : 256;
}

static int look_at(int fd, unsigned wanted, struct statx *facts)
{
    return statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_BTIME | wanted,
                 facts);
}

static struct file_identity identity_of(const struct statx *facts)
{
    bool has_birth = facts->stx_mask & STATX_BTIME;
    return (struct file_identity){
        (uint64_t)facts->stx_dev_major << 32 | facts->stx_dev_minor, facts->stx_ino,
        has_birth ? (uint64_t)facts->stx_btime.tv_sec * SECOND + facts->stx_btime.tv_nsec : 0};
}

kvf_status file_check(const struct file *file)
{
    struct statx facts;
    if (file->is_ours)
        return KVF_OK;
    if (look_at(file->fd, 0, &facts))
        return errno == EBADF ? KVF_FAIL(KVF_ERR_BACKEND, "the file descriptor has been closed")
                              : KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    struct file_identity now = identity_of(&facts);
    if (memcmp(&now, &file->identity, sizeof now) != 0)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "the file descriptor has been closed, and now belongs to another file");
    return KVF_OK;
}

static void find_alignment(struct file *file, bool is_block_device)
{
    int sector = USUAL_ALIGNMENT;
    if (is_block_device && ioctl(file->fd, BLKSSZGET, &sector))
        sector = USUAL_ALIGNMENT;
    file->memory_alignment = file->stored.write_alignment = (uint32_t)sector;
#ifdef STATX_DIOALIGN
    struct statx facts;
    if (look_at(file->fd, STATX_DIOALIGN, &facts) == 0 && (facts.stx_mask & STATX_DIOALIGN) &&
        facts.stx_dio_offset_align && facts.stx_dio_mem_align) {
        file->memory_alignment = facts.stx_dio_mem_align;
        file->stored.write_alignment = facts.stx_dio_offset_align;
    }
#endif
}

static void choose_pace(const struct files *files, struct file *file)
{
    bool waits_for_device = file->flags & (O_DIRECT | O_DSYNC);
    if (!waits_for_device) {
        file->stored.width = (unsigned)min_u64(files->cpus, MOST_COPYING_THREADS);
        /* A write to the page cache holds the inode's lock. */
        file->stored.serialises_writes = !files->syncs;
        file->stored.batch_bytes = files->syncs ? 8 * MIB : MIB;
    } else if (files->engine == ENGINE_THREADS) {
        file->stored.width = files->threads;
        file->stored.batch_bytes = MIB;
    } else {
        file->stored.width = RING_THREADS;
        file->stored.batch_bytes = 32 * MIB;
    }
}

static kvf_status study(const struct files *files, struct file *file)
{
    struct statx facts;
    file->flags = fcntl(file->fd, F_GETFL);
    if (file->flags < 0 || look_at(file->fd, STATX_TYPE, &facts))
        return errno == EBADF ? KVF_FAIL(KVF_ERR_BACKEND, "it is closed, or was never open")
                              : KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    if (!S_ISREG(facts.stx_mode) && !S_ISBLK(facts.stx_mode) && !S_ISCHR(facts.stx_mode))
        return KVF_FAIL(KVF_ERR_BACKEND, "it is neither a file nor a device");
    file->stored.read_only = (file->flags & O_ACCMODE) == O_RDONLY;
    if ((file->flags & O_APPEND) && !file->stored.read_only)
        return KVF_FAIL(KVF_ERR_BACKEND, "it has O_APPEND, with which writes ignore their offsets");
    file->identity = identity_of(&facts);
    file->stored.fingerprint = mix_u64(
        mix_u64(file->identity.device ^ mix_u64(file->identity.inode)) ^ file->identity.born_ns);
    file->memory_alignment = file->stored.write_alignment = 1;
    if (file->flags & O_DIRECT)
        find_alignment(file, S_ISBLK(facts.stx_mode));
    choose_pace(files, file);
    return KVF_OK;
}

/* Without this a crash could keep a new file's bytes and lose its name. */
static kvf_status sync_folder_of(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    kvf_status status =
        folder >= 0 && fsync(folder) == 0
            ? KVF_OK
            : KVF_FAIL(KVF_ERR_BACKEND, "cannot sync its folder: %s", errno_text(errno));
    if (folder >= 0)
        close(folder);
    return status;
}

static kvf_status open_path(const struct files *files, const struct file_name *name,
                            struct file *file)
{
    /* Opening a FIFO must not wait for its other end. */
    int flags = name->open_flags;
    file->fd = open(name->text, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, files->mode);
    file->is_ours = file->fd >= 0;
    if (file->fd < 0 && errno == EINVAL && (flags & O_DIRECT))
        return KVF_FAIL(KVF_ERR_BACKEND, "its file system does not offer O_DIRECT");
    if (file->fd < 0 || fcntl(file->fd, F_SETFL, flags))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    bool must_last = files->syncs || (flags & O_DSYNC);
    return must_last && (flags & O_CREAT) ? sync_folder_of(name->text) : KVF_OK;
}

kvf_status file_open(const struct files *files, const struct file_name *name, struct file *file)
{
    *file = (struct file){.fd = name->id <= INT_MAX ? (int)name->id : -1};
    kvf_status status = name->text ? open_path(files, name, file) : KVF_OK;
    if (!status)
        status = study(files, file);
    if (!status && files->syncs)
        status = syncs_join(file);
    if (status)
        file_close(file);
    return status;
}

void file_close(struct file *file)
{
    if (file->syncs)
        syncs_leave(file);
    if (file->is_ours)
        close(file->fd);
}

kvf_status files_query(void *backend, const struct batch *batch, const char *const *names,
                       size_t count, struct kvf_stored *answers)
{
    (void)backend;
    (void)batch;
    for (size_t i = 0; i < count; i++) {
        struct stat facts;
        if (stat(names[i], &facts) == 0)
            answers[i] = (struct kvf_stored){.exists = 1,
                                             .mode = facts.st_mode,
                                             .length = (uint64_t)facts.st_size,
                                             .modified_s = facts.st_mtime};
        else if (errno != ENOENT && errno != ENOTDIR)
            return KVF_FAIL(KVF_ERR_BACKEND, "cannot look at file '%.200s': %s", names[i],
                            errno_text(errno));
    }
    return KVF_OK;
}
