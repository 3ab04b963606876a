/* The interface between the SPRAY backend and its wires, which move the engine's packets.
 *
 * A backend has UDP and at most one other wire. Every channel opens over UDP, and then sends by the
 * best wire that both hosts have. The two sides of this interface link to none of each other's
 * functions: the backend calls spray_wire_ops, and a wire calls wire_events and the engine. */
#ifndef KVF_BACKENDS_SPRAY_WIRE_H
#define KVF_BACKENDS_SPRAY_WIRE_H

#include "backends/spray/state.h"

/* docs/spray.md has the layouts. */
enum control_packet_kind {
    PACKET_CONNECT = PACKET_FIRST_CONTROL,
    PACKET_ACCEPT,
    PACKET_CLOSE,
    PACKET_KEEPALIVE,
    PACKET_PATH_CHALLENGE,
    PACKET_PATH_RESPONSE,
    PACKET_REFUSE,
};
#define PACKET_FIRST_OF_WIRE 32 /* this kind and higher ones go to on_control */

enum message_tag {
    TAG_FRAME,
    TAG_RMA /* these go to on_message */
};

struct arrival {
    const uint8_t *packet;
    size_t length;
    uint64_t at_ns, now_ns;  /* when it reached this host, and when it was read */
    const struct rail *from; /* NULL except on UDP */
};

struct wire_events {
    /* Call it for each packet, and with NULL after each batch. */
    void (*receive)(struct spray_port *port, const struct arrival *arrival);
    /* ICMP says that nothing listens where this packet of ours went. */
    void (*unreachable)(struct spray_port *port, const uint8_t *packet, size_t length);
    /* Ends the channel, and tells the peer why. */
    void (*fail)(struct spray_channel *channel, kvf_status status, const char *reason);
    /* Sends a control packet by an open path, and by UDP too, since no path may work. It must not
     * be called from within `send`. */
    void (*send_control)(struct spray_channel *channel, uint8_t kind, struct kvf_bytes body);
};

/* For a wire that writes straight into the peer's memory. Its `configure` must set write_chunk, and
 * the engine's write_done and fence events. */
struct wire_rma_ops {
    /* As in kvferry/backend.h. An empty batch is a flush. */
    kvf_status (*memory_register)(struct spray_backend *backend, const struct kvf_memory *memory,
                                  void **handle_out, struct kvf_bytes *key_out);
    void (*memory_deregister)(struct spray_backend *backend, void *handle);
    void (*post)(struct spray_channel *channel, struct kvf_direct_batch *batch);
    bool (*has_pending)(const struct spray_channel *channel, kvf_op op);
    /* Returns false if the message breaks the protocol. */
    bool (*on_message)(struct spray_channel *channel, const void *message, size_t length);
    /* No write of the peer's lands afterwards. It may be called from within any wire call. */
    void (*halt)(struct spray_channel *channel);
};

/* For UDP alone, which carries the control packets of all wires. */
struct wire_control_ops {
    /* Stops listening outside the backend's interfaces, and lists the addresses that remain. */
    void (*confine)(struct spray_port *port, struct address_record *record);
    /* Completes a rail, from `source` unless that is NULL. Returns false if there is no route. */
    bool (*route)(struct spray_port *port, const union ip_address *source, struct rail *rail);
    /* Sends by a random path, or from the rail's listener, which alone hears of ICMP errors. */
    void (*send)(struct spray_port *port, const struct rail *rail, bool from_listener,
                 struct prefix prefix, struct kvf_bytes body);
    /* As in kvferry/backend.h. */
    int (*listening_socket)(const struct spray_port *port, size_t index);
};

/* Each kind of open sets its object's wire_state. If that is set, the matching close follows, even
 * after a failure. */
struct spray_wire_ops {
    const char *hardware; /* for messages, as in "RDMA NIC" */
    bool only_when_named; /* by the option `wire`; `auto` passes over it */
    bool speaks_udp;      /* its packets are the UDP wire's, and peers take it for that */

    /* Optional. One device to a line. */
    void (*list_devices)(struct writer *lines);
    /* Optional, as a pair. `open` may change *name to that of a later row of this wire, and leaves
     * nothing to close if it fails. KVF_ERR_NOT_FOUND: this host has no such hardware. */
    kvf_status (*open)(struct spray_backend *backend, const char **name);
    void (*close)(struct spray_backend *backend);

    kvf_status (*port_open)(struct spray_port *port);
    void (*port_close)(struct spray_port *port);
    /* Optional. The backend's interfaces have been narrowed, and so have UDP's listeners. */
    void (*port_confine)(struct spray_port *port);
    /* Reads what has arrived. Returns whether there was any. */
    bool (*poll)(struct spray_port *port, uint64_t now_ns);
    /* Optional, except on UDP. Returns the time up to which all that has arrived has been read. */
    uint64_t (*read_until)(const struct spray_port *port, uint64_t now_ns);
    /* Optional. As port_arm in kvferry/backend.h. */
    bool (*arm)(struct spray_port *port);
    /* Optional. Called with the ticks of the port's channels. */
    void (*port_tick)(struct spray_port *port);

    /* Optional, all three. What one side writes to `ours` in the handshake, the other reads from
     * `theirs`, and must check. With KVF_ERR_BACKEND the channel may fall back to UDP. */
    kvf_status (*channel_open)(struct spray_channel *channel, struct writer *ours);
    kvf_status (*connect)(struct spray_channel *channel, struct reader *theirs);
    void (*channel_close)(struct spray_channel *channel);

    /* Sets the engine's packet sizes and receive buffer. It may come before channel_open. */
    void (*configure)(const struct spray_channel *channel, struct spray_config *config);
    /* Names the wire in a request's route_reason. */
    void (*describe)(const struct spray_channel *channel, char *text, size_t size);
    /* Optional. Called before each burst, outside any call of the engine's. False: it is full. */
    bool (*prepare)(struct spray_channel *channel);
    /* It may drop packets, which the engine then retransmits. */
    void (*send)(struct spray_channel *channel, const struct spray_burst *burst);
    /* Optional. Called every TICK_NS on an open channel, while any of the port's is busy. */
    void (*tick)(struct spray_channel *channel, uint64_t now_ns);
    /* Optional. Takes a control packet of the wire's own. */
    enum kvf_drop_reason (*on_control)(struct spray_channel *channel, uint8_t kind,
                                       struct reader *body);

    const struct wire_rma_ops *rma; /* optional */
    const struct wire_control_ops *control;
};

struct spray_wire {
    const char *name; /* in the option `wire`, the metadata and the handshake */
    const struct spray_wire_ops *ops;
};

/* wire/table.c. Best first, and the last is UDP. */
extern const struct spray_wire spray_wires[];
extern const char spray_wire_choices[];

#endif
