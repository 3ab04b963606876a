#include "metadata/exchange/store.h"

#include "base/error.h"
#include "base/text.h"
#include "metadata/exchange/tcp_client.h"
#include "sys/dynlib.h"
#include "sys/poller.h"
#include "sys/secret.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include <stdlib.h>
#include <unistd.h>

#define ETCD_MODULE "libkvferry_etcd.so"
/* A TCPStore has no leases. This paces the keepalive, and the grace period after a restart. */
#define TCPSTORE_LEASE_S 30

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

static kvf_status load_etcd(struct store *store)
{
    char path[PATH_MAX] = ETCD_MODULE;
    find_etcd(path);
    const char *failure =
        dynlib_load(path, RTLD_NOW,
                    &(struct dynlib_symbol){ETCD_DRIVER_SYMBOL, (void *)&store->driver, false}, 1);
    if (failure)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED,
                        "NIXL_ETCD_ENDPOINTS is set, but etcd needs a kvferry that was built with "
                        "libcurl and jansson, and both at run time: %s",
                        failure);
    return KVF_OK;
}

static kvf_status read_path(const char *name, char **path_out)
{
    kvf_status status = read_text(name, path_out);
    if (!status && *path_out && faccessat(AT_FDCWD, *path_out, R_OK, AT_EACCESS))
        return FAIL_ERRNO(KVF_ERR_INVALID, "cannot read the file that %s names", name);
    return status;
}

static kvf_status read_credentials(struct store_config *config)
{
    kvf_status status = read_text("KVFERRY_ETCD_USER", &config->user);
    if (!status)
        status = read_text("KVFERRY_ETCD_PASSWORD", &config->password);
    if (!status)
        status = read_path("KVFERRY_ETCD_CACERT", &config->ca_file);
    if (!status)
        status = read_path("KVFERRY_ETCD_CERT", &config->cert_file);
    if (!status)
        status = read_path("KVFERRY_ETCD_KEY", &config->key_file);
    if (!status && !config->user != !config->password)
        return KVF_FAIL(KVF_ERR_INVALID, "set both KVFERRY_ETCD_USER and KVFERRY_ETCD_PASSWORD");
    if (!status && config->key_file && !config->cert_file)
        return KVF_FAIL(KVF_ERR_INVALID, "KVFERRY_ETCD_KEY needs KVFERRY_ETCD_CERT");
    return status;
}

static kvf_status configure_etcd(struct store *store)
{
    store->name = "etcd";
    kvf_status status = kvf_setting("NIXL_ETCD_NAMESPACE", &store->config.prefix);
    if (!status)
        status = kvf_setting_number("KVFERRY_ETCD_LEASE_S", &store->config.lease_s);
    if (!status)
        status = read_credentials(&store->config);
    return status ? status : load_etcd(store);
}

static kvf_status configure_tcpstore(struct store *store)
{
    uint64_t timeout_ms = 0;
    uint64_t op_timeout_ms = 0;
    kvf_status status = kvf_setting_number("NIXL_TCPSTORE_TIMEOUT_MS", &timeout_ms);
    if (!status)
        status = kvf_setting_number("NIXL_TCPSTORE_OP_TIMEOUT_MS", &op_timeout_ms);
    store->name = "the TCPStore";
    store->driver = &tcpstore_driver;
    store->config.lease_s = TCPSTORE_LEASE_S;
    store->timeout_ns = timeout_ms * MILLISECOND;
    store->config.timeout_ns = op_timeout_ms * MILLISECOND;
    return status;
}

kvf_status store_configure(struct store *store)
{
    *store = (struct store){
        .config = {.timeout_ns = IO_TIMEOUT_NS}, .timeout_ns = IO_TIMEOUT_NS, .cancel_fd = -1};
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
    kvf_free(store->config.user);
    secret_free(store->config.password);
    kvf_free(store->config.ca_file);
    kvf_free(store->config.cert_file);
    kvf_free(store->config.key_file);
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
