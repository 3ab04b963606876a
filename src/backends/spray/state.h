/* The SPRAY backend's three objects, which its wires see too. */
#ifndef KVF_BACKENDS_SPRAY_STATE_H
#define KVF_BACKENDS_SPRAY_STATE_H

#include "backends/builtin.h"
#include "backends/spray/settings.h"
#include "base/error.h"
#include "spray/ids.h"
#include "spray/spray.h"
#include "sys/clock.h"
#include "sys/port_range.h"

#include <pthread.h>
#include <stdatomic.h>

#define MAX_RAILS 8
#define TICK_NS (50 * MILLISECOND)

/* One for each agent. */
struct spray_backend {
    struct spray_settings settings;
    struct interfaces interfaces;
    struct port_range range;
    struct advertised advertised;
    uint64_t network;
    const struct spray_wire *udp, *wire; /* the second is the best that this host has and may use */
    void *wire_state;
    atomic_bool warned_of_udp;

    pthread_mutex_t draining_lock;
    struct list draining; /* channels, of all workers */
    atomic_uint draining_count;
};

/* One for each worker. */
struct spray_port {
    struct spray_backend *backend;
    kvf_port *host;
    const struct wire_events *events;
    const struct wire_control_ops *control;
    struct udp *udp;
    void *wire_state; /* of the backend's other wire, or NULL if it has only UDP */
    struct spray_host *engine;
    uint64_t token;        /* in the metadata; a peer must know it to connect */
    uint64_t initiator_id; /* tells a target which of its channels come from this port */
    struct writer address;

    struct id_table ids;
    struct list channels, busy;
    uint64_t last_serial;
    bool is_receiving; /* sending then waits, so that one ACK answers a whole batch */

    struct kvf_watch timer;
    uint64_t timer_ns, tick_ns;
    uint64_t worked_ns, usual_gap_ns;
    uint64_t drops[KVF_DROP_REASONS];
    struct spray_burst burst; /* scratch */
};

/* A pair of IP addresses between two ports. The UDP wire fills in all but `remote`. */
struct rail {
    struct udp_listener *local;
    uint32_t max_pmtu;   /* what the route's first link takes */
    unsigned arrived_by; /* an interface's index, where the local address does not decide it */
    union ip_address remote;
    uint16_t local_port; /* the listener's as advertised, to which the peer must answer */
    bool is_local;       /* the remote address is this host's, and no NIC leads there */
    bool omits_source;   /* IPv6 would otherwise ignore our choice of interface */
};

/* A channel only moves down this list, except that falling back to UDP starts it again. */
enum channel_state {
    CHANNEL_CONNECTING,
    CHANNEL_OPEN,
    CHANNEL_LINGERING, /* disconnected, and still sending its last frames */
    CHANNEL_ENDED,     /* the library has been told, and will disconnect it */
    CHANNEL_DRAINING   /* disconnected, with RDMA writes that may still land */
};

struct validation {
    bool is_running, answered_by_udp, has_failed;
    unsigned rounds;
};

/* One connection to one port of a peer. */
struct spray_channel {
    struct spray_port *port;
    kvf_link *conn; /* NULL once disconnected */
    struct list node, busy_node, draining_node;
    enum channel_state state;
    bool inbound, peer_has_shut;
    uint64_t id, peer_id;
    uint64_t initiator_id, serial;      /* of an inbound one, the peer's */
    uint64_t peer_token, peer_instance; /* of an outbound one: the target's port and agent */
    unsigned paths;

    const struct spray_wire *wire;
    void *wire_state;
    struct writer offer; /* what the peer's wire needs to connect to ours */
    struct validation validation;

    struct rail rails[MAX_RAILS], candidates[MAX_RAILS];
    unsigned rail_count, candidate_count;
    unsigned heard_rail; /* ACKs return by it, since the two sides may number their rails apart */
    unsigned unanswered, refused; /* masks of candidates */
    unsigned attempts, turn, unanswered_keepalives;

    struct spray_conn *engine;
    bool frame_is_ordered;
    uint64_t due_ns, retry_ns, heard_ns, keepalive_ns, linger_until_ns;
};

static inline bool channel_has_ended(const struct spray_channel *channel)
{
    return channel->state >= CHANNEL_ENDED;
}

/* Has the port run the channel's sender in this round or the next. */
static inline void channel_wake(struct spray_channel *channel)
{
    struct spray_port *port = channel->port;
    channel->due_ns = 0;
    if (list_is_linked(&channel->busy_node))
        return;
    list_append(&port->busy, &channel->busy_node);
    port->tick_ns = min_u64(port->tick_ns, kvf_port_now_ns(port->host) + TICK_NS);
}

/* The next tick hands the counts to the telemetry. */
static inline void port_count_drop(struct spray_port *port, enum kvf_drop_reason reason)
{
    port->drops[reason]++;
    if (reason)
        port->tick_ns = min_u64(port->tick_ns, clock_ns() + TICK_NS);
}

#endif
