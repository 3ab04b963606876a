/* The record of who has mapped what. An initiator asks for the target's memory, and offers its own.
 * Deregistering a region waits until each peer has returned its lease or has died.
 *
 * Over a network a dead initiator looks like one that is cut off, so there leases have a term: the
 * initiator launches nothing after it, and we wait as long again for what it has launched. */
#include "conn/internal.h"

#include "sys/identity.h"
#include "sys/poller.h"

#include <stdlib.h>
#include <unistd.h>

#define MAX_GRANT_BYTES 200
#define OPAQUE_OFFSET 32
#define MAX_TERM_NS (5 * SECOND)

struct lease {
    struct list node;
    struct region *region;
    bool is_mapped; /* the target has accepted its OFFER */
};

static struct lease *find_lease(struct list *leases, uint64_t key)
{
    LIST_FOR_EACH (node, leases) {
        struct lease *lease = CONTAINER_OF(node, struct lease, node);
        if (lease->region->key == key)
            return lease;
    }
    return NULL;
}

static void end_lease(struct lease *lease)
{
    list_remove(&lease->node);
    atomic_fetch_sub(&lease->region->leases, 1);
    free(lease);
}

static struct lease *find_in_any_state(struct conn *conn, uint64_t key)
{
    struct lease *lease = NULL;
    for (enum lease_state state = LEASE_HELD; !lease && state < LEASE_STATES; state++)
        lease = find_lease(&conn->leases[state], key);
    return lease;
}

static void set_state(struct conn *conn, struct lease *lease, enum lease_state state)
{
    list_remove(&lease->node);
    list_append(&conn->leases[state], &lease->node);
    conn_activate(conn);
}

/* Records the lease, and passes the handle's descriptor if the transport can. */
static kvf_status lend(struct conn *conn, struct region *region, struct ipc_handle *handle)
{
    struct lease *lease = calloc(1, sizeof *lease);
    kvf_status status = lease ? KVF_OK : FAIL_NO_MEMORY("a lease");
    if (!status && handle->fd >= 0 && conn_passes_fds(conn) &&
        !conn->port->transport.send_fd(conn->channel, handle->fd))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot pass a descriptor");
    if (status || conn_passes_fds(conn))
        close_fd(&handle->fd);
    if (status || find_in_any_state(conn, region->key)) {
        free(lease);
        return status;
    }
    lease->region = region;
    atomic_fetch_add(&region->leases, 1);
    list_append(&conn->leases[LEASE_HELD], &lease->node);
    return KVF_OK;
}

static bool is_withheld(const struct conn *conn, const struct region *region)
{
    return region->is_recalled || conn->worker->withholds_leases;
}

static enum ipc_scope scope_of_initiator(const struct conn *conn)
{
    if (!conn_passes_fds(conn))
        return conn->in.lease_request.flags & FLAG_SAME_HOST ? IPC_SAME_HOST : IPC_OTHER_HOST;
    return conn->port->transport.is_this_process(conn->channel) ? IPC_SAME_PROCESS
                                                                : IPC_SAME_SOCKET;
}

/* Under the read lock of the regions. */
static kvf_status export_region(struct conn *conn, struct ipc_handle *handle)
{
    const struct header *wanted = &conn->in.lease_request;
    struct region *region = region_map_by_key(&conn->agent->regions, wanted->tag);
    if (!region || is_withheld(conn, region) ||
        !(region->device || (region->allocation && conn_passes_fds(conn))) ||
        !region_holds(region, region->start.device, wanted->value))
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "the peer has deregistered the region, or is about to");
    if (region->device && conn->worker->config.ipc_disabled_reason)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "at the peer, %s",
                        conn->worker->config.ipc_disabled_reason);
    if (region->read_only)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "the region is read-only, and a mapping would not be");
    kvf_status status =
        region->device ? ipc_export(region->device, wanted->value, scope_of_initiator(conn), handle)
                       : ipc_export_host(region->allocation, handle);
    if (!status)
        status = lend(conn, region, handle);
    conn->in.offered_fd = handle->fd;
    return status;
}

/* Returns the length of the body. */
static size_t write_handle(const struct ipc_handle *handle, struct header *header, char *body)
{
    header->code = handle->kind;
    store_u64(body, handle->start);
    store_u64(body + 8, handle->length);
    store_u64(body + 16, handle->fd < 0 ? 0 : pid_namespace_id());
    store_u32(body + 24, handle->fd < 0 ? 0 : (uint32_t)getpid());
    store_u32(body + 28, (uint32_t)handle->fd);
    memcpy(body + OPAQUE_OFFSET, &handle->opaque, sizeof handle->opaque);
    return OPAQUE_OFFSET + sizeof handle->opaque;
}

