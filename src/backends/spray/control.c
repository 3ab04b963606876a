/* Sends control packets. Over UDP each takes another rail and path, since any may be dead. */
#include "backends/spray/transport.h"

const struct rail *control_next_rail(struct spray_channel *channel)
{
    return &channel->rails[channel->turn++ % channel->rail_count];
}

void control_send(struct spray_channel *channel, uint8_t kind, struct kvf_bytes body)
{
    channel->port->control->send(channel->port, control_next_rail(channel), false,
                                 (struct prefix){.id = channel->peer_id, .kind = kind}, body);
}

void control_send_close(struct spray_port *port, const struct rail *rail, uint64_t id,
                        kvf_status status, const char *reason)
{
    uint8_t body[4 + MAX_REASON_BYTES];
    size_t length = strnlen(reason, MAX_REASON_BYTES);
    store_u32(body, (uint32_t)-status);
    memcpy(body + 4, reason, length);
    port->control->send(port, rail, false, (struct prefix){.id = id, .kind = PACKET_CLOSE},
                        (struct kvf_bytes){body, 4 + length});
}

/* A path's socket drops whatever comes, so the packet names the listener's port for any answer. */
void control_send_keepalive(struct spray_channel *channel, bool from_listener)
{
    const struct rail *rail = control_next_rail(channel);
    uint8_t body[KEEPALIVE_BYTES] = {0};
    store_u64(body, channel->id);
    store_u32(body + 8, rail->local_port);
    channel->port->control->send(channel->port, rail, from_listener,
                                 (struct prefix){.id = channel->peer_id, .kind = PACKET_KEEPALIVE},
                                 (struct kvf_bytes){body, sizeof body});
}

void control_send_on_path(struct spray_channel *channel, unsigned path, uint8_t kind,
                          struct kvf_bytes body)
{
    struct spray_burst *burst = &channel->port->burst;
    prefix_store(burst->headers, (struct prefix){channel->peer_id, kind, 0, (uint8_t)path});
    burst->path = path;
    burst->count = 1;
    burst->packets[0] = (struct spray_packet){.header = burst->headers,
                                              .header_length = PREFIX_BYTES,
                                              .payload = body.data,
                                              .length = (uint32_t)body.length};
    channel->wire->ops->send(channel, burst);
}

void control_send_twice(struct spray_channel *channel, uint8_t kind, struct kvf_bytes body)
{
    control_send_on_path(channel, spray_path_rotate(channel->engine), kind, body);
    control_send(channel, kind, body);
}
