/* Starting cuFile, telling it of files and memory, and saying so where it cannot serve. */
#include "backends/gds/gds.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define RING_DEPTH 256

static kvf_status start_cufile(struct gds *gds, const char *wanted)
{
    if (strcmp(wanted, "never") == 0) {
        snprintf(gds->why_staged, WHY_BYTES, "no GPUDirect Storage: the option cufile is never");
        return KVF_OK;
    }
    bool insists = strcmp(wanted, "always") == 0;
    kvf_status loaded = cufile_load(&gds->cufile);
    kvf_status direct = loaded ? loaded : cufile_check_direct(&gds->cufile);
    if (direct)
        gds->how = "cuFile, in its compatibility mode";
    if (insists || !direct)
        return loaded;
    snprintf(gds->why_staged, WHY_BYTES, "no GPUDirect Storage: %s", kvf_last_error());
    kvf_log(KVF_LOG_WARN,
            "backend %s will stage GPU memory through the host, as there is %s. Install cuFile and "
            "nvidia-fs, or set the option cufile to never to accept this",
            gds->name, gds->why_staged);
    return KVF_OK;
}

kvf_status gds_open(const kvf_options *options, unsigned threads, unsigned batch_limit,
                    uint64_t longest_operation, void **backend_out)
{
    struct gds *gds = malloc(sizeof *gds);
    if (!gds)
        return FAIL_NO_MEMORY("a backend");
    *gds = (struct gds){.name = batch_limit ? "GDS" : "GDS_MT",
                        .how = batch_limit ? "cuFile, in batches" : "cuFile, on threads",
                        .batch_limit = batch_limit,
                        .longest_operation = longest_operation};
    kvf_status status = files_open(&gds->files, options, threads, RING_DEPTH);
    if (!status)
        status = start_cufile(gds, kvf_option_text(options, "cufile"));
    if (status)
        free(gds);
    else
        *backend_out = gds;
    return status;
}

static void gds_describe(void *backend, struct storage_traits *traits)
{
    const struct gds *gds = backend;
    files_describe(&gds->files, traits);
    if (!*gds->why_staged)
        traits->batch_extents = gds->batch_limit ? gds->batch_limit : 16;
}

static kvf_status tell_cufile(const struct gds *gds, struct gds_file *file)
{
    struct gds_file_descriptor descriptor = {.type = GDS_BY_DESCRIPTOR, .handle.fd = file->file.fd};
    struct gds_result result = gds->cufile.add_file(&file->handle, &descriptor);
    if (result.code == GDS_FILE_KNOWN) {
        descriptor.handle.fd = file->spare_fd = fcntl(file->file.fd, F_DUPFD_CLOEXEC, 0);
        result = gds->cufile.add_file(&file->handle, &descriptor);
    }
    if (result.code != GDS_OK)
        file->handle = NULL;
    return cufile_check(result, "take the file");
}

static void choose_way(struct gds *gds, struct gds_file *file)
{
    struct stored_file *stored = &file->file.stored;
    if (*gds->why_staged) {
        stored->why_staged = gds->why_staged;
    } else if (tell_cufile(gds, file) == KVF_OK) {
        stored->takes_vram = true;
        stored->serialises_writes = false;
        stored->why_staged = "cuFile lacks that memory, or a block spans regions or GPUs";
        stored->width = gds->files.threads;
        stored->batch_bytes = gds->batch_limit ? 16 * MIB : 4 * MIB;
    } else {
        snprintf(file->why_staged, WHY_BYTES, "%s", kvf_last_error());
        stored->why_staged = file->why_staged;
        kvf_log(gds->warned_of_file ? KVF_LOG_DEBUG : KVF_LOG_WARN,
                "backend %s will stage GPU memory for a file: %s", gds->name, file->why_staged);
        gds->warned_of_file = true;
    }
}

static kvf_status gds_file_open(void *backend, const struct file_name *name,
                                struct stored_file **file_out)
{
    struct gds *gds = backend;
    struct gds_file *file = calloc(1, sizeof *file);
    if (!file)
        return FAIL_NO_MEMORY("a file");
    kvf_status status = file_open(&gds->files, name, &file->file);
    if (status) {
        free(file);
        return status;
    }
    file->spare_fd = -1;
    choose_way(gds, file);
    *file_out = &file->file.stored;
    return KVF_OK;
}

static void gds_file_close(void *backend, struct stored_file *stored)
{
    const struct gds *gds = backend;
    struct gds_file *file = gds_file_from(stored);
    if (file->handle)
        gds->cufile.remove_file(file->handle);
    if (file->spare_fd >= 0)
        close(file->spare_fd);
    file_close(&file->file);
    free(file);
}

/* The handle is the address that cuFile knows the memory by, or NULL where it must be staged. */
static kvf_status gds_memory_register(void *backend, const struct kvf_memory *memory,
                                      void **handle_out, struct kvf_bytes *key_out)
{
    struct gds *gds = backend;
    void *base = (void *)(uintptr_t)memory->desc.address;
    *handle_out = NULL;
    *key_out = (struct kvf_bytes){NULL, 0};
    if (memory->type != KVF_MEM_VRAM || *gds->why_staged)
        return KVF_OK;
    if (cufile_check(gds->cufile.add_memory(base, memory->desc.length, 0), "take it") == KVF_OK) {
        *handle_out = base;
        return KVF_OK;
    }
    kvf_log(gds->warned_of_memory ? KVF_LOG_DEBUG : KVF_LOG_WARN,
            "backend %s will stage the GPU memory at %p: %s", gds->name, base, kvf_last_error());
    gds->warned_of_memory = true;
    return KVF_OK;
}

static void gds_memory_deregister(void *backend, void *handle)
{
    const struct gds *gds = backend;
    if (handle && cufile_check(gds->cufile.remove_memory(handle), "let go of memory"))
        kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
}

static kvf_status gds_devices(char **text_out)
{
    struct cufile cufile;
    kvf_status status = cufile_load(&cufile);
    if (!status)
        status = cufile_check_direct(&cufile);
    char *text;
    if (asprintf(&text, "%s%s\n", status ? "staging alone, since " : "GPUDirect Storage",
                 status ? kvf_last_error() : "") < 0)
        return FAIL_NO_MEMORY("a list of devices");
    *text_out = text;
    return KVF_OK;
}

const struct kvf_backend_ops *gds_complete(struct kvf_backend_ops *ops)
{
    static const struct kvf_storage_ops storage = {
        .version = STORAGE_DRIVER_VERSION,
        .describe = gds_describe,
        .file_open = gds_file_open,
        .file_close = gds_file_close,
        .channel_open = gds_channel_open,
        .channel_close = gds_channel_close,
        .run = gds_run,
        .query = files_query,
    };
    ops->size = sizeof *ops;
    ops->mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM | 1U << KVF_MEM_FILE;
    ops->devices = gds_devices;
    ops->close = free;
    ops->memory_register = gds_memory_register;
    ops->memory_deregister = gds_memory_deregister;
    ops->storage = &storage;
    return ops;
}
