#include "metadata/exchange/sockets.h"

#include "base/error.h"
#include "base/text.h"
#include "metadata/exchange/wire.h"
#include "sys/address.h"
#include "sys/listener.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

/* Returns zero or an errno value. */
static int add_socket(struct sockets *sockets, union ip_address address, unsigned families)
{
    if (sockets->count == MOST_SOCKETS)
        return E2BIG;
    address_set_port(&address, (uint16_t)sockets->port);
    int fd = listening_open(&address.any, address_length(&address), LISTEN_REUSE_PORT | families);
    if (fd < 0)
        return errno;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* A client then comes with its request, and is served before others can crowd it out. */
    setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){1}, sizeof(int));
    sockets->port = address_port(&address);
    sockets->fds[sockets->count++] = fd;
    return 0;
}

static bool is_unavailable(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
}

static kvf_status listen_everywhere(struct sockets *sockets)
{
    int error =
        add_socket(sockets, (union ip_address){.v6.sin6_family = AF_INET6}, LISTEN_BOTH_FAMILIES);
    if (is_unavailable(error))
        error = add_socket(sockets, (union ip_address){.v4.sin_family = AF_INET}, 0);
    if (error)
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen on port %d: %s", sockets->port,
                        errno_text(error));
    return KVF_OK;
}

static bool is_repeat(const struct addrinfo *list, const struct addrinfo *entry)
{
    while (list->ai_addrlen != entry->ai_addrlen ||
           memcmp(list->ai_addr, entry->ai_addr, entry->ai_addrlen) != 0)
        list = list->ai_next;
    return list != entry;
}

/* A name may have addresses that this machine lacks, such as ::1 where IPv6 is off. */
static kvf_status listen_on(struct sockets *sockets, struct word host)
{
    struct endpoint endpoint;
    struct addrinfo *list;
    kvf_status status = endpoint_set(&endpoint, host.text, (size_t)host.length, 0);
    if (status)
        return status;
    if (endpoint_resolve(&endpoint, &list))
        return KVF_FAIL(KVF_ERR_INVALID, "cannot listen: %s", kvf_last_error());

    size_t before = sockets->count;
    int error = 0;
    for (const struct addrinfo *entry = list; entry && (!error || is_unavailable(error));
         entry = entry->ai_next) {
        union ip_address address = {.v6.sin6_family = AF_UNSPEC};
        memcpy(&address, entry->ai_addr, min_u64(entry->ai_addrlen, sizeof address));
        if (!is_repeat(list, entry))
            error = add_socket(sockets, address, LISTEN_IPV6_ONLY);
    }
    freeaddrinfo(list);
    if (error == E2BIG)
        return KVF_FAIL(KVF_ERR_LIMIT, "cannot listen on over %d addresses", MOST_SOCKETS);
    if (error && (!is_unavailable(error) || sockets->count == before))
        return KVF_FAIL(KVF_ERR_BACKEND, "cannot listen on port %d of %s: %s", sockets->port,
                        endpoint.host, errno_text(error));
    return KVF_OK;
}

kvf_status sockets_open(struct sockets *sockets, const char *addresses, int port)
{
    *sockets = (struct sockets){.port = port};

    kvf_status status = KVF_OK;
    for (struct word host; !status && next_word(&addresses, ',', &host);)
        status = listen_on(sockets, host);
    sockets->is_named = sockets->count > 0;
    if (!status && !sockets->is_named)
        status = listen_everywhere(sockets);
    if (status)
        sockets_close(sockets);
    return status;
}

void sockets_close(struct sockets *sockets)
{
    while (sockets->count)
        listening_close(&sockets->fds[--sockets->count]);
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

/* Another host cannot finish a TCP handshake under one of our addresses: the answer stays here. */
bool socket_is_from_this_host(int fd)
{
    union ip_address client = {.v6.sin6_family = AF_UNSPEC};
    if (getpeername(fd, &client.any, &(socklen_t){sizeof client}))
        return false;
    client = unmapped(client);
    if (address_is_loopback(&client))
        return true;
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return false;
    bool is_ours = false;
    for (const struct ifaddrs *one = all; one && !is_ours; one = one->ifa_next)
        is_ours = one->ifa_addr && is_same_address(&client, (const void *)one->ifa_addr);
    freeifaddrs(all);
    return is_ours;
}
