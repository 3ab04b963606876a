#include "metadata/exchange/store.h"

#include "base/error.h"
#include "base/text.h"
#include "metadata/exchange/wire.h"
#include "sys/poller.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define ETCD_MODULE "libkvferry_etcd.so"
#define DEFAULT_LEASE_S 30
#define DAY_S UINT64_C(86400)

/* An empty setting counts as none. */
static kvf_status read_text(const char *name, char **text_out)
{
    kvf_status status = kvf_setting(name, text_out);
    if (!status && *text_out && !**text_out) {
        kvf_free(*text_out);
        *text_out = NULL;
    }
    return status;
}

/* The module is looked for where backends are: in KVFERRY_PLUGIN_DIR, then beside this library. */
static void find_etcd(char path[PATH_MAX])
{
    const char *directories = secure_getenv("KVFERRY_PLUGIN_DIR");
    for (struct word directory; next_word(&directories, ':', &directory);) {
        snprintf(path, PATH_MAX, "%.*s/" ETCD_MODULE, directory.length, directory.text);
        if (access(path, F_OK) == 0)
            return;
    }
    Dl_info library;
    char own[PATH_MAX];
    if (dladdr(&tcpstore_driver, &library) && realpath(library.dli_fname, own))
        snprintf(path, PATH_MAX, "%.*s/" ETCD_MODULE, (int)(strrchr(own, '/') - own), own);
}

/* It is never unloaded: libcurl may own threads. */
static kvf_status load_etcd(struct store *store)
{
    char path[PATH_MAX] = ETCD_MODULE;
    find_etcd(path);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    store->driver = module ? dlsym(module, ETCD_DRIVER_SYMBOL) : NULL;
    if (!store->driver)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                        "NIXL_ETCD_ENDPOINTS is set, but etcd needs a kvferry that was built with "
                        "libcurl and jansson, and both at run time: %s",
                        dlerror());
    return KVF_OK;
}

static kvf_status configure_etcd(struct store *store)
{
    store->name = "etcd";
    kvf_status status = kvf_setting("NIXL_ETCD_NAMESPACE", &store->config.prefix);
    if (!status)
        status = env_number_between("KVFERRY_ETCD_LEASE_S", 2, DAY_S, &store->config.lease_s);
    return status ? status : load_etcd(store);
}

static kvf_status configure_tcpstore(struct store *store)
{
    uint64_t timeout_ms = 30000;
    uint64_t patience_ms = PATIENCE_NS / MILLISECOND;
    kvf_status status =
        env_number_between("NIXL_TCPSTORE_TIMEOUT_MS", 0, DAY_S * 1000, &timeout_ms);
    if (!status)
        status = env_number_between("NIXL_TCPSTORE_OP_TIMEOUT_MS", 1, DAY_S * 1000, &patience_ms);
    store->name = "the TCPStore";
    store->driver = &tcpstore_driver;
    store->timeout_ns = timeout_ms * MILLISECOND;
    store->config.patience_ns = patience_ms * MILLISECOND;
    return status;
}

kvf_status store_configure(struct store *store)
{
    *store = (struct store){.config = {.lease_s = DEFAULT_LEASE_S, .patience_ns = PATIENCE_NS},
                            .timeout_ns = PATIENCE_NS,
                            .cancel_fd = -1};
    char *etcd = NULL;
    char *tcpstore = NULL;
    kvf_status status = read_text("NIXL_ETCD_ENDPOINTS", &etcd);
    if (!status)
        status = read_text("NIXL_TCPSTORE_ENDPOINT", &tcpstore);
    store->config.endpoints = etcd ? etcd : tcpstore;
    if (etcd && tcpstore) {
        kvf_free(tcpstore);
        return KVF_FAIL(KVF_ERR_INVALID,
                        "NIXL_ETCD_ENDPOINTS and NIXL_TCPSTORE_ENDPOINT are both set; choose one");
    }
    if (status || !store->config.endpoints)
        return status;
    status = etcd ? configure_etcd(store) : configure_tcpstore(store);
    return status ? status : event_open(&store->cancel_fd);
}

void store_destroy(struct store *store)
{
    close_fd(&store->cancel_fd);
    kvf_free(store->config.endpoints);
    kvf_free(store->config.prefix);
}

/* A slash would let one agent's keys lie among another's. */
struct key_part key_part(const char *text)
{
    struct key_part part = {""};
    for (char *end = part.text; *text; text++) {
        if (*text == '/' || *text == '%')
            end = stpcpy(end, *text == '/' ? "%2F" : "%25");
        else
            *end++ = *text;
    }
    return part;
}
