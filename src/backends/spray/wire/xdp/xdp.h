/* The AF_XDP wire: the UDP wire's packets, past the kernel's network stack.
 *
 * The UDP wire's sockets stay open. They keep the ports, carry the control packets, and take every
 * packet that has no AF_XDP socket on its way. */
#ifndef KVF_BACKENDS_SPRAY_WIRE_XDP_H
#define KVF_BACKENDS_SPRAY_WIRE_XDP_H

#include "backends/spray/wire/udp.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/udp.h>
#include <xdp/xsk.h>

#define MAX_QUEUES 1024 /* of one interface */
#define RX_RING_SIZE 2048
#define TX_FRAMES 1024
/* With zero-copy the host's other traffic needs frames too, so a full RX ring must leave some. */
#define RX_FRAMES (RX_RING_SIZE + 1024)
#define FRAME_BYTES ((size_t)4096)
#define FRAME_ROOM (FRAME_BYTES - XDP_PACKET_HEADROOM)
#define MAX_FRAMES_PER_PACKET 4

#define IP_AT sizeof(struct ether_header)
#define UDP4_AT (IP_AT + sizeof(struct iphdr))
#define UDP6_AT (IP_AT + sizeof(struct ip6_hdr))
#define MAX_HEADER_BYTES (UDP6_AT + sizeof(struct udphdr))

/* Multi-buffer packets, which headers before Linux 6.6 lack. */
#ifndef XDP_USE_SG
#define XDP_USE_SG (1 << 4)
#define XDP_PKT_CONTD (1 << 0)
#endif

/* The XDP program on one interface, which all agents there share. Zeroed, it is not in use. */
struct xdp_program {
    unsigned users, ifindex;
    char name[IF_NAMESIZE]; /* of the interface */
    bool is_generic;        /* it runs in the kernel's stack, not in the driver */
    int link_fd, ports_fd, sockets_fd;
};

/* A worker's AF_XDP socket, on one queue of one interface. */
struct xdp_queue {
    struct list node;
    struct spray_port *port;
    struct xdp_program *program;
    unsigned id, queue_count;
    bool is_zero_copy;
    uint32_t max_packet; /* without the Ethernet, IP and UDP headers */

    struct kvf_watch watch;
    uint8_t *frames;
    struct xsk_umem *umem;
    struct xsk_socket *socket;
    struct xsk_ring_prod fill, tx;
    struct xsk_ring_cons completion, rx;

    uint64_t stuck_at_ns; /* nothing waits for a full NIC beyond this, since it may be dead */
    unsigned spare_count;
    uint64_t spare[TX_FRAMES]; /* a stack, so that the same few stay in the cache */

    uint64_t backlog_since_ns; /* when its unread packets began to arrive, or NEVER */
    size_t joined_length;      /* of the frames so far of a multi-buffer packet */
    uint8_t joined[MAX_FRAMES_PER_PACKET * FRAME_ROOM];
};

struct xdp_port {
    struct list queues;
    int netlink_fd;
    uint64_t received_bytes;
    bool has_advised_steering;
    uint16_t source_ports[SPRAY_MAX_PATHS]; /* in network order */
};

/* Where a rail's packets leave. */
struct next_hop {
    struct xdp_queue *queue; /* NULL if the route leads through none of ours */
    bool is_resolved;
    struct ether_header ethernet;
    uint64_t expires_ns;
};

extern const struct spray_wire_ops xdp_wire;

/* library.c. libxdp brings libbpf with it. */
#define LIBXDP_FUNCTIONS(ROW)                                                                      \
    ROW(xsk_umem__create)                                                                          \
    ROW(xsk_umem__delete)                                                                          \
    ROW(xsk_umem__fd)                                                                              \
    ROW(xsk_socket__create)                                                                        \
    ROW(xsk_socket__delete)                                                                        \
    ROW(bpf_link_create)                                                                           \
    ROW(bpf_link_get_fd_by_id)                                                                     \
    ROW(bpf_link_get_next_id)                                                                      \
    ROW(bpf_map_create)                                                                            \
    ROW(bpf_map_delete_elem)                                                                       \
    ROW(bpf_map_get_fd_by_id)                                                                      \
    ROW(bpf_map_get_next_key)                                                                      \
    ROW(bpf_map_update_elem)                                                                       \
    ROW(bpf_obj_get_info_by_fd)                                                                    \
    ROW(bpf_prog_get_fd_by_id)                                                                     \
    ROW(bpf_prog_load)                                                                             \
    ROW(bpf_xdp_query_id)
#define LIBXDP_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
extern struct libxdp {
    LIBXDP_FUNCTIONS(LIBXDP_POINTER)
} libxdp;
/* libbpf refuses options whose padding is not zero, which an initializer does not promise. */
#define OPTIONS_INIT(options)                                                                      \
    (memset(&(options), 0, sizeof(options)), (options).sz = sizeof(options))
/* Loads the library, and fails with the cause unless this process may use AF_XDP. */
kvf_status xdp_load(void);

/* program.c */
/* Agents share a program of this name, so it has a version. */
#define PROGRAM_NAME "kvferry_spray1"
/* Creates the maps and returns the program's descriptor, or -1 with errno set. */
int xdp_program_load(struct xdp_program *program);
/* Has the program redirect the open listeners' packets, and no others, to the queue's socket. */
kvf_status xdp_program_claim(const struct xdp_queue *queue);
void xdp_program_unclaim(const struct xdp_program *program, unsigned queue_id);
bool xdp_program_is_claimed(const struct xdp_program *program, unsigned queue_id);

/* attach.c. KVF_ERR_UNSUPPORTED: the driver has no XDP, and generic XDP is not allowed. */
kvf_status xdp_attach(struct xdp_program *program, bool may_be_generic);
void xdp_detach(struct xdp_program *program);

/* queue.c. KVF_ERR_BUSY: every queue is taken. */
kvf_status xdp_queue_open(struct xdp_queue *queue, uint16_t udp_port);
void xdp_queue_close(struct xdp_queue *queue);
/* An ioctl() on an interface. Returns false on failure. */
bool xdp_ask_interface(const struct spray_port *port, const char *name, unsigned long request,
                       struct ifreq *answer);

/* next_hop.c */
void xdp_find_next_hop(struct spray_port *port, const struct rail *rail, struct next_hop *hop);

/* send.c */
void xdp_send_burst(struct spray_channel *channel, const struct spray_burst *burst);
bool xdp_has_room(struct xdp_queue *queue); /* for a burst */
/* Has the kernel send what waits in the TX ring. Returns whether it must be asked again. */
bool xdp_transmit(struct xdp_queue *queue);

/* receive.c. Returns whether anything had arrived. */
bool xdp_receive(struct xdp_queue *queue);

/* Whether the listener is open, and has its address on the program's interface. */
static inline bool listens_on(const struct udp_listener *listener,
                              const struct xdp_program *program)
{
    size_t length = strcspn(listener->interface.name, ":");
    return listener->watch.fd >= 0 && length == strlen(program->name) &&
           memcmp(listener->interface.name, program->name, length) == 0;
}

static inline struct kvf_bytes address_bytes(const union ip_address *address)
{
    return address->any.sa_family == AF_INET
               ? (struct kvf_bytes){&address->v4.sin_addr, sizeof address->v4.sin_addr}
               : (struct kvf_bytes){&address->v6.sin6_addr, sizeof address->v6.sin6_addr};
}

#endif