/* Returns the length of the body. */
static size_t grant_handle(struct conn *conn, struct header *grant, char *body)
{
    struct ipc_handle handle = {.fd = -1};
    pthread_rwlock_t *lock = &conn->agent->regions.lock;
    pthread_rwlock_rdlock(lock);
    kvf_status status = export_region(conn, &handle);
    pthread_rwlock_unlock(lock);
    if (!status)
        return write_handle(&handle, grant, body);
    size_t length = strnlen(kvf_last_error(), MAX_GRANT_BYTES);
    grant->flags = status == KVF_ERR_NOT_FOUND ? FLAG_NOT_NOW : 0;
    memcpy(body, kvf_last_error(), length);
    return length;
}

static void stop_offering(struct conn *conn, int length, const char *why)
{
    conn->out.offers_are_refused = true;
    kvf_log(KVF_LOG_WARN, "peer '%s' cannot map our allocated memory, so copies are slower: %.*s",
            conn->out.peer->name, length, why);
}

static void send_offer(struct conn *conn, struct region *region, int *first_fd)
{
    char *frame = conn_frame_begin(conn, HEADER_BYTES + MAX_GRANT_BYTES, true);
    if (!frame)
        return;
    struct header offer = {
        .kind = MESSAGE_OFFER, .flags = *first_fd < 0 ? 0 : FLAG_SHARES_STATES, .tag = region->key};
    struct ipc_handle handle;
    kvf_status status = ipc_export_host(region->allocation, &handle);
    if (!status && *first_fd >= 0 && !conn->port->transport.send_fd(conn->channel, *first_fd))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot pass a descriptor");
    if (!status)
        status = lend(conn, region, &handle);
    close_fd(&handle.fd);
    close_fd(first_fd);
    if (status) {
        stop_offering(conn, MAX_GRANT_BYTES, kvf_last_error());
        return;
    }
    size_t length = write_handle(&handle, &offer, frame + HEADER_BYTES);
    header_store(frame, &offer);
    conn_frame_send(conn, HEADER_BYTES + length);
    conn->out.offered_key = region->key;
}

bool lease_is_mapped(struct conn *conn, const struct region *local)
{
    const struct lease *lease = find_lease(&conn->leases[LEASE_HELD], local->key);
    return lease && lease->is_mapped && !is_withheld(conn, local);
}

enum lease_answer lease_offer(struct conn *conn, struct region *local, int *first_fd)
{
    if (lease_is_mapped(conn, local))
        return LEASE_MAPPED;
    bool is_offered = local->key == conn->out.offered_key;
    if (is_withheld(conn, local) || (!is_offered && find_in_any_state(conn, local->key)) ||
        peer_counts_add(&conn->agent->revoked, conn->out.peer->name, 0))
        return LEASE_NOT_NOW;
    if (!conn->out.offered_key && !conn->out.offers_are_refused)
        send_offer(conn, local, first_fd);
    if (conn->out.offers_are_refused)
        return LEASE_REFUSED;
    const struct lease *offered = find_in_any_state(conn, conn->out.offered_key);
    return offered && !ipc_is_quick_to_import(offered->region->allocation) ? LEASE_POPULATING
                                                                           : LEASE_PENDING;
}

void leases_take_mapped(struct conn *conn, const struct header *mapped, struct reader *body)
{
    if (!mapped->tag || mapped->tag != conn->out.offered_key) {
        conn_malformed(conn, "a message about mapped memory answers nothing that was sent");
        return;
    }
    conn->out.offered_key = 0;
    conn->stall.advanced = true;
    struct lease *lease = find_lease(&conn->leases[LEASE_HELD], mapped->tag);
    size_t length = body->left;
    if (length)
        stop_offering(conn, (int)min_u64(length, MAX_GRANT_BYTES),
                      (const char *)read_raw(body, length));
    if (lease && length)
        set_state(conn, lease, LEASE_WANTED);
    else if (lease)
        lease->is_mapped = true;
}

