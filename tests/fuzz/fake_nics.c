#include "fake_nics.h"

#include "backends/spray/wire/verbs/verbs.h"
#include "fuzz.h"

#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define DEPTH (4 * VERBS_SLOTS)
#define LIDS_APART 4

struct completions {
    struct ibv_cq public;
    size_t in, out;
    struct ibv_wc ring[DEPTH];
};

struct receives {
    struct ibv_srq public;
    size_t count;
    struct {
        uint64_t id;
        struct ibv_sge room;
    } posted[VERBS_SLOTS];
};

struct queue_pair {
    struct ibv_qp public;
    struct list node;
    uint16_t lid, peer_lid;
    uint32_t peer;
};

struct memory_region {
    struct ibv_mr public;
    struct list node;
};

static struct list pairs, regions;
static uint32_t serial;
static struct fake_nic_plan plan;
static struct ibv_device devices[MAX_FAKE_NICS];
static size_t writes, failed_connections;
static uint32_t refusing;
struct fake_nic_use fake_nic_use;

static unsigned nic_of(const struct ibv_context *context)
{
    return (unsigned)(context->device - devices);
}

static uint16_t first_lid(const struct ibv_context *context)
{
    return (uint16_t)((nic_of(context) + 1) * LIDS_APART);
}

static unsigned nic_at(uint16_t lid)
{
    return lid / LIDS_APART - 1U;
}

static bool are_joined(const struct ibv_context *context, uint16_t lid)
{
    return nic_at(lid) < plan.count && lid % LIDS_APART < 1 << plan.lmc &&
           !(plan.unreachable & (1U << nic_at(lid) | 1U << nic_of(context)));
}

static struct ibv_qp *find_pair(unsigned nic, uint32_t number)
{
    LIST_FOR_EACH (node, &pairs) {
        struct ibv_qp *pair = &CONTAINER_OF(node, struct queue_pair, node)->public;
        if (nic_of(pair->context) == nic && pair->qp_num == number)
            return pair;
    }
    return NULL;
}

static void *make(size_t bytes)
{
    void *made = calloc(1, bytes);
    require(made);
    return made;
}

static void complete(struct ibv_cq *queue, struct ibv_wc completion)
{
    struct completions *completions = CONTAINER_OF(queue, struct completions, public);
    require(completions->in - completions->out < DEPTH);
    completions->ring[completions->in++ % DEPTH] = completion;
}

static int poll_completions(struct ibv_cq *queue, int most, struct ibv_wc *out)
{
    struct completions *completions = CONTAINER_OF(queue, struct completions, public);
    int count = 0;
    while (count < most && completions->out < completions->in)
        out[count++] = completions->ring[completions->out++ % DEPTH];
    return count;
}

static int ask_for_event(struct ibv_cq *queue, int solicited)
{
    (void)queue, (void)solicited;
    return 0;
}

static int post_receive(struct ibv_srq *queue, struct ibv_recv_wr *request,
                        struct ibv_recv_wr **bad)
{
    (void)bad;
    struct receives *receives = CONTAINER_OF(queue, struct receives, public);
    require(receives->count < VERBS_SLOTS);
    receives->posted[receives->count].id = request->wr_id;
    receives->posted[receives->count++].room = *request->sg_list;
    return 0;
}

/* NULL unless the key covers that range. */
static const struct ibv_mr *region_of(const struct ibv_qp *pair, uint32_t key, uint64_t address,
                                      uint32_t length)
{
    LIST_FOR_EACH (node, &regions) {
        const struct ibv_mr *region = &CONTAINER_OF(node, struct memory_region, node)->public;
        uint64_t offset = address - (uintptr_t)region->addr;
        if (region->context == pair->context && region->lkey == key && offset <= region->length &&
            length <= region->length - offset)
            return region;
    }
    return NULL;
}

