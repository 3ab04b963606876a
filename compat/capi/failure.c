#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool log_level_is(const char *wanted)
{
    const char *level = getenv("KVFERRY_LOG_LEVEL");
    if (!level || !*level)
        level = getenv("NIXL_LOG_LEVEL");
    return level && strcasecmp(level, wanted) == 0;
}

static void log_line(const char *level, const char *call, const char *format, va_list arguments)
{
    char line[1024];
    vsnprintf(line, sizeof line, format, arguments);
    /* Peers choose their own names, which must not forge lines or drive a terminal. */
    for (char *at = line; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
    }
    fprintf(stderr, "kvferry %s: %s: %s\n", level, call, line);
}

void log_error(const char *call, const char *format, ...)
{
    if (log_level_is("FATAL"))
        return;
    va_list arguments;
    va_start(arguments, format);
    log_line("ERROR", call, format, arguments);
    va_end(arguments);
}

void log_warning(const char *call, const char *format, ...)
{
    if (log_level_is("FATAL") || log_level_is("ERROR"))
        return;
    va_list arguments;
    va_start(arguments, format);
    log_line("WARN", call, format, arguments);
    va_end(arguments);
}

capi_status translate(kvf_status status)
{
    switch (status) {
    case KVF_OK:
        return CAPI_OK;
    case KVF_IN_PROGRESS:
        return CAPI_IN_PROGRESS;
    case KVF_ERR_INVALID:
    case KVF_ERR_LIMIT:
        return CAPI_INVALID;
    case KVF_ERR_NOT_FOUND:
        return CAPI_NOT_FOUND;
    default:
        return CAPI_FAILED;
    }
}

capi_status report(const char *call, kvf_status status)
{
    if (status < KVF_OK)
        log_error(call, "%s", kvf_last_error());
    return translate(status);
}

bool any_null(const char *call, const char *names, const void *const *pointers, size_t count)
{
    size_t position = 0;
    while (position < count && pointers[position])
        position++;
    if (position == count)
        return false;
    for (; position; position--)
        names += strcspn(names, " ") + 1;
    log_error(call, "%.*s is NULL", (int)strcspn(names, ","), names);
    return true;
}
