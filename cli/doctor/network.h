/* This host's interfaces, and the kernel's routes from them. */
#ifndef CLI_DOCTOR_NETWORK_H
#define CLI_DOCTOR_NETWORK_H

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_INTERFACES 64

/* One address of an interface that is up. Loopback and link-local ones are left out. */
struct interface {
    struct in6_addr bits, mask; /* IPv4 as it is mapped into IPv6 */
    long long mbits;            /* 0 or less: unknown */
    int mtu;
    char name[IF_NAMESIZE];
    char address[INET6_ADDRSTRLEN];
    bool has_carrier;
};

size_t list_interfaces(struct interface interfaces[MAX_INTERFACES]);

/* Whether the address is another host's, on the interface's subnet. */
bool is_neighbour(const struct interface *interface, const char *address);

/* The interface of the route to a host, with the route's MTU, and the host's address. It sends
 * nothing to the host. False if there is no route, or it is loopback. */
bool find_route(const char *host, struct interface *route_out, char address_out[INET6_ADDRSTRLEN]);

#endif
