#include "fake_efa.h"

#include "backends/common/libfabric.h"
#include "base/util.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX 40
#define MAX_QUEUE 512
#define MAX_ADDRESSES 64
#define RULE(condition)                                                                            \
    ((condition) ? (void)0 : (fprintf(stderr, "EFA needs %s\n", #condition), abort()))

struct address {
    uint8_t gid[16]; /* the NIC's number and 1, then zeros */
    uint16_t qpn;
    uint8_t ignored[14];
};

struct work {
    void *context;
    uint8_t *buffer;
    size_t length;
    fi_addr_t to;
    bool is_send, has_failed;
};

struct queue {
    unsigned in, out;
    struct work entries[MAX_QUEUE];
};

/* Any of libfabric's objects. */
struct object {
    union {
        struct fid fid;
        struct fid_fabric fabric;
        struct fid_domain domain;
        struct fid_mr mr;
        struct fid_av av;
        struct fid_cq cq;
        struct fid_ep ep;
    };
    struct object *parent;
    unsigned users, nic;
    const uint8_t *start, *end;              /* of a region */
    struct address addresses[MAX_ADDRESSES]; /* of an address vector */
    struct object *endpoint;                 /* of an address vector or a CQ */
    struct object *bound_av, *bound_cq;      /* the rest are an endpoint's */
    struct address address;
    size_t max_sends, max_receives;
    struct queue sends, receives, completions;
};

struct fake_efa fake_efa;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct object *endpoints[FAKE_EFA_MAX_ENDPOINTS]; /* by QP number */
static bool has_carried[FAKE_EFA_MAX_ENDPOINTS][FAKE_EFA_MAX_ENDPOINTS];

static size_t depth(const struct queue *queue)
{
    return queue->in - queue->out;
}

static struct work *work_at(struct queue *queue, size_t index)
{
    return &queue->entries[(queue->out + index) % MAX_QUEUE];
}

static void push(struct queue *queue, struct work work)
{
    RULE(depth(queue) < MAX_QUEUE);
    queue->entries[queue->in++ % MAX_QUEUE] = work;
}

static struct work pop(struct queue *queue)
{
    return queue->entries[queue->out++ % MAX_QUEUE];
}

static bool must_fail(void)
{
    if (!fake_efa.calls_until_failure)
        return false;
    return --fake_efa.calls_until_failure == 0;
}

static enum fake_nic_fault fault_of(unsigned nic)
{
    return nic ? FAKE_NIC_WORKS : fake_efa.first_nics_fault;
}

/* ---- Packets ---- */

static void deliver(struct object *to, const void *packet, size_t length)
{
    if (!depth(&to->receives))
        return;
    struct work work = pop(&to->receives);
    work.has_failed = PREFIX + length > work.length;
    work.length = PREFIX + length;
    memset(work.buffer, 0xEE, PREFIX);
    if (!work.has_failed)
        memcpy(work.buffer + PREFIX, packet, length);
    push(&to->completions, work);
}

/* The NIC reads a buffer only now, well after it was posted. */
static void transmit(struct object *from)
{
    enum fake_nic_fault fault = fault_of(from->nic);
    while (fault != FAKE_NIC_HANGS && depth(&from->sends)) {
        struct work work = pop(&from->sends);
        const struct address *address = &from->bound_av->addresses[work.to];
        struct object *to = address->qpn < FAKE_EFA_MAX_ENDPOINTS ? endpoints[address->qpn] : NULL;
        work.has_failed = fault == FAKE_NIC_FAILS_SENDS;
        push(&from->completions, work);
        if (!to || work.has_failed || fault == FAKE_NIC_DROPS)
            continue;
        deliver(to, work.buffer + PREFIX, work.length - PREFIX);
        fake_efa.longest_packet = max_u64(fake_efa.longest_packet, work.length - PREFIX);
        bool *pair = &has_carried[min_u64(from->address.qpn, address->qpn)]
                                 [max_u64(from->address.qpn, address->qpn)];
        fake_efa.endpoint_pairs += !*pair;
        *pair = true;
    }
}

void fake_efa_broadcast(const void *packet, size_t length)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < FAKE_EFA_MAX_ENDPOINTS; i++) {
        if (endpoints[i])
            deliver(endpoints[i], packet, length);
    }
    pthread_mutex_unlock(&lock);
}

static ssize_t post(struct object *endpoint, struct work work, const struct object *region)
{
    RULE(region && region->parent == endpoint->parent);
    RULE(work.buffer >= region->start && work.buffer + work.length <= region->end);
    RULE(work.length >= PREFIX && work.context);
    memset(work.context, 0xEE, sizeof(struct fi_context2));
    struct queue *queue = work.is_send ? &endpoint->sends : &endpoint->receives;
    pthread_mutex_lock(&lock);
    RULE(depth(queue) < (work.is_send ? endpoint->max_sends : endpoint->max_receives));
    push(queue, work);
    pthread_mutex_unlock(&lock);
    return 0;
}

static ssize_t post_send(struct fid_ep *ep, const void *buffer, size_t length, void *region,
                         fi_addr_t to, void *context)
{
    struct object *endpoint = (struct object *)ep;
    RULE(length <= PREFIX + FAKE_EFA_MTU);
    RULE(to < MAX_ADDRESSES && endpoint->bound_av->addresses[to].gid[0]);
    return post(endpoint, (struct work){context, (uint8_t *)buffer, length, to, true, false},
                region);
}

static ssize_t post_receive(struct fid_ep *ep, void *buffer, size_t length, void *region,
                            fi_addr_t from, void *context)
{
    return post((struct object *)ep, (struct work){context, buffer, length, from, false, false},
                region);
}

static ssize_t read_cq(struct fid_cq *cq, void *entries, size_t capacity)
{
    struct queue *queue = &((struct object *)cq)->endpoint->completions;
    size_t count = 0;
    fake_efa.polls++;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < FAKE_EFA_MAX_ENDPOINTS; i++) {
        if (endpoints[i])
            transmit(endpoints[i]);
    }
    while (count < capacity && depth(queue) && !work_at(queue, 0)->has_failed) {
        struct work work = pop(queue);
        ((struct fi_cq_msg_entry *)entries)[count++] =
            (struct fi_cq_msg_entry){work.context, work.is_send ? FI_SEND : FI_RECV, work.length};
    }
    ssize_t otherwise = depth(queue) ? -FI_EAVAIL : -FI_EAGAIN;
    pthread_mutex_unlock(&lock);
    return count ? (ssize_t)count : otherwise;
}

