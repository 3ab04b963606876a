#include "metadata/exchange/sockets.h"

#include "base/error.h"

#include "metadata/exchange/tcp_client.h"

#include <ifaddrs.h>

#define MAX_NAMED_ADDRESSES 8

static bool is_repeat(const struct addrinfo *list, const struct addrinfo *entry)
{
    while (list->ai_addrlen != entry->ai_addrlen ||
           memcmp(list->ai_addr, entry->ai_addr, entry->ai_addrlen) != 0)
        list = list->ai_next;
    return list != entry;
}

/* A name may have addresses that this machine lacks, such as ::1 where IPv6 is off. */
kvf_status listen_on_host(struct service *service, struct word host)
{
    struct host_port name;
    struct addrinfo *list;
    kvf_status status = host_port_set(&name, host.text, (size_t)host.length, 0);
    if (status)
        return status;
    if (host_port_resolve(&name, &list))
        return KVF_FAIL(KVF_ERR_INVALID, "cannot listen: %s", kvf_last_error());

    size_t before = service->listener.count;
    int error = 0;
    for (const struct addrinfo *entry = list; entry && (!error || errno_is_unavailable(error));
         entry = entry->ai_next) {
        union ip_address address = {.v6.sin6_family = AF_UNSPEC};
        memcpy(&address, entry->ai_addr, min_u64(entry->ai_addrlen, sizeof address));
        if (!is_repeat(list, entry))
            error = service->listener.count < MAX_NAMED_ADDRESSES ? service_add(service, address)
                                                                  : E2BIG;
    }
    freeaddrinfo(list);
    if (error == E2BIG)
        return KVF_FAIL(KVF_ERR_LIMIT, "cannot listen on over %d addresses", MAX_NAMED_ADDRESSES);
    if (error && (!errno_is_unavailable(error) || service->listener.count == before))
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen on port %d of %s: %s", service->port,
                        name.host, errno_text(error));
    return KVF_OK;
}

/* A socket for both families shows an IPv4 client as ::ffff:a.b.c.d. */
static union ip_address unmapped(union ip_address address)
{
    if (address.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address.v6.sin6_addr))
        return address;
    union ip_address v4 = {.v4.sin_family = AF_INET};
    memcpy(&v4.v4.sin_addr, &address.v6.sin6_addr.s6_addr[12], sizeof v4.v4.sin_addr);
    return v4;
}

/* Another host may have our link-local address, on another link. */
static bool is_same_address(const union ip_address *a, const union ip_address *b)
{
    return address_same_host(a, b) &&
           (a->any.sa_family != AF_INET6 || a->v6.sin6_scope_id == b->v6.sin6_scope_id);
}

/* Another host cannot finish a TCP handshake under one of our addresses: the answer stays here.
 * But a sidecar proxy passes other hosts on from a spare address of the loopback interface, as
 * Istio's does from 127.0.0.6 and ::6. So only the source that the kernel would pick counts there.
 */
bool socket_is_from_this_host(int fd)
{
    union ip_address client = {.v6.sin6_family = AF_UNSPEC};
    union ip_address called = client;
    if (getpeername(fd, &client.any, &(socklen_t){sizeof client}) ||
        getsockname(fd, &called.any, &(socklen_t){sizeof called}))
        return false;
    client = unmapped(client);
    called = unmapped(called);
    if (is_same_address(&client, &called))
        return true;
    if (address_is_loopback(&client))
        return address_is_loopback(&called) && client.any.sa_family == AF_INET &&
               client.v4.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return false;
    bool is_ours = false;
    for (const struct ifaddrs *one = all; one && !is_ours; one = one->ifa_next)
        is_ours = one->ifa_addr && !(one->ifa_flags & IFF_LOOPBACK) &&
                  is_same_address(&client, (const void *)one->ifa_addr);
    freeifaddrs(all);
    return is_ours;
}
