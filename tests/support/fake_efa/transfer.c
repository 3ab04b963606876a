/* Posting operations, and doing them, in random order, as the completion queue is read. */
#include "internal.h"

#include <errno.h>
#include <rdma/fi_rma.h>
#include <sys/un.h>

#define PACKET_BYTES (8 * KIB)
#define MAX_MESSAGE_BYTES (64 * KIB) /* beyond it the real one needs the receiver's consent */
#define GARBLED_BYTES 128
#define WAITING (-1)

/* The first byte of a datagram. */
enum packet_flag {
    HAS_MESSAGE = 1,
    WANTS_HANDSHAKE = 2
};

static uint64_t draw(struct endpoint *endpoint, uint64_t bound)
{
    return mix_u64(++endpoint->random) % bound;
}

/* The queue's size counts packets. */
static size_t packets_of(uint64_t kind, size_t length)
{
    return kind == FI_SEND ? length / PACKET_BYTES + 1 : 1;
}

static struct operation *post(struct fid_ep *fid, uint64_t kind, struct iovec local,
                              void *descriptor, fi_addr_t peer, void *context)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    DEMAND(endpoint->socket >= 0 && peer < endpoint->av->count);
    size_t packets = packets_of(kind, local.iov_len);
    if (endpoint->packets + packets > endpoint->tx_size)
        return NULL;
    endpoint->packets += packets;
    struct operation *operation = &endpoint->pending[endpoint->pending_count++];
    *operation =
        operation_on(endpoint->domain, kind, local.iov_base, local.iov_len, descriptor, context);
    operation->peer = peer;
    /* The real one would call CUDA, from whatever thread this is. */
    DEMAND(!endpoint->may_use_cuda || operation->local.iov_base == local.iov_base);
    return operation;
}

static ssize_t post_send(struct fid_ep *fid, const void *data, size_t length, void *descriptor,
                         fi_addr_t peer, void *context)
{
    LOCK(((struct endpoint *)fid)->domain);
    DEMAND(length <= MAX_MESSAGE_BYTES);
    const struct iovec local = {(void *)data, length};
    return post(fid, FI_SEND, local, descriptor, peer, context) ? 0 : -FI_EAGAIN;
}

static ssize_t post_receive(struct fid_ep *fid, void *data, size_t length, void *descriptor,
                            fi_addr_t peer, void *context)
{
    struct endpoint *endpoint = (struct endpoint *)fid;
    LOCK(endpoint->domain);
    DEMAND(endpoint->socket >= 0 && peer == FI_ADDR_UNSPEC);
    if (endpoint->receive_count == endpoint->rx_size)
        return -FI_EAGAIN;
    endpoint->receives[endpoint->receive_count++] =
        operation_on(endpoint->domain, FI_RECV, data, length, descriptor, context);
    return 0;
}

static ssize_t post_rma(struct fid_ep *fid, uint64_t kind, const struct fi_msg_rma *message)
{
    LOCK(((struct endpoint *)fid)->domain);
    DEMAND(kind == FI_READ ? locked->can_read : locked->can_write);
    DEMAND(message->iov_count == 1 && message->rma_iov_count == 1 &&
           message->rma_iov->len == message->msg_iov->iov_len);
    struct operation *operation =
        post(fid, kind, *message->msg_iov, *message->desc, message->addr, message->context);
    if (!operation)
        return -FI_EAGAIN;
    operation->remote = message->rma_iov->addr;
    operation->key = message->rma_iov->key;
    return 0;
}

static ssize_t post_get(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    DEMAND(flags == FI_COMPLETION);
    return post_rma(fid, FI_READ, message);
}

static ssize_t post_put(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags)
{
    DEMAND(flags == (FI_COMPLETION | FI_DELIVERY_COMPLETE));
    return post_rma(fid, FI_WRITE, message);
}

static enum efa_fault fault_of(const struct efa_nic *nic)
{
    enum efa_fault fault = nic->fault;
    return nic->message_bytes + nic->rma_bytes < nic->fails_at ? EFA_HEALTHY
           : fault == EFA_UNUSABLE                             ? EFA_LOUD
                                                               : fault;
}

/* A full socket is a receiver that is not ready, for which EFA retries without end. */
static int send_packet(const struct endpoint *endpoint, struct peer *peer, uint8_t flags,
                       struct iovec data)
{
    flags |= peer->is_greeted ? 0 : WANTS_HANDSHAKE;
    struct iovec parts[] = {{&flags, 1}, data};
    if (peer->full_in_round == endpoint->round)
        return WAITING;
    if (sendmsg(peer->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL) >
        0)
        return 0;
    if (errno != EAGAIN)
        return FI_ENOTCONN;
    peer->full_in_round = endpoint->round;
    return WAITING;
}

static void send_garbled(struct endpoint *endpoint, struct peer *peer, struct iovec data)
{
    uint8_t bytes[GARBLED_BYTES] = {0};
    size_t length = min_u64(data.iov_len, sizeof bytes);
    memcpy(bytes, data.iov_base, length);
    bytes[draw(endpoint, length)] ^= (uint8_t)(1 << draw(endpoint, 8));
    length = draw(endpoint, 4) ? length : draw(endpoint, sizeof bytes);
    send_packet(endpoint, peer, HAS_MESSAGE, (struct iovec){bytes, length});
}

/* A put or get waits for the peer's handshake, and asks for it once. If that request fails, it
 * waits for good, and the error belongs to no operation. */
static bool is_greeted(const struct endpoint *endpoint, struct peer *peer, int error)
{
    if (peer->is_greeted || peer->has_asked || error == WAITING)
        return peer->is_greeted;
    error = error ? error : send_packet(endpoint, peer, 0, (struct iovec){0});
    peer->has_asked = error != WAITING;
    if (error > 0) {
        DEMAND(endpoint->eq); /* the real one aborts too */
        endpoint->eq->errors++;
    }
    return false;
}

