#include "base/error.h"

#include "base/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[ERROR_TEXT_BYTES];

const char *kvf_last_error(void)
{
    return last_error;
}

void kvf_set_error(const char *format, ...)
{
    char text[ERROR_TEXT_BYTES]; /* an argument may be last_error itself */
    int error = errno;           /* for FAIL_ERRNO() */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(last_error, text, strlen(text) + 1);
    errno = error;
}

const char *kvf_route_name(kvf_route route)
{
    static const char *const names[] = {"none",   "self",     "shared_memory", "relay",
                                        "direct", "cuda_ipc", "storage",       "mapped"};
    return (size_t)route < COUNT_OF(names) ? names[route] : "unknown";
}

const char *kvf_status_name(kvf_status status)
{
#define NAME(constant) [KVF_IN_PROGRESS - (constant)] = #constant
    static const char *const names[] = {
        NAME(KVF_IN_PROGRESS),    NAME(KVF_OK),
        NAME(KVF_ERR_INVALID),    NAME(KVF_ERR_NOT_FOUND),
        NAME(KVF_ERR_MISMATCH),   NAME(KVF_ERR_NOT_POSTED),
        NAME(KVF_ERR_ACTIVE),     NAME(KVF_ERR_UNSUPPORTED),
        NAME(KVF_ERR_BACKEND),    NAME(KVF_ERR_DISCONNECTED),
        NAME(KVF_ERR_STALLED),    NAME(KVF_ERR_CANCELED),
        NAME(KVF_ERR_BUSY),       NAME(KVF_ERR_LIMIT),
        NAME(KVF_ERR_NO_MEMORY),  NAME(KVF_ERR_CLOSED),
        NAME(KVF_ERR_NAME_TAKEN),
    };
#undef NAME
    uint64_t index = (uint64_t)((int64_t)KVF_IN_PROGRESS - status);
    return index < COUNT_OF(names) ? names[index] : "unknown status";
}