static ssize_t read_cq_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
    (void)flags;
    pthread_mutex_lock(&lock);
    struct work work = pop(&((struct object *)cq)->endpoint->completions);
    pthread_mutex_unlock(&lock);
    RULE(work.has_failed);
    *entry = (struct fi_cq_err_entry){
        .op_context = work.context, .flags = work.is_send ? FI_SEND : FI_RECV, .err = FI_EIO};
    return 1;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libfabric's signature */
static const char *cq_error_text(struct fid_cq *cq, int error, const void *data, char *text,
                                 size_t size)
{
    (void)cq, (void)error, (void)data, (void)text, (void)size;
    return "the NIC says no";
}

/* ---- Address vectors, which count no references ---- */

static int insert_address(struct fid_av *av, const void *bytes, size_t count, fi_addr_t *index_out,
                          uint64_t flags, void *context)
{
    (void)context;
    struct address *addresses = ((struct object *)av)->addresses;
    const struct address *address = bytes;
    RULE(count == 1 && !flags);
    if (!address->gid[0] || fault_of(address->gid[0] - 1U) == FAKE_NIC_HAS_NO_ADDRESS)
        return 0;
    *index_out = FI_ADDR_NOTAVAIL;
    for (size_t i = MAX_ADDRESSES; i-- > 0;) {
        *index_out = addresses[i].gid[0] ? *index_out : i;
        if (memcmp(&addresses[i], address, offsetof(struct address, ignored)) != 0)
            continue;
        RULE(memcmp(&addresses[i], address, sizeof *address) == 0);
        *index_out = i;
        return 1;
    }
    RULE(*index_out < MAX_ADDRESSES);
    addresses[*index_out] = *address;
    fake_efa.addresses++;
    return 1;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): libfabric's signature */
static int remove_address(struct fid_av *fid, fi_addr_t *index, size_t count, uint64_t flags)
{
    struct object *av = (struct object *)fid;
    RULE(count == 1 && !flags && *index < MAX_ADDRESSES && av->addresses[*index].gid[0]);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; av->endpoint && i < depth(&av->endpoint->sends); i++)
        RULE(work_at(&av->endpoint->sends, i)->to != *index);
    av->addresses[*index] = (struct address){0};
    pthread_mutex_unlock(&lock);
    fake_efa.addresses--;
    return 0;
}

