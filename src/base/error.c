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

static void set_error(const char *cause, const char *format, va_list arguments)
{
    char text[ERROR_TEXT_BYTES]; /* an argument may be last_error itself */
    int length = vsnprintf(text, sizeof text, format, arguments);
    if (cause && length >= 0 && (size_t)length < sizeof text)
        snprintf(text + length, sizeof text - (size_t)length, ": %s", cause);
    memcpy(last_error, text, strlen(text) + 1);
}

void kvf_set_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_error(NULL, format, arguments);
    va_end(arguments);
}

void set_errno_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_error(errno_text(errno), format, arguments);
    va_end(arguments);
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
