/* Turning descriptors or indices into a request's plan. */
#include "base/sized.h"
#include "core/descriptor.h"
#include "core/prepared.h"
#include "core/xfer.h"

#include <stdlib.h>

enum joining {
    MERGE,
    KEEP_APART,
    KEEP_ALL /* empty ones too, so that storage can tell each pair's outcome */
};

struct draft {
    kvf_xfer *xfer;
    struct backend_choice choice;
    bool merge;
    enum joining joining;
};

void xfer_free(kvf_xfer *xfer)
{
    if (xfer->message != xfer->short_message)
        free(xfer->message);
    io_request_free(xfer->request.io);
    free(xfer->request.child);
    stripes_free(xfer);
    pthread_mutex_destroy(&xfer->lock);
    peer_drop(xfer->peer);
    agent_drop(xfer->agent);
    free(xfer);
}

static kvf_status begin_draft(kvf_agent *agent, struct peer *peer, kvf_op op,
                              const kvf_mem_type types[SIDES], size_t count,
                              const struct kvf_xfer_opts *user_opts, struct draft *draft)
{
    struct kvf_xfer_opts opts;
    bool is_storage = is_storage_type(types[REMOTE]);
    kvf_status status = agent_check_ours(agent);
    if (!status)
        status = sized_read(&opts, sizeof opts, user_opts);
    if (!status)
        status = check_flags(opts.flags, KVF_XFER_NO_MERGE);
    if (!status)
        status = peer_check_present(&peer->shared);
    if (!status)
        status = check_storage_sides(peer, types[LOCAL], types[REMOTE]);
    if (!status)
        status = is_storage ? agent_choose_backends(agent, opts.backends, &draft->choice)
                            : agent_choose_network(agent, opts.backends, &draft->choice);
    if (status)
        return status;
    if (op != KVF_READ && op != KVF_WRITE)
        return KVF_FAIL(KVF_ERR_INVALID, "%d is neither KVF_READ nor KVF_WRITE", (int)op);
    if (opts.priority < KVF_PRIORITY_LOW || opts.priority > KVF_PRIORITY_HIGH)
        return KVF_FAIL(KVF_ERR_INVALID, "%" PRId64 " is not a kvf_priority", opts.priority);
    if (!count)
        return KVF_FAIL(KVF_ERR_INVALID, "a request needs at least one descriptor");

    kvf_xfer *xfer = count < SIZE_MAX / 2 / sizeof(struct segment)
                         ? malloc(sizeof *xfer + (count + MAX_STRIPES) * sizeof(struct segment))
                         : NULL;
    if (!xfer)
        return FAIL_NO_MEMORY("a request");
    memset(xfer, 0, sizeof *xfer);
    atomic_init(&xfer->state, STATE_OF(KVF_ERR_NOT_POSTED));
    pthread_mutex_init(&xfer->lock, NULL);
    agent_hold(agent);
    peer_hold(&peer->shared);
    xfer->agent = agent;
    xfer->peer = peer;
    xfer->pairs = count;
    xfer->request.op = op;
    xfer->request.regions[LOCAL] = &agent->shared.regions;
    xfer->request.regions[REMOTE] = peer->shared.regions;
    xfer->request.priority = (kvf_priority)opts.priority;
    xfer->request.plan = (struct plan){
        .type = {types[LOCAL], types[REMOTE]}, .segments = xfer->segments, .shortest = UINT64_MAX};
    draft->xfer = xfer;
    draft->merge = !(opts.flags & KVF_XFER_NO_MERGE);
    draft->joining = is_storage ? KEEP_ALL : draft->merge ? MERGE : KEEP_APART;
    return KVF_OK;
}

static kvf_status pick_endpoints(kvf_xfer *xfer)
{
    struct backend *backend = xfer->backend;
    xfer->descriptors = xfer->request.plan.count;
    struct endpoint_choice choice = backend_pick_endpoints(backend, xfer->descriptors);
    struct endpoint *endpoints = xfer->peer->endpoints[backend->index] + choice.start;
    xfer->request.endpoint = &endpoints[choice.first];
    kvf_status status = stripes_prepare(xfer, endpoints, choice.count);
    return status ? status : request_alloc_child(&xfer->request);
}

/* The backends that take the request's remote memory, which empty descriptors leave open. */
static uint32_t backends_for_type(const kvf_xfer *xfer)
{
    uint32_t backends = 0;
    for (unsigned i = 0; i < xfer->agent->backend_count; i++)
        backends |=
            (xfer->agent->backends[i]->type->mem_types >> xfer->request.plan.type[REMOTE] & 1) << i;
    return backends;
}

