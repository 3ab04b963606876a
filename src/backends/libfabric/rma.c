/* Puts and gets, striped over the NICs that the two regions are registered on. */
#include "backends/libfabric/backend.h"

#include <rdma/fi_rma.h>

#define MAX_RETRANSMISSIONS (2 * MAX_REGION_RAILS)
#define STRIPE_ALIGNMENT 4096

struct batch_state {
    struct list node;
    struct remote_key key;
    size_t offset;  /* within the block */
    uint32_t block; /* the next to post */
    uint32_t operations;
    int error; /* libfabric's, of the latest operation that failed */
    uint8_t retransmissions;
    uint8_t lease; /* from 1 */
    bool has_failed;
    bool must_restart; /* once its operations have ended */
};

_Static_assert(sizeof(struct batch_state) <= sizeof(((struct kvf_direct_batch *)0)->scratch),
               "a batch's state lives in its scratch area");

/* The paths between two regions that are up. */
struct stripes {
    size_t count;
    bool may_grow; /* some path has yet to answer */
    struct stripe {
        struct path *path;
        void *descriptor;
        uint64_t key;
    } entries[MAX_REGION_RAILS];
};

static struct batch_state *state_of(struct kvf_direct_batch *batch)
{
    return (void *)batch->scratch;
}

/* Pairs the Nth NIC of each side, modulo their numbers. */
static struct stripes find_stripes(struct channel *channel, const struct registration *local,
                                   const struct remote_key *remote)
{
    struct stripes stripes = {0};
    size_t pairs = local->count && remote->count ? max_u64(local->count, remote->count) : 0;
    for (size_t i = 0; i < pairs && !channel->has_ended; i++) {
        size_t ours = i % local->count;
        size_t theirs = i % remote->count;
        struct path *path = path_get(channel, local->nics[ours], remote->nics[theirs]);
        stripes.may_grow |= path && path_is_undecided(path);
        if (path && path->state == PATH_UP)
            stripes.entries[stripes.count++] =
                (struct stripe){path, descriptor_of(local->regions[ours]), remote->keys[theirs]};
    }
    return stripes;
}

const char *rma_veto(void *state, void *local_handle, struct kvf_bytes remote_key)
{
    struct remote_key key;
    if (!remote_key_parse(remote_key, &key))
        return "the peer's key is malformed";
    struct stripes stripes = find_stripes(state, local_handle, &key);
    return stripes.count || stripes.may_grow ? NULL
                                             : "no path between the NICs nearest the memory works";
}

static bool post_on(const struct stripe *stripe, struct kvf_direct_batch *batch, size_t length)
{
    struct batch_state *state = state_of(batch);
    struct path *path = stripe->path;
    if (path->state != PATH_UP || (batch->op == KVF_WRITE && !path_knows_put_target(path)))
        return false;
    struct destination *to = batch->op == KVF_WRITE ? &path->put_target : &path->receiver;
    struct operation *operation = operation_begin(path, to);
    if (!operation)
        return false;
    operation->batch = batch;
    void *descriptor = stripe->descriptor;
    const struct iovec local = {(char *)batch->local[state->block] + state->offset, length};
    const struct fi_rma_iov remote = {batch->remote[state->block] + state->offset - state->key.base,
                                      length, stripe->key};
    const struct fi_msg_rma message = {.msg_iov = &local,
                                       .desc = &descriptor,
                                       .iov_count = 1,
                                       .addr = to->address,
                                       .rma_iov = &remote,
                                       .rma_iov_count = 1,
                                       .context = &operation->context};
    /* Nothing is ordered, so only each put's own completion can say that it has landed. */
    struct fid_ep *sender = path->rail->sender.ep;
    ssize_t result = batch->op == KVF_WRITE
                         ? fi_writemsg(sender, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                         : fi_readmsg(sender, &message, FI_COMPLETION);
    if (result && result != -FI_EAGAIN)
        state->error = (int)-result;
    if (!operation_posted(operation, result))
        return false;
    path->rma_operations++;
    state->operations++;
    return true;
}

/* Puts and gets leave a rail room for frames and PINGs. Of the rest, a path leaves as much as it
 * has taken, so that one whose peer is silent does not shut the others out. */
static bool has_room(const struct path *path)
{
    const struct rail *rail = path->rail;
    return rail->active_count + path->rma_operations < rail->port->backend->queue_depth * 3 / 4;
}

static bool post_next(struct channel *channel, const struct stripes *stripes,
                      struct kvf_direct_batch *batch)
{
    struct batch_state *state = state_of(batch);
    size_t whole = batch->lengths[state->block];
    size_t length = whole - state->offset;
    if (whole >= channel->port->backend->striping_threshold) {
        size_t share = (whole + stripes->count - 1) / stripes->count;
        length = min_u64(length, (share + STRIPE_ALIGNMENT - 1) & ~(size_t)(STRIPE_ALIGNMENT - 1));
    }
    for (size_t tries = 0; tries < stripes->count; tries++) {
        const struct stripe *stripe = &stripes->entries[channel->turn++ % stripes->count];
        if (!has_room(stripe->path) || !post_on(stripe, batch, length))
            continue;
        state->offset += length;
        if (state->offset == whole) {
            state->offset = 0;
            state->block++;
        }
        return true;
    }
    return false;
}

static bool has_lease(struct channel *channel, struct batch_state *state)
{
    const struct lease *lease =
        state->lease ? &channel->leases[state->lease - 1] : lease_take(channel, state->key.keys[0]);
    state->lease = lease ? (uint8_t)(lease - channel->leases + 1) : 0;
    state->has_failed |= lease && lease->is_refused;
    return lease && !lease->is_refused && lease_is_confirmed(channel, lease);
}

static void post_batch(struct channel *channel, struct kvf_direct_batch *batch)
{
    struct batch_state *state = state_of(batch);
    struct stripes stripes = find_stripes(channel, batch->local_handle, &state->key);
    state->has_failed = !stripes.count && !stripes.may_grow;
    if (channel->port->backend->needs_leases && !has_lease(channel, state))
        return;
    while (stripes.count && state->block < batch->count && post_next(channel, &stripes, batch)) {
    }
}

static kvf_status fail(struct channel *channel, struct kvf_direct_batch *batch)
{
    const struct batch_state *state = state_of(batch);
    if (state->lease && channel->leases[state->lease - 1].is_refused)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "the peer has deregistered the memory");
    channel->puts_failed |= batch->op == KVF_WRITE && (state->error || channel->has_ended);
    if (!state->error)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s",
                        channel->has_ended || !channel->link
                            ? "the connection has ended"
                            : "no path between the NICs nearest the memory works");
    kvf_set_error("RDMA failed (%s): the peer is gone, or has deregistered the memory",
                  libfabric.strerror(state->error));
    channel_end(channel, KVF_ERR_DISCONNECTED, "%s", kvf_last_error());
    return KVF_ERR_DISCONNECTED;
}

