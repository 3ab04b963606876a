/* A worker's CQ and SRQ on each NIC. */
#include "backends/spray/wire/verbs/verbs.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#define HANDLED_PER_TURN 32

static int post_receive(struct nic_queues *queues, uint64_t buffer)
{
    struct ibv_sge part = {(uintptr_t)(queues->buffers + buffer * VERBS_PACKET), VERBS_PACKET,
                           queues->mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = buffer, .sg_list = &part, .num_sge = 1};
    struct ibv_recv_wr *bad_wr;
    return ibv_post_srq_recv(queues->srq, &wr, &bad_wr);
}

static void queues_collect(struct nic_queues *queues)
{
    const size_t size = COUNT_OF(queues->polled);
    for (;;) {
        size_t at = queues->polled_in % size;
        size_t room = min_u64(size - at, size - (queues->polled_in - queues->polled_out));
        int count = room ? ibv_poll_cq(queues->cq, (int)room, &queues->polled[at]) : 0;
        queues->polled_in += count > 0 ? (unsigned)count : 0;
        if (count <= 0 || (size_t)count < room)
            return;
    }
}

/* The completions stay in the ring, since they name buffers that must be posted again. */
void queues_disown(struct nic_queues *queues, uint32_t qpn)
{
    queues_collect(queues);
    for (uint64_t at = queues->polled_out; at < queues->polled_in; at++) {
        struct ibv_wc *wc = &queues->polled[at % COUNT_OF(queues->polled)];
        if (wc->qp_num == qpn)
            wc->qp_num = 0; /* no UC or RC QP has this number */
    }
}

static void on_receive(struct nic_queues *queues, const struct ibv_wc *wc, uint64_t now_ns)
{
    struct spray_port *port = queues->port;
    const struct path_qp *qp = qp_find(queues, wc->qp_num);
    if (wc->status != IBV_WC_SUCCESS) {
        port_count_drop(port, qp ? KVF_DROP_DAMAGED : KVF_DROP_STALE);
    } else if (wc->opcode == IBV_WC_RECV) {
        port->events->receive(
            port, &(struct arrival){.packet = queues->buffers + wc->wr_id * VERBS_PACKET,
                                    .length = wc->byte_len,
                                    .at_ns = now_ns,
                                    .now_ns = now_ns});
    } else if (qp && qp->channel->state == CHANNEL_OPEN) {
        spray_receive_write(qp->channel->engine, qp->path, ntohl(wc->imm_data), wc->byte_len,
                            now_ns);
        qp->channel->heard_ns = now_ns;
        channel_wake(qp->channel);
    } else {
        port_count_drop(port, KVF_DROP_STALE);
    }
    post_receive(queues, wc->wr_id);
}

static bool handle_completions(struct nic_queues *queues)
{
    if (!queues->is_ready)
        return false;
    queues_collect(queues);
    if (queues->polled_out == queues->polled_in)
        return false;
    uint64_t now_ns = clock_ns();
    for (int i = 0; i < HANDLED_PER_TURN && queues->polled_out < queues->polled_in; i++) {
        const struct ibv_wc wc = queues->polled[queues->polled_out++ % COUNT_OF(queues->polled)];
        /* A wr_id is a buffer's index. A send's has its slot's count of uses in the high half. */
        if ((uint32_t)wc.wr_id >= VERBS_SLOTS)
            on_receive(queues, &wc, now_ns);
        else
            slot_complete(queues, &wc);
    }
    return true;
}

bool queues_poll(struct spray_port *port, uint64_t now_ns)
{
    (void)now_ns;
    bool worked = false;
    for (unsigned i = 0; i < nics_of(port)->count; i++)
        worked |= handle_completions((struct nic_queues *)port->wire_state + i);
    if (worked)
        port->events->receive(port, NULL);
    return worked;
}

bool queues_arm(struct spray_port *port)
{
    bool idle = true;
    struct nic_queues *queues = port->wire_state;
    for (unsigned i = 0; i < nics_of(port)->count; i++, queues++) {
        if (!queues->is_ready)
            continue;
        ibv_req_notify_cq(queues->cq, 0);
        queues_collect(queues);
        idle = idle && queues->polled_out == queues->polled_in;
    }
    return idle;
}

