/* The checksum that an upload carries, and checking a download against it. S3 has none for a range,
 * so only a request that reads a whole object can be checked. */
#include "backends/obj/obj.h"

static const char *const headers[CRC_KINDS] = {CRC32C_HEADER, "x-amz-checksum-crc32",
                                               "x-amz-checksum-crc64nvme"};

/* In base64, with the highest byte first. */
static void write_crc(enum crc_kind kind, uint64_t crc, char text[CRC_TEXT_BYTES])
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    bool is_long = kind == CRC64NVME;
    crc <<= is_long ? 0 : 32;
    for (int left = is_long ? 11 : 6; left; left--, crc <<= 6)
        *text++ = digits[crc >> 58];
    stpcpy(text, is_long ? "=" : "==");
}

static void checksum_body(struct call *call)
{
    uint64_t crc = 0;
    const struct iovec *vector = call->vectors;
    for (uint64_t left = call->length; left; left -= vector++->iov_len)
        crc = crc_update(CRC32C, crc, vector->iov_base, vector->iov_len);
    write_crc(CRC32C, crc, call->body_crc);
}

static enum checksum_use use_of(const struct call *call)
{
    if (call->checked_bytes)
        return FOR_READS;
    return call->query ? FOR_PARTS : FOR_OBJECTS;
}

void checksum_prepare(const struct store *store, struct call *call)
{
    bool is_checked_upload =
        store->account.sends_checksums && (call->nonce || call_is(call, "PUT"));
    if (is_checked_upload && !call->nonce)
        checksum_body(call);
    call->has_checksum_headers = (is_checked_upload || call->checked_bytes) &&
                                 !atomic_load(&store->refuses_checksums[use_of(call)]);
}

bool checksum_give_way(struct store *store, const struct call *call)
{
    static const char *const uses[CHECKSUM_USES] = {"reads", "uploads of one part",
                                                    "multipart uploads"};
    const struct response *response = &call->response;
    /* The refusal of a damaged body names the checksum too. */
    bool names_them = response->http_status == 400 && !call->is_transient &&
                      strcasestr(call->message, "checksum") &&
                      !(call_is(call, "PUT") && strcasestr(call->message, "match"));
    if (!call->has_checksum_headers || (response->http_status != 501 && !names_them))
        return false;
    if (!atomic_exchange(&store->refuses_checksums[use_of(call)], true))
        kvf_log(KVF_LOG_WARN, "OBJ goes on without the server's checksums of %s: %s",
                uses[use_of(call)], call->error);
    return true;
}

void checksum_take_header(struct response *response, const char *name, const char *value)
{
    if (strcasecmp(name, CRC_TYPE_HEADER) == 0)
        response->says_full_object = strcmp(value, "FULL_OBJECT") == 0;
    /* A checksum of the parts' checksums ends with their count, and is of no use here. */
    size_t length = strlen(value);
    if (!length || length >= CRC_TEXT_BYTES || value[length - 1] != '=')
        return;
    if (strcasecmp(name, OWN_CRC_HEADER) == 0)
        memcpy(response->own_crc, value, length + 1);
    for (enum crc_kind kind = CRC32C; kind < CRC_KINDS; kind++) {
        if (strcasecmp(name, headers[kind]) == 0) {
            memcpy(response->server_crc, value, length + 1);
            response->server_crc_kind = kind;
        }
    }
}

static bool is_whole(const struct call *call, uint64_t length)
{
    return call->response.has_length && !call->offset && length >= call->response.object_length;
}

/* Older MinIO leaves the count of parts off a checksum of theirs, though not off the ETag. */
static bool has_servers(const struct response *response)
{
    return *response->server_crc && (response->says_full_object || !strchr(response->etag, '-'));
}

/* With a range, a server may send the checksum of a part. */
static bool takes_servers(const struct call *call)
{
    return !*call->response.own_crc && has_servers(&call->response) && is_whole(call, call->length);
}

static bool may_cover_object(const struct call *call)
{
    return call->checked_bytes && call->response.has_length &&
           (call->checked_bytes >= call->response.object_length || is_whole(call, call->length));
}

static enum crc_kind kind_of(const struct call *call)
{
    return takes_servers(call) ? call->response.server_crc_kind : CRC32C;
}

void checksum_take_body(struct call *call, const char *data, size_t length)
{
    if (may_cover_object(call))
        call->response.crc = crc_update(kind_of(call), call->response.crc, data, length);
}

static kvf_status compare(enum crc_kind kind, uint64_t crc, const char *expected)
{
    char text[CRC_TEXT_BYTES];
    write_crc(kind, crc, text);
    if (!*expected || strcmp(text, expected) == 0)
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND,
                    "the object's bytes have the checksum %s, but it was stored with %s", text,
                    expected);
}

kvf_status checksum_check_response(const struct call *call)
{
    const struct response *response = &call->response;
    if (!may_cover_object(call) || !is_whole(call, call->cursor.position))
        return KVF_OK;
    return compare(kind_of(call), response->crc,
                   takes_servers(call) ? response->server_crc : response->own_crc);
}

bool checksum_add_range(struct kvf_object *object, const struct call *call, uint32_t *crc_out)
{
    const struct response *response = &call->response;
    uint64_t end = call->offset + call->cursor.position;
    if (!may_cover_object(call) || end > response->object_length)
        return false;
    /* Of objects that came in one piece, only one that we sent in parts has more to ask for. */
    if (is_whole(call, call->cursor.position)) {
        *crc_out = (uint32_t)response->crc;
        return *response->nonce && !*response->own_crc && !takes_servers(call);
    }
    uint32_t share = crc32c_share((uint32_t)response->crc, response->object_length - end);
    uint64_t *crc = &object->sums[0];
    uint64_t *edges = &object->sums[1];
    pthread_mutex_lock(&object->lock);
    *crc ^= share;
    /* Inner edges cancel out exactly when the ranges have neither a gap nor an overlap. */
    *edges += mix_u64(end) - mix_u64(call->offset);
    bool is_complete = *edges == mix_u64(response->object_length) - mix_u64(0);
    *crc_out = (uint32_t)*crc;
    pthread_mutex_unlock(&object->lock);
    return is_complete;
}

kvf_status checksum_check_object(const struct call *call, uint32_t crc)
{
    const struct response *response = &call->response;
    bool is_usable =
        call_is(call, "HEAD") && has_servers(response) && response->server_crc_kind == CRC32C;
    return compare(CRC32C, crc,
                   *response->own_crc || !is_usable ? response->own_crc : response->server_crc);
}
