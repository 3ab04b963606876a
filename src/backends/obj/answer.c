/* The bytes of one try, in both directions, and what its answer means. */
#include "backends/obj/obj.h"
#include "sys/clock.h"

#include <inttypes.h>
#include <stdlib.h>

/* No answer but an object's is long, and one that never ends must not hold a thread. */
#define MOST_TEXT_BYTES MIB

static void play(struct tape *tape, char *data, size_t length, bool into_vectors)
{
    tape->position += length;
    while (length) {
        size_t bytes = min_u64(length, tape->vector->iov_len - tape->offset);
        char *base = tape->vector->iov_base;
        if (base && into_vectors)
            memcpy(base + tape->offset, data, bytes);
        else if (base)
            memcpy(data, base + tape->offset, bytes);
        data += bytes;
        length -= bytes;
        tape->offset += bytes;
        if (tape->offset == tape->vector->iov_len) {
            tape->vector++;
            tape->offset = 0;
        }
    }
}

size_t call_give_body(char *data, size_t size, size_t count, void *argument)
{
    struct call *call = argument;
    size_t length = min_u64(size * count, call->length - call->tape.position);
    play(&call->tape, data, length, false);
    call->progress_ns = call->heard_ns = clock_ns();
    return length;
}

int call_rewind(void *argument, curl_off_t offset, int origin)
{
    struct call *call = argument;
    if (offset || origin != SEEK_SET)
        return CURL_SEEKFUNC_FAIL;
    call->tape = (struct tape){.vector = call->vectors};
    return CURL_SEEKFUNC_OK;
}

static void parse_range(struct answer *answer, const char *value)
{
    char *end;
    value += strcspn(value, "0123456789");
    answer->range_first = strtoull(value, &end, 10);
    if (end == value || *end != '-')
        return;
    answer->range_last = strtoull(end + 1, &end, 10);
    answer->has_range = *end == '/' && answer->range_last >= answer->range_first;
    answer->object_length =
        answer->has_range && end[1] != '*' ? strtoull(end + 1, NULL, 10) : answer->range_last + 1;
}

static void note_header(struct answer *answer, const char *name, const char *value)
{
    if (strcasecmp(name, "ETag") == 0)
        snprintf(answer->etag, sizeof answer->etag, "%.*s", ETAG_BYTES - 1, value);
    else if (strcasecmp(name, MARK_HEADER) == 0)
        snprintf(answer->mark, sizeof answer->mark, "%.*s", MARK_BYTES - 1, value);
    else if (strcasecmp(name, "Content-Range") == 0)
        parse_range(answer, value);
    else if (strcasecmp(name, "Content-Length") == 0 && !answer->has_range)
        answer->object_length = strtoull(value, NULL, 10);
    else if (strcasecmp(name, "Last-Modified") == 0)
        answer->modified_s = curl_getdate(value, NULL);
    else if (strcasecmp(name, "Retry-After") == 0)
        answer->retry_after_s = strtoull(value, NULL, 10);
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
        call->answer.http_status = strtol(line + strcspn(line, " "), NULL, 10);
    } else if (colon) {
        *colon++ = '\0';
        note_header(&call->answer, line, colon + strspn(colon, " \t"));
    }
    return size * count;
}

static bool is_success(const struct answer *answer)
{
    return answer->http_status / 100 == 2;
}

static bool brings_our_range(const struct call *call)
{
    const struct answer *answer = &call->answer;
    if (answer->http_status == 200)
        return !call->offset;
    return answer->http_status == 206 && answer->has_range && answer->range_first == call->offset;
}

size_t call_take_body(char *data, size_t size, size_t count, void *argument)
{
    struct call *call = argument;
    struct answer *answer = &call->answer;
    size_t length = size * count;
    call->heard_ns = clock_ns();
    if (call_is(call, "GET") && is_success(answer)) {
        call->progress_ns = call->heard_ns;
        length = brings_our_range(call) ? min_u64(length, call->length - call->tape.position) : 0;
        play(&call->tape, data, length, true);
        return length;
    }
    /* While it completes an upload, a server may send blanks for minutes. */
    size_t blanks = 0;
    while (!answer->text_bytes && blanks < length && data[blanks] && strchr(" \r\n", data[blanks]))
        blanks++;
    size_t used = min_u64(answer->text_bytes, sizeof answer->text - 1);
    memcpy(answer->text + used, data + blanks,
           min_u64(length - blanks, sizeof answer->text - 1 - used));
    answer->text_bytes += length - blanks;
    return answer->text_bytes > MOST_TEXT_BYTES ? 0 : length;
}

bool answer_find(const struct answer *answer, const char *element, char *text, size_t capacity)
{
    char tag[40];
    snprintf(tag, sizeof tag, "<%s>", element);
    const char *start = strstr(answer->text, tag);
    if (!start)
        return false;
    start += strlen(tag);
    size_t length = strcspn(start, "<");
    if (!start[length] || length >= capacity)
        return false;
    snprintf(text, capacity, "%.*s", (int)length, start);
    return true;
}