/* ---- Opening and closing ---- */

static int close_object(struct fid *fid)
{
    struct object *object = (struct object *)fid;
    RULE(!object->users && !object->endpoint);
    pthread_mutex_lock(&lock);
    if (object->address.gid[0])
        endpoints[object->address.qpn] = NULL;
    pthread_mutex_unlock(&lock);
    if (object->bound_av)
        object->bound_av->endpoint = NULL;
    if (object->bound_cq)
        object->bound_cq->endpoint = NULL;
    if (object->parent)
        object->parent->users--;
    fake_efa.open_objects--;
    free(object);
    return 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags)
{
    (void)flags;
    struct object *endpoint = (struct object *)fid;
    struct object *object = (struct object *)other;
    RULE(!object->endpoint && object->parent == endpoint->parent);
    object->endpoint = endpoint;
    *(other->fclass == FI_CLASS_AV ? &endpoint->bound_av : &endpoint->bound_cq) = object;
    return 0;
}

static int enable_endpoint(struct fid *fid, int command, void *argument)
{
    (void)argument;
    struct object *endpoint = (struct object *)fid;
    RULE(command == FI_ENABLE && endpoint->bound_av && endpoint->bound_cq);
    if (must_fail())
        return -FI_ENOSPC;
    pthread_mutex_lock(&lock);
    uint16_t qpn = 0;
    while (endpoints[qpn])
        RULE(++qpn < FAKE_EFA_MAX_ENDPOINTS);
    endpoint->address = (struct address){.gid = {(uint8_t)(endpoint->nic + 1)}, .qpn = qpn};
    endpoints[qpn] = endpoint;
    pthread_mutex_unlock(&lock);
    return 0;
}

static int get_name(struct fid *fid, void *address, size_t *length)
{
    RULE(*length >= sizeof(struct address));
    *length = sizeof(struct address);
    memcpy(address, &((struct object *)fid)->address, *length);
    return 0;
}

static struct object *open_object(void *parent, size_t class)
{
    static struct fi_ops ops = {
        .close = close_object, .bind = bind_endpoint, .control = enable_endpoint};
    struct object *object = must_fail() ? NULL : calloc(1, sizeof *object);
    if (!object)
        return NULL;
    object->fid = (struct fid){.fclass = class, .ops = &ops};
    object->parent = parent;
    if (parent) {
        object->parent->users++;
        object->nic = object->parent->nic;
    }
    fake_efa.open_objects++;
    return object;
}

static int register_region(struct fid *domain, const void *start, size_t length, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr_out,
                           void *context)
{
    (void)key, (void)context;
    RULE(access == (FI_SEND | FI_RECV) && !offset && !flags);
    struct object *object = open_object(domain, FI_CLASS_MR);
    if (!object)
        return -FI_ENOSPC;
    object->mr.mem_desc = object;
    object->start = start;
    object->end = object->start + length;
    *mr_out = &object->mr;
    return 0;
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av_out,
                   void *context)
{
    (void)context;
    static struct fi_ops_av ops = {.insert = insert_address, .remove = remove_address};
    RULE(attr->type == FI_AV_TABLE && !attr->name && !attr->flags);
    struct object *object = open_object(domain, FI_CLASS_AV);
    if (!object)
        return -FI_ENOSPC;
    object->av.ops = &ops;
    *av_out = &object->av;
    return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq_out,
                   void *context)
{
    (void)context;
    static struct fi_ops_cq ops = {
        .read = read_cq, .readerr = read_cq_error, .strerror = cq_error_text};
    RULE(attr->wait_obj == FI_WAIT_NONE && attr->format == FI_CQ_FORMAT_MSG);
    struct object *object = open_object(domain, FI_CLASS_CQ);
    if (!object)
        return -FI_ENOSPC;
    object->cq.ops = &ops;
    *cq_out = &object->cq;
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep_out,
                         void *context)
{
    (void)context;
    static struct fi_ops_cm cm = {.getname = get_name};
    static struct fi_ops_msg msg = {.recv = post_receive, .send = post_send};
    struct object *object = open_object(domain, FI_CLASS_EP);
    if (!object)
        return -FI_ENOSPC;
    object->ep.cm = &cm;
    object->ep.msg = &msg;
    object->max_sends = info->tx_attr->size;
    object->max_receives = info->rx_attr->size;
    *ep_out = &object->ep;
    return 0;
}

