#include "doctor/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/checks.h"
#include "doctor/findings.h"
#include "doctor/kernel.h"

#define FAST_MBITS 25000
#define JUMBO_MTU 4200

static struct in6_addr mapped(const void *v4)
{
    struct in6_addr bits = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    memcpy(&bits.s6_addr[12], v4, sizeof(struct in_addr));
    return bits;
}

static struct in6_addr bits_of(const struct sockaddr *address)
{
    const void *any = address;
    return address->sa_family == AF_INET ? mapped(&((const struct sockaddr_in *)any)->sin_addr)
                                         : ((const struct sockaddr_in6 *)any)->sin6_addr;
}

static void print_address(const struct in6_addr *bits, char text[INET6_ADDRSTRLEN])
{
    if (IN6_IS_ADDR_V4MAPPED(bits))
        inet_ntop(AF_INET, &bits->s6_addr[12], text, INET6_ADDRSTRLEN);
    else
        inet_ntop(AF_INET6, bits, text, INET6_ADDRSTRLEN);
}

size_t list_interfaces(struct interface interfaces[MAX_INTERFACES])
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return 0;
    size_t count = 0;
    for (const struct ifaddrs *one = all; one && count < MAX_INTERFACES; one = one->ifa_next) {
        int family = one->ifa_addr && one->ifa_netmask ? one->ifa_addr->sa_family : AF_UNSPEC;
        if ((family != AF_INET && family != AF_INET6) ||
            (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
            continue;
        struct interface *found = &interfaces[count];
        *found = (struct interface){.bits = bits_of(one->ifa_addr),
                                    .mask = bits_of(one->ifa_netmask),
                                    .has_carrier = one->ifa_flags & IFF_RUNNING};
        if (family == AF_INET)
            memset(found->mask.s6_addr, 0xff, 12);
        /* An alias is named as in eth0:1. */
        snprintf(found->name, sizeof found->name, "%.*s", (int)strcspn(one->ifa_name, ":"),
                 one->ifa_name);
        found->mtu = (int)read_number("/sys/class/net/%s/mtu", found->name);
        found->mbits = read_number("/sys/class/net/%s/speed", found->name);
        print_address(&found->bits, found->address);
        count += !IN6_IS_ADDR_LINKLOCAL(&found->bits);
    }
    freeifaddrs(all);
    return count;
}

bool is_neighbour(const struct interface *interface, const char *address)
{
    struct in6_addr bits;
    struct in_addr v4;
    if (inet_pton(AF_INET, address, &v4) == 1)
        bits = mapped(&v4);
    else if (inet_pton(AF_INET6, address, &bits) != 1)
        return false;
    for (size_t i = 0; i < sizeof bits.s6_addr; i++) {
        if ((bits.s6_addr[i] ^ interface->bits.s6_addr[i]) & interface->mask.s6_addr[i])
            return false;
    }
    /* Container bridges have the same address on every host. */
    return !IN6_ARE_ADDR_EQUAL(&bits, &interface->bits);
}

static bool ask_route(const struct addrinfo *to, struct in6_addr *source_out, int *mtu_out)
{
    struct sockaddr_storage source = {0};
    bool is_v4 = to->ai_family == AF_INET;
    int fd = socket(to->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool routed = connect(fd, to->ai_addr, to->ai_addrlen) == 0 &&
                  getsockname(fd, (struct sockaddr *)&source, &(socklen_t){sizeof source}) == 0 &&
                  getsockopt(fd, is_v4 ? IPPROTO_IP : IPPROTO_IPV6, is_v4 ? IP_MTU : IPV6_MTU,
                             mtu_out, &(socklen_t){sizeof *mtu_out}) == 0;
    close(fd);
    *source_out = bits_of((struct sockaddr *)&source);
    return routed;
}

bool find_route(const char *host, struct interface *route_out, char address_out[INET6_ADDRSTRLEN])
{
    struct addrinfo *to;
    if (getaddrinfo(host, "9", &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &to) != 0)
        return false;
    struct in6_addr destination = bits_of(to->ai_addr);
    struct in6_addr source;
    int mtu;
    bool routed = ask_route(to, &source, &mtu) && !IN6_ARE_ADDR_EQUAL(&source, &destination);
    freeaddrinfo(to);

    struct interface ours[MAX_INTERFACES];
    for (size_t i = routed ? list_interfaces(ours) : 0; i--;) {
        if (IN6_ARE_ADDR_EQUAL(&ours[i].bits, &source)) {
            *route_out = ours[i];
            route_out->mtu = mtu;
            print_address(&destination, address_out);
            return true;
        }
    }
    return false;
}

static void check_interface(const struct interface *one)
{
    if (!one->has_carrier) {
        report(NOTE, "%s has the address %s, but no link", one->name, one->address);
        advise("To use it, check its cable and switch port");
        return;
    }
    char speed[48] = "";
    if (one->mbits > 0)
        snprintf(speed, sizeof speed, ", %g Gbit/s", (double)one->mbits / 1000);
    bool wants_jumbo = one->mbits >= FAST_MBITS && one->mtu < JUMBO_MTU;
    report(wants_jumbo ? NOTE : FINE, "%s: %s, MTU %d%s", one->name, one->address, one->mtu, speed);
    if (wants_jumbo)
        advise("At this speed an MTU of 9000 saves CPU time. Set it on every host and switch, or "
               "on none");
}

static long long ipv4_setting(const char *interface, const char *name)
{
    long long own = read_number("/proc/sys/net/ipv4/conf/%s/%s", interface, name);
    long long all = read_number("/proc/sys/net/ipv4/conf/all/%s", name);
    return own > all ? own : all;
}

/* A named interface takes only what arrives through it, and by default any other on its switch may
 * answer ARP in its place. */
static void check_shared_subnets(const struct interface *interfaces, size_t count)
{
    for (const struct interface *one = interfaces; one < interfaces + count; one++) {
        for (const struct interface *other = interfaces; other < interfaces + count; other++) {
            if (!IN6_IS_ADDR_V4MAPPED(&one->bits) || strcmp(one->name, other->name) == 0 ||
                !is_neighbour(one, other->address) || ipv4_setting(one->name, "arp_ignore") ||
                ipv4_setting(one->name, "arp_filter"))
                continue;
            report(NOTE, "%s shares a subnet with %s, and answers ARP for its address", one->name,
                   other->name);
            advise("Before naming only one of them, set net.ipv4.conf.all.arp_ignore=1");
            return;
        }
    }
}

static void check_xdp(void)
{
    char *devices;
    if (kvf_backend_devices("SPRAY", &devices) != KVF_OK)
        return;
    const char *line = strstr(devices, "AF_XDP is");
    const char *wire = getenv("KVFERRY_SPRAY_WIRE");
    bool is_named = wire && list_has("xdp", wire);
    if (line && strstr(line, "AF_XDP is unavailable") && is_named) {
        report(FAILURE, "%.*s", (int)strcspn(line, "\n"), line);
        advise("Mend that, or unset KVFERRY_SPRAY_WIRE");
    } else if (line) {
        report(FINE, "%.*s", (int)strcspn(line, "\n"), line);
    }
    kvf_free(devices);
}

void check_network(void)
{
    struct interface interfaces[MAX_INTERFACES];
    size_t count = list_interfaces(interfaces);
    bool any_works = false;
    for (size_t i = 0; i < count; i++) {
        check_interface(&interfaces[i]);
        any_works |= interfaces[i].has_carrier;
    }
    check_shared_subnets(interfaces, count);
    check_xdp();
    if (!any_works) {
        report(WARNING, "only loopback is up, so no other host can be reached");
        advise("Bring an interface up, and give it an address");
    }

    static const char *const choices[] = {"KVFERRY_TCP_INTERFACES", "KVFERRY_SPRAY_INTERFACES"};
    for (size_t i = 0; any_works && i < sizeof choices / sizeof *choices; i++) {
        const char *chosen = getenv(choices[i]);
        if (chosen && list_has("lo,127.0.0.1,::1", chosen)) {
            report(WARNING, "%s names only loopback, which no other host can reach", choices[i]);
            advise("Unset it, or name the interface that leads to the other hosts");
        }
    }
}
