/* Multipart uploads. The first thread to bring a part starts one, and the last one seals it. */
#include "backends/obj/obj.h"
#include "sys/clock.h"

#include <sodium.h>
#include <stdlib.h>

#define ABORT_PATIENCE_NS SECOND
#define SWEEP_INTERVAL_NS (10 * SECOND)
#define ID_QUERY_BYTES (3 * MOST_UPLOAD_ID_BYTES + 16)

struct upload {
    struct store *store;
    struct list node;
    kvf_status status; /* of starting it */
    char error[ERROR_TEXT_BYTES];
    char key[MOST_KEY_BYTES + 1];
    char id_query[ID_QUERY_BYTES]; /* "uploadId=..." */
    char mark[MARK_BYTES];
    unsigned parts;
    char etags[][ETAG_BYTES];
};

static kvf_status start(struct channel *channel, struct batch *batch, struct upload *upload)
{
    unsigned char mark[MARK_BYTES / 2];
    randombytes_buf(mark, sizeof mark);
    sodium_bin2hex(upload->mark, MARK_BYTES, mark, sizeof mark);
    struct call call = {.method = "POST",
                        .key = upload->key,
                        .query = "uploads=",
                        .mark = upload->mark,
                        .is_worth_awaiting = true};
    kvf_status status = call_run(channel, patience_of(batch), &call);
    batch->operations += call.attempts;
    if (status)
        return status;
    char id[MOST_UPLOAD_ID_BYTES];
    if (!answer_find(&call.answer, "UploadId", id, sizeof id) || !*id)
        return KVF_FAIL(KVF_ERR_BACKEND, "the server gave no id for the upload");
    uri_encode(stpcpy(upload->id_query, "uploadId="), id, false);
    return KVF_OK;
}

/* NULL when out of memory. */
static struct upload *join(struct channel *channel, struct batch *batch, const char *key)
{
    struct object_work *object = batch->object;
    pthread_mutex_lock(&object->lock);
    struct upload *upload = object->upload;
    if (!upload) {
        upload = object->upload = calloc(1, sizeof *upload + (size_t)object->parts * ETAG_BYTES);
        if (upload) {
            upload->store = channel->store;
            upload->parts = object->parts;
            snprintf(upload->key, sizeof upload->key, "%s", key);
            upload->status = start(channel, batch, upload);
            snprintf(upload->error, sizeof upload->error, "%s", kvf_last_error());
        }
    }
    pthread_mutex_unlock(&object->lock);
    return upload;
}

kvf_status upload_part(struct channel *channel, struct batch *batch, const struct extent *extent)
{
    struct upload *upload = join(channel, batch, key_of(extent));
    if (!upload)
        return FAIL_NO_MEMORY("an upload");
    if (upload->status)
        return KVF_FAIL(upload->status, "cannot start a multipart upload: %s", upload->error);

    unsigned index = (unsigned)(extent->offset / batch->object->part_bytes);
    char query[ID_QUERY_BYTES + 32];
    snprintf(query, sizeof query, "partNumber=%u&%s", index + 1, upload->id_query);
    struct call call = {.method = "PUT",
                        .key = upload->key,
                        .query = query,
                        .vectors = extent->vectors,
                        .length = extent->length,
                        .is_worth_awaiting = true};
    kvf_status status = call_run(channel, patience_of(batch), &call);
    batch->operations += call.attempts;
    if (!status && (!*call.answer.etag || strpbrk(call.answer.etag, "<>&")))
        status = KVF_FAIL(KVF_ERR_BACKEND, "the server gave it no usable ETag");
    if (status)
        return KVF_FAIL(status, "part %u of %u: %s", index + 1, upload->parts, kvf_last_error());
    memcpy(upload->etags[index], call.answer.etag, ETAG_BYTES);
    return KVF_OK;
}

/* Where the first answer was lost, many servers no longer know the upload when they are asked
 * again. That an object has its key proves nothing, since it may be an older one. */
static bool has_arrived(struct channel *channel, const struct batch *batch,
                        const struct upload *upload, kvf_status failure)
{
    struct patience patience = patience_of(batch);
    if (failure != KVF_ERR_BACKEND) /* the server may be gone, and has had its time */
        patience.deadline_ns = clock_ns() + ABORT_PATIENCE_NS;
    struct call call = {.method = "HEAD", .key = upload->key};
    calls_run(channel, patience, &call, 1);
    return !call.status && strcmp(call.answer.mark, upload->mark) == 0;
}

