#include "library.h"

#include <dlfcn.h>
#include <pthread.h>

static void *library;

static void load(void)
{
    library = dlopen("libnixl_capi.so", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        give_up(dlerror(), __FILE__, __LINE__);
}

any_function resolve(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    union {
        void *symbol;
        any_function function;
    } found = {dlsym(library, name)};
    if (!found.symbol)
        give_up(dlerror(), __FILE__, __LINE__);
    return found.function;
}

void check_outcome(capi_status got, capi_status wanted, const char *log, const char *reason,
                   const char *file, int line)
{
    if (got != wanted) {
        print_error("status %d, not %d: %s\n", got, wanted, log);
        give_up("wrong status", file, line);
    }
    if (reason)
        check_text(log, reason, file, line);
    else if (*log)
        give_up(log, file, line);
}
