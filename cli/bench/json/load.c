#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "bench/json/module.h"

#define MODULE_NAME "libkvferry_bench_json.so"

static bool find_beside(const char *file, char path[PATH_MAX])
{
    char real[PATH_MAX];
    if (!realpath(file, real))
        return false;
    int folder_length = (int)(strrchr(real, '/') - real);
    return snprintf(path, PATH_MAX, "%.*s/" MODULE_NAME, folder_length, real) < PATH_MAX &&
           access(path, F_OK) == 0;
}

const struct json_module *json_module_load(const char *flag)
{
    /* The module is built beside the command, and installed beside the library. */
    char path[PATH_MAX] = MODULE_NAME;
    Dl_info library;
    if (!find_beside("/proc/self/exe", path) && dladdr(kvf_version(), &library))
        find_beside(library.dli_fname, path);
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct json_module *module = handle ? dlsym(handle, JSON_MODULE_SYMBOL) : NULL;
    if (!module)
        refuse("%s needs a kvferry that was built with jansson, and that at run time: %s", flag,
               dlerror());
    return module;
}