static bool on_cq_event(struct kvf_watch *watch, uint32_t events)
{
    struct nic_queues *queues = CONTAINER_OF(watch, struct nic_queues, watch);
    struct ibv_cq *cq;
    void *context;
    if (ibv.get_cq_event(queues->comp_channel, &cq, &context) == 0)
        ibv.ack_cq_events(cq, 1);
    else if (errno != EAGAIN || (events & (EPOLLHUP | EPOLLERR))) /* the NIC has been removed */
        kvf_port_watch(queues->port->host, watch, 0);
    return queues_poll(queues->port, 0);
}

static bool create_queues(struct nic_queues *queues)
{
    const struct nic *nic = queues->nic;
    queues->comp_channel = ibv.create_comp_channel(nic->context);
    if (!queues->comp_channel || fcntl(queues->comp_channel->fd, F_SETFL, O_NONBLOCK))
        return false;
    queues->cq =
        ibv.create_cq(nic->context, (int)COUNT_OF(queues->polled), NULL, queues->comp_channel, 0);
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = VERBS_SLOTS, .max_sge = 1}};
    queues->srq = queues->cq ? ibv.create_srq(nic->pd, &wanted) : NULL;
    if (!queues->srq)
        return false;
    void *buffers =
        mmap(NULL, VERBS_BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return false;
    queues->buffers = buffers;
    madvise(buffers, VERBS_BUFFER_BYTES, MADV_DONTFORK);
    queues->mr = nic_register(nic, buffers, VERBS_BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE);
    for (uint64_t i = 0; queues->mr && i < VERBS_SLOTS; i++) {
        errno = post_receive(queues, VERBS_SLOTS + i);
        if (errno)
            return false;
    }
    return queues->mr != NULL;
}

static kvf_status open_queues(struct nic_queues *queues)
{
    if (!create_queues(queues))
        return FAIL_ERRNO(KVF_ERR_BACKEND,
                          "SPRAY cannot set up its queues on %s (they lock %zu MiB; raise `ulimit "
                          "-l`, or set wire=udp)",
                          queues->nic->name, VERBS_BUFFER_BYTES / MIB);
    list_init(&queues->free_slots);
    for (; queues->free_count < VERBS_SLOTS; queues->free_count++)
        list_append(&queues->free_slots, &queues->slots[queues->free_count].node);
    queues->watch = (struct kvf_watch){.handle = on_cq_event, .fd = queues->comp_channel->fd};
    return kvf_port_watch(queues->port->host, &queues->watch, EPOLLIN);
}

static void close_queues(struct nic_queues *queues)
{
    kvf_port_watch(queues->port->host, &queues->watch, 0);
    if (queues->srq)
        ibv.destroy_srq(queues->srq);
    if (queues->cq)
        ibv.destroy_cq(queues->cq);
    if (queues->comp_channel)
        ibv.destroy_comp_channel(queues->comp_channel);
    if (queues->mr)
        ibv.dereg_mr(queues->mr);
    if (queues->buffers)
        munmap(queues->buffers, VERBS_BUFFER_BYTES);
    queues->srq = NULL;
    queues->cq = NULL;
    queues->comp_channel = NULL;
    queues->mr = NULL;
    queues->buffers = NULL;
    queues->free_count = 0;
}

kvf_status queues_set_up(struct nic_queues *queues)
{
    kvf_status status = queues->is_ready ? KVF_OK : open_queues(queues);
    queues->is_ready = !status;
    if (!status)
        return KVF_OK;
    close_queues(queues);
    if (!queues->warned_of_failure)
        kvf_log(KVF_LOG_WARN, "%s", kvf_last_error());
    queues->warned_of_failure = true;
    return status;
}

kvf_status queues_open(struct spray_port *port)
{
    const struct nics *nics = nics_of(port);
    struct nic_queues *queues = port->wire_state = calloc(nics->count, sizeof *queues);
    if (!queues)
        return FAIL_NO_MEMORY("a port");
    for (unsigned i = 0; i < nics->count; i++) {
        queues[i].port = port;
        queues[i].nic = &nics->entries[i];
    }
    return KVF_OK;
}

void queues_close(struct spray_port *port)
{
    struct nic_queues *queues = port->wire_state;
    for (unsigned i = 0; i < nics_of(port)->count; i++)
        close_queues(&queues[i]);
    free(queues);
}