static enum ibv_wc_status deliver(const struct ibv_send_wr *request, struct ibv_qp *to)
{
    struct receives *receives = CONTAINER_OF(to->srq, struct receives, public);
    struct kvf_bytes data = {(void *)request->sg_list->addr, request->sg_list->length};
    if (!receives->count)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    struct ibv_sge room = receives->posted[receives->count - 1].room;
    struct ibv_wc completion = {.wr_id = receives->posted[receives->count - 1].id,
                                .qp_num = to->qp_num};
    if (request->opcode == IBV_WR_SEND) {
        struct tamperer no_edits = tamperer_from((struct kvf_bytes){"", 0});
        struct writer heard = tamper(plan.sends ? plan.sends : &no_edits, data);
        completion.opcode = IBV_WC_RECV;
        completion.byte_len = (uint32_t)min_u64(heard.length, room.length);
        keep_bytes(&(char *){(char *)room.addr},
                   (struct kvf_bytes){heard.data, completion.byte_len});
        free(heard.data);
    } else {
        uint64_t address = request->wr.rdma.remote_addr;
        const struct ibv_mr *region = region_of(to, request->wr.rdma.rkey, address, data.length);
        /* A key's holder may write anywhere in its region, but the conversation guards byte 0. */
        if (!region || address == (uintptr_t)region->addr)
            return IBV_WC_REM_ACCESS_ERR;
        memmove((void *)address, data.data, data.length);
        const struct queue_pair *receiver = CONTAINER_OF(to, struct queue_pair, public);
        fake_nic_use.senders |= 1U << nic_at(receiver->peer_lid);
        fake_nic_use.receivers |= 1U << nic_of(to->context);
        fake_nic_use.lids[nic_of(to->context)] |= 1U << receiver->lid % LIDS_APART;
        writes++;
        completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
        completion.byte_len = (uint32_t)data.length;
        completion.imm_data = request->imm_data;
    }
    receives->count--;
    complete(to->recv_cq, completion);
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *from, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    (void)bad;
    const struct ibv_sge *part = request->sg_list;
    require(region_of(from, part->lkey, part->addr, part->length));
    bool is_lost = request->opcode != IBV_WR_SEND && plan.writes_to_lose;
    plan.writes_to_lose -= is_lost;
    const struct queue_pair *sender = CONTAINER_OF(from, struct queue_pair, public);
    struct ibv_qp *to = find_pair(nic_at(sender->peer_lid), sender->peer);
    /* A connected QP takes packets only from the LID that it was given. */
    is_lost |= !are_joined(from->context, sender->peer_lid) ||
               (to && CONTAINER_OF(to, struct queue_pair, public)->peer_lid != sender->lid);
    enum ibv_wc_status status = IBV_WC_RETRY_EXC_ERR;
    if (!is_lost && to && to->state == IBV_QPS_RTS && from->state == IBV_QPS_RTS)
        status = deliver(request, to);
    complete(from->send_cq,
             (struct ibv_wc){.wr_id = request->wr_id,
                             .status = from->qp_type == IBV_QPT_UC ? IBV_WC_SUCCESS : status});
    return 0;
}

static struct ibv_device **list_devices(int *count_out)
{
    static struct ibv_device *list[MAX_FAKE_NICS + 1];
    for (unsigned i = 0; i < plan.count; i++) {
        devices[i] =
            (struct ibv_device){.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
        snprintf(devices[i].name, sizeof devices[i].name, "memory%u", i);
        if (plan.names)
            snprintf(devices[i].name, sizeof devices[i].name, "%s", plan.names[i]);
        list[i] = &devices[i];
    }
    list[plan.count] = NULL;
    *count_out = (int)plan.count;
    return list;
}

static void free_devices(struct ibv_device **list)
{
    (void)list;
}

static struct ibv_context *open_device(struct ibv_device *device)
{
    struct ibv_context *context = make(sizeof *context);
    *context = (struct ibv_context){.device = device,
                                    .async_fd = eventfd(0, EFD_CLOEXEC),
                                    .ops = {.poll_cq = poll_completions,
                                            .req_notify_cq = ask_for_event,
                                            .post_srq_recv = post_receive,
                                            .post_send = post_send}};
    return context;
}

static int close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *about)
{
    (void)context;
    about->phys_port_cnt = 1;
    return 0;
}

static int query_nic_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *about)
{
    (void)port;
    *about = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE,
                                    .max_mtu = IBV_MTU_2048,
                                    .active_mtu = IBV_MTU_2048,
                                    .gid_tbl_len = 1,
                                    .lid = first_lid(context),
                                    .lmc = plan.lmc,
                                    .link_layer = plan.is_roce ? IBV_LINK_LAYER_ETHERNET
                                                               : IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

static int query_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    (void)context, (void)port, (void)index, (void)flags;
    memset(entry, 0, size);
    return 0;
}

static int take_no_event(struct ibv_context *context, struct ibv_async_event *event)
{
    (void)context, (void)event;
    return -1;
}

static struct ibv_pd *make_domain(struct ibv_context *context)
{
    struct ibv_pd *domain = make(sizeof *domain);
    domain->context = context;
    return domain;
}

static struct ibv_mr *make_region(struct ibv_pd *domain, void *address, size_t length,
                                  uint64_t iova, unsigned access)
{
    if (refusing >> nic_of(domain->context) & 1) {
        errno = ENOMEM;
        return NULL;
    }
    ++*(access & IBV_ACCESS_RELAXED_ORDERING ? &fake_nic_use.relaxed_regions
                                             : &fake_nic_use.strict_regions);
    require(iova == (uintptr_t)address);
    struct memory_region *region = make(sizeof *region);
    uint32_t key = (uint32_t)mix_u64(++serial);
    region->public = (struct ibv_mr){
        .context = domain->context, .addr = address, .length = length, .lkey = key, .rkey = key};
    list_append(&regions, &region->node);
    return &region->public;
}

static struct ibv_comp_channel *make_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = make(sizeof *channel);
    *channel = (struct ibv_comp_channel){.context = context, .fd = eventfd(0, EFD_CLOEXEC)};
    fake_nic_use.with_queues |= 1U << nic_of(context);
    return channel;
}

