/* Posts packets on queue pairs, and takes their completions. */
#include "backends/spray/verbs/hardware.h"

#include <arpa/inet.h>

bool verbs_has_room(const struct spray_channel *channel)
{
    const struct verbs_port *port = channel->port->verbs;
    bool any_card_has_room = false;
    for (unsigned i = 0; i < port->count; i++)
        any_card_has_room |= port->queues[i].free_count >= SPRAY_BURST_PACKETS;
    return any_card_has_room &&
           channel->verbs->sends_out + SPRAY_BURST_PACKETS <= SENDS_PER_CHANNEL;
}

void slot_release(struct card_queues *queues, struct send_slot *slot)
{
    struct spray_channel *channel = slot->pair->channel;
    struct transfer *transfer = slot->transfer;
    channel->verbs->sends_out--;
    list_remove(&slot->node);
    *slot = (struct send_slot){.uses = slot->uses + 1};
    list_append(&queues->free_slots, &slot->node);
    queues->free_count++;
    if (transfer) {
        transfer->sends_out--;
        transfer_settle(channel, transfer);
    }
}

void slot_complete(struct card_queues *queues, const struct ibv_wc *completion)
{
    struct send_slot *slot = &queues->slots[(uint32_t)completion->wr_id];
    struct pair *pair = slot->pair;
    if (!pair || slot->uses != completion->wr_id >> 32)
        return;
    slot_release(queues, slot);
    if (completion->status == IBV_WC_REM_ACCESS_ERR && pair->channel->state == CHANNEL_OPEN)
        channel_end(pair->channel, KVF_ERR_DISCONNECTED, true,
                    "an RDMA write was refused: the memory has been deregistered");
    else if (completion->status != IBV_WC_SUCCESS)
        pair_doom(pair);
}

static struct send_slot *take_slot(struct pair *pair)
{
    struct card_queues *queues = pair->queues;
    if (pair->state != PAIR_CONNECTED || !queues->free_count)
        return NULL;
    /* The last one freed is the likeliest to be in the cache. */
    struct send_slot *slot = CONTAINER_OF(queues->free_slots.previous, struct send_slot, node);
    list_remove(&slot->node);
    queues->free_count--;
    slot->pair = pair;
    slot->posted_ns = pair->channel->port->host->relay->now_ns;
    list_append(&pair->sends, &slot->node);
    pair->channel->verbs->sends_out++;
    return slot;
}

static void post(struct send_slot *slot, struct ibv_send_wr *request, struct ibv_sge part)
{
    struct pair *pair = slot->pair;
    struct ibv_send_wr *refused;
    request->wr_id = (uint64_t)slot->uses << 32 | (uint64_t)(slot - pair->queues->slots);
    request->sg_list = &part;
    request->num_sge = 1;
    request->send_flags = IBV_SEND_SIGNALED;
    int error = ibv_post_send(pair->qp, request, &refused);
    if (error)
        slot_release(pair->queues, slot);
    if (error && error != ENOMEM) /* a full queue only loses the packet */
        pair_doom(pair);
}

static void send_copy(struct pair *pair, const struct spray_packet *packet)
{
    struct send_slot *slot = take_slot(pair);
    if (!slot)
        return;
    struct card_queues *queues = pair->queues;
    uint8_t *buffer = queues->buffers + (size_t)(slot - queues->slots) * VERBS_PACKET;
    memcpy(buffer, packet->header, packet->header_length);
    if (packet->length)
        memcpy(buffer + packet->header_length, packet->payload, packet->length);
    post(slot, &(struct ibv_send_wr){.opcode = IBV_WR_SEND},
         (struct ibv_sge){(uintptr_t)buffer, packet->header_length + packet->length,
                          queues->region->lkey});
}

static void place(struct pair *pair, const struct spray_packet *packet)
{
    struct spray_channel *channel = pair->channel;
    struct transfer *transfer = CONTAINER_OF(packet->placed, struct transfer, parcel);
    if (atomic_load(&transfer->local->revoked)) {
        end_for_deregistration(channel);
        return;
    }
    struct send_slot *slot = take_slot(pair);
    if (!slot)
        return;
    slot->transfer = transfer;
    transfer->sends_out++;
    struct ibv_send_wr request = {
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .imm_data = htonl((uint32_t)packet->number),
        .wr.rdma = {transfer->remote_addresses[packet->block] + packet->offset,
                    transfer->remote_keys[pair->path % channel->verbs->peer_card_count]}};
    post(slot, &request,
         (struct ibv_sge){transfer->local_addresses[packet->block] + packet->offset, packet->length,
                          transfer->local->local_keys[pair->path % channel->port->verbs->count]});
}

void verbs_send_burst(struct spray_channel *channel, const struct spray_burst *burst)
{
    struct pair *pair = &channel->verbs->pairs[burst->path];
    for (size_t i = 0; i < burst->count; i++)
        (burst->packets[i].placed ? place : send_copy)(pair, &burst->packets[i]);
}

void verbs_send_on(struct spray_channel *channel, unsigned path, uint8_t kind)
{
    uint8_t prefix[PREFIX_BYTES];
    prefix_store(prefix, (struct prefix){channel->peer_id, kind, 0, (uint8_t)path});
    send_copy(&channel->verbs->pairs[path],
              &(struct spray_packet){.header = prefix, .header_length = sizeof prefix});
}

void send_signal(struct spray_channel *channel, uint8_t kind, const void *body, size_t length)
{
    uint8_t prefix[PREFIX_BYTES];
    prefix_store(prefix, (struct prefix){.id = channel->peer_id, .kind = kind});
    unsigned start = (unsigned)(mix_u64(channel->turn) % channel->paths);
    for (unsigned i = 0; i < channel->paths; i++) {
        struct pair *pair = &channel->verbs->pairs[(start + i) % channel->paths];
        if (pair->state == PAIR_CONNECTED) {
            send_copy(pair, &(struct spray_packet){.header = prefix,
                                                   .header_length = sizeof prefix,
                                                   .payload = body,
                                                   .length = (uint32_t)length});
            break;
        }
    }
    channel_signal(channel, kind, body, length); /* by UDP too, since no pair may work */
}
