/* Asks the kernel, by netlink, for a rail's interface and its next hop's Ethernet address. The UDP
 * wire's keepalives make the kernel keep that address fresh. */
#include "backends/spray/wire/xdp/xdp.h"

#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <sys/ioctl.h>

#define LIFETIME_NS SECOND
#define UNRESOLVED_NS MILLISECOND

struct message {
    struct nlmsghdr header;
    union {
        struct rtmsg route;
        struct ndmsg neighbour;
    };
    char attributes[1024];
};
#define NO_ATTRIBUTES offsetof(struct message, attributes)
_Static_assert(sizeof(struct rtmsg) == sizeof(struct ndmsg), "attributes follow either");

static void add_attribute(struct message *message, uint16_t type, struct kvf_bytes value)
{
    char *end = (char *)message + message->header.nlmsg_len;
    memcpy(end, &(struct rtattr){(uint16_t)RTA_LENGTH(value.length), type}, sizeof(struct rtattr));
    memcpy(end + sizeof(struct rtattr), value.data, value.length);
    message->header.nlmsg_len += RTA_SPACE(value.length);
}

/* Its length is 0 if there is none. */
static struct kvf_bytes find_attribute(const struct message *message, uint16_t type)
{
    int left = (int)(message->header.nlmsg_len - NO_ATTRIBUTES);
    for (const struct rtattr *one = (const void *)message->attributes; RTA_OK(one, left);
         one = RTA_NEXT(one, left)) {
        if (one->rta_type == type)
            return (struct kvf_bytes){RTA_DATA(one), RTA_PAYLOAD(one)};
    }
    return (struct kvf_bytes){0};
}

/* Replaces the question with its answer, which the kernel has queued by the end of send(). */
static bool ask(struct xdp_port *xdp, uint16_t type, struct message *message)
{
    message->header.nlmsg_type = type;
    message->header.nlmsg_flags = NLM_F_REQUEST;
    if (send(xdp->netlink_fd, message, message->header.nlmsg_len, 0) < 0)
        return false;
    ssize_t length = recv(xdp->netlink_fd, message, sizeof *message, 0);
    return length >= (ssize_t)NO_ATTRIBUTES && length >= (ssize_t)message->header.nlmsg_len &&
           message->header.nlmsg_type != NLMSG_ERROR;
}

static struct xdp_queue *find_route(struct xdp_port *xdp, const struct rail *rail,
                                    struct message *route)
{
    const struct kvf_bytes remote = address_bytes(&rail->remote);
    const uint32_t device = udp_rail_device(rail);
    *route = (struct message){.header.nlmsg_len = NO_ATTRIBUTES,
                              .route = {.rtm_family = (uint8_t)rail->remote.any.sa_family,
                                        .rtm_dst_len = (uint8_t)(8 * remote.length),
                                        .rtm_src_len = (uint8_t)(8 * remote.length)}};
    add_attribute(route, RTA_DST, remote);
    if (!rail->omits_source)
        add_attribute(route, RTA_SRC, address_bytes(&rail->local->address));
    else
        route->route.rtm_src_len = 0;
    if (device)
        add_attribute(route, RTA_OIF, (struct kvf_bytes){&device, sizeof device});
    if (!ask(xdp, RTM_GETROUTE, route) || route->route.rtm_type != RTN_UNICAST ||
        find_attribute(route, RTA_ENCAP).length)
        return NULL;
    const struct kvf_bytes interface = find_attribute(route, RTA_OIF);
    LIST_FOR_EACH (node, &xdp->queues) {
        struct xdp_queue *queue = CONTAINER_OF(node, struct xdp_queue, node);
        if (interface.length && !memcmp(interface.data, &queue->program->ifindex, sizeof device))
            return queue;
    }
    return NULL;
}

static struct kvf_bytes gateway_of(const struct message *route, const struct rail *rail)
{
    const struct kvf_bytes gateway = find_attribute(route, RTA_GATEWAY);
    const struct kvf_bytes via = find_attribute(route, RTA_VIA); /* one of the other IP version */
    if (via.length > sizeof(struct rtvia))
        return (struct kvf_bytes){(const char *)via.data + sizeof(struct rtvia),
                                  via.length - sizeof(struct rtvia)};
    return gateway.length ? gateway : address_bytes(&rail->remote);
}

static bool resolve(struct spray_port *port, struct kvf_bytes gateway, struct next_hop *hop)
{
    const struct xdp_program *program = hop->queue->program;
    struct message entry = {
        .header.nlmsg_len = NO_ATTRIBUTES,
        .neighbour = {.ndm_family = gateway.length == sizeof(struct in_addr) ? AF_INET : AF_INET6,
                      .ndm_ifindex = (int)program->ifindex}};
    add_attribute(&entry, NDA_DST, gateway);
    struct ifreq ours = {0};
    if (!ask(port->wire_state, RTM_GETNEIGH, &entry) ||
        !xdp_ask_interface(port, program->name, SIOCGIFHWADDR, &ours))
        return false;
    const struct kvf_bytes theirs = find_attribute(&entry, NDA_LLADDR);
    if (theirs.length != ETHER_ADDR_LEN)
        return false;
    memcpy(hop->ethernet.ether_dhost, theirs.data, ETHER_ADDR_LEN);
    memcpy(hop->ethernet.ether_shost, ours.ifr_hwaddr.sa_data, ETHER_ADDR_LEN);
    return true;
}

void xdp_find_next_hop(struct spray_port *port, const struct rail *rail, struct next_hop *hop)
{
    struct message route;
    hop->queue = rail->is_local ? NULL : find_route(port->wire_state, rail, &route);
    hop->is_resolved = hop->queue && resolve(port, gateway_of(&route, rail), hop);
    hop->ethernet.ether_type =
        htons(rail->remote.any.sa_family == AF_INET ? ETHERTYPE_IP : ETHERTYPE_IPV6);
    hop->expires_ns = clock_ns() + (hop->queue && !hop->is_resolved ? UNRESOLVED_NS : LIFETIME_NS);
}
