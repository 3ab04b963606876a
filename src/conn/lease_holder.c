/* The peer's allocations that this side has mapped, until the peer recalls their region or the
 * connection ends. The initiator asks for them as requests come to them, one at a time, and the
 * target is offered them. Over a network the leases have a term, and are renewed while in use. */
#include "conn/internal.h"

#include "sys/identity.h"
#include "sys/poller.h"

#include <stdio.h>
#include <stdlib.h>

#define CACHED_REFUSALS 256
#define MAX_HOST_MAPPINGS 4096 /* a process may have only some 65,000 of all kinds */
/* Between steps of populating, which thus takes an eighth of the worker's time. */
#define POPULATE_PAUSE_NS (450 * MICROSECOND)
#define MAX_RECALLS ((size_t)1 << 22)

struct recall {
    struct list node;
    uint64_t key;
};

struct held_leases {
    struct region_map entries; /* by the owner's addresses; `device` stands for region and GPU */
    struct {
        bool is_pending;
        struct device *gpu;
        uint64_t key, address, region_start, region_end, at_ns;
    } requested;
    uint64_t renew_ns, expire_ns; /* over a network */
    struct conn *conn;
    struct list unpopulated;
    struct timer populate;
    bool owes_answer; /* to the OFFER of the region that stands in `requested` */
    struct list recalls;
    size_t recall_count;
    uint64_t refused[CACHED_REFUSALS];
    uint64_t refused_once;
    char refusal[120];
};

static uint64_t label_of(uint64_t key, const struct device *gpu)
{
    return mix_u64(key) + (gpu ? gpu->domain : DOMAIN_HOST);
}

static void populate_next(struct timer *timer)
{
    struct held_leases *leases = CONTAINER_OF(timer, struct held_leases, populate);
    if (list_is_empty(&leases->unpopulated))
        return;
    struct imported_mapping *imported =
        CONTAINER_OF(leases->unpopulated.next, struct imported_mapping, node);
    ipc_populate(&imported->mapping);
    if (!imported->mapping.unpopulated) {
        list_remove(&imported->node);
        conn_activate(leases->conn);
    }
    timer_set(&leases->conn->worker->timers, timer, clock_ns() + POPULATE_PAUSE_NS);
}

static struct held_leases *leases_of(struct conn *conn)
{
    if (conn->held_leases)
        return conn->held_leases;
    struct held_leases *leases = calloc(1, sizeof *leases);
    if (leases) {
        region_map_init(&leases->entries);
        list_init(&leases->recalls);
        list_init(&leases->unpopulated);
        leases->conn = conn;
        leases->populate.expire = populate_next;
    } else {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a lease");
    }
    conn->held_leases = leases;
    return leases;
}

/* A key of zero only renews. Returns false when it must be tried again. */
static bool request_lease(struct conn *conn, uint64_t key, uint64_t address)
{
    struct held_leases *leases = conn->held_leases;
    struct header lease = {.kind = MESSAGE_LEASE,
                           .flags = conn->out.peer->shares_kernel ? FLAG_SAME_HOST : 0,
                           .tag = key,
                           .value = address};
    if (leases->requested.is_pending || !conn_send_message(conn, &lease, NULL, 0))
        return false;
    leases->requested.is_pending = true;
    leases->requested.key = key;
    leases->requested.address = address;
    leases->requested.at_ns = clock_ns();
    return true;
}

static bool is_in_term(struct conn *conn)
{
    const struct held_leases *leases = conn->held_leases;
    if (conn_passes_fds(conn))
        return true;
    uint64_t now_ns = clock_ns();
    if (now_ns >= leases->renew_ns)
        request_lease(conn, 0, 0);
    return now_ns < leases->expire_ns;
}

enum lease_answer lease_map(struct conn *conn, struct device *gpu, const struct region *remote,
                            uint64_t address, const struct region **entry_out)
{
    struct held_leases *leases = leases_of(conn);
    if (!leases)
        return LEASE_PENDING;
    uint64_t label = label_of(remote->key, gpu);
    *entry_out = region_map_at(&leases->entries, (struct place){KVF_MEM_VRAM, label, address},
                               (struct region_filter){1, UINT64_MAX});
    if (*entry_out && mapping_of(*entry_out)->mapping.unpopulated)
        return LEASE_POPULATING;
    if (*entry_out)
        return is_in_term(conn) ? LEASE_MAPPED : LEASE_PENDING;
    if (leases->refused_once == label) {
        leases->refused_once = 0;
        return LEASE_NOT_NOW;
    }
    if (leases->refused[label % CACHED_REFUSALS] == label)
        return LEASE_REFUSED;

    if (request_lease(conn, remote->key, address)) {
        leases->requested.gpu = gpu;
        leases->requested.region_start = remote->start.address;
        leases->requested.region_end = remote->end;
    }
    return LEASE_PENDING;
}

