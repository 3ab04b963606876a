/* Loads libibverbs on demand. */
#include "backends/spray/wire/verbs/verbs.h"

#include "sys/dynlib.h"

#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>

struct verbs_library ibv;
static char failure[200];

static void load(void)
{
#define VERBS_CALL(name) {"ibv_" #name, (void *)&ibv.name, false},
    static const struct dynlib_symbol symbols[] = {
        {"ibv_query_port", (void *)&ibv.query_port, false},
        {"_ibv_query_gid_ex", (void *)&ibv.query_gid, false},
        {"ibv_reg_dmabuf_mr", (void *)&ibv.reg_dmabuf_mr, true},
        VERBS_CALLS(VERBS_CALL)};
    const char *reason = dynlib_load("libibverbs.so.1", RTLD_NOW, symbols, COUNT_OF(symbols));
    if (reason)
        snprintf(failure, sizeof failure, "%s; install rdma-core 32 or later", reason);
    /* Before Linux 5.12, a fork would leave the NICs with the child's copy of our pages. */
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
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "this host has no RDMA NIC");
    globfree(&devices);
    pthread_once(&once, load);
    return failure[0] ? KVF_FAIL(KVF_ERR_BACKEND, "%s", failure) : KVF_OK;
}

/* mmap() applies RLIMIT_MEMLOCK and CAP_IPC_LOCK as ibv_reg_mr() does, and touches no page. */
bool verbs_may_lock(size_t bytes)
{
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return range != MAP_FAILED && munmap(range, bytes) == 0;
}
