/* A worker's completion queue and shared receive queue on each card. */
#include "backends/spray/verbs/hardware.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#define HANDLED_PER_TURN 32

/* A send's work id is its slot, with the slot's count of uses above it. A receive's follows those.
 */
static bool is_receive(const struct ibv_wc *completion)
{
    return (uint32_t)completion->wr_id >= VERBS_SLOTS;
}

static int post_receive(struct card_queues *queues, uint64_t buffer)
{
    struct ibv_sge part = {(uintptr_t)(queues->buffers + buffer * VERBS_PACKET), VERBS_PACKET,
                           queues->region->lkey};
    struct ibv_recv_wr request = {.wr_id = buffer, .sg_list = &part, .num_sge = 1};
    struct ibv_recv_wr *refused;
    return ibv_post_srq_recv(queues->receives, &request, &refused);
}

static void queues_collect(struct card_queues *queues)
{
    const size_t size = COUNT_OF(queues->polled);
    for (;;) {
        size_t at = queues->polled_in % size;
        size_t room = min_u64(size - at, size - (queues->polled_in - queues->polled_out));
        int count = room ? ibv_poll_cq(queues->completions, (int)room, &queues->polled[at]) : 0;
        queues->polled_in += count > 0 ? (unsigned)count : 0;
        if (count <= 0 || (size_t)count < room)
            return;
    }
}

/* They stay in the ring, since they name buffers that must be posted again. */
void queues_disown(struct card_queues *queues, uint32_t pair_number)
{
    queues_collect(queues);
    for (uint64_t at = queues->polled_out; at < queues->polled_in; at++) {
        struct ibv_wc *completion = &queues->polled[at % COUNT_OF(queues->polled)];
        if (completion->qp_num == pair_number)
            completion->qp_num = 0; /* no UC or RC pair has it */
    }
}

static void take_receive(struct card_queues *queues, const struct ibv_wc *completion,
                         uint64_t now_ns)
{
    struct spray_port *owner = queues->port->owner;
    const struct pair *pair = pair_numbered(queues, completion->qp_num);
    if (completion->status != IBV_WC_SUCCESS) {
        owner->drops[pair ? DROP_DAMAGED : DROP_STALE]++;
    } else if (completion->opcode == IBV_WC_RECV) {
        port_take_packet(
            owner, &(struct arrival){.packet = queues->buffers + completion->wr_id * VERBS_PACKET,
                                     .length = completion->byte_len,
                                     .at_ns = now_ns,
                                     .now_ns = now_ns});
    } else if (pair && pair->channel->state == CHANNEL_OPEN) {
        spray_receive_placed(pair->channel->connection, pair->path, ntohl(completion->imm_data),
                             completion->byte_len, now_ns);
        pair->channel->heard_ns = now_ns;
        channel_wake(pair->channel);
    } else {
        owner->drops[DROP_STALE]++;
    }
    post_receive(queues, completion->wr_id);
}

static bool handle_completions(struct card_queues *queues)
{
    queues_collect(queues);
    if (queues->polled_out == queues->polled_in)
        return false;
    uint64_t now_ns = clock_ns();
    for (int i = 0; i < HANDLED_PER_TURN && queues->polled_out < queues->polled_in; i++) {
        const struct ibv_wc completion =
            queues->polled[queues->polled_out++ % COUNT_OF(queues->polled)];
        if (is_receive(&completion))
            take_receive(queues, &completion, now_ns);
        else
            slot_complete(queues, &completion);
    }
    return true;
}

bool verbs_port_poll(struct verbs_port *port)
{
    bool worked = false;
    for (unsigned i = 0; i < port->count; i++)
        worked |= handle_completions(&port->queues[i]);
    if (worked)
        port_take_packet(port->owner, NULL);
    return worked;
}