const struct region *lease_find(const struct conn *conn, uint64_t key)
{
    return conn->held_leases ? region_map_by_key(&conn->held_leases->entries, key) : NULL;
}

const char *lease_refusal(const struct conn *conn)
{
    return conn->held_leases->refusal;
}

bool leases_are_recalled(const struct conn *conn)
{
    return conn->held_leases && conn->held_leases->recall_count;
}

static kvf_status read_handle(struct conn *conn, const struct header *grant, struct reader *body,
                              struct ipc_handle *handle)
{
    if (grant->code == IPC_NONE)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%.*s", (int)min_u64(body->left, 200),
                        (const char *)body->data);
    handle->kind = (enum ipc_kind)grant->code;
    handle->start = read_u64(body);
    handle->length = read_u64(body);
    uint64_t pid_namespace = read_u64(body);
    uint32_t pid = read_u32(body);
    uint32_t fd = read_u32(body);
    const uint8_t *opaque = read_raw(body, sizeof handle->opaque);
    const struct kvf_carrier_ops *transport = &conn->port->transport;
    bool is_local = conn_passes_fds(conn);
    bool has_fd = handle->kind == IPC_FD || handle->kind == IPC_MEMFD;
    if (has_fd && is_local)
        handle->fd = transport->take_fd(conn->channel);
    uint64_t address = conn->inbound ? handle->start : conn->held_leases->requested.address;
    /* Another host's handle could name the memory of some process here. */
    if (!opaque || grant->code > IPC_MEMFD || address < handle->start ||
        address - handle->start >= handle->length || handle->length > UINT64_MAX - handle->start ||
        (handle->kind == IPC_MEMFD && !is_local) ||
        (handle->kind != IPC_FABRIC && !is_local && !conn->out.peer->shares_kernel) ||
        (handle->kind == IPC_ADDRESS && !(is_local && transport->is_this_process(conn->channel))))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's offer is malformed");
    memcpy(&handle->opaque, opaque, sizeof handle->opaque);
    if (has_fd && !is_local)
        return take_process_fd(pid_namespace, pid, fd, &handle->fd);
    return has_fd && handle->fd < 0 ? KVF_FAIL(KVF_ERR_BACKEND, "its descriptor did not arrive")
                                    : KVF_OK;
}

/* Only the region's part of the allocation is entered, since the lease is for that alone. */
static kvf_status import_mapping(struct held_leases *leases, const struct ipc_handle *handle)
{
    if (!leases->requested.gpu && leases->entries.count >= MAX_HOST_MAPPINGS)
        return KVF_FAIL(KVF_ERR_LIMIT, "a connection maps at most %d allocations",
                        MAX_HOST_MAPPINGS);
    struct region *entry = region_new(0, sizeof(struct imported_mapping));
    kvf_status status =
        entry ? region_map_reserve(&leases->entries, 1) : FAIL_NO_MEMORY("a mapping");
    struct imported_mapping *imported = entry ? (void *)entry->handles : NULL;
    if (!status)
        status = leases->requested.gpu
                     ? ipc_import(leases->requested.gpu, handle, &imported->mapping)
                     : ipc_import_host(handle, &imported->mapping);
    if (status) {
        free(entry);
        return status;
    }
    imported->shift = imported->mapping.start - handle->start;
    entry->key = leases->requested.key;
    entry->start = (struct place){KVF_MEM_VRAM, label_of(entry->key, leases->requested.gpu),
                                  max_u64(handle->start, leases->requested.region_start)};
    entry->end = min_u64(handle->start + handle->length, leases->requested.region_end);
    entry->backends = 1;
    region_map_insert(&leases->entries, entry);
    list_init(&imported->node);
    if (imported->mapping.unpopulated) {
        list_append(&leases->unpopulated, &imported->node);
        timer_set(&leases->conn->worker->timers, &leases->populate, clock_ns() + POPULATE_PAUSE_NS);
    }
    return KVF_OK;
}

static void receive_handle(struct conn *conn, const struct header *grant, struct reader *body)
{
    struct held_leases *leases = conn->held_leases;
    struct ipc_handle handle = {.fd = -1};
    if (read_handle(conn, grant, body, &handle) != KVF_OK ||
        import_mapping(leases, &handle) != KVF_OK) {
        uint64_t label = label_of(leases->requested.key, leases->requested.gpu);
        if (grant->flags & FLAG_NOT_NOW) {
            leases->refused_once = label;
        } else {
            leases->refused[label % CACHED_REFUSALS] = label;
            snprintf(leases->refusal, sizeof leases->refusal, "%.119s", kvf_last_error());
        }
    }
    close_fd(&handle.fd);
    read_raw(body, body->left);
    conn->stall.advanced = true;
}

