#include "backends/common/libfabric.h"

#include "base/util.h"
#include "sys/dynlib.h"
#include "sys/imports.h"
#include "sys/interfaces.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#define LIBRARY "libfabric.so.1"
#define OLDEST_VERSION FI_VERSION(1, 17)
/* From 1.18 EFA uses the NIC's own RDMA unasked, and 1.20 has dma-buf. */
#define WANTED_VERSION FI_VERSION(1, 20)

struct libfabric_api libfabric;

static char failure[256];

/* libfabric reads its variables once, as it starts. Ours are unset again, so that child processes
 * keep their own defaults. */
static void start(void)
{
    static const char *const defaults[][2] = {
        {"FI_MR_CACHE_MAX_COUNT", "0"},    /* with the cache, a key outlives fi_close() */
        {"FI_EFA_FORK_SAFE", "1"},         /* or EFA aborts a fork() before Linux 5.13 */
        {"FI_OFI_RXM_MSG_RX_SIZE", "256"}, /* or each endpoint takes 64 MiB */
        {"FI_UNIVERSE_SIZE", "64"}, /* rxm sizes its queues by it; some NICs refuse the default */
    };
    bool is_ours[COUNT_OF(defaults)];
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        is_ours[i] = !getenv(defaults[i][0]) && setenv(defaults[i][0], defaults[i][1], 0) == 0;
    struct fi_info *providers = NULL;
    kvf_rdma_open_begin();
    if (!libfabric.getinfo(libfabric.api_version, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers))
        libfabric.freeinfo(providers);
    kvf_rdma_open_end();
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        if (is_ours[i])
            unsetenv(defaults[i][0]);
    }
}

static int accept_uninherited(int listener, struct sockaddr *address, socklen_t *length)
{
    return kvf_accept(listener, address, length, 0);
}

/* A child that kept the providers' sockets would hide this process's death from its peers. */
static void keep_sockets_from_children(void)
{
    const void *library;
    memcpy((void *)&library, (const void *)&libfabric.getinfo, sizeof library);
    redirect_import(library, "socket", (void (*)(void))kvf_socket);
    redirect_import(library, "accept", (void (*)(void))accept_uninherited);
}

static void load(void)
{
    __typeof__(fi_version) *version;
    const struct dynlib_symbol symbols[] = {
        {"fi_version", (void *)&version, false},
        {"fi_getinfo", (void *)&libfabric.getinfo, false},
        {"fi_dupinfo", (void *)&libfabric.dupinfo, false},
        {"fi_freeinfo", (void *)&libfabric.freeinfo, false},
        {"fi_fabric", (void *)&libfabric.fabric, false},
        {"fi_strerror", (void *)&libfabric.strerror, false},
    };
    /* Debian's build links to PSM, which takes these signals from the program as it loads. */
    static const int signals[] = {SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
    struct sigaction actions[COUNT_OF(signals)];
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &actions[i]);
    const char *reason = dynlib_load(LIBRARY, RTLD_NOW, symbols, COUNT_OF(symbols));
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &actions[i], NULL);
    if (reason) {
        snprintf(failure, sizeof failure, "%s", reason);
        return;
    }

    uint32_t found = version();
    snprintf(libfabric.release, sizeof libfabric.release, "%u.%u", FI_MAJOR(found),
             FI_MINOR(found));
    if (found < OLDEST_VERSION) {
        snprintf(failure, sizeof failure, LIBRARY " is version %s", libfabric.release);
        return;
    }
    libfabric.api_version = found < WANTED_VERSION ? found : WANTED_VERSION;
    keep_sockets_from_children();
    start();
}

static kvf_status refuse(const char *reason)
{
    return KVF_FAIL(KVF_ERR_NOT_FOUND,
                    "%s. Install libfabric 1.17 or later (Amazon's EFA installer, or the "
                    "package libfabric1), or put its folder in LD_LIBRARY_PATH",
                    reason);
}

kvf_status libfabric_find(void)
{
    /* The loader searches for the file even so, and has no error to give if it is there. */
    const char *reason = dynlib_open(LIBRARY, RTLD_LAZY | RTLD_NOLOAD) ? NULL : dlerror();
    return reason ? refuse(reason) : KVF_OK;
}

kvf_status libfabric_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return failure[0] ? refuse(failure) : KVF_OK;
}

void libfabric_name_providers(const struct fi_info *list, char *text, size_t size)
{
    *text = '\0';
    for (const struct fi_info *info = list; info; info = info->next) {
        const char *name = info->fabric_attr->prov_name;
        size_t used = strlen(text);
        if (!names_include(text, (struct word){name, (int)strlen(name)}))
            snprintf(text + used, size - used, "%s%s", used ? ", " : "", name);
    }
}
