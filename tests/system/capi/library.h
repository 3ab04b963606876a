/* Calls libnixl_capi.so through dlopen. Functions are named without their prefix. */
#ifndef KVF_TESTS_CAPI_LIBRARY_H
#define KVF_TESTS_CAPI_LIBRARY_H

#include "support/testing.h"

#include "nixl_capi.h"

typedef void (*any_function)(void);

any_function resolve(const char *name);
void check_outcome(capi_status got, capi_status wanted, const char *log, const char *reason,
                   const char *file, int line);

#define FUNCTION(name) ((__typeof__(&nixl_capi_##name))resolve("nixl_capi_" #name))
#define CALL(name, ...) FUNCTION(name)(__VA_ARGS__)
#define MUST(name, ...) require(CALL(name, __VA_ARGS__) == CAPI_OK)

/* The call must give `wanted`, and log a line that contains `reason`; nothing if that is NULL. */
#define REFUSED(wanted, reason, name, ...)                                                         \
    do {                                                                                           \
        capture_log();                                                                             \
        capi_status outcome = CALL(name, __VA_ARGS__);                                             \
        check_outcome(outcome, wanted, captured_log(), reason, __FILE__, __LINE__);                \
    } while (0)

#endif