static kvf_status end_draft(struct draft *draft, kvf_status status, uint32_t backends,
                            kvf_xfer **xfer_out)
{
    kvf_xfer *xfer = draft->xfer;
    bool is_storage = draft->joining == KEEP_ALL;
    if (is_storage)
        backends &= backends_for_type(xfer);
    if (!status)
        status =
            peer_pick_backend(xfer->agent, xfer->peer, &draft->choice, backends, &xfer->backend);
    for (enum side side = LOCAL; !status && side < SIDES; side++)
        xfer->request.filter[side].backends = 1U << xfer->backend->index;
    if (!status)
        status = xfer_classify(xfer);
    if (!status && xfer->peer->shared.is_self && !is_storage)
        status =
            plan_check_overlap(&xfer->request.plan, xfer->request.op == KVF_READ ? LOCAL : REMOTE);
    if (!status)
        status = is_storage ? xfer_prepare_storage(xfer, draft->merge) : pick_endpoints(xfer);
    if (status) {
        agent_result(xfer->agent, status);
        xfer_free(xfer);
        return status;
    }
    *xfer_out = xfer;
    return KVF_OK;
}

static inline bool continues(const struct segment *last, enum side side, struct kvf_desc desc)
{
    return last->address[side] + last->length == desc.address && last->device[side] == desc.device;
}

static inline kvf_status add_pair(struct plan *plan, enum joining joining, size_t position,
                                  struct kvf_desc local, struct kvf_desc remote)
{
    if (local.length != remote.length)
        return KVF_FAIL(KVF_ERR_INVALID,
                        "pair %zu has %" PRIu64 " bytes on the local side and %" PRIu64
                        " on the remote side",
                        position, local.length, remote.length);
    if (!local.length && joining != KEEP_ALL)
        return KVF_OK;
    if (__builtin_add_overflow(plan->bytes, local.length, &plan->bytes))
        return KVF_FAIL(KVF_ERR_INVALID, "the request's length overflows at pair %zu", position);

    struct segment *next = plan->segments + plan->count;
    if (joining == MERGE && plan->count && continues(next - 1, LOCAL, local) &&
        continues(next - 1, REMOTE, remote)) {
        (--next)->length += local.length;
    } else {
        *next = (struct segment){
            local.length, {local.address, remote.address}, {local.device, remote.device}};
        plan->count++;
    }
    plan->shortest = min_u64(plan->shortest, local.length);
    plan->longest = max_u64(plan->longest, next->length);
    return KVF_OK;
}

/* Checks the caller's descriptors, and ties the request to the regions that there are now. With
 * NULL, checks the plan's against those regions. */
static kvf_status check_side(kvf_xfer *xfer, enum side side, const struct kvf_desc *descs,
                             size_t count, uint32_t *backends)
{
    struct region_map *map = xfer->request.regions[side];
    struct coverage coverage = {map,
                                side == LOCAL ? NULL : xfer->peer->shared.name,
                                xfer->request.plan.type[side],
                                *backends,
                                descs ? UINT64_MAX : xfer->request.filter[side].last_stamp,
                                NULL};
    kvf_status status = KVF_OK;
    pthread_rwlock_rdlock(&map->lock);
    for (size_t i = 0; !status && i < count; i++) {
        const struct segment *segment = &xfer->segments[i];
        status = coverage_check(&coverage,
                                descs ? descs[i]
                                      : (struct kvf_desc){segment->address[side], segment->length,
                                                          segment->device[side]},
                                i);
    }
    if (descs)
        xfer->request.filter[side].last_stamp = atomic_load(&map->insertions);
    if (!status)
        xfer->removals[side] = atomic_load(&map->removals);
    pthread_rwlock_unlock(&map->lock);
    *backends = coverage.backends;
    return status;
}

kvf_status xfer_recheck(kvf_xfer *xfer, uint32_t *backends)
{
    kvf_status status = KVF_OK;
    bool changed = false;
    for (enum side side = LOCAL; !status && side < SIDES; side++) {
        if (atomic_load(&xfer->request.regions[side]->removals) == xfer->removals[side])
            continue;
        changed = true;
        status = check_side(xfer, side, NULL, xfer->request.plan.count, backends);
    }
    if (status || !changed || !xfer->backend)
        return status;
    status = xfer_classify(xfer);
    if (!status && xfer->request.io)
        status = io_request_classify(xfer->request.io);
    /* After a failure the next post must check the plan again. */
    xfer->removals[LOCAL] -= status != KVF_OK;
    return status;
}

