#include "base/sized.h"

#include "base/error.h"
#include "base/util.h"

#include <inttypes.h>
#include <string.h>

#define MAX_STRUCT_BYTES 4096

static kvf_status read_size(const void *theirs, uint32_t *size_out)
{
    memcpy(size_out, theirs, sizeof *size_out);
    if (*size_out < sizeof *size_out || *size_out > MAX_STRUCT_BYTES)
        return KVF_FAIL(KVF_ERR_INVALID, "a struct's size field is %u; set it to sizeof the struct",
                        *size_out);
    return KVF_OK;
}

kvf_status sized_read(void *ours, size_t our_size, const void *theirs)
{
    memset(ours, 0, our_size);
    if (!theirs)
        return KVF_OK;
    uint32_t size;
    kvf_status status = read_size(theirs, &size);
    if (status)
        return status;
    for (size_t at = our_size; at < size; at++) {
        if (((const char *)theirs)[at])
            return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                            "the field at byte %zu of a struct is newer than this library", at);
    }
    memcpy(ours, theirs, min_u64(size, our_size));
    return KVF_OK;
}

kvf_status sized_write(void *theirs, const void *ours, size_t our_size)
{
    if (!theirs)
        return FAIL_NULL(info);
    uint32_t size;
    kvf_status status = read_size(theirs, &size);
    if (status)
        return status;
    memset(theirs, 0, size);
    memcpy(theirs, ours, min_u64(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return KVF_OK;
}

kvf_status check_flags(uint64_t flags, uint64_t known)
{
    if (flags & ~known)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "unknown flags 0x%" PRIx64, flags & ~known);
    return KVF_OK;
}
