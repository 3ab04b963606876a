/* The bytes of one attempt, in both directions, and what its response means. */
#include "backends/obj/obj.h"

#include <inttypes.h>
#include <stdlib.h>

/* No response but an object's is long, and one that never ends must not hold a thread. */
#define MAX_TEXT_BYTES MIB

size_t call_give_body(char *data, size_t size, size_t count, void *argument)
{
    struct call *call = argument;
    size_t length = min_u64(size * count, call->length - call->cursor.position);
    iov_copy(&call->cursor, data, length, false);
    call->progress_ns = call->heard_ns = clock_ns();
    return length;
}

int call_rewind(void *argument, curl_off_t offset, int origin)
{
    struct call *call = argument;
    if (offset || origin != SEEK_SET)
        return CURL_SEEKFUNC_FAIL;
    call->cursor = (struct iov_cursor){.vector = call->vectors};
    return CURL_SEEKFUNC_OK;
}

static void parse_range(struct response *response, const char *value)
{
    char *end;
    value += strcspn(value, "0123456789");
    response->range_first = strtoull(value, &end, 10);
    if (end == value || *end != '-')
        return;
    response->range_last = strtoull(end + 1, &end, 10);
    response->has_range = *end == '/' && response->range_last >= response->range_first;
    response->has_length = response->has_range && end[1] != '*';
    response->object_length =
        response->has_length ? strtoull(end + 1, NULL, 10) : response->range_last + 1;
}

static void parse_length(struct response *response, const char *value)
{
    response->object_length = strtoull(value, NULL, 10);
    response->has_length = true;
}

static void parse_header(struct response *response, const char *name, const char *value)
{
    if (strcasecmp(name, "ETag") == 0)
        snprintf(response->etag, sizeof response->etag, "%.*s", ETAG_BYTES - 1, value);
    else if (strcasecmp(name, NONCE_HEADER) == 0)
        snprintf(response->nonce, sizeof response->nonce, "%.*s", NONCE_BYTES - 1, value);
    else if (strcasecmp(name, "Content-Range") == 0)
        parse_range(response, value);
    else if (strcasecmp(name, "Content-Length") == 0 && !response->has_range)
        parse_length(response, value);
    else if (strcasecmp(name, "Last-Modified") == 0)
        response->modified_s = curl_getdate(value, NULL);
    else if (strcasecmp(name, "Retry-After") == 0)
        response->retry_after_s = strtoull(value, NULL, 10);
    else
        checksum_take_header(response, name, value);
}

size_t call_take_header(char *data, size_t size, size_t count, void *argument)
{
    struct call *call = argument;
    char line[ETAG_BYTES + 16];
    snprintf(line, sizeof line, "%.*s", (int)min_u64(size * count, sizeof line - 1), data);
    line[strcspn(line, "\r\n")] = '\0';
    call->heard_ns = clock_ns();
    char *colon = strchr(line, ':');
    if (strncmp(line, "HTTP/", 5) == 0) {
        call->response.http_status = strtol(line + strcspn(line, " "), NULL, 10);
    } else if (colon) {
        *colon++ = '\0';
        parse_header(&call->response, line, colon + strspn(colon, " \t"));
    }
    return size * count;
}

static bool is_success(const struct response *response)
{
    return response->http_status / 100 == 2;
}

static bool brings_our_range(const struct call *call)
{
    const struct response *response = &call->response;
    if (response->http_status == 200)
        return !call->offset;
    return response->http_status == 206 && response->has_range &&
           response->range_first == call->offset;
}

size_t call_take_body(char *data, size_t size, size_t count, void *argument)
{
    struct call *call = argument;
    struct response *response = &call->response;
    size_t length = size * count;
    call->heard_ns = clock_ns();
    if (call_is(call, "GET") && is_success(response)) {
        call->progress_ns = call->heard_ns;
        length = brings_our_range(call) ? min_u64(length, call->length - call->cursor.position) : 0;
        iov_copy(&call->cursor, data, length, true);
        checksum_take_body(call, data, length);
        return length;
    }
    /* While it completes an upload, a server may send blanks for minutes. */
    size_t blanks = 0;
    while (!response->text_bytes && blanks < length && data[blanks] &&
           strchr(" \r\n", data[blanks]))
        blanks++;
    size_t used = min_u64(response->text_bytes, sizeof response->text - 1);
    memcpy(response->text + used, data + blanks,
           min_u64(length - blanks, sizeof response->text - 1 - used));
    response->text_bytes += length - blanks;
    return response->text_bytes > MAX_TEXT_BYTES ? 0 : length;
}

bool response_find(const struct response *response, const char *element, char *text,
                   size_t capacity)
{
    char tag[40];
    snprintf(tag, sizeof tag, "<%s>", element);
    const char *start = strstr(response->text, tag);
    if (!start)
        return false;
    start += strlen(tag);
    size_t length = strcspn(start, "<");
    if (!start[length] || length >= capacity)
        return false;
    snprintf(text, capacity, "%.*s", (int)length, start);
    return true;
}