bool verbs_port_arm(struct verbs_port *port)
{
    bool idle = true;
    for (struct card_queues *queues = port->queues; queues < port->queues + port->count; queues++) {
        ibv_req_notify_cq(queues->completions, 0);
        queues_collect(queues);
        idle = idle && queues->polled_out == queues->polled_in;
    }
    return idle;
}

static bool take_event(struct kvf_watch *watch, uint32_t events)
{
    struct card_queues *queues = CONTAINER_OF(watch, struct card_queues, watch);
    struct ibv_cq *completions;
    void *context;
    if (ibv.get_cq_event(queues->events, &completions, &context) == 0)
        ibv.ack_cq_events(completions, 1);
    else if (errno != EAGAIN || (events & (EPOLLHUP | EPOLLERR))) /* the card has been removed */
        kvf_port_watch(queues->port->owner->host, watch, 0);
    return verbs_port_poll(queues->port);
}

static bool create_queues(struct card_queues *queues)
{
    const struct card *card = queues->card;
    queues->events = ibv.create_comp_channel(card->context);
    if (!queues->events || fcntl(queues->events->fd, F_SETFL, O_NONBLOCK))
        return false;
    queues->completions =
        ibv.create_cq(card->context, (int)COUNT_OF(queues->polled), NULL, queues->events, 0);
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = VERBS_SLOTS, .max_sge = 1}};
    queues->receives = queues->completions ? ibv.create_srq(card->domain, &wanted) : NULL;
    if (!queues->receives)
        return false;
    void *buffers =
        mmap(NULL, VERBS_BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return false;
    queues->buffers = buffers;
    madvise(buffers, VERBS_BUFFER_BYTES, MADV_DONTFORK);
    queues->region = ibv.reg_mr(card->domain, buffers, VERBS_BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE);
    for (uint64_t i = 0; queues->region && i < VERBS_SLOTS; i++) {
        errno = post_receive(queues, VERBS_SLOTS + i);
        if (errno)
            return false;
    }
    return queues->region != NULL;
}

static kvf_status open_queues(struct card_queues *queues)
{
    if (!create_queues(queues))
        return FAIL_ERRNO(KVF_ERR_BACKEND,
                          "SPRAY cannot set up its queues on %s (they lock %zu MiB; raise `ulimit "
                          "-l`, or set wire=udp)",
                          queues->card->name, VERBS_BUFFER_BYTES / MIB);
    list_init(&queues->free_slots);
    for (; queues->free_count < VERBS_SLOTS; queues->free_count++)
        list_append(&queues->free_slots, &queues->slots[queues->free_count].node);
    queues->watch = (struct kvf_watch){.handle = take_event, .fd = queues->events->fd};
    return kvf_port_watch(queues->port->owner->host, &queues->watch, EPOLLIN);
}

kvf_status verbs_port_open(struct spray_port *owner, struct verbs_port **port_out)
{
    const struct cards *cards = owner->backend->cards;
    struct verbs_port *port = calloc(1, sizeof *port + cards->count * sizeof port->queues[0]);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->owner = owner;
    kvf_status status = KVF_OK;
    while (!status && port->count < cards->count) {
        struct card_queues *queues = &port->queues[port->count];
        queues->port = port;
        queues->card = &cards->entries[port->count++];
        status = open_queues(queues);
    }
    if (status)
        verbs_port_close(port);
    else
        *port_out = port;
    return status;
}

void verbs_port_close(struct verbs_port *port)
{
    for (unsigned i = 0; port && i < port->count; i++) {
        struct card_queues *queues = &port->queues[i];
        kvf_port_watch(port->owner->host, &queues->watch, 0);
        if (queues->receives)
            ibv.destroy_srq(queues->receives);
        if (queues->completions)
            ibv.destroy_cq(queues->completions);
        if (queues->events)
            ibv.destroy_comp_channel(queues->events);
        if (queues->region)
            ibv.dereg_mr(queues->region);
        if (queues->buffers)
            munmap(queues->buffers, VERBS_BUFFER_BYTES);
    }
    free(port);
}