static struct ibv_cq *make_completions(struct ibv_context *context, int depth, void *owner,
                                       struct ibv_comp_channel *channel, int vector)
{
    (void)depth, (void)owner, (void)channel, (void)vector;
    struct completions *completions = make(sizeof *completions);
    completions->public.context = context;
    return &completions->public;
}

static struct ibv_srq *make_receives(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted)
{
    (void)wanted;
    struct receives *receives = make(sizeof *receives);
    receives->public.context = domain->context;
    return &receives->public;
}

static struct ibv_qp *make_pair(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted)
{
    uint32_t number = 1;
    while (find_pair(nic_of(domain->context), number))
        number++;
    struct queue_pair *pair = make(sizeof *pair);
    pair->public = (struct ibv_qp){.context = domain->context,
                                   .send_cq = wanted->send_cq,
                                   .recv_cq = wanted->recv_cq,
                                   .srq = wanted->srq,
                                   .qp_num = number,
                                   .qp_type = wanted->qp_type};
    list_append(&pairs, &pair->node);
    return &pair->public;
}

static int modify_pair(struct ibv_qp *pair, struct ibv_qp_attr *wanted, int mask)
{
    if (wanted->path_mtu < IBV_MTU_256 || wanted->path_mtu > IBV_MTU_4096)
        return EINVAL;
    if (mask & IBV_QP_DEST_QPN) {
        if (!are_joined(pair->context, wanted->ah_attr.dlid)) {
            failed_connections++;
            return ETIMEDOUT;
        }
        struct queue_pair *own = CONTAINER_OF(pair, struct queue_pair, public);
        own->lid = first_lid(pair->context) + wanted->ah_attr.src_path_bits;
        own->peer_lid = wanted->ah_attr.dlid;
        own->peer = wanted->dest_qp_num;
        fake_nic_use.last_route = wanted->ah_attr;
    }
    pair->state = wanted->qp_state;
    return 0;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these are types. */
#define DESTROYER(name, type, first)                                                               \
    static int name(struct type *made)                                                             \
    {                                                                                              \
        first;                                                                                     \
        free(made);                                                                                \
        return 0;                                                                                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
DESTROYER(free_domain, ibv_pd, (void)0)
DESTROYER(free_completions, ibv_cq, (void)0)
DESTROYER(free_receives, ibv_srq, (void)0)
DESTROYER(free_channel, ibv_comp_channel, close(made->fd))
DESTROYER(free_region, ibv_mr, list_remove(&CONTAINER_OF(made, struct memory_region, public)->node))
DESTROYER(free_pair, ibv_qp, list_remove(&CONTAINER_OF(made, struct queue_pair, public)->node))

__typeof__(verbs_load) __wrap_verbs_load;
__typeof__(verbs_may_lock) __wrap_verbs_may_lock;

kvf_status __wrap_verbs_load(void)
{
    ibv = (struct verbs_library){.get_device_list = list_devices,
                                 .free_device_list = free_devices,
                                 .open_device = open_device,
                                 .close_device = close_device,
                                 .query_device = query_device,
                                 .query_port = query_nic_port,
                                 .query_gid = query_gid,
                                 .get_async_event = take_no_event,
                                 .alloc_pd = make_domain,
                                 .dealloc_pd = free_domain,
                                 .reg_mr_iova2 = make_region,
                                 .dereg_mr = free_region,
                                 .create_comp_channel = make_channel,
                                 .destroy_comp_channel = free_channel,
                                 .create_cq = make_completions,
                                 .destroy_cq = free_completions,
                                 .create_srq = make_receives,
                                 .destroy_srq = free_receives,
                                 .create_qp = make_pair,
                                 .modify_qp = modify_pair,
                                 .destroy_qp = free_pair};
    return KVF_OK;
}

bool __wrap_verbs_may_lock(size_t bytes)
{
    (void)bytes;
    return true;
}

void fake_nics_reset(struct fake_nic_plan wanted)
{
    list_init(&pairs);
    list_init(&regions);
    serial = 0;
    writes = failed_connections = 0;
    refusing = 0;
    fake_nic_use = (struct fake_nic_use){0};
    plan = wanted;
}

void fake_nics_cut(uint32_t nics)
{
    plan.unreachable |= nics;
}

void fake_nics_refuse_memory(uint32_t nics)
{
    refusing = nics;
}

size_t fake_nics_count_writes(void)
{
    return writes;
}

size_t fake_nics_count_failed_connections(void)
{
    return failed_connections;
}

size_t fake_nics_count_connected_pairs(unsigned nic)
{
    size_t count = 0;
    LIST_FOR_EACH (node, &pairs) {
        const struct ibv_qp *pair = &CONTAINER_OF(node, struct queue_pair, node)->public;
        count += nic_of(pair->context) == nic && pair->state == IBV_QPS_RTS;
    }
    return count;
}
