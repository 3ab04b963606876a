/* Multipart uploads. The first thread to bring a part starts one, and the last one commits it. */
#include "backends/obj/obj.h"
#include "sys/identity.h"

#include <stdlib.h>

#define ABORT_TIMEOUT_NS SECOND
#define SWEEP_INTERVAL_NS (10 * SECOND)
#define PART_XML_BYTES (sizeof(struct part) + 120)
#define ID_QUERY_BYTES (3 * MAX_UPLOAD_ID_BYTES + 16)

struct upload {
    struct list node;
    kvf_status status; /* of starting it */
    char error[ERROR_TEXT_BYTES];
    char key[MAX_KEY_BYTES + 1];
    char id_query[ID_QUERY_BYTES]; /* "uploadId=..." */
    char nonce[NONCE_BYTES];
    unsigned parts;
    struct part {
        char etag[ETAG_BYTES], crc[CRC_TEXT_BYTES];
    } sent[];
};

static kvf_status start(struct session *session, struct upload *upload)
{
    uint8_t nonce[NONCE_BYTES / 2];
    kvf_status status = random_bytes(nonce, sizeof nonce);
    if (status)
        return status;
    hex_encode(upload->nonce, nonce, sizeof nonce);
    struct call call = {.method = "POST",
                        .key = upload->key,
                        .query = "uploads=",
                        .nonce = upload->nonce,
                        .is_worth_awaiting = true};
    status = call_run(session, &call);
    if (status)
        return status;
    char id[MAX_UPLOAD_ID_BYTES];
    if (!response_find(&call.response, "UploadId", id, sizeof id) || !*id)
        return KVF_FAIL(KVF_ERR_BACKEND, "the server gave no id for the upload");
    uri_encode(stpcpy(upload->id_query, "uploadId="), id, false);
    return KVF_OK;
}

/* Returns the object's upload, which the first caller starts. NULL when out of memory. */
static struct upload *join(struct session *session, const char *key)
{
    struct kvf_object *object = session->batch->object;
    pthread_mutex_lock(&object->lock);
    struct upload *upload = object->upload;
    if (!upload) {
        upload = object->upload =
            calloc(1, sizeof *upload + (size_t)object->parts * sizeof(struct part));
        if (upload) {
            upload->parts = object->parts;
            snprintf(upload->key, sizeof upload->key, "%s", key);
            upload->status = start(session, upload);
            snprintf(upload->error, sizeof upload->error, "%s", kvf_last_error());
        }
    }
    pthread_mutex_unlock(&object->lock);
    return upload;
}

kvf_status upload_part(struct session *session, const char *key)
{
    const struct kvf_batch *batch = session->batch;
    const struct kvf_extent *extent = batch->extents;
    struct upload *upload = join(session, key);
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
    kvf_status status = call_run(session, &call);
    if (!status && (!*call.response.etag || strpbrk(call.response.etag, "<>&")))
        status = KVF_FAIL(KVF_ERR_BACKEND, "the server gave it no usable ETag");
    if (status)
        return KVF_FAIL(status, "part %u of %u: %s", index + 1, upload->parts, kvf_last_error());
    memcpy(upload->sent[index].etag, call.response.etag, ETAG_BYTES);
    if (call.has_checksum_headers)
        memcpy(upload->sent[index].crc, call.body_crc, CRC_TEXT_BYTES);
    return KVF_OK;
}

/* Whether the upload has completed although the call failed. Where the first response was lost,
 * many servers no longer know the upload when they are asked again. That an object has its key
 * proves nothing, since it may be an older one. */
static bool has_arrived(struct session *session, const struct upload *upload, kvf_status failure)
{
    if (failure != KVF_ERR_BACKEND) /* the server may be gone, and has had its time */
        session->deadline_ns = clock_ns() + ABORT_TIMEOUT_NS;
    struct call call = {.method = "HEAD", .key = upload->key};
    calls_run(session, &call, 1);
    return !call.status && strcmp(call.response.nonce, upload->nonce) == 0;
}

