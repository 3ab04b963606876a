/* Loads libxdp, and finds out whether this process may use it. */
#include "backends/spray/wire/xdp/xdp.h"

#include "sys/dynlib.h"
#include "sys/fork.h"

struct libxdp libxdp;

DEFINE_PROCESS_MUTEX(loading);

static kvf_status load_once(void)
{
#define SYMBOL(name) {#name, (void *)&libxdp.name, false},
    static const struct dynlib_symbol symbols[] = {LIBXDP_FUNCTIONS(SYMBOL)};
    static bool is_loaded;
    pthread_mutex_lock(&loading);
    const char *reason =
        is_loaded ? NULL : dynlib_load("libxdp.so.1", RTLD_NOW, symbols, COUNT_OF(symbols));
    if (!is_loaded && !reason)
        is_loaded = true;
    pthread_mutex_unlock(&loading);
    return reason ? KVF_FAIL(KVF_ERR_BACKEND, "%s; install libxdp1", reason) : KVF_OK;
}

/* Takes the result of a call that opens a descriptor. */
static kvf_status probe(int fd, const char *call, const char *capabilities, const char *option)
{
    if (fd >= 0) {
        close_fd(&fd);
        return KVF_OK;
    }
    if (errno == EPERM || errno == EACCES)
        return KVF_FAIL(KVF_ERR_BACKEND, "this process may not call %s, which needs %s", call,
                        capabilities);
    if (errno == EAFNOSUPPORT || errno == ENOSYS || errno == EINVAL)
        return KVF_FAIL(KVF_ERR_BACKEND, "the kernel has no %s, which needs %s", call, option);
    return FAIL_ERRNO(KVF_ERR_BACKEND, "%s fails", call);
}

kvf_status xdp_load(void)
{
    kvf_status status = load_once();
    if (!status)
        status = probe(kvf_socket(AF_XDP, SOCK_RAW, 0), "socket(AF_XDP)", "CAP_NET_RAW",
                       "CONFIG_XDP_SOCKETS");
    if (!status)
        status =
            probe(libxdp.bpf_map_create(BPF_MAP_TYPE_XSKMAP, NULL, 4, 4, 1, NULL), "bpf()",
                  "CAP_BPF and CAP_NET_ADMIN, outside any user namespace", "CONFIG_BPF_SYSCALL");
    return status;
}
