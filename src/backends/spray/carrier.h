/* The SPRAY backend: the engine of src/spray on a wire, as a carrier of frames.
 *
 * Every connection opens over UDP. It then stays there, or moves to queue pairs. */
#ifndef KVF_BACKENDS_SPRAY_CARRIER_H
#define KVF_BACKENDS_SPRAY_CARRIER_H

#include "backends/spray/ids.h"
#include "backends/spray/settings.h"
#include "backends/spray/udp.h"
#include "relay/relay.h"
#include "sys/clock.h"

#define SPRAY_VERSION 1
#define MOST_RAILS 8
#define HOUSEKEEPING_NS (50 * MILLISECOND)

enum message_tag {
    TAG_FRAME,
    TAG_VERBS
};

enum wire_packet_kind {
    PACKET_CONNECT = PACKET_OF_THE_WIRE,
    PACKET_ACCEPT,
    PACKET_CLOSE,
    PACKET_KNOCK,
    PACKET_RENEW,
    PACKET_CHECK_KEYS,
    PACKET_DEAD_KEY,
    PACKET_ECHO,
    PACKET_ECHOED,
};

/* On CONNECT and ACCEPT: that side answers ECHO, and does not number its RDMA packets from 0. */
#define PACKET_REVISED 1U

struct remnants {
    pthread_mutex_t lock;
    struct list channels; /* of all workers */
    atomic_uint count;
};

struct trial {
    bool is_on, was_answered, has_failed;
    unsigned rounds, next_path;
};

struct spray_backend {
    struct spray_settings settings;
    struct interfaces interfaces;
    uint64_t network;
    enum wire wire;      /* the best that this host has and may use; never WIRE_AUTO */
    struct cards *cards; /* NULL on UDP */
    struct remnants remnants;
    atomic_bool warned_of_udp;
};

struct spray_port {
    struct spray_backend *backend;
    kvf_port *host;
    uint64_t token;  /* in the metadata; a peer must know it to connect */
    uint64_t origin; /* tells a peer which of its connections are ours */
    struct writer address;
    struct udp udp;
    struct verbs_port *verbs;
    struct spray_host *engine;

    struct id_table ids;
    struct list channels, busy;
    uint64_t last_serial;
    bool is_receiving; /* sending then waits, so that one ACK answers a whole batch */

    struct kvf_watch timer;
    uint64_t timer_ns, housekeeping_ns;
    uint64_t worked_ns, usual_gap_ns;
    uint64_t drops[DROP_REASONS];
    struct spray_burst burst; /* scratch */
};

enum channel_state {
    CHANNEL_CONNECTING,
    CHANNEL_OPEN,
    CHANNEL_LINGERING, /* its link is gone, and its last frames are on their way */
    CHANNEL_ENDED      /* the link has been told, and will disconnect it */
};

struct spray_channel {
    struct spray_port *port;
    kvf_link *link;
    struct list node, busy_node, remnant_node;
    enum channel_state state;
    bool inbound, peer_is_revised;
    bool is_remnant, peer_has_shut;
    enum wire wire;
    uint64_t id, peer_id;
    uint64_t origin, serial;            /* the initiator's */
    uint64_t peer_token, peer_instance; /* the target's port and agent */
    unsigned paths;
    struct trial trial;

    /* Pairs of addresses. Path i takes rail i modulo the count. */
    struct rail rails[MOST_RAILS], candidates[MOST_RAILS];
    unsigned rail_count, candidate_count;
    unsigned heard_rail; /* ACKs go back by it, since the two sides may number their rails apart */
    unsigned unanswered, refused; /* masks of candidates */
    unsigned attempts, turn, unanswered_knocks;
    uint64_t attempt_due_ns;

    struct spray_connection *connection;
    struct verbs_channel *verbs;
    bool frame_is_ordered;
    uint64_t due_ns, heard_ns, knocked_ns, linger_until_ns;
};

/* port.c */
kvf_status spray_port_open(void *backend, kvf_port *host, void **state_out,
                           struct kvf_bytes *address_out);
void spray_port_close(void *state);
bool spray_port_progress(void *state);
bool spray_port_arm(void *state);
/* Takes a packet from either wire, or NULL after each batch. */
void port_take_packet(void *owner, const struct arrival *arrival);

/* channel.c */
struct spray_channel *channel_new(struct spray_port *port, bool inbound);
kvf_status channel_start(struct spray_channel *channel, const struct spray_controller *controller);
unsigned channel_find_rail(const struct spray_channel *channel,
                           const struct rail *rail); /* or the count */
void channel_add_rail(struct spray_channel *channel, const struct rail *rail);
void channel_announce(struct spray_channel *channel);
void channel_wake(struct spray_channel *channel);
bool channel_pump(struct spray_channel *channel); /* a lingering one may be gone afterwards */
/* Tells the link, and with `tell_peer` the peer too. A lingering one is left for its next pump. */
void channel_end(struct spray_channel *channel, kvf_status status, bool tell_peer,
                 const char *format, ...) KVF_PRINTF(4);
void channel_report_traffic(struct spray_channel *channel);
void channel_free(struct spray_channel *channel);
void spray_disconnect(void *state, bool abandon);
void *spray_frame_begin(void *state, size_t capacity, bool ordered);
void spray_frame_send(void *state, size_t length);

/* handshake.c */
kvf_status spray_connect(void *state, struct kvf_bytes address, kvf_link *link, void **channel_out);
void handshake_attempt(struct spray_channel *channel, uint64_t now_ns);
enum drop_reason handshake_take_connect(struct spray_port *port, unsigned flags,
                                        const struct arrival *arrival);
enum drop_reason handshake_take_accept(struct spray_channel *channel, unsigned flags,
                                       struct reader *body);
void handshake_restart_on_udp(struct spray_channel *channel);

/* trial.c */
void trial_begin(struct spray_channel *channel); /* or announces the channel at once */
void trial_keep_house(struct spray_channel *channel);
enum drop_reason trial_take_echo(struct spray_channel *channel, struct prefix prefix, bool by_udp);
/* Both are for a channel that has not been announced. */
bool trial_may_give_up(const struct spray_channel *channel);
void trial_give_up(struct spray_channel *channel, const char *reason);

/* remnant.c */
void remnant_begin(struct spray_channel *channel);
bool remnant_ask(struct spray_channel *channel, uint64_t now_ns); /* false once it may be freed */
void remnant_end(struct spray_channel *channel);
bool remnants_hold_back(const struct spray_channel *channel);

/* liveness.c */
/* Sends one of the wire's own packets over UDP, by another path each time. */
void channel_signal(struct spray_channel *channel, uint8_t kind, const void *body, size_t length);
void send_close(struct spray_port *port, const struct rail *rail, uint64_t id, kvf_status status,
                const char *reason);
void channel_send_close(struct spray_channel *channel, kvf_status status, const char *reason);
void channel_ask_to_shut(struct spray_channel *channel); /* the answer is a CLOSE */
void channel_note_shut(struct spray_channel *channel);
enum drop_reason channel_take_close(struct spray_channel *channel, struct reader *body);
void answer_stale_knock(struct spray_port *port, const struct arrival *arrival);
bool channel_awaits_peer(const struct spray_channel *channel);
void channel_check_liveness(struct spray_channel *channel, uint64_t now_ns);
void port_take_refusal(void *owner, const uint8_t *packet, size_t length);

#endif
