/* Starts cuFile, registers files and memory with it, and logs where it cannot serve. This file is
 * compiled once for GDS, and once, with GDS_MT as 1, for GDS_MT. */
#include "backends/file/gds.h"

#include <stdlib.h>
#include <unistd.h>

#define RING_DEPTH 256

static const struct kvf_option_spec options[] = {
    FILE_OPTIONS,
    {"cufile", "auto", "auto|always|never",
     "auto stages without GPUDirect Storage; always takes cuFile even then"},
#if GDS_MT
    {"thread_count", "0", KVF_TUNING "0 to 256", "The most threads; 0 means 16"},
#else
    {"batch_pool_size", "16", KVF_TUNING "1 to 256", "Batches in flight, each on a thread"},
    {"batch_limit", "128", KVF_TUNING "1 to 1024",
     "Operations in a batch; at most cuFile's io_batchsize"},
    {"max_request_size", "16777216", KVF_TUNING "4096 to 1099511627776", "Bytes in one operation"},
#endif
    {NULL, NULL, NULL, NULL},
};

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
        gds->route_reason = "cuFile, in its compatibility mode";
    if (insists || !direct)
        return loaded;
    snprintf(gds->why_staged, WHY_BYTES, "no GPUDirect Storage: %s", kvf_last_error());
    kvf_log(KVF_LOG_WARN,
            "backend %s will stage GPU memory through the host, as there is %s. Install cuFile and "
            "nvidia-fs, or set the option cufile to never to accept this",
            GDS_NAME, gds->why_staged);
    return KVF_OK;
}

static kvf_status gds_open(const kvf_options *values, void **backend_out)
{
    struct gds *gds = malloc(sizeof *gds);
    if (!gds)
        return FAIL_NO_MEMORY("a backend");
    *gds = (struct gds){
        .route_reason = GDS_MT ? "cuFile, on threads" : "cuFile, in batches",
        .batch_limit = GDS_MT ? 0 : (unsigned)kvf_option_number(values, "batch_limit"),
        .max_operation_bytes = GDS_MT ? UINT64_MAX : kvf_option_number(values, "max_request_size")};
    uint64_t threads = kvf_option_number(values, GDS_MT ? "thread_count" : "batch_pool_size");
    kvf_status status = files_open(&gds->files, values, (unsigned)threads, RING_DEPTH);
    if (!status)
        status = start_cufile(gds, kvf_option_text(values, "cufile"));
    if (status)
        free(gds);
    else
        *backend_out = gds;
    return status;
}

static void gds_describe(void *backend, struct kvf_storage_traits *traits)
{
    const struct gds *gds = backend;
    files_describe(backend, traits);
    if (!*gds->why_staged)
        traits->batch_extents = gds->batch_limit ? gds->batch_limit : 16;
}

static kvf_status register_with_cufile(const struct gds *gds, struct gds_file *file)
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

static kvf_status gds_file_open(void *backend, struct kvf_file *stored)
{
    struct gds *gds = backend;
    struct gds_file *file = gds_file_of(stored);
    file->spare_fd = -1;
    kvf_status status = file_open(backend, stored);
    if (status)
        return status;
    if (*gds->why_staged) {
        stored->why_staged = gds->why_staged;
    } else if (register_with_cufile(gds, file) == KVF_OK) {
        stored->takes_vram = true;
        stored->serialises_writes = false;
        stored->why_staged = "cuFile lacks that memory, or a block spans regions or GPUs";
        stored->max_threads = gds->files.threads;
        stored->batch_bytes = gds->batch_limit ? 16 * MIB : 4 * MIB;
    } else {
        snprintf(file->why_staged, WHY_BYTES, "%s", kvf_last_error());
        stored->why_staged = file->why_staged;
        kvf_log(gds->warned_of_file ? KVF_LOG_DEBUG : KVF_LOG_WARN,
                "backend %s will stage GPU memory for a file: %s", GDS_NAME, file->why_staged);
        gds->warned_of_file = true;
    }
    return KVF_OK;
}

static void gds_file_close(void *backend, const struct kvf_file *stored)
{
    const struct gds *gds = backend;
    struct gds_file *file = gds_file_of(stored);
    if (file->handle)
        gds->cufile.remove_file(file->handle);
    if (file->spare_fd >= 0)
        close(file->spare_fd);
    file_close(backend, stored);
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
            "backend %s will stage the GPU memory at %p: %s", GDS_NAME, base, kvf_last_error());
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

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_storage_ops storage = {
        .size = sizeof storage,
        .file_bytes = sizeof(struct gds_file),
        .channel_bytes = sizeof(struct gds_channel),
        .describe = gds_describe,
        .file_open = gds_file_open,
        .file_close = gds_file_close,
        .channel_close = gds_channel_close,
        .run = gds_run,
        .query = files_query,
    };
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM | 1U << KVF_MEM_VRAM | 1U << KVF_MEM_FILE,
        .name = GDS_NAME,
        .summary = GDS_MT ? "Files to and from GPU memory, by cuFile's calls on many threads"
                          : "Files to and from GPU memory, in cuFile's batches",
        .options = options,
        .devices = gds_devices,
        .open = gds_open,
        .close = free,
        .memory_register = gds_memory_register,
        .memory_deregister = gds_memory_deregister,
        .storage = &storage,
    };
    return &ops;
}
