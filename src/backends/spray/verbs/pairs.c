/* A channel's queue pairs. Path i joins card i of each side, modulo their counts.
 *
 * A description is u32 cards; for each 16 bytes GID and u32 LID and MTU; u32 pairs; u24 numbers. */
#include "backends/spray/verbs/hardware.h"

#include <stdlib.h>

/* On RC the card gives up after about half a second, and the pair is then replaced. */
#define ACK_TIMEOUT_67_MS 14
#define RETRIES 7
#define NOT_READY_RETRIES 6 /* 7 would mean for ever */
#define NOT_READY_PAUSE_10_MS 20
#define PAIR_DEPTH 128
#define HOP_LIMIT 64
/* The MTU is unused there, but zero is none of its values. */
#define IN_STATE(state) .qp_state = (state), .path_mtu = IBV_MTU_1024

static struct pair **bucket_of(struct card_queues *queues, uint32_t number)
{
    return &queues->pairs[number % PAIR_BUCKETS];
}

struct pair *pair_numbered(const struct card_queues *queues, uint32_t number)
{
    struct pair *pair = queues->pairs[number % PAIR_BUCKETS];
    while (pair && pair->qp->qp_num != number)
        pair = pair->next_in_bucket;
    return pair;
}

static kvf_status modify(struct pair *pair, struct ibv_qp_attr attributes, int mask)
{
    errno = ibv.modify_qp(pair->qp, &attributes, IBV_QP_STATE | mask);
    return errno ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot connect a queue pair on %s",
                              pair->queues->card->name)
                 : KVF_OK;
}

