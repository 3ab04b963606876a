/* The libfabric wire's table, and its channels. docs/spray.md has the offer's layout. */
#include "backends/spray/wire/libfabric/dgram.h"

#include <stdio.h>

/* Unread packets then wait in sockets of the system's default size, and not in our buffers. */
#define SOCKET_RECEIVE_BUFFER (128 * KIB)

static kvf_status open_port(struct spray_port *port)
{
    struct dgram_port *dgram = port->wire_state = calloc(1, sizeof *dgram);
    if (!dgram)
        return FAIL_NO_MEMORY("a port");
    list_init(&dgram->peers);
    return dgram_open_endpoints(port);
}

static void close_port(struct spray_port *port)
{
    dgram_close_endpoints(port->wire_state);
    free(port->wire_state);
}

static void release_peers(struct spray_channel *channel)
{
    struct dgram_channel *state = channel->wire_state;
    while (state->peer_count)
        dgram_peer_release(channel->port->wire_state, state->peers[--state->peer_count]);
}

/* The next channel opens endpoints on the interfaces that remain. */
static void confine(struct spray_port *port)
{
    struct dgram_port *dgram = port->wire_state;
    bool all_remain = true;
    for (unsigned i = 0; i < dgram->nic_count; i++)
        all_remain &= dgram_nic_is_allowed(port->backend, dgram->nics[i].info);
    if (all_remain)
        return;
    LIST_FOR_EACH (node, &port->channels) {
        struct spray_channel *channel = CONTAINER_OF(node, struct spray_channel, node);
        if (!channel->wire_state)
            continue;
        port->events->fail(channel, KVF_ERR_DISCONNECTED,
                           "a new backend has confined SPRAY to other interfaces");
        release_peers(channel);
    }
    dgram_close_endpoints(dgram);
}

static const char *provider_of(const struct dgram_port *dgram)
{
    return dgram->nics[0].info->fabric_attr->prov_name;
}

static kvf_status open_channel(struct spray_channel *channel, struct writer *ours)
{
    const struct dgram_port *dgram = channel->port->wire_state;
    kvf_status status = dgram->endpoint_count ? KVF_OK : dgram_open_endpoints(channel->port);
    if (status)
        return status;
    channel->wire_state = calloc(1, sizeof(struct dgram_channel));
    if (!channel->wire_state)
        return FAIL_NO_MEMORY("a connection");
    write_bytes(ours, (struct kvf_bytes){provider_of(dgram), strlen(provider_of(dgram))});
    write_u32(ours, dgram->packet_bytes);
    write_u32(ours, dgram->endpoint_count);
    for (unsigned i = 0; i < dgram->endpoint_count; i++) {
        const struct dgram_address *address = &dgram->endpoints[i].address;
        write_bytes(ours, (struct kvf_bytes){address->bytes, address->length});
    }
    return KVF_OK;
}

/* Succeeds if any path is left, so that one failed NIC leaves the others. */
static kvf_status close_paths_without_address(struct spray_channel *channel)
{
    const struct dgram_channel *state = channel->wire_state;
    bool any_is_open = false;
    for (unsigned i = 0; i < channel->paths; i++) {
        struct dgram_path path = dgram_path_of(channel, i);
        if (state->peers[path.theirs]->in_av[path.ours] == FI_ADDR_NOTAVAIL)
            spray_path_set_open(channel->engine, i, false);
        else
            any_is_open = true;
    }
    if (any_is_open)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND,
                    "libfabric's provider %s accepts none of the other side's addresses",
                    provider_of(channel->port->wire_state));
}

static kvf_status connect_channel(struct spray_channel *channel, struct reader *theirs)
{
    struct dgram_port *dgram = channel->port->wire_state;
    struct dgram_channel *state = channel->wire_state;
    struct kvf_bytes provider = read_bytes(theirs);
    uint32_t packet_bytes = read_u32(theirs);
    uint32_t count = read_u32(theirs);
    struct kvf_bytes addresses[DGRAM_ENDPOINTS];
    for (size_t i = 0; i < min_u64(count, DGRAM_ENDPOINTS); i++)
        addresses[i] = read_bytes(theirs);
    if (theirs->failed || !provider.length || packet_bytes < DGRAM_BASE_PMTU || !count ||
        count > DGRAM_ENDPOINTS)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the description of the peer's endpoints is malformed");
    if (provider.length != strlen(provider_of(dgram)) ||
        memcmp(provider.data, provider_of(dgram), provider.length) != 0)
        return KVF_FAIL(
            KVF_ERR_MISMATCH, "option provider of SPRAY is %s on one side, and %.*s on the other",
            provider_of(dgram), (int)min_u64(provider.length, 40), (const char *)provider.data);
    for (; state->peer_count < count; state->peer_count++) {
        kvf_status status =
            dgram_peer_take(dgram, addresses[state->peer_count], &state->peers[state->peer_count]);
        if (status)
            return status;
    }
    spray_set_max_pmtu(channel->engine, (uint32_t)min_u64(packet_bytes, dgram->packet_bytes));
    if (!channel->inbound)
        kvf_link_set_tried(
            channel->conn, "datagrams of libfabric's provider %s, after an answer by UDP%s",
            provider_of(dgram),
            dgram->nics[0].info->addr_format == FI_ADDR_EFA
                ? "; EFA needs a security group that allows all traffic to and from itself"
                : "");
    return close_paths_without_address(channel);
}

static void close_channel(struct spray_channel *channel)
{
    release_peers(channel);
    free(channel->wire_state);
}

static void configure(const struct spray_channel *channel, struct spray_config *config)
{
    const struct dgram_port *dgram = channel->port->wire_state;
    config->base_pmtu = config->max_pmtu = DGRAM_BASE_PMTU; /* until we know the peer's limit */
    /* Half of the buffers, since the endpoints do not fill evenly. */
    config->receive_buffer = dgram->endpoint_count * DGRAM_RECEIVES / 2 * dgram->packet_bytes;
    if (dgram->nic_count && dgram_is_on_ip(dgram->nics[0].info))
        config->receive_buffer = SOCKET_RECEIVE_BUFFER;
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    const struct dgram_port *dgram = channel->port->wire_state;
    snprintf(text, size, "libfabric %s on", provider_of(dgram));
    for (unsigned i = 0; i < dgram->nic_count; i++) {
        size_t used = strlen(text);
        snprintf(text + used, size - used, "%c%s", i ? '+' : ' ',
                 libfabric_nic_name(dgram->nics[i].info));
    }
}

const struct spray_wire_ops libfabric_wire = {
    .hardware = "libfabric datagram endpoint",
    .only_when_named = true,
    .list_devices = dgram_list_nics,
    .open = dgram_find_nics,
    .close = dgram_forget_nics,
    .port_open = open_port,
    .port_close = close_port,
    .port_confine = confine,
    .poll = dgram_poll,
    .arm = dgram_arm,
    .channel_open = open_channel,
    .connect = connect_channel,
    .channel_close = close_channel,
    .configure = configure,
    .describe = describe,
    .prepare = dgram_has_room,
    .send = dgram_send,
    .on_control = dgram_on_control,
};