/* Some servers quote the request, token and all, in what they say of it. */
static bool has_secret(const struct call *call, const char *text)
{
    const char *secrets[] = {call->credentials->parts[SECRET_KEY],
                             call->credentials->parts[SESSION_TOKEN]};
    for (size_t i = 0; i < COUNT_OF(secrets); i++) {
        if (secrets[i] && memmem(text, strlen(text), secrets[i], min_u64(strlen(secrets[i]), 16)))
            return true;
    }
    return false;
}

static bool is_among(const char *code, const char *const *codes)
{
    while (*codes && strcmp(*codes, code) != 0)
        codes++;
    return *codes;
}

static bool judge_refusal(const struct account *account, struct call *call)
{
    static const char *const passing[] = {"InternalError",
                                          "RequestTimeout",
                                          "ServiceUnavailable",
                                          "SlowDown",
                                          "Throttling",
                                          "ThrottlingException",
                                          "RequestLimitExceeded",
                                          "OperationAborted",
                                          "ConditionalRequestConflict",
                                          NULL};
    static const char *const outdated[] = {"ExpiredToken", "TokenRefreshRequired", NULL};
    long http = call->answer.http_status;
    char message[200];
    if (!answer_find(&call->answer, "Code", call->code, sizeof call->code) ||
        has_secret(call, call->code))
        call->code[0] = '\0';
    if (!answer_find(&call->answer, "Message", message, sizeof message) ||
        has_secret(call, message))
        message[0] = '\0';

    bool lacks_bucket = strcmp(call->code, "NoSuchBucket") == 0 || (http == 404 && !call->key);
    bool is_miss = !lacks_bucket && !call->query && (http == 404 || http == 416);
    const char *what = "the server refused";
    if (lacks_bucket)
        what = "the bucket does not exist";
    else if (is_miss)
        what = http == 404 ? "there is no such object" : "it reaches past the end of the object";
    else if (is_among(call->code, outdated))
        what = "the credentials have expired; only those in a profile's file are read again";
    else if (strcmp(call->code, "RequestTimeTooSkewed") == 0)
        what = "this machine's clock is too far from the server's";
    else if (http == 401 || http == 403)
        what = "the server refused the credentials, or their right to this";
    else if (http / 100 == 3)
        what = "the server redirects, and no other endpoint is followed; check it and the region";
    call->status = is_miss ? KVF_ERR_NOT_FOUND : KVF_ERR_BACKEND;
    snprintf(call->error, sizeof call->error, "%s (bucket '%.63s', HTTP %ld%s%s%s%s)", what,
             account->bucket, http, *call->code ? " " : "", call->code, *message ? ": " : "",
             message);
    /* SeaweedFS says no more than this of a sound request, when another's end has broken it. */
    bool is_bystander = http == 400 && strcmp(message, "Invalid Request") == 0;
    return (http >= 500 && http != 501) || http == 408 || http == 429 || is_bystander ||
           is_among(call->code, passing);
}

static bool judge_broken(const struct account *account, struct call *call, CURLcode result)
{
    call->status = KVF_ERR_DISCONNECTED;
    snprintf(call->error, sizeof call->error, "the connection to %.100s failed: %s",
             account->origin, *call->curl_error ? call->curl_error : curl_easy_strerror(result));
    return result != CURLE_PEER_FAILED_VERIFICATION && result != CURLE_SSL_CACERT_BADFILE &&
           result != CURLE_UNSUPPORTED_PROTOCOL;
}

static bool judge_read(const struct account *account, struct call *call, CURLcode result)
{
    const struct answer *answer = &call->answer;
    if (!brings_our_range(call)) {
        call->status = KVF_ERR_BACKEND;
        snprintf(call->error, sizeof call->error, "the server sent another range than was asked");
        return false;
    }
    /* A server that ignores the range was cut off once we had enough. */
    if (call->tape.position == call->length)
        return false;
    if (result || call->offset + call->tape.position != answer->object_length)
        return judge_broken(account, call, result ? result : CURLE_PARTIAL_FILE);
    call->status = KVF_ERR_NOT_FOUND;
    snprintf(call->error, sizeof call->error,
             "it reaches past the end of the object, whose size is %" PRIu64,
             answer->object_length);
    return false;
}

bool call_judge(const struct account *account, struct call *call, CURLcode result)
{
    const struct answer *answer = &call->answer;
    call->status = KVF_OK;
    call->code[0] = '\0';
    /* Completing an upload can fail after its status line has said otherwise. */
    if (answer->http_status >= 300 || strstr(answer->text, "<Error>"))
        return judge_refusal(account, call);
    if (call_is(call, "GET") && is_success(answer))
        return judge_read(account, call, result);
    if (result || !is_success(answer) || call->tape.position < call->length)
        return judge_broken(account, call, result ? result : CURLE_SEND_ERROR);
    return false;
}
