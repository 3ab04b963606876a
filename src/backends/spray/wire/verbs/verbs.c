/* The verbs wire, on UC or RC. A path is a QP, and each side deals its paths out to the NICs that
 * it has chosen for the channel. Packets travel as SENDs, and large blocks as RDMA writes whose
 * immediate data is the packet number. */
#include "backends/spray/wire/verbs/verbs.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_LMC 7
#define MAX_NAMED_NICS 4

static void write_nics(const struct nic_set *set, struct writer *offer)
{
    const uint8_t counts[] = {(uint8_t)set->host_count, (uint8_t)set->count, set->has_standby};
    write_raw(offer, counts, sizeof counts);
    for (unsigned i = 0; i < set->count; i++) {
        const struct nic_address *nic = &set->addresses[i];
        const uint8_t rest[] = {(uint8_t)nic->lid, (uint8_t)(nic->lid >> 8), nic->lmc, nic->mtu,
                                set->indices[i]};
        write_raw(offer, &nic->gid, sizeof nic->gid);
        write_raw(offer, rest, sizeof rest);
    }
}

static bool read_nics(struct reader *offer, struct nic_set *set)
{
    const uint8_t *counts = read_raw(offer, 3);
    if (!counts || counts[0] > MAX_NICS || !counts[1] || counts[1] > MAX_CHANNEL_NICS ||
        (counts[2] && counts[1] != 2))
        return false;
    *set = (struct nic_set){.host_count = counts[0], .count = counts[1], .has_standby = counts[2]};
    for (unsigned i = 0; i < set->count; i++) {
        struct nic_address *nic = &set->addresses[i];
        const uint8_t *gid = read_raw(offer, sizeof nic->gid);
        const uint8_t *rest = read_raw(offer, 5);
        if (!gid || !rest || rest[2] > MAX_LMC || rest[4] >= set->host_count)
            return false;
        memcpy(&nic->gid, gid, sizeof nic->gid);
        nic->lid = (uint16_t)(rest[0] | rest[1] << 8);
        nic->lmc = rest[2];
        nic->mtu = rest[3];
        set->indices[i] = rest[4];
    }
    return true;
}

static uint32_t least_mtu_bytes(const struct nic_set *set)
{
    uint64_t mtu = IBV_MTU_4096;
    for (unsigned i = 0; i < set->count; i++)
        mtu = min_u64(mtu, set->addresses[i].mtu);
    return mtu_bytes(mtu);
}

static void write_offer(const struct spray_channel *channel, struct writer *offer)
{
    write_nics(&verbs_of(channel)->ours, offer);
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
    affinity_choose_nics(nics_of(channel->port), &verbs->ours);
    channel->wire_state = verbs;
    kvf_status status = KVF_ERR_BACKEND;
    for (unsigned path = 0; path < channel->paths; path++) {
        struct path_qp *qp = &verbs->qps[verbs->qp_count++];
        unsigned nic = nic_of_path(&verbs->ours, path);
        *qp = (struct path_qp){.channel = channel,
                               .queues = &queues[verbs->ours.indices[nic]],
                               .path = path,
                               .nic = (uint8_t)nic};
        list_init(&qp->sends);
        if (qp_create(qp) == KVF_OK)
            status = KVF_OK;
    }
    write_offer(channel, ours);
    return status;
}

/* InfiniBand routes by LID, so the paths between two ports take their LIDs in turn. Both sides
 * count alike, from a start that differs between channels. */
static void pair_paths(struct spray_channel *channel)
{
    struct verbs_channel *verbs = verbs_of(channel);
    uint8_t turns[MAX_CHANNEL_NICS][MAX_CHANNEL_NICS];
    memset(turns, (uint8_t)mix_u64(channel->id + channel->peer_id), sizeof turns);
    for (struct path_qp *qp = verbs->qps; qp < verbs->qps + channel->paths; qp++) {
        qp->peer_nic = (uint8_t)nic_of_path(&verbs->theirs, qp->path);
        qp->path_bits = turns[qp->nic][qp->peer_nic]++;
    }
}

static kvf_status connect_channel(struct spray_channel *channel, struct reader *theirs)
{
    struct verbs_channel *verbs = verbs_of(channel);
    bool sound = read_nics(theirs, &verbs->theirs) && read_u32(theirs) >= channel->paths;
    const uint8_t *qpns = read_raw(theirs, 3 * (size_t)channel->paths);
    if (!sound || !qpns)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the description of the peer's queue pairs is malformed");
    spray_set_max_pmtu(channel->engine, (uint32_t)min_u64(least_mtu_bytes(&verbs->ours),
                                                          least_mtu_bytes(&verbs->theirs)));
    pair_paths(channel);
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
    const struct verbs_channel *verbs = verbs_of(channel);
    config->base_pmtu = config->max_pmtu = VERBS_BASE_PMTU; /* until we know the peer's MTU */
    config->write_chunk = channel->port->backend->settings.chunk_bytes;
    config->receive_buffer =
        VERBS_SLOTS / 2 * (verbs ? least_mtu_bytes(&verbs->ours) : VERBS_BASE_PMTU);
    config->events.write_done = rma_on_write_done;
    config->events.fence = fence;
}

static void describe(const struct spray_channel *channel, char *text, size_t size)
{
    const struct verbs_channel *verbs = verbs_of(channel);
    const struct nic_set *set = &verbs->ours;
    const struct nic *nics = nics_of(channel->port)->entries;
    const char *before = verbs->qp_type == IBV_QPT_UC ? "UC on " : "RC on ";
    if (set->count > MAX_NAMED_NICS) {
        snprintf(text, size, "%s%u NICs from %s to %s", before, set->count,
                 nics[set->indices[0]].name, nics[set->indices[set->count - 1]].name);
        return;
    }
    for (size_t i = 0, used = 0; i < set->count && used < size; i++) {
        used +=
            (size_t)snprintf(text + used, size - used, "%s%s", before, nics[set->indices[i]].name);
        before = set->has_standby ? " with standby " : "+";
    }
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
