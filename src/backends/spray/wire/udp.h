/* The UDP wire's sockets. Packets leave by one source port for each path, and arrive at one socket
 * for each local address. */
#ifndef KVF_BACKENDS_SPRAY_WIRE_UDP_H
#define KVF_BACKENDS_SPRAY_WIRE_UDP_H

#include "backends/spray/wire.h"

#define UDP_BASE_PMTU 1232 /* what IPv6's smallest MTU leaves */
#define UDP_BATCH 4        /* reads in one system call; each may bring 64 KiB */
#define UDP_MIN_BACKLOG_NS MILLISECOND
#define UDP_BUFFER_BYTES (64 * KIB + CACHE_LINE)

struct udp_listener {
    struct kvf_watch watch;
    struct spray_port *port;
    union ip_address address;   /* with the port */
    struct interface interface; /* once that is excluded, the descriptor is -1 */
    uint64_t hot_until_ns;      /* after a packet, it is read for a while without epoll */
    uint64_t backlog_since_ns;  /* when its unread packets began to arrive, or NEVER */
};

struct udp {
    size_t listener_count;
    struct udp_listener listeners[MAX_ADDRESSES];
    unsigned path_count;
    int path_fds[SPRAY_MAX_PATHS];
    int route_fds[2];        /* unbound sockets that look up routes, on IPv4 and IPv6 */
    uint64_t control_sent;   /* picks the path of the next control packet */
    uint32_t receive_buffer; /* bytes of packets that a listener holds */
    uint64_t received_bytes;
    bool can_segment;
    bool paths_are_bound; /* to the one interface that the listeners are on */
    uint8_t *buffers;
};

extern const struct spray_wire_ops udp_wire;

/* udp_sockets.c. wire.h has the contracts. */
kvf_status udp_open(struct spray_port *port);
void udp_close(struct spray_port *port);
void udp_confine(struct spray_port *port, struct address_record *record);
bool udp_route(struct spray_port *port, const union ip_address *wanted_source, struct rail *rail);

/* udp_io.c */
void udp_send_burst(struct spray_channel *channel, const struct spray_burst *burst);
void udp_send(struct spray_port *port, const struct rail *rail, bool from_listener,
              struct prefix prefix, struct kvf_bytes body);
bool udp_poll(struct spray_port *port, uint64_t now_ns);
bool udp_listener_ready(struct kvf_watch *watch, uint32_t events);
uint64_t udp_read_until(const struct spray_port *port, uint64_t now_ns);

/* The rest serves every wire that speaks UDP. */
void udp_add_checksum(const struct spray_packet *packet);
bool udp_is_intact(const uint8_t *packet, size_t length); /* it must hold a prefix */
/* Hands the packet to the backend, or counts it as dropped. */
void udp_check_packet(struct spray_port *port, const struct arrival *arrival);

/* Returns the index of the rail that a burst takes. */
static inline unsigned udp_rail_of(const struct spray_channel *channel,
                                   const struct spray_burst *burst)
{
    return (burst->packets[0].number ? burst->path : channel->heard_rail) % channel->rail_count;
}

/* Returns the interface that a rail's packets must leave by, or 0 for the routing table's. */
static inline unsigned udp_rail_device(const struct rail *rail)
{
    if (rail->is_local)
        return 0;
    return rail->arrived_by ? rail->arrived_by : interface_device(&rail->local->interface);
}

/* From the age of the kernel's timestamp. One of 10 s or more means that the clocks differ. */
static inline uint64_t udp_arrival_time(uint64_t now_ns, uint64_t age_ns)
{
    return age_ns < min_u64(10 * SECOND, now_ns) ? now_ns - age_ns : now_ns;
}

#endif
