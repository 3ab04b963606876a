#include "backends/file/cufile.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/dynlib.h"

#include <unistd.h>

/* NVIDIA's texts are in its header alone. */
static const char *text_of(unsigned code)
{
    static const char *const texts[] = {
        [GDS_NO_DRIVER - GDS_FIRST_ERROR] = "nvidia-fs is not loaded",
        [GDS_BAD_PLATFORM - GDS_FIRST_ERROR] = "this machine is not supported",
        [GDS_BAD_FILE - GDS_FIRST_ERROR] = "the file system is not supported",
        [GDS_BAD_GPU - GDS_FIRST_ERROR] = "the GPU is not supported",
        [GDS_CUDA_FAILED - GDS_FIRST_ERROR] = "CUDA failed",
        [GDS_BAD_POINTER - GDS_FIRST_ERROR] = "it is no GPU's memory",
        [GDS_TOO_MUCH_PINNED - GDS_FIRST_ERROR] = "that is more than it may pin",
        [GDS_BAD_FILE_TYPE - GDS_FIRST_ERROR] = "the kind of file is not supported",
        [GDS_BAD_OPEN_FLAG - GDS_FIRST_ERROR] = "a flag of the file is not supported",
        [GDS_NEEDS_DIRECT - GDS_FIRST_ERROR] = "the file lacks O_DIRECT",
        [GDS_MEMORY_KNOWN - GDS_FIRST_ERROR] = "it already has memory at that address",
    };
    unsigned index = code - GDS_FIRST_ERROR;
    return index < COUNT_OF(texts) && texts[index] ? texts[index] : "see cufile.log";
}

kvf_status cufile_check(struct gds_result result, const char *what)
{
    if (result.code == GDS_OK)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND, "cuFile cannot %s: %s (error %u)", what, text_of(result.code),
                    result.code);
}

/* cuFile starts by reading /proc/modules, and never returns on a kernel that has no such file. */
static kvf_status check_worth_starting(void)
{
    if (!dynlib_open("libcuda.so.1", RTLD_LAZY))
        return KVF_FAIL(KVF_ERR_BACKEND, "cuFile has no CUDA driver (libcuda.so.1) to work with");
    if (access("/dev/nvidiactl", F_OK) == 0 && access("/proc/modules", R_OK) != 0)
        return KVF_FAIL(KVF_ERR_BACKEND, "cuFile cannot start without /proc/modules");
    return KVF_OK;
}

kvf_status cufile_load(struct cufile *cufile)
{
    const struct dynlib_symbol symbols[] = {
#define GDS_SYMBOL(result, ours, symbol, parameters) {#symbol, (void *)&cufile->ours, false},
        GDS_CALLS(GDS_SYMBOL)
#undef GDS_SYMBOL
    };
    void *library = dynlib_open("libcufile.so.0", RTLD_NOW);
    if (!library)
        return KVF_FAIL(KVF_ERR_BACKEND, "cuFile (libcufile.so.0) cannot be loaded");
    const char *missing = dynlib_bind(library, symbols, COUNT_OF(symbols));
    if (missing)
        return KVF_FAIL(KVF_ERR_BACKEND, "this cuFile is too old to have %s", missing);
    if (check_worth_starting() != KVF_OK)
        return KVF_ERR_BACKEND;
    struct gds_result opened = cufile->open();
    return opened.code == GDS_ALREADY_OPEN ? KVF_OK : cufile_check(opened, "start");
}

kvf_status cufile_check_direct(const struct cufile *cufile)
{
    /* With room for what a later version may add. */
    struct gds_properties properties[4] = {{0}};
    kvf_status status = cufile_check(cufile->properties(properties), "describe itself");
    if (!status && !properties->driver_major && !(properties->storage_bits >> GDS_NVME_P2P_BIT & 1))
        return KVF_FAIL(KVF_ERR_BACKEND, "cuFile has neither nvidia-fs nor NVMe peer-to-peer");
    return status;
}