/* Ends a batch that has nothing more to do, and the flushes that then lead the list. */
static void settle(struct channel *channel, struct kvf_direct_batch *batch)
{
    struct batch_state *state = state_of(batch);
    bool is_complete = state->block == batch->count;
    bool is_waiting_flush = !batch->count && channel->batches.next != &state->node;
    if (state->operations || !(is_complete || state->has_failed) || is_waiting_flush)
        return;
    list_remove(&state->node);
    /* The lease's slot keeps what fail() reads, until it is taken again. */
    if (state->lease)
        lease_drop(channel, &channel->leases[state->lease - 1]);
    if (!batch->count && channel->puts_failed)
        kvf_direct_done(batch, KVF_FAIL(KVF_ERR_DISCONNECTED, "an earlier put has failed"));
    else
        kvf_direct_done(batch, is_complete ? KVF_OK : fail(channel, batch));
}

bool rma_flush(struct channel *channel)
{
    bool is_blocked = false;
    LIST_FOR_EACH (node, &channel->batches) {
        struct batch_state *state = CONTAINER_OF(node, struct batch_state, node);
        struct kvf_direct_batch *batch = CONTAINER_OF(state, struct kvf_direct_batch, scratch);
        state->has_failed |= channel->has_ended || !channel->link;
        if (!is_blocked && !state->has_failed && !state->must_restart &&
            state->block < batch->count) {
            post_batch(channel, batch);
            is_blocked = !state->has_failed && state->block < batch->count;
        }
        settle(channel, batch);
    }
    return !is_blocked;
}

void rma_post(void *state, struct kvf_direct_batch *batch)
{
    struct channel *channel = state;
    struct batch_state *ours = state_of(batch);
    *ours = (struct batch_state){0};
    ours->has_failed = batch->count && !remote_key_parse(batch->remote_key, &ours->key);
    list_append(&channel->batches, &ours->node);
    /* Behind a backlog it could not be posted anyway. */
    if (!list_is_linked(&channel->backlog_node) && !rma_flush(channel))
        channel_wake(channel);
    port_tick_by(channel->port, now_of(channel->port) + TICK_NS);
}

void rma_done(struct operation *operation, int error)
{
    struct path *path = operation->path;
    struct batch_state *state = state_of(operation->batch);
    path->rma_operations--;
    state->operations--;
    if (error && error != FI_ECANCELED) {
        state->error = error;
        path_suspect(path);
    }
    state->must_restart |= error != 0;
    if (state->operations)
        return;
    /* Moving a block twice does no harm, so the whole batch starts again. */
    if (state->must_restart) {
        state->must_restart = false;
        state->block = 0;
        state->offset = 0;
        /* With a lease the key is valid, and the peer has only reset its receiver. */
        state->has_failed |= !state->lease && ++state->retransmissions > MAX_RETRANSMISSIONS;
    }
    channel_wake(path->channel);
}
