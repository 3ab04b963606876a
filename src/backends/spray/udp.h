/* The UDP wire's sockets. Packets leave by one source port for each path, and arrive at one socket
 * for each local address. */
#ifndef KVF_BACKENDS_SPRAY_UDP_H
#define KVF_BACKENDS_SPRAY_UDP_H

#include "spray/spray.h"
#include "sys/interfaces.h"

#define SAFE_UDP_PACKET 1232 /* what IPv6's smallest MTU leaves */
#define FROM_THE_LISTENER SPRAY_MOST_PATHS
#define UDP_BATCH 4 /* reads in one system call; each may bring 64 KiB */
#define UDP_BUFFER_BYTES (64 * KIB + CACHE_LINE)

struct udp;

struct udp_listener {
    struct kvf_watch watch;
    struct udp *udp;
    union ip_address address;   /* with the port */
    struct interface interface; /* once that is excluded, the descriptor is -1 */
    uint64_t hot_until_ns; /* after a packet, it is read for a while without waiting for epoll */
    uint64_t arrears_since_ns; /* when its unread packets began to arrive, or NEVER */
};

struct rail {
    struct udp_listener *local;
    union ip_address remote;
    uint32_t largest_packet; /* that the route's first link takes */
    unsigned arrived_by;     /* an interface's index, where the local address does not decide it */
    bool is_local;           /* the remote address is this host's, and no NIC leads there */
    bool omits_source;       /* see udp_find_route() */
};

struct arrival {
    const uint8_t *packet;
    size_t length;
    uint64_t at_ns, now_ns;
    const struct rail *from; /* NULL on verbs */
};

struct udp_events {
    /* With NULL after each turn. */
    void (*arrived)(void *owner, const struct arrival *arrival);
    void (*dropped)(void *owner, enum drop_reason reason);
    /* Nothing listens where this packet of ours, from a listener, went. */
    void (*refused)(void *owner, const uint8_t *packet, size_t length);
};

struct udp {
    kvf_port *host;
    const struct udp_events *events;
    void *owner;
    size_t listener_count;
    struct udp_listener listeners[MOST_ADDRESSES];
    unsigned path_count;
    int path_fds[SPRAY_MOST_PATHS];
    int scouts[2]; /* ask the kernel for routes, on IPv4 and IPv6 */
    unsigned mtu;
    uint32_t room; /* bytes of packets that a listener holds */
    bool can_segment;
    bool paths_are_bound; /* to the one interface that the listeners are on */
    uint8_t *buffers;
};

/* The caller sets host, events, owner and mtu, and the rest to zero. Close it even on failure. */
kvf_status udp_open(struct udp *udp, const struct interfaces *interfaces, unsigned paths,
                    int traffic_class);
void udp_close(struct udp *udp);
/* Closes the listeners on other interfaces, and binds the sockets to these. */
void udp_confine(struct udp *udp, const struct interfaces *interfaces);
/* The listener with that address, or else any that could reach the same places, or NULL. */
struct udp_listener *udp_listener_for(struct udp *udp, const union ip_address *source);

/* Fills in what the rail lacks: its size of packet, and its local side if that is NULL. */
bool udp_find_route(struct udp *udp, struct rail *rail);

/* Both write each packet's checksum into its header. A packet that cannot be sent is lost. */
void udp_send_burst(struct udp *udp, const struct rail *rail, const struct spray_burst *burst);
void udp_send(struct udp *udp, const struct rail *rail, unsigned path, struct prefix prefix,
              const void *body, size_t length);

/* Reads for one turn from each hot listener. Returns whether there was any. */
bool udp_receive(struct udp *udp, uint64_t now_ns);
bool udp_listener_ready(struct kvf_watch *watch, uint32_t events);
/* The time up to which what has arrived has been read. */
uint64_t udp_read_until(const struct udp *udp, uint64_t now_ns);

#endif
