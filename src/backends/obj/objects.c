/* Reading, writing and finding objects. */
#include "backends/obj/obj.h"

#include <stdlib.h>

/* The ranges of one request must come from one version of the object. */
static kvf_status check_version(struct object_work *object, const char *etag)
{
    uint64_t version = 1;
    for (; *etag; etag++)
        version = mix_u64(version + (unsigned char)*etag);
    pthread_mutex_lock(&object->lock);
    object->version = object->version ? object->version : version;
    bool is_same = object->version == version;
    pthread_mutex_unlock(&object->lock);
    return is_same ? KVF_OK
                   : KVF_FAIL(KVF_ERR_BACKEND, "the object was replaced while it was read");
}

static kvf_status move(struct channel *channel, struct batch *batch, struct extent *extent)
{
    bool is_read = batch->op == KVF_READ;
    struct call call = {.method = is_read ? "GET" : "PUT",
                        .key = key_of(extent),
                        .vectors = extent->vectors,
                        .offset = extent->offset,
                        .length = extent->length};
    kvf_status status = call_run(channel, patience_of(batch), &call);
    batch->operations += call.attempts;
    if (!is_read || !call.tape.position || (status && status != KVF_ERR_NOT_FOUND))
        return status;
    kvf_status changed = check_version(batch->object, call.answer.etag);
    extent->done = changed ? 0 : call.tape.position;
    return changed ? changed : status;
}

void objects_run(void *argument, struct batch *batch)
{
    struct channel *channel = argument;
    batch->how = channel->store->how;
    for (struct extent *extent = batch->extents; extent < batch->extents + batch->count; extent++) {
        kvf_status status = batch->object->parts > 1 ? upload_part(channel, batch, extent)
                                                     : move(channel, batch, extent);
        if (status) {
            extent_fail(batch, extent, status);
            continue;
        }
        extent->done = extent->length;
        /* The server has just answered, so this is the time. */
        uploads_sweep(channel->store, channel, false);
    }
}

/* The answer to a HEAD has no body, and so cannot say whether it is the bucket that is missing. */
static kvf_status check_bucket(struct channel *channel, const struct batch *batch)
{
    struct call call = {.method = "HEAD"};
    if (atomic_load(&channel->store->bucket_exists))
        return KVF_OK;
    kvf_status status = call_run(channel, patience_of(batch), &call);
    if (status && call.answer.http_status != 403) /* a policy may allow objects alone */
        return status;
    atomic_store(&channel->store->bucket_exists, true);
    return KVF_OK;
}

static kvf_status query_some(struct channel *channel, const struct batch *batch,
                             const char *const *keys, size_t count, struct kvf_stored *answers)
{
    struct call *calls = calloc(count, sizeof *calls);
    if (!calls)
        return FAIL_NO_MEMORY("a query");
    for (size_t i = 0; i < count; i++) {
        calls[i].method = "HEAD";
        calls[i].key = keys[i];
    }
    calls_run(channel, patience_of(batch), calls, count);
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < count; i++) {
        const struct call *call = &calls[i];
        if (call->status == KVF_ERR_NOT_FOUND)
            status = check_bucket(channel, batch);
        else if (call->status)
            status = KVF_FAIL(call->status, "%s", call->error);
        else
            answers[i] = (struct kvf_stored){.exists = 1,
                                             .length = call->answer.object_length,
                                             .modified_s = call->answer.modified_s};
        if (status)
            status = KVF_FAIL(KVF_ERR_BACKEND, "cannot look for object '%.200s': %s", keys[i],
                              kvf_last_error());
    }
    free(calls);
    return status;
}

kvf_status objects_query(void *backend, const struct batch *batch, const char *const *keys,
                         size_t count, struct kvf_stored *answers)
{
    struct store *store = backend;
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < count; i++)
        status = check_key(keys[i]);
    if (status)
        return status;

    pthread_mutex_lock(&store->lock);
    struct list *node = list_pop(&store->spare_channels);
    pthread_mutex_unlock(&store->lock);
    struct channel *channel = node ? CONTAINER_OF(node, struct channel, node) : NULL;
    status = channel ? KVF_OK : channel_new(store, &channel);
    if (status)
        return status;
    for (size_t first = 0; !status && first < count; first += MOST_CALLS_AT_ONCE)
        status = query_some(channel, batch, keys + first,
                            min_u64(count - first, MOST_CALLS_AT_ONCE), answers + first);
    pthread_mutex_lock(&store->lock);
    list_append(&store->spare_channels, &channel->node);
    pthread_mutex_unlock(&store->lock);
    return status;
}

kvf_status check_key(const char *key)
{
    if (strlen(key) > MOST_KEY_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "a key can have %d bytes, and '%.40s...' has %zu",
                        MOST_KEY_BYTES, key, strlen(key));
    return KVF_OK;
}
