#include "parts/parts.h"

#include <kvferry/kvferry.h>

#include <link.h>
#include <stdio.h>
#include <string.h>

#include "sys/dynlib.h"

/* From meson.build. */
static const struct {
    const char *name, *needs;
} unbuilt[] = {UNBUILT_PARTS{NULL, NULL}};

/* These are loaded on demand, and no wheel carries them. */
static const struct {
    const char *part, *file, *package;
} host_libraries[] = {
    {"libcurl, for etcd and S3", "libcurl.so.4", "libcurl4"},
    {"libibverbs, for SPRAY over RDMA", "libibverbs.so.1", "libibverbs1 and ibverbs-providers"},
};

static int is_verbs_module(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)size, (void)unused;
    return strstr(library->dlpi_name, "/libuct_ib.") != NULL;
}

/* UCX loads every module that it can when it lists its devices. */
static bool ucx_has_rdma(void)
{
    char *devices;
    if (kvf_backend_devices("UCX", &devices) != KVF_OK)
        return false;
    kvf_free(devices);
    return dl_iterate_phdr(is_verbs_module, NULL);
}

size_t list_missing_parts(void (*tell)(const char *part, const char *cure))
{
    size_t count = 0;
    char cure[256];
    for (; unbuilt[count].name; count++) {
        snprintf(cure, sizeof cure, "Install the wheel of `make wheel`, or build again with %s",
                 unbuilt[count].needs);
        tell(unbuilt[count].name, cure);
    }
    if (!ucx_has_rdma()) {
        tell("RDMA through UCX",
             "Install the wheel of `make wheel`, or name a UCX that has verbs in KVFERRY_UCX");
        count++;
    }
    for (size_t i = 0; i < sizeof host_libraries / sizeof *host_libraries; i++) {
        if (dynlib_open(host_libraries[i].file, RTLD_LAZY))
            continue;
        snprintf(cure, sizeof cure, "Install %s", host_libraries[i].package);
        tell(host_libraries[i].part, cure);
        count++;
    }
    return count;
}