/* As response_find(), but leaves the text empty if it is missing or holds a secret. Some servers
 * quote the request, token and all, in what they say of it. */
static void find_quotable(const struct call *call, const char *element, char *text, size_t capacity)
{
    if (!response_find(&call->response, element, text, capacity))
        *text = '\0';
    for (size_t part = SECRET_KEY; part < CREDENTIAL_PARTS; part++) {
        const char *secret = call->credentials->parts[part];
        if (secret && memmem(text, strlen(text), secret, min_u64(strlen(secret), 16)))
            *text = '\0';
    }
}

static bool is_among(const char *code, const char *const *codes)
{
    while (*codes && strcmp(*codes, code) != 0)
        codes++;
    return *codes;
}

static kvf_status classify_refusal(const struct account *account, struct call *call)
{
    static const char *const transient[] = {
        "BadDigest",        "XAmzContentChecksumMismatch", "InternalError",
        "RequestTimeout",   "ServiceUnavailable",          "SlowDown",
        "Throttling",       "ThrottlingException",         "RequestLimitExceeded",
        "OperationAborted", "ConditionalRequestConflict",  NULL};
    static const char *const outdated[] = {"ExpiredToken", "TokenRefreshRequired", NULL};
    long http = call->response.http_status;
    const char *message = call->message;
    find_quotable(call, "Code", call->code, sizeof call->code);
    find_quotable(call, "Message", call->message, sizeof call->message);

    bool lacks_bucket = strcmp(call->code, "NoSuchBucket") == 0 || (http == 404 && !call->key);
    bool is_miss = !lacks_bucket && !call->query && (http == 404 || http == 416);
    const char *what = "the server refused";
    if (lacks_bucket)
        what = "the bucket does not exist";
    else if (is_miss)
        what = http == 404 ? "there is no such object" : "it reaches past the end of the object";
    else if (is_among(call->code, outdated))
        what = "the credentials have expired; those from options or variables are never renewed";
    else if (strcmp(call->code, "RequestTimeTooSkewed") == 0)
        what = "this machine's clock is too far from the server's";
    else if (http == 401 || http == 403)
        what = "the server refused the credentials, or their right to this";
    else if (http / 100 == 3)
        what = "the server redirects, and no other endpoint is followed; check it and the region";
    /* SeaweedFS answers a valid request with this when another upload is cut off. */
    bool is_spurious = http == 400 && strcmp(message, "Invalid Request") == 0;
    call->is_transient = (http >= 500 && http != 501) || http == 408 || http == 429 ||
                         is_spurious || is_among(call->code, transient);
    return KVF_FAIL(is_miss ? KVF_ERR_NOT_FOUND : KVF_ERR_BACKEND,
                    "%s (bucket '%.63s', HTTP %ld%s%s%s%s)", what, account->bucket, http,
                    *call->code ? " " : "", call->code, *message ? ": " : "", message);
}

static kvf_status classify_broken(const struct account *account, struct call *call, CURLcode result)
{
    call->is_transient = result != CURLE_PEER_FAILED_VERIFICATION &&
                         result != CURLE_SSL_CACERT_BADFILE && result != CURLE_UNSUPPORTED_PROTOCOL;
    return KVF_FAIL(KVF_ERR_DISCONNECTED, "the connection to %.100s failed: %s", account->origin,
                    *call->curl_error ? call->curl_error : curl_easy_strerror(result));
}

static kvf_status classify_read(const struct account *account, struct call *call, CURLcode result)
{
    uint64_t object_length = call->response.object_length;
    if (!brings_our_range(call))
        return KVF_FAIL(KVF_ERR_BACKEND, "the server sent another range than was asked");
    if (checksum_check_response(call)) {
        call->is_transient = true; /* they may have been damaged on the way */
        return KVF_ERR_BACKEND;
    }
    /* A server that ignores the range was cut off once we had enough. */
    if (call->cursor.position == call->length)
        return KVF_OK;
    if (result || call->offset + call->cursor.position != object_length)
        return classify_broken(account, call, result ? result : CURLE_PARTIAL_FILE);
    return KVF_FAIL(KVF_ERR_NOT_FOUND,
                    "it reaches past the end of the object, whose size is %" PRIu64, object_length);
}

void call_classify(const struct account *account, struct call *call, CURLcode result)
{
    const struct response *response = &call->response;
    call->status = KVF_OK;
    call->is_transient = false;
    /* Completing an upload can fail after its status line has said otherwise. */
    if (response->http_status >= 300 || strstr(response->text, "<Error>"))
        call->status = classify_refusal(account, call);
    else if (call_is(call, "GET") && is_success(response))
        call->status = classify_read(account, call, result);
    else if (result || !is_success(response) || call->cursor.position < call->length)
        call->status = classify_broken(account, call, result ? result : CURLE_SEND_ERROR);
    if (call->status)
        snprintf(call->error, sizeof call->error, "%s", kvf_last_error());
}