struct info {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
    struct fid_nic nic;
    struct fi_device_attr device;
    unsigned number;
    char device_name[16], domain_name[24];
};

static int open_domain(struct fid_fabric *fabric, struct fi_info *info,
                       struct fid_domain **domain_out, void *context)
{
    (void)context;
    static struct fi_ops_domain ops = {
        .av_open = open_av, .cq_open = open_cq, .endpoint = open_endpoint};
    static struct fi_ops_mr mr = {.reg = register_region};
    struct object *object = open_object(fabric, FI_CLASS_DOMAIN);
    if (!object)
        return -FI_ENOSPC;
    object->domain.ops = &ops;
    object->domain.mr = &mr;
    object->nic = ((struct info *)info)->number;
    fake_efa.opened_nics |= 1U << object->nic;
    *domain_out = &object->domain;
    return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric_out, void *context)
{
    (void)attr, (void)context;
    static struct fi_ops_fabric ops = {.domain = open_domain};
    struct object *object = open_object(NULL, FI_CLASS_FABRIC);
    if (!object)
        return -FI_ENOSPC;
    object->fabric.ops = &ops;
    *fabric_out = &object->fabric;
    return 0;
}

static struct fi_info *new_info(const struct fi_info *original)
{
    struct info *info = calloc(1, sizeof *info);
    RULE(info && !original);
    info->info = (struct fi_info){.tx_attr = &info->tx,
                                  .rx_attr = &info->rx,
                                  .ep_attr = &info->ep,
                                  .domain_attr = &info->domain,
                                  .fabric_attr = &info->fabric};
    return &info->info;
}

static void free_info(struct fi_info *info)
{
    for (struct fi_info *next; info; info = next) {
        next = info->next;
        free(info);
    }
}

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **list_out)
{
    (void)version, (void)node, (void)service, (void)flags;
    const uint64_t mode = FI_MSG_PREFIX | FI_CONTEXT2;
    const int mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    RULE(hints->ep_attr->type == FI_EP_DGRAM && hints->caps == FI_MSG);
    RULE((hints->mode & mode) == mode && (hints->domain_attr->mr_mode & mr_mode) == mr_mode);
    RULE(hints->domain_attr->threading == FI_THREAD_DOMAIN && !hints->tx_attr->msg_order);
    *list_out = NULL;
    for (unsigned number = fake_efa.nics; number-- > 0;) {
        struct info *info = (struct info *)new_info(NULL);
        info->number = number;
        snprintf(info->device_name, sizeof info->device_name, "rdmap%u", number);
        snprintf(info->domain_name, sizeof info->domain_name, "rdmap%u-dgrm", number);
        info->device.name = info->device_name;
        info->domain.name = info->domain_name;
        info->fabric.prov_name = (char *)"efa";
        info->nic.device_attr = &info->device;
        info->tx.size = hints->tx_attr->size;
        info->rx.size = hints->rx_attr->size;
        info->ep = (struct fi_ep_attr){.max_msg_size = FAKE_EFA_MTU, .msg_prefix_size = PREFIX};
        info->info.addr_format = FI_ADDR_EFA;
        info->info.nic = &info->nic;
        info->info.next = *list_out;
        *list_out = &info->info;
    }
    return *list_out ? 0 : -FI_ENODATA;
}

static const char *error_text(int error)
{
    return strerror(error);
}

void fake_efa_reset(unsigned nics)
{
    RULE(!fake_efa.open_objects);
    fake_efa = (struct fake_efa){.nics = nics};
    memset(has_carried, 0, sizeof has_carried);
    libfabric = (struct libfabric_api){.release = "0.0",
                                       .getinfo = get_info,
                                       .dupinfo = new_info,
                                       .freeinfo = free_info,
                                       .fabric = open_fabric,
                                       .strerror = error_text};
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage): the linker's. */
__typeof__(libfabric_load) __wrap_libfabric_load;

kvf_status __wrap_libfabric_load(void)
{
    fake_efa.loads++;
    return KVF_OK;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,misc-use-internal-linkage) */
