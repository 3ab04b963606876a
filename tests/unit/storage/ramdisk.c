#include "ramdisk.h"

#include <stdlib.h>
#include <string.h>

struct ramdisk_file {
    char *bytes;
};

static kvf_status ramdisk_open(const kvf_options *options, void **backend_out)
{
    (void)options;
    *backend_out = NULL;
    return KVF_OK;
}

static void describe(void *backend, struct kvf_storage_traits *traits)
{
    (void)backend;
    ramdisk_on_describe(traits);
}

static kvf_status file_open(void *backend, struct kvf_file *file)
{
    (void)backend;
    struct ramdisk_file *ours = file->state;
    ours->bytes = calloc(1, RAMDISK_FILE_BYTES);
    ramdisk_on_open(file);
    return ours->bytes ? KVF_OK : KVF_FAIL(KVF_ERR_NO_MEMORY, "out of memory for a file");
}

static void file_close(void *backend, const struct kvf_file *file)
{
    (void)backend;
    free(((struct ramdisk_file *)file->state)->bytes);
}

static void move(kvf_op op, struct kvf_extent *extent)
{
    const struct ramdisk_file *file = extent->file->state;
    for (size_t i = 0; i < extent->vector_count; i++) {
        const struct iovec *vector = &extent->vectors[i];
        char *stored = file->bytes + extent->offset + extent->done;
        memcpy(op == KVF_READ ? vector->iov_base : stored,
               op == KVF_READ ? stored : vector->iov_base, vector->iov_len);
        extent->done += vector->iov_len;
    }
}

static void run(struct kvf_batch *batch)
{
    batch->route_reason = "memcpy";
    if (!ramdisk_on_batch(batch))
        return;
    for (size_t i = 0; i < batch->count && !kvf_batch_is_stopped(batch); i++) {
        struct kvf_extent *extent = &batch->extents[i];
        if (extent->offset + extent->length > RAMDISK_FILE_BYTES)
            kvf_extent_fail(batch, extent, KVF_FAIL(KVF_ERR_NOT_FOUND, "the disk ends before it"));
        else
            move(batch->op, extent);
    }
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static struct {
        struct kvf_storage_ops ops;
        uint64_t room_to_grow;
    } storage;
    static struct kvf_backend_ops backend;
    storage.room_to_grow = 1;
    storage.ops = (struct kvf_storage_ops){.size = sizeof storage.ops,
                                           .file_bytes = sizeof(struct ramdisk_file),
                                           .describe = describe,
                                           .file_open = file_open,
                                           .file_close = file_close,
                                           .run = run};
    backend = (struct kvf_backend_ops){.size = sizeof backend,
                                       .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_FILE,
                                       .name = "RAMDISK",
                                       .summary = "Files in memory",
                                       .open = ramdisk_open,
                                       .close = free,
                                       .storage = &storage.ops};
    ramdisk_on_load(&backend, &storage.ops);
    return &backend;
}