static kvf_status complete(struct channel *channel, const struct batch *batch,
                           const struct upload *upload)
{
    char *text = malloc((size_t)(upload->parts + 1) * (ETAG_BYTES + 80));
    if (!text)
        return FAIL_NO_MEMORY("an upload");
    char *end = stpcpy(text, "<CompleteMultipartUpload>");
    for (unsigned i = 0; i < upload->parts; i++)
        end += snprintf(end, ETAG_BYTES + 80,
                        "<Part><PartNumber>%u</PartNumber><ETag>%s</ETag></Part>", i + 1,
                        upload->etags[i]);
    end = stpcpy(end, "</CompleteMultipartUpload>");

    struct iovec body = {text, (size_t)(end - text)};
    struct call call = {.method = "POST",
                        .key = upload->key,
                        .query = upload->id_query,
                        .vectors = &body,
                        .length = body.iov_len,
                        .may_take_long = true,
                        .is_worth_awaiting = true};
    kvf_status status = call_run(channel, patience_of(batch), &call);
    free(text);
    if (!status && !strstr(call.answer.text, "<CompleteMultipartUploadResult"))
        status = KVF_ERR_BACKEND;
    if (!status || has_arrived(channel, batch, upload, status))
        return KVF_OK;
    return KVF_FAIL(status, "cannot complete the upload of object '%.200s': %s", upload->key,
                    call.status ? call.error : "the server did not confirm it");
}

/* KVF_ERR_BACKEND means that trying again will not help. */
static kvf_status abort_upload(struct channel *channel, const struct upload *upload,
                               uint64_t deadline_ns)
{
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    struct call call = {.method = "DELETE", .key = upload->key, .query = upload->id_query};
    kvf_status status = call_run(channel, (struct patience){.deadline_ns = deadline_ns}, &call);
    if (call.answer.http_status == 404)
        return KVF_OK;
    return status == KVF_ERR_BACKEND && call.may_pass ? KVF_ERR_BUSY : status;
}

static void abandon(struct upload *upload)
{
    struct store *store = upload->store;
    pthread_mutex_lock(&store->lock);
    list_append(&store->abandoned, &upload->node);
    pthread_mutex_unlock(&store->lock);
}

kvf_status upload_seal(void *channel, const struct batch *batch, bool keep)
{
    struct upload *upload = batch->object->upload;
    batch->object->upload = NULL;
    if (!upload || upload->status) {
        free(upload);
        return KVF_OK;
    }
    kvf_status status = keep ? complete(channel, batch, upload) : KVF_OK;
    char error[ERROR_TEXT_BYTES];
    snprintf(error, sizeof error, "%s", kvf_last_error());
    if ((keep && !status) ||
        abort_upload(channel, upload, clock_ns() + ABORT_PATIENCE_NS) == KVF_OK)
        free(upload);
    else
        abandon(upload);
    return status ? KVF_FAIL(status, "%s", error) : KVF_OK;
}

static struct upload *take_abandoned(struct store *store)
{
    pthread_mutex_lock(&store->lock);
    struct list *node = list_pop(&store->abandoned);
    pthread_mutex_unlock(&store->lock);
    return node ? CONTAINER_OF(node, struct upload, node) : NULL;
}

static void plan_sweep(struct store *store, uint64_t next_ns)
{
    pthread_mutex_lock(&store->lock);
    store->next_sweep_ns = next_ns;
    pthread_mutex_unlock(&store->lock);
}

bool uploads_want_sweep(struct store *store)
{
    pthread_mutex_lock(&store->lock);
    bool is_due = !list_is_empty(&store->abandoned) && clock_ns() >= store->next_sweep_ns;
    if (is_due)
        store->next_sweep_ns = NEVER;
    pthread_mutex_unlock(&store->lock);
    return is_due;
}

void uploads_sweep(struct store *store, struct channel *channel, bool is_last_time)
{
    uint64_t deadline_ns = clock_ns() + ABORT_PATIENCE_NS;
    for (struct upload *upload; (upload = take_abandoned(store));) {
        kvf_status status = abort_upload(channel, upload, deadline_ns);
        bool is_refused = status == KVF_ERR_BACKEND;
        if (status && !is_refused && !is_last_time) {
            abandon(upload);
            plan_sweep(store, clock_ns() + SWEEP_INTERVAL_NS);
            return;
        }
        if (status)
            kvf_log(KVF_LOG_WARN, "the parts of object '%.200s' (%.300s) stay on the server: %s",
                    upload->key, upload->id_query, kvf_last_error());
        free(upload);
    }
    plan_sweep(store, 0);
}
