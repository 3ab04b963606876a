#include "backends/spray/verbs/hardware.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>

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
    /* Before Linux 5.12, a fork would leave the cards with the child's copy of our pages. */
    if (!failure[0] && ibv.fork_init())
        kvf_log(KVF_LOG_WARN,
                "memory was registered with libibverbs before SPRAY started, so on "
                "Linux before 5.12 a fork may spoil transfers. Set RDMAV_FORK_SAFE=1");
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

/* The kernel applies the limit and the privilege as it does for a card, and touches no page. */
bool verbs_may_lock(size_t bytes)
{
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return range != MAP_FAILED && munmap(range, bytes) == 0;
}