static kvf_status complete(struct session *session, const struct upload *upload)
{
    char *text = malloc((size_t)(upload->parts + 1) * PART_XML_BYTES);
    if (!text)
        return FAIL_NO_MEMORY("an upload");
    char *end = stpcpy(text, "<CompleteMultipartUpload>");
    for (unsigned i = 0; i < upload->parts; i++) {
        const struct part *part = &upload->sent[i];
        end += snprintf(end, PART_XML_BYTES,
                        "<Part><PartNumber>%u</PartNumber><ETag>%s</ETag>%s%s%s</Part>", i + 1,
                        part->etag, *part->crc ? "<ChecksumCRC32C>" : "", part->crc,
                        *part->crc ? "</ChecksumCRC32C>" : "");
    }
    end = stpcpy(end, "</CompleteMultipartUpload>");

    struct iovec body = {text, (size_t)(end - text)};
    struct call call = {.method = "POST",
                        .key = upload->key,
                        .query = upload->id_query,
                        .vectors = &body,
                        .length = body.iov_len,
                        .not_before_ns = late_puts_end_ns(session->store, upload->key),
                        .may_take_long = true,
                        .is_worth_awaiting = true};
    kvf_status status = call_run(session, &call);
    free(text);
    if (!status && !strstr(call.response.text, "<CompleteMultipartUploadResult"))
        status = KVF_ERR_BACKEND;
    if (!status || has_arrived(session, upload, status))
        return KVF_OK;
    return KVF_FAIL(status, "cannot complete the upload of object '%.200s': %s", upload->key,
                    call.status ? call.error : "the server did not confirm it");
}

/* KVF_ERR_BACKEND means that trying again will not help. */
static kvf_status abort_upload(struct session *session, const struct upload *upload)
{
    struct call call = {.method = "DELETE", .key = upload->key, .query = upload->id_query};
    kvf_status status = call_run(session, &call);
    if (call.response.http_status == 404)
        return KVF_OK;
    return status == KVF_ERR_BACKEND && call.is_transient ? KVF_ERR_BUSY : status;
}

kvf_status upload_commit(const struct kvf_batch *batch, bool keep)
{
    struct session session = session_of(batch);
    struct upload *upload = batch->object->upload;
    if (!upload || upload->status) {
        free(upload);
        return KVF_OK;
    }
    kvf_status status = keep ? complete(&session, upload) : KVF_OK;
    char error[ERROR_TEXT_BYTES];
    snprintf(error, sizeof error, "%s", kvf_last_error());
    session.batch = NULL; /* the abort must run even if the request was stopped */
    session.deadline_ns = clock_ns() + ABORT_TIMEOUT_NS;
    if ((keep && !status) || abort_upload(&session, upload) == KVF_OK) {
        free(upload);
    } else {
        pthread_mutex_lock(&session.store->lock);
        list_append(&session.store->abandoned, &upload->node);
        pthread_mutex_unlock(&session.store->lock);
    }
    return status ? KVF_FAIL(status, "%s", error) : KVF_OK;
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
    struct session session = {store, channel, NULL, clock_ns() + ABORT_TIMEOUT_NS, 0};
    bool is_postponed = false;
    pthread_mutex_lock(&store->lock);
    while (!is_postponed && !list_is_empty(&store->abandoned)) {
        struct upload *upload = CONTAINER_OF(list_pop(&store->abandoned), struct upload, node);
        pthread_mutex_unlock(&store->lock);
        kvf_status status = abort_upload(&session, upload);
        is_postponed = status && status != KVF_ERR_BACKEND && !is_last_time;
        if (status && !is_postponed)
            kvf_log(KVF_LOG_WARN, "the parts of object '%.200s' (%.300s) stay on the server: %s",
                    upload->key, upload->id_query, kvf_last_error());
        pthread_mutex_lock(&store->lock);
        if (is_postponed)
            list_append(&store->abandoned, &upload->node);
        else
            free(upload);
    }
    store->next_sweep_ns = is_postponed ? clock_ns() + SWEEP_INTERVAL_NS : 0;
    pthread_mutex_unlock(&store->lock);
}
