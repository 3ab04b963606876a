/* A channel's life: its engine, its rails, and its end. */
#include "backends/spray/transport.h"
#include "sys/identity.h"

#include <stdio.h>
#include <stdlib.h>

#define PAYLOAD (120 * KIB)
/* Where packets are this long, a frame that fits one needs no reassembly. */
#define ONE_PACKET_PAYLOAD (60 * KIB)
#define CLOSE_COPIES 3

kvf_status channel_assign_id(struct spray_channel *channel)
{
    uint64_t random;
    kvf_status status = random_id(&random);
    return status ? status : id_table_add(&channel->port->ids, channel, random, &channel->id);
}

struct spray_channel *channel_new(struct spray_port *port, bool inbound)
{
    struct spray_channel *channel = calloc(1, sizeof *channel);
    if (!channel) {
        kvf_set_error("out of memory for a connection");
        return NULL;
    }
    channel->port = port;
    if (channel_assign_id(channel) != KVF_OK) {
        free(channel);
        return NULL;
    }
    channel->inbound = inbound;
    channel->turn = (unsigned)(channel->id >> ID_SLOT_BITS);
    channel->heard_ns = channel->keepalive_ns = clock_ns();
    channel->retry_ns = NEVER;
    list_append(&port->channels, &channel->node);
    list_init(&channel->busy_node);
    return channel;
}

static void deliver(void *owner, uint8_t tag, const void *message, size_t length)
{
    struct spray_channel *channel = owner;
    if (channel->state != CHANNEL_OPEN)
        return;
    if (tag == TAG_FRAME)
        kvf_link_receive(channel->conn, message, length);
    else if (tag != TAG_RMA || !channel_rma(channel) ||
             !channel_rma(channel)->on_message(channel, message, length))
        channel_fail(channel, KVF_ERR_MISMATCH, "the other side broke SPRAY's protocol");
}

static struct spray_config engine_config(struct spray_channel *channel)
{
    struct spray_config config = {.events.deliver = deliver,
                                  .owner = channel,
                                  .peer_id = channel->peer_id,
                                  .seed = channel->id,
                                  .paths = channel->paths};
    channel->wire->ops->configure(channel, &config);
    return config;
}

kvf_status channel_start(struct spray_channel *channel, const struct spray_controller *controller)
{
    assert(channel->state == CHANNEL_CONNECTING && channel->rail_count);
    struct spray_config config = engine_config(channel);
    config.controller = controller;
    channel->engine = spray_open(channel->port->engine, &config);
    if (!channel->engine)
        return FAIL_NO_MEMORY("a connection");
    channel->state = CHANNEL_OPEN;
    channel_wake(channel);
    return KVF_OK;
}

unsigned channel_find_rail(const struct spray_channel *channel, const struct rail *rail)
{
    unsigned i = 0;
    while (i < channel->rail_count &&
           (channel->rails[i].local != rail->local ||
            !address_same_host(&channel->rails[i].remote, &rail->remote)))
        i++;
    return i;
}

void channel_add_rail(struct spray_channel *channel, const struct rail *rail)
{
    if (channel_find_rail(channel, rail) < channel->rail_count || channel->rail_count == MAX_RAILS)
        return;
    uint32_t max_pmtu = channel->engine ? engine_config(channel).max_pmtu : 0;
    channel->rails[channel->rail_count++] = *rail;
    if (channel->engine && engine_config(channel).max_pmtu < max_pmtu)
        spray_set_max_pmtu(channel->engine, engine_config(channel).max_pmtu);
}

void channel_ready(struct spray_channel *channel)
{
    assert(channel->state == CHANNEL_OPEN);
    const struct spray_backend *backend = channel->port->backend;
    char wire[96];
    char why[64] = "";
    char description[224];
    channel->wire->ops->describe(channel, wire, sizeof wire);
    if (channel->wire == backend->udp && backend->wire != backend->udp)
        snprintf(why, sizeof why, ", which %s %s%s",
                 channel->validation.has_failed ? "the" : "has no", backend->wire->ops->hardware,
                 channel->validation.has_failed ? "s cannot reach" : "");
    snprintf(description, sizeof description, "SPRAY over %s%s, %u paths, %s", wire, why,
             channel->paths, backend->settings.controller->name);
    bool fits =
        engine_config(channel).max_pmtu >= DATA_HEADER_BYTES + KVF_FRAME_BYTES(ONE_PACKET_PAYLOAD);
    const struct kvf_channel_traits traits = {
        .size = sizeof traits,
        .payload_bytes = fits ? ONE_PACKET_PAYLOAD : PAYLOAD,
        .window = KVF_MAX_WINDOW,
        .direct_threshold = channel_rma(channel) ? backend->settings.direct_threshold : 0,
        .direct_stoppable = channel_rma(channel) != NULL,
        .description = description};
    kvf_link_ready(channel->conn, &traits);
}

void channel_report_metrics(struct spray_channel *channel)
{
    struct path_traffic traffic;
    /* An initiator has no name until it has been admitted. */
    if (!channel->conn || !channel->engine || !*link_info(channel->conn).peer_name)
        return;
    for (unsigned path = 0; path < channel->paths; path++) {
        if (spray_take_path_metrics(channel->engine, path, &traffic))
            kvf_link_count_path(channel->conn, path, traffic.figures, KVF_PATH_METRICS);
    }
}

/* A CLOSE promises that no RDMA write lands here any more, so the wire is halted first. */
static void stop(struct spray_channel *channel, kvf_status status, const char *close_reason)
{
    if (channel_has_ended(channel))
        return;
    if (channel_rma(channel))
        channel_rma(channel)->halt(channel);
    for (int i = 0; close_reason && channel->peer_id && i < CLOSE_COPIES; i++)
        control_send_close(channel->port, control_next_rail(channel), channel->peer_id, status,
                           close_reason);
    channel->state = CHANNEL_ENDED;
    channel->retry_ns = NEVER;
}

void channel_end(struct spray_channel *channel, kvf_status status, const char *reason)
{
    stop(channel, status, NULL);
    if (channel->conn)
        kvf_link_break(channel->conn, status, "%s", reason);
    else
        channel_wake(channel); /* channel_progress() frees it */
}

void channel_fail(struct spray_channel *channel, kvf_status status, const char *reason)
{
    stop(channel, status, reason);
    channel_end(channel, status, reason);
}

void channel_shut(struct spray_channel *channel)
{
    stop(channel, KVF_ERR_DISCONNECTED, "");
    if (channel->wire_state)
        channel->wire->ops->channel_close(channel);
    spray_close(channel->engine);
    free(channel->offer.data);
    channel->wire_state = channel->engine = NULL;
    channel->offer = (struct writer){0};
}

void channel_free(struct spray_channel *channel)
{
    if (channel->state == CHANNEL_DRAINING)
        draining_end(channel);
    channel_shut(channel);
    id_table_remove(&channel->port->ids, channel->id);
    list_remove(&channel->node);
    list_remove(&channel->busy_node);
    free(channel);
}
