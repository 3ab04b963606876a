/* The SPRAY backend: the engine of src/spray on a wire, as a transport of frames. */
#ifndef KVF_BACKENDS_SPRAY_TRANSPORT_H
#define KVF_BACKENDS_SPRAY_TRANSPORT_H

#include "backends/spray/wire.h"
#include "base/backoff.h"

#define SPRAY_VERSION 3
#define MAX_REASON_BYTES 200 /* in a CLOSE */
#define KEEPALIVE_BYTES 16
#define FIRST_RETRY_NS (2 * MILLISECOND)
#define MAX_RETRY_NS (100 * MILLISECOND)

/* NULL unless the channel's wire has RDMA writes, and is open. */
static inline const struct wire_rma_ops *channel_rma(const struct spray_channel *channel)
{
    return channel->wire_state ? channel->wire->ops->rma : NULL;
}

/* Whether a channel that is not yet ready may give up its wire for UDP. */
static inline bool channel_may_fall_back(const struct spray_channel *channel)
{
    const struct spray_backend *backend = channel->port->backend;
    return !channel->inbound && channel->wire != backend->udp && !backend->settings.wire;
}

/* The wire that a peer takes it for. */
static inline const struct spray_wire *wire_to_peers(const struct spray_backend *backend,
                                                     const struct spray_wire *wire)
{
    return wire->ops->speaks_udp ? backend->udp : wire;
}

static inline void write_name(struct writer *writer, const char *name)
{
    write_bytes(writer, (struct kvf_bytes){name, strlen(name)});
}

/* port.c */
kvf_status spray_port_open(void *backend, kvf_port *host, void **state_out,
                           struct kvf_bytes *address_out);
void spray_port_close(void *state);
bool spray_port_progress(void *state);
bool spray_port_arm(void *state);

/* send.c */
/* Sends what is due, and returns whether there was any. It may free a disconnected channel. */
bool channel_progress(struct spray_channel *channel);
void spray_disconnect(void *state, bool abandon);
void *spray_frame_begin(void *state, size_t capacity, bool ordered);
void spray_frame_send(void *state, size_t length);

/* liveness.c */
enum kvf_drop_reason liveness_on_close(struct spray_channel *channel, struct reader *body);
enum kvf_drop_reason liveness_on_refuse(struct spray_channel *channel, unsigned candidate);
void liveness_on_unreachable(struct spray_port *port, const uint8_t *packet, size_t length);
void liveness_tick(struct spray_channel *channel, uint64_t now_ns);
bool channel_awaits_peer(const struct spray_channel *channel);

/* handshake.c */
kvf_status spray_connect(void *state, struct kvf_bytes address, kvf_link *conn, void **channel_out);
void handshake_attempt(struct spray_channel *channel);
enum kvf_drop_reason handshake_on_connect(struct spray_port *port, uint64_t token,
                                          const struct rail *from, struct reader *body);
enum kvf_drop_reason handshake_on_accept(struct spray_channel *channel, struct reader *body);
void handshake_fall_back(struct spray_channel *channel, const char *reason);

/* validation.c */
void validation_begin(struct spray_channel *channel);
void validation_tick(struct spray_channel *channel);
enum kvf_drop_reason validation_on_packet(struct spray_channel *channel, struct prefix prefix,
                                          bool by_udp);

/* channel.c */
struct spray_channel *channel_new(struct spray_port *port, bool inbound); /* NULL sets the error */
kvf_status channel_assign_id(struct spray_channel *channel);
kvf_status channel_start(struct spray_channel *channel, const struct spray_controller *controller);
/* Returns the rail's index, or the count of rails. */
unsigned channel_find_rail(const struct spray_channel *channel, const struct rail *rail);
void channel_add_rail(struct spray_channel *channel, const struct rail *rail);
void channel_ready(struct spray_channel *channel);
void channel_report_metrics(struct spray_channel *channel);
/* Both tell the library. Failing also tells the peer. */
void channel_end(struct spray_channel *channel, kvf_status status, const char *reason);
void channel_fail(struct spray_channel *channel, kvf_status status, const char *reason);
/* Tells the peer, unless the channel has ended, and closes the wire's side and the engine. */
void channel_shut(struct spray_channel *channel);
void channel_free(struct spray_channel *channel);

/* draining.c */
void draining_begin(struct spray_channel *channel);
void draining_end(struct spray_channel *channel);
/* Whether the channel must not send, since one to the same peer is draining. */
bool draining_blocks(const struct spray_channel *channel);

/* control.c */
void control_send(struct spray_channel *channel, uint8_t kind, struct kvf_bytes body); /* by UDP */
void control_send_on_path(struct spray_channel *channel, unsigned path, uint8_t kind,
                          struct kvf_bytes body);
/* By the channel's wire, and by UDP. */
void control_send_twice(struct spray_channel *channel, uint8_t kind, struct kvf_bytes body);
void control_send_close(struct spray_port *port, const struct rail *rail, uint64_t id,
                        kvf_status status, const char *reason);
void control_send_keepalive(struct spray_channel *channel, bool from_listener);
/* Returns the channel's rails in turn. */
const struct rail *control_next_rail(struct spray_channel *channel);

#endif
