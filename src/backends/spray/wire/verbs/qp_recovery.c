/* Replaces a QP that has failed, or whose path must be fenced. Each side destroys its old QP before
 * it names the new one in REPLACE_QP, so that packet proves that nothing can land by the old. It is
 * repeated until it is answered. Two sides that begin at once pick the same generation. */
#include "backends/spray/wire/verbs/verbs.h"

#include "base/backoff.h"

#define FIRST_RETRY_NS (2 * SECOND)
#define MAX_RETRY_NS (64 * SECOND)
#define STUCK_NS (2 * SECOND)
#define REPLACEMENTS_PER_TICK 8

static struct nic_outage *outage_of(const struct path_qp *qp)
{
    return &verbs_of(qp->channel)->outages[qp->nic][qp->peer_nic];
}

/* Connecting to a neighbour that is gone can block for a second, so each pair of NICs backs off. */
bool qp_try_to_connect(struct path_qp *qp, uint32_t peer_qpn)
{
    struct nic_outage *outage = outage_of(qp);
    bool may_try = clock_ns() >= outage->retry_ns;
    if (may_try && qp_connect(qp, peer_qpn) == KVF_OK) {
        outage->failures = 0;
        qp_set_state(qp, QP_CONNECTED);
        return true;
    }
    if (may_try)
        outage->retry_ns =
            clock_ns() + backoff_ns(FIRST_RETRY_NS, MAX_RETRY_NS, outage->failures++);
    spray_path_set_open(qp->channel->engine, qp->path, false);
    qp_set_state(qp, QP_DOWN);
    return false;
}

static void send_replace(const struct path_qp *qp, bool is_answer)
{
    uint8_t body[16];
    store_u32(body, qp->path);
    store_u32(body + 4, qp->generation);
    store_u32(body + 8, qp_number(qp));
    store_u32(body + 12, is_answer);
    qp->channel->port->events->send_control(qp->channel, PACKET_REPLACE_QP,
                                            (struct kvf_bytes){body, sizeof body});
}

static void replace(struct path_qp *qp, uint32_t generation)
{
    spray_path_set_open(qp->channel->engine, qp->path, false);
    qp_destroy(qp, true);
    qp->generation = generation;
    qp_set_state(qp, QP_REPLACING);
}

static void begin_replacement(struct path_qp *qp)
{
    replace(qp, qp->generation + 1);
    send_replace(qp, false);
}

void qps_replace_failed(struct spray_channel *channel)
{
    struct verbs_channel *verbs = verbs_of(channel);
    while (verbs->has_failed_qps) {
        verbs->has_failed_qps = false;
        for (unsigned path = 0; path < channel->paths; path++) {
            if (verbs->qps[path].state == QP_FAILED)
                begin_replacement(&verbs->qps[path]);
        }
    }
}

enum kvf_drop_reason qps_on_replace(struct spray_channel *channel, struct reader *body)
{
    uint32_t path = read_u32(body);
    uint32_t generation = read_u32(body);
    uint32_t qpn = read_u32(body);
    bool is_answer = read_u32(body);
    if (body->failed || path >= channel->paths)
        return KVF_DROP_DAMAGED;
    struct path_qp *qp = &verbs_of(channel)->qps[path];
    if (generation < qp->generation)
        return KVF_DROP_STALE;
    if (generation > qp->generation)
        replace(qp, generation);
    if (qp->state == QP_REPLACING) {
        spray_path_fenced(channel->engine, path);
        if (qp_try_to_connect(qp, qpn))
            spray_path_set_open(channel->engine, path, true);
    }
    if (!is_answer)
        send_replace(qp, true);
    return KVF_DROP_NONE;
}

/* A NIC that has lost its link may never complete a send, and a request may wait for that. */
static bool is_stuck(const struct path_qp *qp, uint64_t now_ns)
{
    return !list_is_empty(&qp->sends) &&
           now_ns > CONTAINER_OF(qp->sends.next, struct send_slot, node)->posted_ns + STUCK_NS;
}

void qps_tick(struct spray_channel *channel, uint64_t now_ns)
{
    struct verbs_channel *verbs = verbs_of(channel);
    unsigned repeated = 0;
    for (unsigned i = 0; (verbs->unconnected_qps || verbs->posted_sends) && i < channel->paths;
         i++) {
        struct path_qp *qp = &verbs->qps[i];
        if (is_stuck(qp, now_ns)) {
            qp_fail(qp);
        } else if (qp->state == QP_REPLACING && repeated++ < REPLACEMENTS_PER_TICK) {
            send_replace(qp, false);
        } else if (qp->state == QP_DOWN && now_ns >= outage_of(qp)->retry_ns &&
                   repeated++ < REPLACEMENTS_PER_TICK) {
            begin_replacement(qp);
        }
    }
}
