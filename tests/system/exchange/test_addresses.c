/* A host with two addresses. This program's getaddrinfo() knows one, with both on loopback. */
#include "node.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <unistd.h>

#define HOST "twofold.test"
#define OTHER_LOOPBACK "127.0.0.2"

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved. */
KVF_API int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                        struct addrinfo **list_out)
{
    __typeof__(&getaddrinfo) resolve;
    *(void **)&resolve = dlsym(RTLD_NEXT, "getaddrinfo");
    if (!host || strcmp(host, HOST) != 0)
        return resolve(host, port, hints, list_out);
    require(!resolve(LOOPBACK, port, hints, list_out));
    return resolve(OTHER_LOOPBACK, port, hints, &(*list_out)->ai_next);
}

static void nobody_listens_only_if_each_address_refuses(void **state)
{
    (void)state;
    struct node *me = node_join("me", (struct kvf_exchange_opts){0});
    int port;
    int refusing = bind_loopback(&port);
    struct sockaddr_in other = {AF_INET, htons((uint16_t)port), {inet_addr(OTHER_LOOPBACK)}, {0}};
    int crowded = socket(AF_INET, SOCK_STREAM, 0);
    int crowd = socket(AF_INET, SOCK_STREAM, 0);
    require(crowded >= 0 && crowd >= 0);
    require(!bind(crowded, (struct sockaddr *)&other, sizeof other));
    expect_ok(kvf_exchange_invalidate(me->exchange, HOST, port));

    /* With its queue full, a listener ignores whoever else calls. */
    require(!listen(crowded, 0) && !connect(crowd, (struct sockaddr *)&other, sizeof other));
    expect_error(kvf_exchange_invalidate(me->exchange, HOST, port), KVF_ERR_DISCONNECTED, HOST);
    close(crowd);
    close(crowded);
    close(refusing);
    node_leave(me);
}

int main(void)
{
    unsetenv("NIXL_ETCD_ENDPOINTS");
    unsetenv("NIXL_TCPSTORE_ENDPOINT");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nobody_listens_only_if_each_address_refuses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
