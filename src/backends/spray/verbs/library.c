#include "backends/spray/verbs/hardware.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>

struct verbs_library ibv;
static char failure[200];

static void find(void *library, const char *name, void *function_out, bool required)
{
    void *symbol = dlsym(library, name);
    memcpy(function_out, (const void *)&symbol, sizeof symbol);
    if (!symbol && required)
        snprintf(failure, sizeof failure, "libibverbs lacks %s; rdma-core 32 or later is needed",
                 name);
}

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) {
        snprintf(failure, sizeof failure, "%s; install rdma-core", dlerror());
        return;
    }
#define VERBS_CALL(name) find(library, "ibv_" #name, (void *)&ibv.name, true);
    VERBS_CALLS(VERBS_CALL)
#undef VERBS_CALL
    find(library, "ibv_query_port", (void *)&ibv.query_port, true);
    find(library, "_ibv_query_gid_ex", (void *)&ibv.query_gid, true);
    find(library, "ibv_reg_dmabuf_mr", (void *)&ibv.reg_dmabuf_mr, false);
}

kvf_status verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    glob_t devices;
    if (glob("/sys/class/infiniband/*", 0, NULL, &devices))
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "this host has no RDMA card");
    globfree(&devices);
    pthread_once(&once, load);
    return failure[0] ? KVF_FAIL(KVF_ERR_BACKEND, "%s", failure) : KVF_OK;
}
