/* Binds the functions of a library that is loaded on demand. This header stands alone, so plugins
 * and the command use it too. */
#ifndef KVF_SYS_DYNLIB_H
#define KVF_SYS_DYNLIB_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

struct dynlib_symbol {
    const char *name;
    void *pointer; /* receives the symbol's address, or NULL if the library lacks it */
    bool optional;
};

/* Flags are RTLD_NOW or RTLD_LAZY, with RTLD_NOLOAD if wanted. The library is never unloaded, since
 * it may own threads. Returns NULL on failure, and dlerror() says why. */
static inline void *dynlib_open(const char *path, int flags)
{
    return dlopen(path, flags | RTLD_LOCAL | RTLD_NODELETE);
}

/* Binds every symbol. Returns the name of the first required one that is missing, or NULL. */
static inline const char *dynlib_bind(void *library, const struct dynlib_symbol *symbols,
                                      size_t count)
{
    const char *missing = NULL;
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        memcpy(symbols[i].pointer, (const void *)&address, sizeof address);
        if (!address && !symbols[i].optional && !missing)
            missing = symbols[i].name;
    }
    return missing;
}

/* Opens and binds. Returns NULL on success, or else the loader's reason, which lasts until the
 * thread's next call of the loader. */
static inline const char *dynlib_load(const char *path, int flags,
                                      const struct dynlib_symbol *symbols, size_t count)
{
    void *library = dynlib_open(path, flags);
    const char *missing = library ? dynlib_bind(library, symbols, count) : NULL;
    if (library && !missing)
        return NULL;
    /* Each later dlsym() has cleared the error, so cause it again. */
    const char *reason = missing && dlsym(library, missing) ? NULL : dlerror();
    return reason ? reason : "the library is not loaded";
}

#endif
