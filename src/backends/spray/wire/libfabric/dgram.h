/* The libfabric wire, on unreliable datagram endpoints (FI_EP_DGRAM), as EFA has them.
 *
 * A path is a pair of endpoints, one on each side. An EFA NIC has few QPs, so a worker has at most
 * eight endpoints, which all its channels share, and they make 64 pairs with a peer's. */
#ifndef KVF_BACKENDS_SPRAY_WIRE_LIBFABRIC_DGRAM_H
#define KVF_BACKENDS_SPRAY_WIRE_LIBFABRIC_DGRAM_H

#include "backends/common/libfabric.h"
#include "backends/spray/wire.h"

#define DGRAM_ENDPOINTS 8
#define DGRAM_RECEIVES 192 /* for each endpoint, as are the sends */
#define DGRAM_SENDS 64
#define DGRAM_BASE_PMTU 1232 /* as on UDP, since a provider may run on it */
#define DGRAM_ADDRESS_BYTES 64

/* Of a kind of its own, so that it cannot be taken for one of the verbs wire's. */
#define PACKET_WAKE (PACKET_FIRST_OF_WIRE + 16)

struct dgram_address {
    size_t length;
    _Alignas(8) uint8_t bytes[DGRAM_ADDRESS_BYTES + 1]; /* some providers' are strings */
};

/* A peer's endpoint. EFA's address vectors count no references, so we do. */
struct dgram_peer {
    struct list node;
    unsigned references; /* channels, and sends that have not completed */
    struct dgram_address address;
    fi_addr_t in_av[DGRAM_ENDPOINTS]; /* for each of our endpoints, or FI_ADDR_NOTAVAIL */
};

/* One packet's buffer. */
struct dgram_slot {
    struct fi_context2 context; /* the provider's while it is posted */
    struct dgram_slot *next;    /* among the free ones */
    struct dgram_peer *peer;    /* of a posted send */
    uint8_t *buffer;            /* begins with the provider's prefix */
};

struct dgram_nic {
    struct fi_info *info; /* the backend's */
    struct fid_fabric *fabric;
    struct fid_domain *domain;
};

struct dgram_endpoint {
    struct dgram_nic *nic;
    struct fid_ep *ep;
    struct fid_av *av; /* before libfabric 2, EFA binds one to a single endpoint */
    struct fid_cq *cq;
    struct fid_mr *mr;
    struct dgram_address address;
    uint8_t *buffers;
    struct dgram_slot *free_receives, *free_sends;
    unsigned free_send_count;
    bool has_warned;
    struct dgram_slot receives[DGRAM_RECEIVES], sends[DGRAM_SENDS];
};

/* A port's wire_state. The backend's is the list of fi_info. */
struct dgram_port {
    unsigned nic_count, endpoint_count;
    uint32_t prefix_bytes, packet_bytes; /* the second excludes the first */
    uint64_t active_ns;                  /* when a packet last left or arrived */
    struct list peers;
    struct dgram_nic nics[DGRAM_ENDPOINTS];
    struct dgram_endpoint endpoints[DGRAM_ENDPOINTS];
};

/* A channel's wire_state. */
struct dgram_channel {
    unsigned peer_count;
    struct dgram_peer *peers[DGRAM_ENDPOINTS];
    uint64_t sent_ns;
};

struct dgram_path {
    unsigned ours, theirs; /* endpoints */
};

/* Both sides find the same pair, so an ACK returns the way that its packet came. The first paths
 * join endpoints of the same index, and so NICs of the same rail. */
static inline struct dgram_path dgram_path_of(const struct spray_channel *channel, unsigned path)
{
    unsigned ours = ((const struct dgram_port *)channel->port->wire_state)->endpoint_count;
    unsigned theirs = ((const struct dgram_channel *)channel->wire_state)->peer_count;
    if (channel->inbound)
        return (struct dgram_path){(path % theirs + path / theirs) % ours, path % theirs};
    return (struct dgram_path){path % ours, (path % ours + path / ours) % theirs};
}

static inline bool dgram_is_on_ip(const struct fi_info *info)
{
    return info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
           info->addr_format == FI_SOCKADDR_IN6;
}

extern const struct spray_wire_ops libfabric_wire;

/* nics.c. wire.h has the contracts. */
void dgram_list_nics(struct writer *lines);
kvf_status dgram_find_nics(struct spray_backend *backend, const char **name);
void dgram_forget_nics(struct spray_backend *backend);
/* Whether the options `interfaces` and `devices` allow it. */
bool dgram_nic_is_allowed(const struct spray_backend *backend, const struct fi_info *info);
/* Fills in the port's NICs, without opening them, and its sizes. */
kvf_status dgram_choose_nics(struct spray_port *port);

/* endpoints.c. A failure to open leaves the port without endpoints. */
kvf_status dgram_open_endpoints(struct spray_port *port);
void dgram_close_endpoints(struct dgram_port *dgram);

/* peers.c */
/* Checks an address that a peer has sent, and takes a reference to its entry. An endpoint that
 * cannot insert it is left with FI_ADDR_NOTAVAIL. */
kvf_status dgram_peer_take(struct dgram_port *dgram, struct kvf_bytes address,
                           struct dgram_peer **peer_out);
void dgram_peer_release(struct dgram_port *dgram, struct dgram_peer *peer);

/* io.c */
int dgram_post_receives(const struct dgram_port *dgram, struct dgram_endpoint *endpoint);
bool dgram_has_room(struct spray_channel *channel);
void dgram_send(struct spray_channel *channel, const struct spray_burst *burst);
bool dgram_poll(struct spray_port *port, uint64_t now_ns);
bool dgram_arm(struct spray_port *port);
enum kvf_drop_reason dgram_on_control(struct spray_channel *channel, uint8_t kind,
                                      struct reader *body);

#endif
