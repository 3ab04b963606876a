/* The POSIX backend: files and block devices. */
#include "files/files.h"

#include <stdlib.h>

#define PICKS_ITSELF "NIXL's. Accepted; `engine` decides"

static const struct kvf_option_spec options[] = {
    FILE_OPTIONS,
    {"thread_count", "0", "0 to 256", "The most threads; 0 means 16"},
    {"kernel_queue_size", "256", "1 to 32768", "Operations in flight on each thread's ring"},
    {"use_aio", "false", "boolean", PICKS_ITSELF},
    {"use_uring", "false", "boolean", PICKS_ITSELF},
    {"use_posix_aio", "false", "boolean", PICKS_ITSELF},
    {"ios_pool_size", "65536", "0 to 4294967295", "NIXL's. Accepted; a request may have any size"},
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
    struct ring *ring;
    kvf_status status = ring_open(1, &ring);
    if (!status)
        ring_close(ring);
    char *text;
    if (asprintf(&text, "%s%s\n", status ? "thread pool alone, since " : "io_uring and thread pool",
                 status ? kvf_last_error() : "") < 0)
        return FAIL_NO_MEMORY("a list of devices");
    *text_out = text;
    return KVF_OK;
}

static void posix_describe(void *backend, struct storage_traits *traits)
{
    files_describe(backend, traits);
}

static kvf_status posix_file_open(void *backend, const struct file_name *name,
                                  struct stored_file **file_out)
{
    struct file *file = malloc(sizeof *file);
    if (!file)
        return FAIL_NO_MEMORY("a file");
    kvf_status status = file_open(backend, name, file);
    if (status)
        free(file);
    else
        *file_out = &file->stored;
    return status;
}

static void posix_file_close(void *backend, struct stored_file *stored)
{
    (void)backend;
    file_close(file_from(stored));
    free(file_from(stored));
}

static kvf_status posix_channel_open(void *backend, void **channel_out)
{
    struct file_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return FAIL_NO_MEMORY("a channel");
    channel->files = backend;
    *channel_out = channel;
    return KVF_OK;
}

static void posix_channel_close(void *channel)
{
    file_channel_close(channel);
    free(channel);
}

static void posix_run(void *channel, struct batch *batch)
{
    files_run(channel, batch);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_storage_ops storage = {
        .version = STORAGE_DRIVER_VERSION,
        .describe = posix_describe,
        .file_open = posix_file_open,
        .file_close = posix_file_close,
        .channel_open = posix_channel_open,
        .channel_close = posix_channel_close,
        .run = posix_run,
        .query = files_query,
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