/* Returns 0, libfabric's error, or WAITING. */
static int attempt(struct endpoint *endpoint, const struct operation *operation)
{
    struct peer *peer = &endpoint->av->peers[operation->peer];
    struct efa_nic nobody = {0};
    struct efa_nic *ours = &endpoint->domain->host->nics[endpoint->domain->bus];
    struct efa_nic *theirs = peer->host ? &peer->host->nics[peer->name.bus] : &nobody;
    peer->is_greeted =
        peer->is_greeted || recvfrom(peer->socket, &(char){0}, 1, 0, NULL, NULL) == 1;
    int error = 0;
    if (fault_of(ours) == EFA_LOUD || fault_of(theirs) == EFA_LOUD)
        error = FI_ECONNABORTED;
    else if (fault_of(ours) == EFA_SILENT || fault_of(theirs) == EFA_SILENT)
        error = WAITING;
    else if (!peer->host || !peer_exists(peer))
        error = FI_ENOTCONN;

    size_t length = operation->local.iov_len;
    if (operation->kind != FI_SEND) {
        if (!is_greeted(endpoint, peer, error))
            return WAITING;
        error = error ? error : copy_remotely(endpoint->domain, peer, operation);
        ours->rma_bytes += error ? 0 : length;
        theirs->rma_bytes += error ? 0 : length;
        return error;
    }
    if (!error && fault_of(ours) == EFA_GARBLING)
        send_garbled(endpoint, peer, operation->local);
    if (!error && !peer->has_gap)
        error = send_packet(endpoint, peer, HAS_MESSAGE, operation->local);
    peer->has_gap |= error > 0;
    ours->message_bytes += error ? 0 : length;
    theirs->message_bytes += error ? 0 : length;
    return error;
}

/* Returns how many entries it has filled. An error goes aside. */
static size_t complete(struct endpoint *endpoint, const struct operation *operation, size_t length,
                       int error, struct fi_cq_msg_entry *entry)
{
    operation->region->operations--;
    if (error)
        endpoint->cq->failure =
            (struct fi_cq_err_entry){.op_context = operation->context, .err = error};
    else
        *entry = (struct fi_cq_msg_entry){operation->context, operation->kind, length};
    return !error;
}

static size_t transmit(struct endpoint *endpoint, struct fi_cq_msg_entry *entry)
{
    struct operation *drawn = &endpoint->pending[draw(endpoint, endpoint->pending_count)];
    const struct operation operation = *drawn;
    int error = attempt(endpoint, &operation);
    if (error == WAITING)
        return 0;
    *drawn = endpoint->pending[--endpoint->pending_count];
    endpoint->packets -= packets_of(operation.kind, operation.local.iov_len);
    return complete(endpoint, &operation, 0, error, entry);
}

/* A handshake takes no posted receive. */
static bool can_receive(const struct endpoint *endpoint)
{
    uint8_t flags = 0;
    return endpoint->receive_count ||
           (recvfrom(endpoint->socket, &flags, 1, MSG_PEEK, NULL, NULL) == 1 &&
            !(flags & HAS_MESSAGE));
}

static size_t receive(struct endpoint *endpoint, struct fi_cq_msg_entry *entry)
{
    const struct operation oldest =
        endpoint->receive_count ? endpoint->receives[0] : (struct operation){0};
    uint8_t flags = 0;
    struct sockaddr_un sender;
    struct iovec parts[] = {{&flags, 1}, oldest.local};
    struct msghdr packet = {
        .msg_name = &sender, .msg_namelen = sizeof sender, .msg_iov = parts, .msg_iovlen = 2};
    ssize_t length = recvmsg(endpoint->socket, &packet, 0);
    if (flags & WANTS_HANDSHAKE)
        sendto(endpoint->socket, "", 1, MSG_NOSIGNAL, packet.msg_name, packet.msg_namelen);
    if (!(flags & HAS_MESSAGE))
        return 0;
    memmove(endpoint->receives, endpoint->receives + 1, --endpoint->receive_count * sizeof oldest);
    return complete(endpoint, &oldest, (size_t)length - 1,
                    packet.msg_flags & MSG_TRUNC ? FI_ETRUNC : 0, entry);
}

static ssize_t read_queue(struct fid_cq *fid, void *buffer, size_t capacity)
{
    struct completion_queue *cq = (struct completion_queue *)fid;
    struct endpoint *endpoint = cq->endpoint;
    struct fi_cq_msg_entry *entries = buffer;
    LOCK(cq->domain);
    size_t count = 0;
    endpoint->round++;
    for (size_t tries = endpoint->pending_count; tries && count < capacity && !cq->failure.err;
         tries--)
        count += transmit(endpoint, &entries[count]);
    while (count < capacity && !cq->failure.err && can_receive(endpoint) &&
           receive(endpoint, &entries[count]))
        count++;
    return count ? (ssize_t)count : cq->failure.err ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_failure(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags)
{
    struct completion_queue *cq = (struct completion_queue *)fid;
    DEMAND(!flags && !entry->err_data_size && cq->failure.err);
    *entry = cq->failure;
    cq->failure.err = 0;
    return 1;
}

struct fi_ops_msg message_calls = {
    .size = sizeof message_calls, .recv = post_receive, .send = post_send};
struct fi_ops_rma rma_calls = {.size = sizeof rma_calls, .readmsg = post_get, .writemsg = post_put};
struct fi_ops_cq queue_calls = {
    .size = sizeof queue_calls, .read = read_queue, .readerr = read_failure};
