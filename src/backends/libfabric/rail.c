/* A rail's endpoints: posted receives, operations under way, and their completions. */
#include "backends/libfabric/backend.h"

#define HARDWARE_RECEIVES 32
#define KERNEL_RECEIVES 4 /* sockets buffer the rest, and few buffers stay in the cache */
#define COMPLETION_BATCH 16
/* Addresses are never removed, since EFA would not greet a live peer again. */
#define SPARE_PEERS 128
#define STUCK_NS SECOND /* for an operation, while others wait for its place */
#define MAX_RETRY_NS (20 * MILLISECOND)

struct peer {
    struct endpoint_name name;
    fi_addr_t address;
    bool has_gap; /* a send to it has failed */
};

static bool wake(struct kvf_watch *watch, uint32_t events)
{
    (void)watch;
    (void)events;
    return false; /* rail_progress() reads the queue */
}

static kvf_status watch(struct rail *rail, struct endpoint *endpoint)
{
    endpoint->watch.handle = wake;
    return endpoint->watch.fd < 0 ? KVF_OK
                                  : kvf_port_watch(rail->port->host, &endpoint->watch, EPOLLIN);
}

static void unwatch_and_close(struct rail *rail, struct endpoint *endpoint)
{
    kvf_port_watch(rail->port->host, &endpoint->watch, 0);
    endpoint_close(endpoint);
}

static kvf_status read_name(const struct rail *rail, const struct endpoint *endpoint,
                            struct endpoint_name *name)
{
    *name = (struct endpoint_name){.length = MAX_NAME_BYTES};
    int result = fi_getname(&endpoint->ep->fid, name->bytes, &name->length);
    return result ? FAIL_FABRIC(result, "name an endpoint on %s", rail->nic->name) : KVF_OK;
}

/* ---- Receiving ---- */

static size_t wanted_receives(const struct rail *rail)
{
    return rail->port->backend->has_hardware ? HARDWARE_RECEIVES : KERNEL_RECEIVES;
}

/* Takes the buffer, which may be NULL after a failure to make it. */
static kvf_status post_receive(struct rail *rail, struct buffer *buffer)
{
    if (!buffer)
        return KVF_ERR_NO_MEMORY;
    kvf_status status = buffer_register(buffer, rail);
    ssize_t result = status ? 0
                            : fi_recv(rail->receiver.ep, buffer->data, buffer->capacity,
                                      descriptor_of(buffer->regions[rail->slot]), FI_ADDR_UNSPEC,
                                      &buffer->context);
    if (status || result) {
        buffer_free(buffer);
        return status ? status : FAIL_FABRIC(result, "post a receive on %s", rail->nic->name);
    }
    buffer->is_matched = false;
    list_append(&rail->posted, &buffer->node);
    rail->posted_count++;
    return KVF_OK;
}

static kvf_status replenish(struct rail *rail)
{
    size_t capacity = rail->takes_frames ? longest_message(rail->port->backend) : CONTROL_BYTES;
    kvf_status status = KVF_OK;
    while (!status && rail->posted_count < wanted_receives(rail))
        status = post_receive(rail, buffer_new(capacity));
    return status;
}

static void match_oldest(struct rail *rail)
{
    struct buffer *oldest = CONTAINER_OF(list_pop(&rail->posted), struct buffer, node);
    oldest->is_matched = true;
    list_append(&rail->matched, &oldest->node);
    rail->posted_count--;
}

/* Receives are matched in order. One that was passed holds part of a message, and will for good if
 * its sender has died, so another takes its place. */
static void take_message(struct rail *rail, void *context, size_t length)
{
    struct buffer *buffer = context;
    while (!buffer->is_matched)
        match_oldest(rail);
    list_remove(&buffer->node);
    rail->received_ns = now_of(rail->port);
    rail->has_spare_receive = false;
    rail->port->events->receive(rail, buffer->data, min_u64(length, buffer->capacity));
    if (rail->posted_count < wanted_receives(rail))
        post_receive(rail, buffer); /* if that fails, the next round does it */
    else
        buffer_free(buffer);
}

void rail_suspect_receives(struct rail *rail)
{
    if (rail->has_spare_receive || !rail->posted_count ||
        now_of(rail->port) - rail->received_ns < SECOND)
        return;
    rail->has_spare_receive = true;
    match_oldest(rail);
}

