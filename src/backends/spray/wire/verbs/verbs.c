/* The verbs wire, on UC or RC. A path is a QP, and path i joins NIC i of each side, modulo their
 * counts. Packets travel as SENDs, and large blocks as RDMA writes whose immediate data is the
 * packet number. */
#include "backends/spray/wire/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>

static void write_offer(const struct spray_channel *channel, struct writer *offer)
{
    const struct nics *nics = nics_of(channel->port);
    write_u32(offer, nics->count);
    for (const struct nic *nic = nics->entries; nic < nics->entries + nics->count; nic++) {
        write_raw(offer, &nic->address.gid, sizeof nic->address.gid);
        write_u32(offer, nic->address.lid | (uint32_t)nic->address.mtu << 16);
    }
    write_u32(offer, channel->paths);
    for (unsigned path = 0; path < channel->paths; path++) {
        uint8_t qpn[4];
        store_u32(qpn, qp_number(&verbs_of(channel)->qps[path]));
        write_raw(offer, qpn, 3);
    }
}

/* Succeeds if any QP could be created, so that one failed NIC leaves the others. */
static kvf_status open_channel(struct spray_channel *channel, struct writer *ours)
{
    struct nic_queues *queues = channel->port->wire_state;
    struct verbs_channel *verbs = calloc(1, sizeof *verbs + channel->paths * sizeof verbs->qps[0]);
    if (!verbs)
        return FAIL_NO_MEMORY("a connection");
    for (size_t i = 0; i < RMA_STAGES; i++)
        list_init(&verbs->ops[i]);
    verbs->qp_type = strcmp(channel->wire->name, "uc") == 0 ? IBV_QPT_UC : IBV_QPT_RC;
    channel->wire_state = verbs;
    kvf_status status = KVF_ERR_BACKEND;
    for (unsigned path = 0; path < channel->paths; path++) {
        struct path_qp *qp = &verbs->qps[verbs->qp_count++];
        *qp = (struct path_qp){.channel = channel,
                               .queues = &queues[path % nics_of(channel->port)->count],
                               .path = path};
        list_init(&qp->sends);
        if (qp_create(qp) == KVF_OK)
            status = KVF_OK;
    }
    write_offer(channel, ours);
    return status;
}

static bool read_nics(struct verbs_channel *verbs, struct reader *offer)
{
    uint32_t count = read_u32(offer);
    for (; verbs->peer_nic_count < min_u64(count, MAX_NICS); verbs->peer_nic_count++) {
        struct nic_address *nic = &verbs->peer_nics[verbs->peer_nic_count];
        const uint8_t *gid = read_raw(offer, sizeof nic->gid);
        uint32_t rest = read_u32(offer);
        if (offer->failed)
            return false;
        memcpy(&nic->gid, gid, sizeof nic->gid);
        nic->lid = (uint16_t)rest;
        nic->mtu = (uint8_t)(rest >> 16);
    }
    return count && count <= MAX_NICS;
}

static kvf_status connect_channel(struct spray_channel *channel, struct reader *theirs)
{
    struct verbs_channel *verbs = verbs_of(channel);
    bool sound = read_nics(verbs, theirs) && read_u32(theirs) >= channel->paths;
    const uint8_t *qpns = read_raw(theirs, 3 * (size_t)channel->paths);
    if (!sound || !qpns)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the description of the peer's queue pairs is malformed");
    uint64_t mtu = nics_of(channel->port)->min_mtu;
    for (unsigned i = 0; i < verbs->peer_nic_count; i++)
        mtu = min_u64(mtu, verbs->peer_nics[i].mtu);
    spray_set_max_pmtu(channel->engine, mtu_bytes(mtu));
    while (verbs->qp_count > channel->paths)
        qp_destroy(&verbs->qps[--verbs->qp_count], false);

    kvf_status status = KVF_ERR_BACKEND;
    for (unsigned path = 0; path < channel->paths; path++, qpns += 3) {
        uint32_t qpn = qpns[0] | (uint32_t)qpns[1] << 8 | (uint32_t)qpns[2] << 16;
        if (qp_try_to_connect(&verbs->qps[path], qpn))
            status = KVF_OK;
    }
    return status;
}

static void halt(struct spray_channel *channel)
{
    for (unsigned path = 0; path < verbs_of(channel)->qp_count; path++)
        qp_stop(&verbs_of(channel)->qps[path]);
}

static void close_channel(struct spray_channel *channel)
{
    for (unsigned path = 0; path < verbs_of(channel)->qp_count; path++)
        qp_destroy(&verbs_of(channel)->qps[path], false);
    rma_close(channel);
    free(channel->wire_state);
}

static void fence(void *owner, unsigned path)
{
    qp_fail(&verbs_of(owner)->qps[path]);
}

static void configure(const struct spray_channel *channel, struct spray_config *config)
{
    config->base_pmtu = config->max_pmtu = VERBS_BASE_PMTU; /* until we know the peer's MTU */
    config->write_chunk = channel->port->backend->settings.chunk_bytes;
    config->receive_buffer = VERBS_SLOTS / 2 * mtu_bytes(nics_of(channel->port)->min_mtu);
    config->events.write_done = rma_on_write_done;
    config->events.fence = fence;
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    snprintf(text, size, "%s on %.60s", verbs_of(channel)->qp_type == IBV_QPT_UC ? "UC" : "RC",
             nics_of(channel->port)->names);
}

static bool prepare(struct spray_channel *channel)
{
    qps_replace_failed(channel);
    rma_send_messages(channel);
    return send_has_room(channel);
}

static void tick(struct spray_channel *channel, uint64_t now_ns)
{
    rma_check_keys(channel);
    qps_tick(channel, now_ns);
}

static enum kvf_drop_reason on_control(struct spray_channel *channel, uint8_t kind,
                                       struct reader *body)
{
    if (kind == PACKET_REPLACE_QP)
        return qps_on_replace(channel, body);
    if (kind == PACKET_CHECK_KEYS)
        rma_on_check_keys(channel, body);
    else if (kind == PACKET_INVALID_KEY)
        rma_on_invalid_key(channel, read_u64(body));
    else
        return KVF_DROP_DAMAGED;
    return KVF_DROP_NONE;
}

static const struct wire_rma_ops rma = {
    .memory_register = nics_register,
    .memory_deregister = nics_deregister,
    .post = rma_post,
    .has_pending = rma_has_pending,
    .on_message = rma_on_message,
    .halt = halt,
};

const struct spray_wire_ops verbs_wire = {
    .hardware = "RDMA NIC",
    .list_devices = devices_write_names,
    .open = nics_open,
    .close = nics_close,
    .port_open = queues_open,
    .port_close = queues_close,
    .poll = queues_poll,
    .arm = queues_arm,
    .port_tick = nics_report_events,
    .channel_open = open_channel,
    .connect = connect_channel,
    .channel_close = close_channel,
    .configure = configure,
    .describe = describe,
    .prepare = prepare,
    .send = send_burst,
    .tick = tick,
    .on_control = on_control,
    .rma = &rma,
};
