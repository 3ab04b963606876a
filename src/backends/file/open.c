/* Opening files, and finding out what they can take. */
#include "backends/file/file.h"
#include "sys/cpus.h"

#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define DEFAULT_THREADS 16
/* More threads than this only compete for the memory bus when they copy from the page cache. */
#define MAX_COPYING_THREADS 8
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
                            .threads_reason = "thread pool"};
    files->starts_inline = strcmp(engine, "auto") == 0;
    if (!files->starts_inline)
        files->engine = strcmp(engine, "uring") == 0 ? ENGINE_URING : ENGINE_THREADS;
    kvf_status status = planned_cpu_count(&files->cpus);
    if (!status)
        status = kvf_setting_number("KVFERRY_FILE_MODE", &files->mode);
    if (status || files->engine == ENGINE_THREADS)
        return status;
    struct io_uring *ring = NULL;
    status = ring_open(queue_depth, &ring);
    ring_close(ring);
    if (!status)
        return KVF_OK;
    if (files->engine == ENGINE_URING)
        return KVF_FAIL(status,
                        "%s. Allow it in the seccomp profile and kernel.io_uring_disabled, or set "
                        "engine=threads",
                        kvf_last_error());
    files->engine = ENGINE_THREADS;
    snprintf(files->threads_reason, sizeof files->threads_reason, "thread pool, since %s",
             kvf_last_error());
    kvf_log(KVF_LOG_INFO, "files go through a %s", files->threads_reason);
    return KVF_OK;
}

void files_describe(void *backend, struct kvf_storage_traits *traits)
{
    const struct files *files = backend;
    traits->threads = files->threads;
    /* Without a ring a batch is one operation after another, so it is kept short. */
    traits->batch_extents = files->engine == ENGINE_THREADS ? 32 : 256;
}

static int statx_fd(int fd, unsigned wanted, struct statx *facts)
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

static kvf_status check_descriptor(const struct file *file)
{
    struct statx facts;
    if (file->is_ours)
        return KVF_OK;
    if (statx_fd(file->fd, 0, &facts))
        return errno == EBADF ? KVF_FAIL(KVF_ERR_BACKEND, "the file descriptor has been closed")
                              : KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    struct file_identity now = identity_of(&facts);
    if (memcmp(&now, &file->identity, sizeof now) != 0)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "the file descriptor has been closed, and now belongs to another file");
    return KVF_OK;
}

void files_check_batch(struct kvf_batch *batch)
{
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < batch->count; i++) {
        if (!i || batch->extents[i].file != batch->extents[i - 1].file)
            status = check_descriptor(file_of(batch->extents[i].file));
        if (status)
            kvf_extent_fail(batch, &batch->extents[i], status);
    }
}

static void find_alignment(struct kvf_file *stored, bool is_block_device)
{
    struct file *file = file_of(stored);
    int sector = USUAL_ALIGNMENT;
    if (is_block_device && ioctl(file->fd, BLKSSZGET, &sector))
        sector = USUAL_ALIGNMENT;
    file->memory_alignment = stored->write_alignment = (uint32_t)sector;
#ifdef STATX_DIOALIGN
    struct statx facts;
    if (statx_fd(file->fd, STATX_DIOALIGN, &facts) == 0 && (facts.stx_mask & STATX_DIOALIGN) &&
        facts.stx_dio_offset_align && facts.stx_dio_mem_align) {
        file->memory_alignment = facts.stx_dio_mem_align;
        stored->write_alignment = facts.stx_dio_offset_align;
    }
#endif
}

static void choose_parallelism(const struct files *files, struct kvf_file *stored)
{
    bool waits_for_device = file_of(stored)->flags & (O_DIRECT | O_DSYNC);
    if (!waits_for_device) {
        stored->max_threads = (unsigned)min_u64(files->cpus, MAX_COPYING_THREADS);
        /* A write to the page cache holds the inode's lock. */
        stored->serialises_writes = !files->syncs;
        stored->batch_bytes = files->syncs ? 8 * MIB : MIB;
    } else if (files->engine == ENGINE_THREADS) {
        stored->max_threads = files->threads;
        stored->batch_bytes = MIB;
    } else {
        stored->max_threads = RING_THREADS;
        stored->batch_bytes = 32 * MIB;
    }
}

static kvf_status inspect(const struct files *files, struct kvf_file *stored)
{
    struct file *file = file_of(stored);
    struct statx facts;
    file->flags = fcntl(file->fd, F_GETFL);
    if (file->flags < 0 || statx_fd(file->fd, STATX_TYPE, &facts))
        return errno == EBADF ? KVF_FAIL(KVF_ERR_BACKEND, "it is closed, or was never open")
                              : KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    if (!S_ISREG(facts.stx_mode) && !S_ISBLK(facts.stx_mode) && !S_ISCHR(facts.stx_mode))
        return KVF_FAIL(KVF_ERR_BACKEND, "it is neither a file nor a device");
    stored->read_only = (file->flags & O_ACCMODE) == O_RDONLY;
    if ((file->flags & O_APPEND) && !stored->read_only)
        return KVF_FAIL(KVF_ERR_BACKEND, "it has O_APPEND, with which writes ignore their offsets");
    file->identity = identity_of(&facts);
    stored->fingerprint = mix_u64(mix_u64(file->identity.device ^ mix_u64(file->identity.inode)) ^
                                  file->identity.born_ns);
    file->memory_alignment = stored->write_alignment = 1;
    if (file->flags & O_DIRECT)
        find_alignment(stored, S_ISBLK(facts.stx_mode));
    choose_parallelism(files, stored);
    return KVF_OK;
}

/* Unless its folder is synced, a crash can keep a new file's bytes and lose its name. */
static kvf_status sync_folder_of(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    kvf_status status = KVF_OK;
    if (folder < 0 || fsync(folder))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot sync its folder");
    if (folder >= 0)
        close(folder);
    return status;
}

static kvf_status open_path(const struct files *files, const struct kvf_file *stored)
{
    struct file *file = file_of(stored);
    /* Opening a FIFO must not wait for its other end. */
    int flags = stored->open_flags;
    file->fd = open(stored->name, flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, (mode_t)files->mode);
    file->is_ours = file->fd >= 0;
    if (file->fd < 0 && errno == EINVAL && (flags & O_DIRECT))
        return KVF_FAIL(KVF_ERR_BACKEND, "its file system does not offer O_DIRECT");
    if (file->fd < 0 || fcntl(file->fd, F_SETFL, flags))
        return KVF_FAIL(KVF_ERR_BACKEND, "%s", errno_text(errno));
    bool must_last = files->syncs || (flags & O_DSYNC);
    return must_last && (flags & O_CREAT) ? sync_folder_of(stored->name) : KVF_OK;
}

kvf_status file_open(void *backend, struct kvf_file *stored)
{
    const struct files *files = backend;
    file_of(stored)->fd = stored->id <= INT_MAX ? (int)stored->id : -1;
    kvf_status status = stored->name ? open_path(files, stored) : KVF_OK;
    if (!status)
        status = inspect(files, stored);
    if (!status && files->syncs)
        status = syncs_join(file_of(stored));
    if (status)
        file_close(backend, stored);
    return status;
}

void file_close(void *backend, const struct kvf_file *stored)
{
    (void)backend;
    struct file *file = file_of(stored);
    if (file->syncs)
        syncs_leave(file);
    if (file->is_ours)
        close(file->fd);
}

kvf_status files_query(const struct kvf_batch *batch, const char *const *names, size_t count,
                       struct kvf_stored *answers)
{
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