static kvf_status bad_index(const char *side, size_t position, int64_t index, const kvf_list *list)
{
    return KVF_FAIL(KVF_ERR_INVALID,
                    "%s index %" PRId64 ", at position %zu, is out of range for a list of %" PRIu64,
                    side, index, position, list->length);
}

static kvf_status pick_pairs(struct draft *draft, const kvf_list *local,
                             const int64_t *local_indices, const kvf_list *remote,
                             const int64_t *remote_indices, size_t count)
{
    /* Copies, which the compiler can keep in registers across the stores to the segments. */
    struct plan plan = draft->xfer->request.plan;
    const kvf_list lists[SIDES] = {*local, *remote};
    for (size_t i = 0; i < count; i++) {
        int64_t here = local_indices[i];
        int64_t there = remote_indices[i];
        if ((uint64_t)here >= lists[LOCAL].length)
            return bad_index("local", i, here, local);
        if ((uint64_t)there >= lists[REMOTE].length)
            return bad_index("remote", i, there, remote);
        kvf_status status =
            add_pair(&plan, draft->joining, i, list_block(&lists[LOCAL], (uint64_t)here),
                     list_block(&lists[REMOTE], (uint64_t)there));
        if (status)
            return status;
    }
    draft->xfer->request.plan = plan;
    return KVF_OK;
}

kvf_status kvf_xfer_pick(kvf_op op, const kvf_list *local, const int64_t *local_indices,
                         const kvf_list *remote, const int64_t *remote_indices, size_t count,
                         const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    if (!local || !remote || !xfer_out || (count && (!local_indices || !remote_indices)))
        return KVF_FAIL(KVF_ERR_INVALID, "a list, its indices or xfer_out is NULL");
    if (local->peer || !remote->peer)
        return KVF_FAIL(KVF_ERR_INVALID, "the %s list was prepared for the other side",
                        local->peer ? "local" : "remote");
    if (local->agent != remote->agent)
        return KVF_FAIL(KVF_ERR_INVALID, "the two lists belong to different agents");
    struct draft draft;
    const kvf_mem_type types[SIDES] = {local->type, remote->type};
    kvf_status status = begin_draft(local->agent, remote->peer, op, types, count, opts, &draft);
    if (status)
        return agent_result(local->agent, status);

    kvf_xfer *xfer = draft.xfer;
    xfer->removals[LOCAL] = local->removals;
    xfer->removals[REMOTE] = remote->removals;
    xfer->request.filter[LOCAL].last_stamp = local->last_stamp;
    xfer->request.filter[REMOTE].last_stamp = remote->last_stamp;
    uint32_t backends = local->backends & remote->backends;
    status = pick_pairs(&draft, local, local_indices, remote, remote_indices, count);
    if (!status)
        status = xfer_recheck(xfer, &backends);
    return end_draft(&draft, status, backends, xfer_out);
}

kvf_status kvf_xfer_create(kvf_agent *agent, kvf_op op, kvf_mem_type local_type,
                           const struct kvf_desc *local, const char *peer_name,
                           kvf_mem_type remote_type, const struct kvf_desc *remote, size_t count,
                           const struct kvf_xfer_opts *opts, kvf_xfer **xfer_out)
{
    if (!xfer_out || (count && (!local || !remote)))
        return KVF_FAIL(KVF_ERR_INVALID, "the descriptors or xfer_out is NULL");
    struct peer *peer;
    kvf_status status = check_mem_type(local_type);
    if (!status)
        status = check_mem_type(remote_type);
    if (!status)
        status = agent_hold_peer(agent, peer_name, &peer);
    if (status)
        return agent_result(agent, status);
    struct draft draft;
    const kvf_mem_type types[SIDES] = {local_type, remote_type};
    status = begin_draft(agent, peer, op, types, count, opts, &draft);
    uint32_t backends = peer->backends;
    peer_drop(peer);
    if (status)
        return agent_result(agent, status);

    struct plan *plan = &draft.xfer->request.plan;
    for (size_t i = 0; !status && i < count; i++)
        status = add_pair(plan, draft.joining, i, local[i], remote[i]);
    if (!status)
        status = check_side(draft.xfer, LOCAL, local, count, &backends);
    if (!status)
        status = check_side(draft.xfer, REMOTE, remote, count, &backends);
    return end_draft(&draft, status, backends, xfer_out);
}