static void reopen_receiver(struct rail *rail)
{
    union ip_address address;
    memcpy(&address, rail->name.bytes, sizeof address);
    kvf_status status = endpoint_listen_at(rail->port->backend, rail->nic, rail->domain,
                                           address_port(&address), &rail->receiver);
    status = status ? status : watch(rail, &rail->receiver);
    if (!status)
        return;
    kvf_log(rail->reopen_ns ? KVF_LOG_DEBUG : KVF_LOG_ERROR, "LIBFABRIC cannot listen again: %s",
            kvf_last_error());
    endpoint_close(&rail->receiver);
    rail->reopen_ns = now_of(rail->port) + TICK_NS;
}

void rail_reset_receiver(struct rail *rail)
{
    unwatch_and_close(rail, &rail->receiver);
    buffers_free(&rail->posted);
    buffers_free(&rail->matched);
    rail->posted_count = 0;
    rail->reopen_ns = 0;
    reopen_receiver(rail);
}

void rail_stop_puts(struct rail *rail)
{
    unwatch_and_close(rail, &rail->put_target);
    rail->put_generation++;
}

kvf_status rail_allow_puts(struct rail *rail)
{
    if (rail->put_target.ep)
        return KVF_OK;
    kvf_status status =
        endpoint_open(rail->port->backend, rail->nic->info, rail->domain, 0, &rail->put_target);
    status = status ? status : read_name(rail, &rail->put_target, &rail->put_name);
    status = status ? status : watch(rail, &rail->put_target);
    if (status)
        endpoint_close(&rail->put_target);
    return status;
}

/* ---- Sending ---- */

static void release(struct rail *rail, struct operation *operation)
{
    list_remove(&operation->node);
    list_append(rail->unused.next, &operation->node); /* at the front */
    rail->active_count--;
}

/* EFA delivers in order whatever it is asked, so only a new sender gets past a message that failed.
 * That waits for a send that succeeds, or a dead peer would cost the others one after another. */
static void watch_for_gap(struct rail *rail, const struct operation *send, int error)
{
    struct peer *peer = (struct peer *)(void *)rail->peers.data + send->peer;
    rail->must_reset |= peer->has_gap && !error;
    peer->has_gap |= error && provider_is(rail->port->backend, "efa");
}

static void complete(struct rail *rail, struct operation *operation, int error)
{
    struct path *path = operation->path;
    struct operation done = {.path = path,
                             .frame = operation->frame,
                             .batch = operation->batch,
                             .sequence = operation->sequence};
    if (!done.batch && error != FI_ECANCELED)
        watch_for_gap(rail, operation, error);
    release(rail, operation);
    if (!path) {
        rail->orphan_count--;
        return;
    }
    path->operations--;
    rail->port->events->complete(&done, error);
}

static void close_sender(struct rail *rail)
{
    unwatch_and_close(rail, &rail->sender);
    rail->generation++;
    rail->must_reset = false;
    rail->peers.length = 0;
    while (!list_is_empty(&rail->active))
        complete(rail, CONTAINER_OF(rail->active.next, struct operation, node), FI_ECANCELED);
}

void rail_forget_path(const struct path *path)
{
    LIST_FOR_EACH (node, &path->rail->active) {
        struct operation *operation = CONTAINER_OF(node, struct operation, node);
        if (operation->path == path) {
            operation->path = NULL;
            path->rail->orphan_count++;
        }
    }
}

bool rail_fits_name(const struct rail *rail, struct kvf_bytes name)
{
    if (rail->nic->info->addr_format == FI_ADDR_STR)
        return name.length && name.length <= MAX_NAME_BYTES;
    return name.length == rail->name.length &&
           (!ip_address_of(rail->nic->info) ||
            memcmp(name.data, rail->name.bytes, sizeof(sa_family_t)) == 0);
}

