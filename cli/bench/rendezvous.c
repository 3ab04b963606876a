#include "bench/rendezvous.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdlib.h>

#include "bench/flag_table.h"

enum preference {
    CARRIES_THE_DATA, /* so that the limit is measured on the same network */
    OTHER_IPV4,
    OTHER_IPV6,
    LOOPBACK,
    UNUSABLE,
};

static bool lists(const char *list, const char *name)
{
    return list && choice_place(name, list, strncmp) >= 0;
}

static enum preference classify(const struct flags *flags, const struct ifaddrs *entry)
{
    const union address *address = (const void *)entry->ifa_addr;
    int family = address ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (!(entry->ifa_flags & IFF_RUNNING) || (family != AF_INET && family != AF_INET6) ||
        (family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr)))
        return UNUSABLE;
    if (lists(flags->device_list, entry->ifa_name) ||
        lists(getenv("KVFERRY_TCP_INTERFACES"), entry->ifa_name) ||
        lists(getenv("UCX_NET_DEVICES"), entry->ifa_name))
        return CARRIES_THE_DATA;
    if (entry->ifa_flags & IFF_LOOPBACK)
        return LOOPBACK;
    return family == AF_INET ? OTHER_IPV4 : OTHER_IPV6;
}

static void list_interfaces(const struct flags *flags, struct rendezvous *rendezvous)
{
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0)
        fail("cannot list the network interfaces: %s", strerror(errno));
    for (enum preference wanted = CARRIES_THE_DATA; wanted < UNUSABLE; wanted++) {
        for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next) {
            if (classify(flags, entry) == wanted && rendezvous->count < MAX_RENDEZVOUS_ADDRESSES)
                memcpy(&rendezvous->addresses[rendezvous->count++], entry->ifa_addr,
                       entry->ifa_addr->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                             : sizeof(struct sockaddr_in6));
        }
    }
    freeifaddrs(list);
}

static bool is_wildcard(const union address *address)
{
    return address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr == INADDR_ANY
                                             : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

struct rendezvous rendezvous_listen(const struct flags *flags, struct listener *listener)
{
    struct rendezvous rendezvous = {.password = secure_random()};
    char *host;
    require(kvf_setting("KVFERRY_LISTEN_ADDRESS", &host), "read the settings");
    union address named = {0};
    bool is_named = host && *host;
    bool is_open;
    if (is_named) {
        host[strcspn(host, ",")] = '\0';
        address_look_up("KVFERRY_LISTEN_ADDRESS", host, &named, 1);
        is_open = listener_open(listener, &named, rendezvous.password);
    } else {
        is_open = listener_open(listener, &(union address){.v6.sin6_family = AF_INET6},
                                rendezvous.password) ||
                  listener_open(listener, &(union address){.v4.sin_family = AF_INET},
                                rendezvous.password);
    }
    if (!is_open)
        fail("cannot listen for the other processes: %s", strerror(errno));
    kvf_free(host);

    if (is_named && !is_wildcard(&named))
        rendezvous.addresses[rendezvous.count++] = named;
    else
        list_interfaces(flags, &rendezvous);
    for (uint64_t i = 0; i < rendezvous.count; i++)
        address_set_port(&rendezvous.addresses[i], listener->port);
    return rendezvous;
}

bool rendezvous_join(const struct rendezvous *rendezvous, uint64_t deadline_ns, struct group *group)
{
    errno = EHOSTUNREACH;
    for (uint64_t i = 0; i < smaller(rendezvous->count, MAX_RENDEZVOUS_ADDRESSES); i++) {
        if (listener_join(&rendezvous->addresses[i], rendezvous->password, deadline_ns, group))
            return true;
        if (errno == EINPROGRESS)
            break;
    }
    return false;
}
