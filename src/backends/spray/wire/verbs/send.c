/* Posts SENDs and RDMA writes, and handles their completions. */
#include "backends/spray/wire/verbs/verbs.h"

#include <arpa/inet.h>

bool send_has_room(const struct spray_channel *channel)
{
    const struct nic_queues *queues = channel->port->wire_state;
    const struct nic_set *set = &verbs_of(channel)->ours;
    bool any_nic_has_room = false;
    /* A standby's room would only have the packets for the other NIC dropped. */
    unsigned count = set->has_standby && queues[set->indices[0]].is_ready ? 1 : set->count;
    for (unsigned i = 0; i < count; i++)
        any_nic_has_room |= queues[set->indices[i]].free_count >= SPRAY_BURST_PACKETS;
    return any_nic_has_room &&
           verbs_of(channel)->posted_sends + SPRAY_BURST_PACKETS <= SENDS_PER_CHANNEL;
}

void slot_release(struct nic_queues *queues, struct send_slot *slot)
{
    struct spray_channel *channel = slot->qp->channel;
    struct rma_op *op = slot->op;
    verbs_of(channel)->posted_sends--;
    list_remove(&slot->node);
    *slot = (struct send_slot){.uses = slot->uses + 1};
    list_append(&queues->free_slots, &slot->node);
    queues->free_count++;
    if (op) {
        op->posted_sends--;
        rma_try_complete(channel, op);
    }
}

void slot_complete(struct nic_queues *queues, const struct ibv_wc *wc)
{
    struct send_slot *slot = &queues->slots[(uint32_t)wc->wr_id];
    struct path_qp *qp = slot->qp;
    if (!qp || slot->uses != wc->wr_id >> 32)
        return;
    slot_release(queues, slot);
    if (wc->status == IBV_WC_REM_ACCESS_ERR && qp->channel->state == CHANNEL_OPEN)
        rma_fail_deregistered(qp->channel);
    else if (wc->status != IBV_WC_SUCCESS)
        qp_fail(qp);
}

static struct send_slot *take_slot(struct path_qp *qp)
{
    struct nic_queues *queues = qp->queues;
    if (qp->state != QP_CONNECTED || !queues->free_count)
        return NULL;
    /* The last one freed is the likeliest to be in the cache. */
    struct send_slot *slot = CONTAINER_OF(queues->free_slots.previous, struct send_slot, node);
    list_remove(&slot->node);
    queues->free_count--;
    slot->qp = qp;
    slot->posted_ns = kvf_port_now_ns(qp->channel->port->host);
    list_append(&qp->sends, &slot->node);
    verbs_of(qp->channel)->posted_sends++;
    return slot;
}

static void post(struct send_slot *slot, struct ibv_send_wr *wr, struct ibv_sge part)
{
    struct path_qp *qp = slot->qp;
    struct ibv_send_wr *bad_wr;
    wr->wr_id = (uint64_t)slot->uses << 32 | (uint64_t)(slot - qp->queues->slots);
    wr->sg_list = &part;
    wr->num_sge = 1;
    wr->send_flags = IBV_SEND_SIGNALED;
    int error = ibv_post_send(qp->handle, wr, &bad_wr);
    if (error)
        slot_release(qp->queues, slot);
    if (error && error != ENOMEM) /* a full queue only loses the packet */
        qp_fail(qp);
}

static void send_copy(struct path_qp *qp, const struct spray_packet *packet)
{
    struct send_slot *slot = take_slot(qp);
    if (!slot)
        return;
    struct nic_queues *queues = qp->queues;
    uint8_t *buffer = queues->buffers + (size_t)(slot - queues->slots) * VERBS_PACKET;
    memcpy(buffer, packet->header, packet->header_length);
    if (packet->length)
        memcpy(buffer + packet->header_length, packet->payload, packet->length);
    post(slot, &(struct ibv_send_wr){.opcode = IBV_WR_SEND},
         (struct ibv_sge){(uintptr_t)buffer, packet->header_length + packet->length,
                          queues->mr->lkey});
}

static void post_write(struct path_qp *qp, const struct spray_packet *packet)
{
    struct spray_channel *channel = qp->channel;
    struct rma_op *op = CONTAINER_OF(packet->write, struct rma_op, request);
    if (atomic_load(&op->local->revoked)) {
        rma_fail_deregistered(channel);
        return;
    }
    struct send_slot *slot = take_slot(qp);
    if (!slot)
        return;
    slot->op = op;
    op->posted_sends++;
    struct ibv_send_wr wr = {
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .imm_data = htonl((uint32_t)packet->number),
        .wr.rdma = {op->remote_addresses[packet->block] + packet->offset, op->rkeys[qp->peer_nic]}};
    post(slot, &wr,
         (struct ibv_sge){op->local_addresses[packet->block] + packet->offset, packet->length,
                          op->local->lkeys[verbs_of(channel)->ours.indices[qp->nic]]});
}

void send_burst(struct spray_channel *channel, const struct spray_burst *burst)
{
    struct path_qp *qp = &verbs_of(channel)->qps[burst->path];
    for (size_t i = 0; i < burst->count; i++)
        (burst->packets[i].write ? post_write : send_copy)(qp, &burst->packets[i]);
}