static kvf_status resolve(struct path *path, struct destination *to)
{
    struct rail *rail = path->rail;
    if (!rail->sender.ep) {
        kvf_status status = endpoint_open(rail->port->backend, rail->nic->info, rail->domain,
                                          rail->takes_frames ? FI_SEND : 0, &rail->sender);
        status = status ? status : watch(rail, &rail->sender);
        if (status) {
            endpoint_close(&rail->sender);
            return status;
        }
    }
    const struct peer *peers = (const void *)rail->peers.data;
    size_t count = rail->peers.length / sizeof *peers;
    size_t i = 0;
    while (i < count && memcmp(peers[i].name.bytes, to->name.bytes, MAX_NAME_BYTES) != 0)
        i++;
    struct peer peer = i < count ? peers[i] : (struct peer){.name = to->name};
    if (i == count) {
        if (!writer_reserve(&rail->peers, sizeof peer)) {
            rail->peers.failed = false;
            return FAIL_NO_MEMORY("an address");
        }
        if (fi_av_insert(rail->sender.av, peer.name.bytes, 1, &peer.address, 0, NULL) != 1)
            return KVF_FAIL(KVF_ERR_BACKEND, "libfabric refuses the peer's address on %s",
                            rail->nic->name);
        write_raw(&rail->peers, &peer, sizeof peer);
    }
    to->address = peer.address;
    to->peer = (uint32_t)i;
    to->generation = rail->generation;
    path->has_sent = false;
    return KVF_OK;
}

struct operation *operation_begin(struct path *path, struct destination *to)
{
    struct rail *rail = path->rail;
    if (list_is_empty(&rail->unused)) {
        const struct operation *oldest = CONTAINER_OF(rail->active.next, struct operation, node);
        rail->must_reset |= now_of(rail->port) - oldest->posted_ns >= STUCK_NS;
    }
    if (list_is_empty(&rail->unused) || rail->must_reset || now_of(rail->port) < path->retry_ns)
        return NULL;
    if (to->generation != rail->generation && resolve(path, to)) {
        path->retry_ns = now_of(rail->port) + SECOND;
        rail->port->events->give_up(path, kvf_last_error());
        return NULL;
    }
    struct operation *operation = CONTAINER_OF(list_pop(&rail->unused), struct operation, node);
    list_append(&rail->active, &operation->node);
    rail->active_count++;
    operation->posted_ns = now_of(rail->port);
    operation->path = path;
    operation->peer = to->peer;
    operation->frame = NULL;
    operation->batch = NULL;
    return operation;
}

bool operation_posted(struct operation *operation, ssize_t result)
{
    struct path *path = operation->path;
    struct rail *rail = path->rail;
    uint64_t now_ns = now_of(rail->port);
    if (!result) {
        path->operations++;
        path->has_sent = true;
        path->refused_ns = 0;
        return true;
    }
    release(rail, operation);
    if (result != -FI_EAGAIN) {
        path->retry_ns = now_ns + MAX_RETRY_NS;
        rail->port->events->fail(path, (int)-result);
    } else if (!path->operations && rail->active_count < rail->port->backend->queue_depth / 2) {
        /* Its queue is not full, so the provider is connecting. Each try may start that anew. */
        path->refused_ns = path->refused_ns ? path->refused_ns : now_ns;
        path->retry_ns = now_ns + min_u64((now_ns - path->refused_ns) / 4, MAX_RETRY_NS);
    }
    return false;
}

/* ---- Both ---- */

static void dispatch(struct rail *rail, const struct endpoint *endpoint, void *context,
                     size_t length, int error)
{
    if (!context)
        return; /* an error that belongs to no operation */
    if (endpoint == &rail->receiver)
        take_message(rail, context, error ? 0 : length);
    else
        complete(rail, context, error);
}

static bool read_queue(struct rail *rail, struct endpoint *endpoint)
{
    struct fi_cq_msg_entry entries[COMPLETION_BATCH];
    ssize_t count = fi_cq_read(endpoint->cq, entries, COUNT_OF(entries));
    for (ssize_t i = 0; i < count; i++)
        dispatch(rail, endpoint, entries[i].op_context, entries[i].len, 0);
    if (count != -FI_EAVAIL)
        return count > 0;

    /* Later releases fill fields past the end of the struct that 1.17 declares. */
    union {
        struct fi_cq_err_entry entry;
        char room[256];
    } failure = {.room = {0}};
    if (fi_cq_readerr(endpoint->cq, &failure.entry, 0) != 1)
        return false;
    /* FI_ECANCELED is kept for what we cut off ourselves. Providers give it for a lost peer. */
    int error = abs(failure.entry.err);
    dispatch(rail, endpoint, failure.entry.op_context, 0,
             error && error != FI_ECANCELED ? error : FI_ECONNABORTED);
    return true;
}

