/* A status carries no text, so each failure is logged with its reason. */
#ifndef KVF_CAPI_FAILURE_H
#define KVF_CAPI_FAILURE_H

#include "nixl_capi.h"

#include <kvferry/kvferry.h>

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

void log_error(const char *call, const char *format, ...) PRINTF_LIKE(2);
void log_warning(const char *call, const char *format, ...) PRINTF_LIKE(2);

#define FAIL_IN(call, status, ...) (log_error(call, __VA_ARGS__), (status))
#define FAIL(status, ...) FAIL_IN(__func__, status, __VA_ARGS__)
#define NO_MEMORY_IN(call) FAIL_IN(call, CAPI_FAILED, "out of memory")
#define NO_MEMORY() NO_MEMORY_IN(__func__)
#define OUT_OF_RANGE(index, count)                                                                 \
    FAIL(CAPI_INVALID, "index %zu is past the end of a list of %zu", index, (size_t)(count))

capi_status translate(kvf_status status);

/* Translates what a call into kvferry has just returned, and logs it if it is a failure. */
capi_status report(const char *call, kvf_status status);
#define REPORT(status) report(__func__, status)

/* `names` lists the pointers, with commas between them. */
bool any_null(const char *call, const char *names, const void *const *pointers, size_t count);

/* Returns CAPI_INVALID from the calling function if one of the arguments is NULL. */
#define REQUIRE_IN(call, ...)                                                                      \
    do {                                                                                           \
        const void *const required[] = {__VA_ARGS__};                                              \
        if (any_null(call, #__VA_ARGS__, required, sizeof required / sizeof required[0]))          \
            return CAPI_INVALID;                                                                   \
    } while (0)
#define REQUIRE(...) REQUIRE_IN(__func__, __VA_ARGS__)

#endif
