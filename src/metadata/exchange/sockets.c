#include "metadata/exchange/sockets.h"

#include "base/error.h"
#include "base/text.h"
#include "metadata/exchange/wire.h"
#include "metadata/peers.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#define MOST_NAMED_ADDRESSES 8

static void tune(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* A client then comes with its request, and is served before others can crowd it out. */
    setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){1}, sizeof(int));
}

static bool is_repeat(const struct addrinfo *list, const struct addrinfo *entry)
{
    while (list->ai_addrlen != entry->ai_addrlen ||
           memcmp(list->ai_addr, entry->ai_addr, entry->ai_addrlen) != 0)
        list = list->ai_next;
    return list != entry;
}

/* A name may have addresses that this machine lacks, such as ::1 where IPv6 is off. */
static kvf_status listen_on(struct service *service, struct word host)
{
    struct endpoint endpoint;
    struct addrinfo *list;
    kvf_status status = endpoint_set(&endpoint, host.text, (size_t)host.length, 0);
    if (status)
        return status;
    if (endpoint_resolve(&endpoint, &list))
        return KVF_FAIL(KVF_ERR_INVALID, "cannot listen: %s", kvf_last_error());

    size_t before = service->count;
    int error = 0;
    for (const struct addrinfo *entry = list; entry && (!error || is_unavailable(error));
         entry = entry->ai_next) {
        union ip_address address = {.v6.sin6_family = AF_UNSPEC};
        memcpy(&address, entry->ai_addr, min_u64(entry->ai_addrlen, sizeof address));
        if (!is_repeat(list, entry))
            error = service->count < MOST_NAMED_ADDRESSES ? service_add(service, address) : E2BIG;
    }
    freeaddrinfo(list);
    if (error == E2BIG)
        return KVF_FAIL(KVF_ERR_LIMIT, "cannot listen on over %d addresses", MOST_NAMED_ADDRESSES);
    if (error && (!is_unavailable(error) || service->count == before))
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen on port %d of %s: %s", service->port,
                        endpoint.host, errno_text(error));
    return KVF_OK;
}

kvf_status sockets_open(struct sockets *sockets, kvf_agent *agent, const char *addresses, int port)
{
    struct service *service = &sockets->service;
    kvf_status status = service_init(service, (uint16_t)port, tune);
    for (struct word host; !status && next_word(&addresses, ',', &host);)
        status = listen_on(service, host);
    sockets->is_named = service->count > 0;
    return status || sockets->is_named ? status : agent_confine_service(agent, service);
}

void sockets_close(struct sockets *sockets, kvf_agent *agent)
{
    if (!sockets->is_named)
        agent_release_service(agent, &sockets->service);
    service_destroy(&sockets->service);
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