/* Each answer, even a refusal, renews all of the connection's leases. */
static bool answer_request(struct conn *conn)
{
    struct target *in = &conn->in;
    char *frame = conn_frame_begin(conn, HEADER_BYTES + MAX_GRANT_BYTES, true);
    if (!frame)
        return false;
    struct header grant = {.kind = MESSAGE_GRANT};
    size_t length = in->lease_request.tag ? grant_handle(conn, &grant, frame + HEADER_BYTES) : 0;
    if (!conn_passes_fds(conn)) {
        grant.value = min_u64(conn->agent->handshake_ns / 2, MAX_TERM_NS);
        in->leases_expire_ns = clock_ns() + 2 * grant.value;
    }
    header_store(frame, &grant);
    conn_frame_send(conn, HEADER_BYTES + length);
    in->lease_request.kind = 0;
    return true;
}

void leases_end(struct conn *conn)
{
    for (enum lease_state state = LEASE_HELD; state < LEASE_STATES; state++) {
        for (struct list *node; (node = list_pop(&conn->leases[state]));)
            end_lease(CONTAINER_OF(node, struct lease, node));
    }
}

bool initiator_holds_gpu_leases(const struct conn *conn)
{
    for (enum lease_state state = LEASE_HELD; conn->inbound && state < LEASE_STATES; state++) {
        const struct list *leases = &conn->leases[state];
        for (const struct list *node = leases->next; node != leases; node = node->next) {
            if (CONTAINER_OF(node, struct lease, node)->region->device)
                return true;
        }
    }
    return false;
}

static bool returns_all(const struct header *header)
{
    return header->kind == MESSAGE_RETURNED && (header->flags & FLAG_FINAL);
}

void leases_receive_while_draining(struct conn *conn, struct reader frame)
{
    if (frame.left != HEADER_BYTES || !initiator_holds_leases(conn))
        return;
    struct header header = header_load((const char *)frame.data);
    if (returns_all(&header))
        leases_end(conn);
}

void leases_receive(struct conn *conn, const struct header *header, struct reader *body)
{
    (void)body;
    struct target *in = &conn->in;
    /* The initiator sends these only once it has dealt with the last GRANT. */
    if (conn->inbound)
        close_fd(&in->offered_fd);
    struct lease *returned = header->kind == MESSAGE_RETURNED
                                 ? find_lease(&conn->leases[LEASE_RECALLED], header->tag)
                                 : NULL;
    if (returns_all(header) && conn->inbound) {
        leases_end(conn);
    } else if (returned) {
        end_lease(returned);
    } else if (header->kind == MESSAGE_LEASE && !in->lease_request.kind) {
        in->lease_request = *header;
        conn_activate(conn);
    } else {
        conn_malformed(conn, "a message about mapped memory is out of turn");
    }
}

bool leases_progress(struct conn *conn)
{
    if (conn->inbound && conn->in.lease_request.kind)
        return answer_request(conn);
    if (list_is_empty(&conn->leases[LEASE_WANTED]))
        return false;
    struct lease *lease = CONTAINER_OF(conn->leases[LEASE_WANTED].next, struct lease, node);
    if (!conn_send_message(
            conn, &(struct header){.kind = MESSAGE_RECALL, .tag = lease->region->key}, NULL, 0))
        return false;
    set_state(conn, lease, LEASE_RECALLED);
    return true;
}

static bool leases_are_in_term(const struct conn *conn)
{
    return initiator_holds_leases(conn) && clock_ns() < conn->in.leases_expire_ns;
}

bool leases_outlast_connection(struct conn *conn)
{
    bool outlast = !conn->worker->is_closing && leases_are_in_term(conn);
    if (outlast)
        conn_request_tick(conn);
    return outlast;
}

void leases_close(struct conn *conn)
{
    if ((conn->failure.status == KVF_ERR_CLOSED && initiator_holds_leases(conn)) ||
        leases_are_in_term(conn))
        kvf_log(KVF_LOG_WARN,
                "closing while peer '%s' does not answer, and may still have our memory mapped",
                conn->in.name);
    close_fd(&conn->in.offered_fd);
    leases_end(conn);
}

void leases_recall(struct conn *conn, bool all)
{
    LIST_FOR_EACH (node, &conn->leases[LEASE_HELD]) {
        struct lease *lease = CONTAINER_OF(node, struct lease, node);
        if (all || lease->region->is_recalled)
            set_state(conn, lease, LEASE_WANTED);
    }
}

void conns_recall_leases(struct worker *worker, bool all)
{
    worker->withholds_leases |= all;
    LIST_FOR_EACH (node, &worker->conns)
        leases_recall(CONN_OF(node), all);
}
