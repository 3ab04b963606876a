/* Requests to files and objects, which go to the storage engine instead of a worker. */
#include "core/xfer.h"

kvf_status check_storage_sides(const struct peer *peer, kvf_mem_type local, kvf_mem_type remote)
{
    if (is_storage_type(local))
        return KVF_FAIL(KVF_ERR_INVALID,
                        "%s memory must be the remote side, with the agent itself as the peer",
                        mem_type_name(local));
    if (is_storage_type(remote) && !peer->shared.is_self)
        return KVF_FAIL(KVF_ERR_NOT_FOUND,
                        "%s memory is reached with the agent itself as the peer, not with '%s'",
                        mem_type_name(remote), peer->shared.name);
    return KVF_OK;
}

/* As many as merging would have left in a request between agents. */
static uint64_t count_descriptors(const struct plan *plan, bool merge)
{
    uint64_t count = 0;
    const struct segment *last = NULL;
    for (const struct segment *next = plan->segments; next < plan->segments + plan->count; next++) {
        if (!next->length)
            continue;
        bool continues = merge && last;
        for (enum side side = LOCAL; continues && side < SIDES; side++)
            continues = last->address[side] + last->length == next->address[side] &&
                        last->device[side] == next->device[side];
        count += !continues;
        last = next;
    }
    return count;
}

kvf_status xfer_prepare_storage(kvf_xfer *xfer, bool merge)
{
    xfer->descriptors = count_descriptors(&xfer->request.plan, merge);
    return io_request_create(xfer->backend->storage, &xfer->request);
}

kvf_status kvf_xfer_outcomes(kvf_xfer *xfer, kvf_status *outcomes, size_t count)
{
    kvf_status status = xfer && outcomes ? agent_check_ours(xfer->agent)
                                         : KVF_FAIL(KVF_ERR_INVALID, "xfer or outcomes is NULL");
    if (status)
        return status;
    if (count != xfer->pairs)
        return KVF_FAIL(KVF_ERR_INVALID, "the request has %zu descriptors, not %zu", xfer->pairs,
                        count);
    pthread_mutex_lock(&xfer->lock);
    kvf_status result = xfer_status(xfer);
    if (result == KVF_IN_PROGRESS)
        status = KVF_FAIL(KVF_ERR_ACTIVE, "the request is still running");
    else if (result == KVF_ERR_NOT_POSTED)
        status = KVF_FAIL(result, "the request has not been posted");
    bool knows_each = !status && result && xfer->request.route == KVF_ROUTE_STORAGE;
    for (size_t i = 0; !status && i < count; i++)
        outcomes[i] = knows_each ? (kvf_status)xfer->request.io->outcomes[i] : result;
    pthread_mutex_unlock(&xfer->lock);
    return status;
}