bool rail_progress(struct rail *rail)
{
    bool worked = rail->sender.ep && read_queue(rail, &rail->sender);
    if (!rail->receiver.ep && now_of(rail->port) >= rail->reopen_ns)
        reopen_receiver(rail);
    if (rail->receiver.ep) {
        worked |= read_queue(rail, &rail->receiver);
        replenish(rail);
    }
    if (rail->put_target.ep)
        read_queue(rail, &rail->put_target); /* for the provider's handshakes */
    bool has_many_peers =
        rail->peers.length / sizeof(struct peer) > 4 * rail->port->channel_count + SPARE_PEERS;
    if (!rail->must_reset && !(has_many_peers && !rail->active_count) &&
        rail->orphan_count < rail->port->backend->queue_depth / 2)
        return worked;
    close_sender(rail);
    return true;
}

static bool arm(struct rail *rail, const struct endpoint *endpoint)
{
    if (!endpoint->ep)
        return true;
    struct fid *queue = &endpoint->cq->fid;
    int result = endpoint->watch.fd < 0 ? -FI_ENOSYS : fi_trywait(rail->domain->fabric, &queue, 1);
    if (result && result != -FI_EAGAIN)
        kvf_port_limit_sleep(rail->port->host);
    return result != -FI_EAGAIN;
}

bool rail_arm(struct rail *rail)
{
    /* Providers retransmit and connect by timers of their own, which no descriptor shows. */
    if (rail->active_count > rail->orphan_count || !rail->posted_count)
        kvf_port_limit_sleep(rail->port->host);
    return !rail->must_reset && arm(rail, &rail->receiver) && arm(rail, &rail->sender) &&
           arm(rail, &rail->put_target);
}

static kvf_status open_rail(struct rail *rail)
{
    struct backend *backend = rail->port->backend;
    size_t bytes = backend->queue_depth * sizeof *rail->operations;
    rail->operations = malloc(bytes);
    if (!rail->operations)
        return FAIL_NO_MEMORY("a rail");
    for (size_t i = 0; i < backend->queue_depth; i++)
        list_append(&rail->unused, &rail->operations[i].node);

    kvf_status status = rail->domain == &rail->own ? domain_open(rail->nic, &rail->own) : KVF_OK;
    if (!status)
        status = register_for_messages(rail->nic, rail->domain->domain,
                                       (struct iovec){rail->operations, bytes},
                                       &rail->operations_region);
    if (!status)
        status = endpoint_listen(backend, rail->nic, rail->domain, rail->takes_frames ? FI_RECV : 0,
                                 &rail->receiver);
    if (!status)
        status = watch(rail, &rail->receiver);
    if (!status)
        status = read_name(rail, &rail->receiver, &rail->name);
    return status ? status : replenish(rail);
}

struct rail *rail_get(struct port *port, unsigned nic, bool takes_frames)
{
    for (size_t i = 0; i < port->rail_count; i++) {
        if (port->rails[i]->index == nic)
            return port->rails[i];
    }
    struct rail *rail = malloc(sizeof *rail);
    if (!rail) {
        (void)FAIL_NO_MEMORY("a rail");
        return NULL;
    }
    struct domain *shared = &port->backend->nics[nic].shared;
    *rail = (struct rail){.port = port,
                          .nic = &port->backend->nics[nic],
                          .index = (uint8_t)nic,
                          .slot = takes_frames ? (uint8_t)port->rail_count : 0,
                          .takes_frames = takes_frames,
                          .domain = shared->domain ? shared : &rail->own,
                          .put_generation = 1,
                          .generation = 1};
    list_init(&rail->posted);
    list_init(&rail->matched);
    list_init(&rail->unused);
    list_init(&rail->active);
    if (open_rail(rail)) {
        rail_stop(rail);
        rail_free(rail);
        return NULL;
    }
    port->rails[port->rail_count++] = rail;
    return rail;
}

void rail_stop(struct rail *rail)
{
    close_sender(rail);
    rail->must_reset = true; /* so that nothing opens it again */
    rail_stop_puts(rail);
    unwatch_and_close(rail, &rail->receiver);
}

void rail_free(struct rail *rail)
{
    buffers_free(&rail->posted);
    buffers_free(&rail->matched);
    if (rail->operations_region)
        fi_close(&rail->operations_region->fid);
    domain_close(&rail->own);
    writer_reset(&rail->peers);
    free(rail->operations);
    free(rail);
}
