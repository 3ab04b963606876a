/* Reading, writing and finding objects. */
#include "backends/obj/obj.h"

#include <stdlib.h>

/* The ranges of one request must come from one version of the object. */
static kvf_status check_version(struct kvf_object *object, const char *etag)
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

/* The extents' vectors, with one for each gap. The caller frees them. */
static struct iovec *join_vectors(const struct kvf_batch *batch)
{
    size_t count = batch->count;
    for (size_t i = 0; i < batch->count; i++)
        count += batch->extents[i].vector_count;
    struct iovec *vectors = calloc(count + 1, sizeof *vectors);
    struct iovec *next = vectors;
    for (size_t i = 0; vectors && i < batch->count; i++) {
        const struct kvf_extent *extent = &batch->extents[i];
        if (i)
            next++->iov_len = extent->offset - extent[-1].offset - extent[-1].length;
        next = mempcpy(next, extent->vectors, extent->vector_count * sizeof *next);
    }
    return vectors;
}

/* The request's last GET checks an object that came in several. Only a HEAD tells the checksum of
 * one that went up in parts. */
static kvf_status check_object(struct session *session, const struct call *get)
{
    uint32_t crc;
    if (!checksum_add_range(session->batch->object, get, &crc))
        return KVF_OK;
    if (*get->response.own_crc)
        return checksum_check_object(get, crc);
    struct call head = {.method = "HEAD", .key = get->key, .checked_bytes = get->checked_bytes};
    kvf_status status = call_run(session, &head);
    if (status && status != KVF_ERR_NOT_FOUND)
        return KVF_FAIL(status, "cannot ask for its checksum: %s", head.error);
    /* Otherwise it has been removed or replaced since, and its checksum with it. */
    bool is_there = !status && strcmp(head.response.etag, get->response.etag) == 0;
    return is_there ? checksum_check_object(&head, crc) : KVF_OK;
}

/* One ranged GET for the whole batch. */
static kvf_status get(struct session *session, struct kvf_batch *batch, const char *key)
{
    const struct kvf_extent *last = &batch->extents[batch->count - 1];
    if (last->offset + last->length > INT64_MAX)
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "it reaches past the end of any object");
    struct iovec *vectors = join_vectors(batch);
    if (!vectors)
        return FAIL_NO_MEMORY("a batch");
    struct call call = {.method = "GET",
                        .key = key,
                        .vectors = vectors,
                        .offset = batch->extents->offset,
                        .length = last->offset + last->length - batch->extents->offset};
    if (session->store->account.checks_downloads)
        call.checked_bytes = batch->object->length;
    kvf_status status = call_run(session, &call);
    free(vectors);
    if (!call.cursor.position || (status && status != KVF_ERR_NOT_FOUND))
        return status;
    if (check_version(batch->object, call.response.etag))
        return KVF_ERR_BACKEND;
    kvf_status checked = check_object(session, &call);
    batch->fails_object = checked;
    if (checked)
        return checked;
    uint64_t reached = call.offset + call.cursor.position;
    for (struct kvf_extent *extent = batch->extents; extent <= last; extent++)
        extent->done = min_u64(max_u64(reached, extent->offset) - extent->offset, extent->length);
    return status ? KVF_FAIL(status, "%s", call.error) : KVF_OK;
}

/* A WRITE has no gaps, so its batch has one extent. */
static kvf_status put(struct session *session, const char *key)
{
    const struct kvf_extent *extent = session->batch->extents;
    struct call call = {
        .method = "PUT", .key = key, .vectors = extent->vectors, .length = extent->length};
    if (session->batch->object->parts > 1)
        return upload_part(session, key);
    call.not_before_ns = late_puts_end_ns(session->store, key);
    return call_run(session, &call);
}

void objects_run(struct kvf_batch *batch)
{
    struct session session = session_of(batch);
    char key[MAX_KEY_BYTES + 1];
    kvf_status status = key_for_store(session.store, batch->extents->file->name, key);
    if (!status)
        status = batch->op == KVF_READ ? get(&session, batch, key) : put(&session, key);
    batch->route_reason = session.store->route_reason;
    batch->operations = session.attempts;
    for (struct kvf_extent *extent = batch->extents; extent < batch->extents + batch->count;
         extent++) {
        if (!status)
            extent->done = extent->length;
        else if (extent->done < extent->length)
            kvf_extent_fail(batch, extent, status);
    }
    /* The server has just answered, so aborts that failed earlier may work now. */
    batch->wants_cleanup = !status && uploads_want_sweep(session.store);
}

/* A HEAD's response has no body, so it cannot say whether it is the bucket that is missing. */
static kvf_status check_bucket(struct session *session)
{
    struct call call = {.method = "HEAD"};
    if (atomic_load(&session->store->bucket_exists))
        return KVF_OK;
    kvf_status status = call_run(session, &call);
    if (status && call.response.http_status != 403) /* a policy may allow objects alone */
        return status;
    atomic_store(&session->store->bucket_exists, true);
    return KVF_OK;
}

static kvf_status query_some(struct session *session, const char *const *keys, size_t count,
                             struct kvf_stored *answers)
{
    char stored_keys[MAX_CALLS_AT_ONCE][MAX_KEY_BYTES + 1];
    struct call *calls = calloc(count, sizeof *calls);
    if (!calls)
        return FAIL_NO_MEMORY("a query");
    kvf_status status = KVF_OK;
    for (size_t i = 0; !status && i < count; i++) {
        calls[i].method = "HEAD";
        calls[i].key = stored_keys[i];
        status = key_for_store(session->store, keys[i], stored_keys[i]);
    }
    if (!status)
        calls_run(session, calls, count);
    for (size_t i = 0; !status && i < count; i++) {
        const struct call *call = &calls[i];
        if (call->status == KVF_ERR_NOT_FOUND)
            status = check_bucket(session);
        else if (call->status)
            status = KVF_FAIL(call->status, "%s", call->error);
        else
            answers[i] = (struct kvf_stored){.exists = 1,
                                             .length = call->response.object_length,
                                             .modified_s = call->response.modified_s};
        if (status)
            status = KVF_FAIL(KVF_ERR_BACKEND, "cannot look for object '%.200s': %s", keys[i],
                              kvf_last_error());
    }
    free(calls);
    return status;
}

kvf_status objects_query(const struct kvf_batch *batch, const char *const *keys, size_t count,
                         struct kvf_stored *answers)
{
    struct store *store = batch->backend;
    if (store_check_usable(store))
        return KVF_ERR_BACKEND;
    pthread_mutex_lock(&store->lock);
    struct list *node = list_pop(&store->spare_channels);
    pthread_mutex_unlock(&store->lock);
    struct session session = session_of(batch);
    session.channel =
        node ? CONTAINER_OF(node, struct channel, node) : calloc(1, sizeof(struct channel));
    if (!session.channel)
        return FAIL_NO_MEMORY("a connection");
    kvf_status status = KVF_OK;
    for (size_t first = 0; !status && first < count; first += MAX_CALLS_AT_ONCE)
        status = query_some(&session, keys + first, min_u64(count - first, MAX_CALLS_AT_ONCE),
                            answers + first);
    pthread_mutex_lock(&store->lock);
    list_append(&store->spare_channels, &session.channel->node);
    pthread_mutex_unlock(&store->lock);
    return status;
}