void lease_take_offer(struct conn *conn, const struct header *offer, struct reader *body,
                      const char *refusal)
{
    struct held_leases *leases = leases_of(conn);
    if (!leases || leases->owes_answer || lease_find(conn, offer->tag)) {
        conn_malformed(conn, "a message about mapped memory is out of turn");
        return;
    }
    leases->requested.key = offer->tag;
    leases->requested.region_end = UINT64_MAX;
    struct ipc_handle handle = {.fd = -1};
    if (read_handle(conn, offer, body, &handle) != KVF_OK ||
        (!refusal && import_mapping(leases, &handle) != KVF_OK))
        refusal = kvf_last_error();
    snprintf(leases->refusal, sizeof leases->refusal, "%.119s", refusal ? refusal : "");
    close_fd(&handle.fd);
    read_raw(body, body->left);
    leases->owes_answer = true;
    conn_activate(conn);
}

void held_leases_receive(struct conn *conn, const struct header *header, struct reader *body)
{
    struct held_leases *leases = conn->held_leases;
    if (!leases || leases->recall_count == MAX_RECALLS ||
        (header->kind == MESSAGE_GRANT && !leases->requested.is_pending)) {
        conn_malformed(conn, "a message about mapped memory answers nothing that was sent");
        return;
    }
    if (header->kind == MESSAGE_GRANT) {
        /* The term counts from our asking, since the answer may have been long on its way. */
        leases->renew_ns = leases->requested.at_ns + header->value / 2;
        leases->expire_ns = leases->requested.at_ns + header->value;
        if (leases->requested.key)
            receive_handle(conn, header, body);
        leases->requested.is_pending = false;
        return;
    }
    struct recall *recall = malloc(sizeof *recall);
    if (!recall) {
        conn_fail(conn, KVF_ERR_NO_MEMORY, "out of memory for a message");
        return;
    }
    recall->key = header->tag;
    list_append(&leases->recalls, &recall->node);
    leases->recall_count++;
    conn_activate(conn);
}

static void unmap(struct conn *conn, struct region *entry)
{
    struct imported_mapping *imported = (void *)entry->handles;
    list_remove(&imported->node);
    (imported->mapping.device ? ipc_unmap : ipc_unmap_host)(&imported->mapping);
    region_map_remove(&conn->held_leases->entries, entry);
    free(entry);
}

static bool answer_is_due(const struct held_leases *leases)
{
    return leases && leases->owes_answer && list_is_empty(&leases->unpopulated);
}

bool leases_have_work(const struct conn *conn)
{
    return leases_are_recalled(conn) || answer_is_due(conn->held_leases) ||
           !list_is_empty(&conn->leases[LEASE_WANTED]);
}

bool held_leases_progress(struct conn *conn)
{
    struct held_leases *leases = conn->held_leases;
    if (answer_is_due(leases)) {
        struct header mapped = {.kind = MESSAGE_MAPPED, .tag = leases->requested.key};
        leases->owes_answer =
            !conn_send_message(conn, &mapped, leases->refusal, strlen(leases->refusal));
        return !leases->owes_answer;
    }
    /* A grant that is still on its way may be for the very region. */
    if (!leases_are_recalled(conn) || leases->requested.is_pending || conn->gpu[QUEUE_COPY].count)
        return false;
    struct recall *recall = CONTAINER_OF(leases->recalls.next, struct recall, node);
    for (struct region *entry; (entry = region_map_by_key(&leases->entries, recall->key));)
        unmap(conn, entry);
    if (!conn_send_message(conn, &(struct header){.kind = MESSAGE_RETURNED, .tag = recall->key},
                           NULL, 0))
        return false;
    free(CONTAINER_OF(list_pop(&leases->recalls), struct recall, node));
    leases->recall_count--;
    conn->stall.advanced = true;
    return true;
}

void held_leases_close(struct conn *conn)
{
    struct held_leases *leases = conn->held_leases;
    if (!leases)
        return;
    for (struct region *entry = region_map_next(&leases->entries, NULL), *next; entry;
         entry = next) {
        next = region_map_next(&leases->entries, entry);
        unmap(conn, entry);
    }
    /* If this is lost, the target waits for the leases to expire. */
    if (!conn_passes_fds(conn))
        conn_send_message(conn, &(struct header){.kind = MESSAGE_RETURNED, .flags = FLAG_FINAL},
                          NULL, 0);
    for (struct list *node; (node = list_pop(&leases->recalls));)
        free(CONTAINER_OF(node, struct recall, node));
    timer_cancel(&leases->populate);
    region_map_destroy(&leases->entries);
    free(leases);
    conn->held_leases = NULL;
}
