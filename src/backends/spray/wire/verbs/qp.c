/* Creates, connects and destroys QPs. */
#include "backends/spray/wire/verbs/verbs.h"

/* On RC the NIC stops retransmitting after about half a second, and the QP is then replaced. */
#define ACK_TIMEOUT_67_MS 14
#define RETRIES 7
#define RNR_RETRIES 6 /* 7 would mean for ever */
#define RNR_TIMER_10_MS 20
#define SEND_QUEUE_DEPTH 128
#define HOP_LIMIT 64
/* The MTU is unused in these transitions, but zero is no valid enum ibv_mtu. */
#define IN_STATE(state) .qp_state = (state), .path_mtu = IBV_MTU_1024

static struct path_qp **bucket_of(struct nic_queues *queues, uint32_t qpn)
{
    return &queues->qps[qpn % QP_BUCKETS];
}

struct path_qp *qp_find(const struct nic_queues *queues, uint32_t qpn)
{
    struct path_qp *qp = queues->qps[qpn % QP_BUCKETS];
    while (qp && qp->handle->qp_num != qpn)
        qp = qp->next_in_bucket;
    return qp;
}

static kvf_status modify(struct path_qp *qp, struct ibv_qp_attr attributes, int mask)
{
    errno = ibv.modify_qp(qp->handle, &attributes, IBV_QP_STATE | mask);
    return errno ? FAIL_ERRNO(KVF_ERR_BACKEND, "cannot connect a queue pair on %s",
                              qp->queues->nic->name)
                 : KVF_OK;
}

kvf_status qp_create(struct path_qp *qp)
{
    struct nic_queues *queues = qp->queues;
    kvf_status status = queues_set_up(queues);
    if (status)
        return status;
    struct ibv_qp_init_attr wanted = {.send_cq = queues->cq,
                                      .recv_cq = queues->cq,
                                      .srq = queues->srq,
                                      .cap = {.max_send_wr = SEND_QUEUE_DEPTH, .max_send_sge = 1},
                                      .qp_type = verbs_of(qp->channel)->qp_type};
    qp->handle = ibv.create_qp(queues->nic->pd, &wanted);
    if (!qp->handle)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a queue pair on %s", queues->nic->name);
    qp->next_in_bucket = *bucket_of(queues, qp->handle->qp_num);
    *bucket_of(queues, qp->handle->qp_num) = qp;
    status = modify(qp,
                    (struct ibv_qp_attr){IN_STATE(IBV_QPS_INIT), .port_num = queues->nic->port,
                                         .qp_access_flags = IBV_ACCESS_REMOTE_WRITE},
                    IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (status)
        qp_destroy(qp, false);
    return status;
}

/* A NIC may give a new QP an old one's number. On RC, a fresh PSN keeps the old one's packets
 * out. */
static uint32_t first_psn(const struct path_qp *qp, uint64_t sender_id)
{
    return mix_u64(sender_id + qp->generation) & 0xFFFFFF;
}

static bool needs_grh(const struct nic *nic, const struct nic_address *peer)
{
    return nic->needs_grh || !peer->lid ||
           peer->gid.global.subnet_prefix != nic->address.gid.global.subnet_prefix;
}

static uint8_t path_bits(const struct path_qp *qp, const struct nic_address *port)
{
    return qp->path_bits & ((1U << port->lmc) - 1);
}

kvf_status qp_connect(struct path_qp *qp, uint32_t peer_qpn)
{
    const struct spray_channel *channel = qp->channel;
    const struct spray_settings *settings = &channel->port->backend->settings;
    const struct nic *nic = qp->queues->nic;
    const struct nic_address *peer = &verbs_of(channel)->theirs.addresses[qp->peer_nic];
    const struct qos qos = nic->is_roce ? settings->roce : settings->infiniband;
    bool reliable = verbs_of(channel)->qp_type == IBV_QPT_RC;
    if (!qp->handle || !peer_qpn)
        return KVF_FAIL(KVF_ERR_BACKEND, "one side has no queue pair for %s", nic->name);
    struct ibv_qp_attr receiving = {.qp_state = IBV_QPS_RTR,
                                    .path_mtu = (enum ibv_mtu)min_u64(nic->address.mtu, peer->mtu),
                                    .dest_qp_num = peer_qpn,
                                    .rq_psn = first_psn(qp, channel->peer_id),
                                    .min_rnr_timer = RNR_TIMER_10_MS,
                                    .ah_attr = {.grh = {.dgid = peer->gid,
                                                        .sgid_index = nic->gid_index,
                                                        .hop_limit = HOP_LIMIT,
                                                        .traffic_class = qos.traffic_class},
                                                .dlid = peer->lid + path_bits(qp, peer),
                                                .src_path_bits = path_bits(qp, &nic->address),
                                                .sl = qos.service_level,
                                                .is_global = needs_grh(nic, peer),
                                                .port_num = nic->port}};
    struct ibv_qp_attr sending = {IN_STATE(IBV_QPS_RTS), .sq_psn = first_psn(qp, channel->id),
                                  .timeout = ACK_TIMEOUT_67_MS, .retry_cnt = RETRIES,
                                  .rnr_retry = RNR_RETRIES};
    kvf_status status =
        modify(qp, receiving,
               IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                   (reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    if (status)
        return status;
    return modify(qp, sending,
                  IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                  IBV_QP_MAX_QP_RD_ATOMIC
                                            : 0));
}

void qp_stop(const struct path_qp *qp)
{
    if (qp->handle)
        ibv.modify_qp(qp->handle, &(struct ibv_qp_attr){IN_STATE(IBV_QPS_ERR)}, IBV_QP_STATE);
}

void qp_destroy(struct path_qp *qp, bool create_new)
{
    struct nic_queues *queues = qp->queues;
    struct ibv_qp *old = qp->handle;
    if (old) {
        /* Flush first: destroying a QP discards its completions, and the SRQ buffers that they
         * name. */
        qp_stop(qp);
        struct path_qp **at = bucket_of(queues, old->qp_num);
        while (*at != qp)
            at = &(*at)->next_in_bucket;
        *at = qp->next_in_bucket;
        qp->handle = NULL;
    }
    /* The new QP is created first, so that it cannot get the number that late packets go to. */
    if (create_new && qp_create(qp) != KVF_OK)
        kvf_log(KVF_LOG_DEBUG, "%s", kvf_last_error());
    if (!old)
        return;
    queues_disown(queues, old->qp_num);
    ibv.destroy_qp(old);
    while (!list_is_empty(&qp->sends))
        slot_release(queues, CONTAINER_OF(qp->sends.next, struct send_slot, node));
}