static kvf_status pair_create(struct pair *pair)
{
    struct card_queues *queues = pair->queues;
    struct ibv_qp_init_attr wanted = {.send_cq = queues->completions,
                                      .recv_cq = queues->completions,
                                      .srq = queues->receives,
                                      .cap = {.max_send_wr = PAIR_DEPTH, .max_send_sge = 1},
                                      .qp_type =
                                          pair->channel->wire == WIRE_UC ? IBV_QPT_UC : IBV_QPT_RC};
    pair->qp = ibv.create_qp(queues->card->domain, &wanted);
    if (!pair->qp)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a queue pair on %s", queues->card->name);
    pair->next_in_bucket = *bucket_of(queues, pair->qp->qp_num);
    *bucket_of(queues, pair->qp->qp_num) = pair;
    kvf_status status =
        modify(pair,
               (struct ibv_qp_attr){IN_STATE(IBV_QPS_INIT), .port_num = queues->card->port,
                                    .qp_access_flags = IBV_ACCESS_REMOTE_WRITE},
               IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (status)
        pair_destroy(pair);
    return status;
}

/* A card may give a new pair an old one's number. On RC this keeps that one's late packets out. */
static uint32_t first_sequence_number(const struct pair *pair, uint64_t sender_id)
{
    return pair->channel->peer_is_revised ? mix_u64(sender_id + pair->generation) & 0xFFFFFF : 0;
}

static bool needs_global_route(const struct card *card, const struct card_address *peer)
{
    return card->needs_global_route || !peer->lid ||
           peer->gid.global.subnet_prefix != card->address.gid.global.subnet_prefix;
}

kvf_status pair_connect(struct pair *pair, uint32_t peer_number)
{
    const struct spray_channel *channel = pair->channel;
    const struct spray_settings *settings = &channel->port->backend->settings;
    const struct card *card = pair->queues->card;
    const struct card_address *peer =
        &channel->verbs->peer_cards[pair->path % channel->verbs->peer_card_count];
    bool reliable = channel->wire == WIRE_RC;
    if (!pair->qp || !peer_number)
        return KVF_FAIL(KVF_ERR_BACKEND, "one side has no queue pair for %s", card->name);
    struct ibv_qp_attr receiving = {.qp_state = IBV_QPS_RTR,
                                    .path_mtu = (enum ibv_mtu)min_u64(card->address.mtu, peer->mtu),
                                    .dest_qp_num = peer_number,
                                    .rq_psn = first_sequence_number(pair, channel->peer_id),
                                    .min_rnr_timer = NOT_READY_PAUSE_10_MS,
                                    .ah_attr = {.grh = {.dgid = peer->gid,
                                                        .sgid_index = card->gid_index,
                                                        .hop_limit = HOP_LIMIT,
                                                        .traffic_class = settings->traffic_class},
                                                .dlid = peer->lid,
                                                .sl = settings->service_level,
                                                .is_global = needs_global_route(card, peer),
                                                .port_num = card->port}};
    struct ibv_qp_attr sending = {
        IN_STATE(IBV_QPS_RTS), .sq_psn = first_sequence_number(pair, channel->id),
        .timeout = ACK_TIMEOUT_67_MS, .retry_cnt = RETRIES, .rnr_retry = NOT_READY_RETRIES};
    kvf_status status =
        modify(pair, receiving,
               IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                   (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    if (status)
        return status;
    return modify(pair, sending,
                  IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                  IBV_QP_MAX_QP_RD_ATOMIC
                                            : 0));
}

static void stop(struct ibv_qp *qp)
{
    ibv.modify_qp(qp, &(struct ibv_qp_attr){IN_STATE(IBV_QPS_ERR)}, IBV_QP_STATE);
}

void verbs_halt(struct spray_channel *channel)
{
    struct verbs_channel *verbs = channel->verbs;
    if (!verbs || verbs->is_halted)
        return;
    verbs->is_halted = true;
    for (unsigned path = 0; path < verbs->pair_count; path++) {
        if (verbs->pairs[path].qp)
            stop(verbs->pairs[path].qp);
    }
}

static void retire(struct pair *pair, bool with_successor)
{
    struct card_queues *queues = pair->queues;
    struct ibv_qp *old = pair->qp;
    if (old) {
        /* Destroying discards its completions, and with them the shared buffers that they name. */
        stop(old);
        struct pair **link = bucket_of(queues, old->qp_num);
        while (*link != pair)
            link = &(*link)->next_in_bucket;
        *link = pair->next_in_bucket;
        pair->qp = NULL;
    }
    /* First, so that it cannot get the old number, to which late packets are addressed. */
    if (with_successor && pair_create(pair) != KVF_OK)
        kvf_log(KVF_LOG_DEBUG, "%s", kvf_last_error());
    if (!old)
        return;
    queues_disown(queues, old->qp_num);
    ibv.destroy_qp(old);
    while (!list_is_empty(&pair->sends))
        slot_release(queues, CONTAINER_OF(pair->sends.next, struct send_slot, node));
}

void pair_destroy(struct pair *pair)
{
    retire(pair, false);
}

void pair_replace(struct pair *pair)
{
    retire(pair, true);
}

/* One card that has failed leaves the others. */
kvf_status verbs_channel_open(struct spray_channel *channel)
{
    struct verbs_port *port = channel->port->verbs;
    struct verbs_channel *verbs =
        calloc(1, sizeof *verbs + channel->paths * sizeof verbs->pairs[0]);
    if (!verbs)
        return FAIL_NO_MEMORY("a connection");
    struct list *lists[] = {&verbs->writes,  &verbs->unasked, &verbs->reads,
                            &verbs->serving, &verbs->served,  &verbs->spare};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    channel->verbs = verbs;
    kvf_status status = KVF_ERR_BACKEND;
    for (unsigned path = 0; path < channel->paths; path++) {
        struct pair *pair = &verbs->pairs[verbs->pair_count++];
        *pair = (struct pair){
            .channel = channel, .queues = &port->queues[path % port->count], .path = path};
        list_init(&pair->sends);
        if (pair_create(pair) == KVF_OK) {
            pair->first_number = pair->qp->qp_num;
            status = KVF_OK;
        }
    }
    return status;
}

void verbs_describe(const struct spray_channel *channel, struct writer *writer)
{
    const struct cards *cards = channel->port->backend->cards;
    write_u32(writer, cards->count);
    for (const struct card *card = cards->entries; card < cards->entries + cards->count; card++) {
        write_raw(writer, &card->address.gid, sizeof card->address.gid);
        write_u32(writer, card->address.lid | (uint32_t)card->address.mtu << 16);
    }
    write_u32(writer, channel->paths);
    for (unsigned path = 0; path < channel->paths; path++) {
        uint8_t number[4];
        store_u32(number, channel->verbs->pairs[path].first_number);
        write_raw(writer, number, 3);
    }
}

static bool read_cards(struct verbs_channel *verbs, struct reader *description)
{
    uint32_t count = read_u32(description);
    for (; verbs->peer_card_count < min_u64(count, MOST_CARDS); verbs->peer_card_count++) {
        struct card_address *card = &verbs->peer_cards[verbs->peer_card_count];
        const uint8_t *gid = read_raw(description, sizeof card->gid);
        uint32_t rest = read_u32(description);
        if (description->failed)
            return false;
        memcpy(&card->gid, gid, sizeof card->gid);
        card->lid = (uint16_t)rest;
        card->mtu = (uint8_t)(rest >> 16);
    }
    return count && count <= MOST_CARDS;
}

kvf_status verbs_connect(struct spray_channel *channel, struct reader *description)
{
    struct verbs_channel *verbs = channel->verbs;
    bool sound = read_cards(verbs, description) && read_u32(description) >= channel->paths;
    const uint8_t *numbers = read_raw(description, 3 * (size_t)channel->paths);
    if (!sound || !numbers)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the description of the peer's queue pairs is malformed");
    uint64_t packet = cards_packet_bytes(channel->port->backend->cards);
    for (unsigned i = 0; i < verbs->peer_card_count; i++)
        packet = min_u64(packet, mtu_bytes(verbs->peer_cards[i].mtu));
    spray_set_largest_packet(channel->connection, (uint32_t)packet);
    while (verbs->pair_count > channel->paths)
        pair_destroy(&verbs->pairs[--verbs->pair_count]);

    kvf_status status = KVF_ERR_BACKEND;
    for (unsigned path = 0; path < channel->paths; path++, numbers += 3) {
        uint32_t number = numbers[0] | (uint32_t)numbers[1] << 8 | (uint32_t)numbers[2] << 16;
        if (pair_try_to_connect(&verbs->pairs[path], number))
            status = KVF_OK;
    }
    return status;
}

void verbs_channel_close(struct spray_channel *channel)
{
    struct verbs_channel *verbs = channel->verbs;
    if (!verbs)
        return;
    for (unsigned path = 0; path < verbs->pair_count; path++)
        pair_destroy(&verbs->pairs[path]);
    transfers_close(channel);
    free(verbs);
    channel->verbs = NULL;
}
