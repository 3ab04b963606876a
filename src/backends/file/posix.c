/* The POSIX backend: files and block devices. */
#include "backends/file/file.h"

#include <stdlib.h>

#define ENGINE_DECIDES "NIXL's. Accepted; `engine` decides"

static const struct kvf_option_spec options[] = {
    FILE_OPTIONS,
    {"thread_count", "0", KVF_TUNING "0 to 256", "The most threads; 0 means 16"},
    {"kernel_queue_size", "256", KVF_TUNING "1 to 32768",
     "Operations in flight on each thread's ring"},
    {"use_aio", "false", "boolean", ENGINE_DECIDES},
    {"use_uring", "false", "boolean", ENGINE_DECIDES},
    {"use_posix_aio", "false", "boolean", ENGINE_DECIDES},
    {"ios_pool_size", "65536", KVF_TUNING "0 to 4294967295",
     "NIXL's. Accepted; a request may have any size"},
    {NULL, NULL, NULL, NULL},
};

static kvf_status posix_open(const kvf_options *values, void **backend_out)
{
    struct files *files = malloc(sizeof *files);
    if (!files)
        return FAIL_NO_MEMORY("a backend");
    kvf_status status =
        files_open(files, values, (unsigned)kvf_option_number(values, "thread_count"),
                   (unsigned)kvf_option_number(values, "kernel_queue_size"));
    if (status)
        free(files);
    else
        *backend_out = files;
    return status;
}

static kvf_status posix_devices(char **text_out)
{
    struct io_uring *ring = NULL;
    kvf_status status = ring_open(1, &ring);
    ring_close(ring);
    char *text;
    if (asprintf(&text, "%s%s\n", status ? "thread pool alone, since " : "io_uring and thread pool",
                 status ? kvf_last_error() : "") < 0)
        return FAIL_NO_MEMORY("a list of devices");
    *text_out = text;
    return KVF_OK;
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_storage_ops storage = {
        .size = sizeof storage,
        .file_bytes = sizeof(struct file),
        .channel_bytes = sizeof(struct file_channel),
        .describe = files_describe,
        .file_open = file_open,
        .file_close = file_close,
        .channel_close = file_channel_close,
        .run = files_run,
        .query = files_query,
        .start = files_start,
        .reap = files_reap,
    };
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_FILE | 1U << KVF_MEM_BLOCK,
        .name = "POSIX",
        .summary = "Files and block devices",
        .options = options,
        .devices = posix_devices,
        .open = posix_open,
        .close = free,
        .storage = &storage,
    };
    return &ops;
}
