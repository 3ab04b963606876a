#include "metadata/etcd/gateway.h"

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"
#include "sys/clock.h"
#include "sys/curl_options.h"
#include "sys/pipe_signal.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_PORT "2379"
#define MAX_ANSWER_BYTES (KVF_MAX_METADATA_BYTES / 2 * 3)

enum grpc_code {
    GRPC_CANCELED = 1,
    GRPC_DEADLINE_EXCEEDED = 4,
    GRPC_UNAVAILABLE = 14,
};

#define AUTHORIZATION "Authorization: "
#define LOGIN_PATH "auth/authenticate"
#define CHECK_LOGIN ". Check KVFERRY_ETCD_USER and KVFERRY_ETCD_PASSWORD"

static bool has_part(CURLU *url, CURLUPart part, const char *unless)
{
    char *text = NULL;
    bool has = curl_url_get(url, part, &text, 0) == CURLUE_OK && strcmp(text, unless) != 0;
    curl_free(text);
    return has;
}

static bool parse_member(struct word word, const char *scheme, char member[URL_BYTES])
{
    char text[URL_BYTES];
    bool has_scheme = memmem(word.text, (size_t)word.length, "://", 3);
    if (snprintf(text, sizeof text, "%s%.*s", has_scheme ? "" : scheme, word.length, word.text) >=
        URL_BYTES - (int)sizeof(":" DEFAULT_PORT "/"))
        return false;
    CURLU *url = curl_url();
    char *whole = NULL;
    bool is_valid =
        url && curl_url_set(url, CURLUPART_URL, text, 0) == CURLUE_OK &&
        !(has_part(url, CURLUPART_SCHEME, "http") && has_part(url, CURLUPART_SCHEME, "https")) &&
        !has_part(url, CURLUPART_PATH, "/") && !strpbrk(text, "?#") &&
        (has_part(url, CURLUPART_PORT, "") ||
         curl_url_set(url, CURLUPART_PORT, DEFAULT_PORT, 0) == CURLUE_OK) &&
        curl_url_get(url, CURLUPART_URL, &whole, 0) == CURLUE_OK;
    if (is_valid)
        snprintf(member, URL_BYTES, "%.*s", (int)strlen(whole) - 1, whole); /* without the "/" */
    curl_free(whole);
    curl_url_cleanup(url);
    return is_valid;
}

static kvf_status parse_members(struct gateway *gateway, const char *endpoints)
{
    if (strchr(endpoints, '@'))
        return KVF_FAIL(KVF_ERR_INVALID, "NIXL_ETCD_ENDPOINTS cannot take a user or a password; "
                                         "set KVFERRY_ETCD_USER and KVFERRY_ETCD_PASSWORD");
    bool needs_tls = gateway->config->ca_file || gateway->config->cert_file;
    char separator = strchr(endpoints, ',') ? ',' : ';';
    for (struct word word; next_word(&endpoints, separator, &word);) {
        if (gateway->member_count == MAX_MEMBERS)
            return KVF_FAIL(KVF_ERR_LIMIT, "NIXL_ETCD_ENDPOINTS has over %d endpoints",
                            MAX_MEMBERS);
        char *member = gateway->members[gateway->member_count++];
        if (!parse_member(word, needs_tls ? "https://" : "http://", member))
            return KVF_FAIL(KVF_ERR_INVALID,
                            "NIXL_ETCD_ENDPOINTS takes a list of [http:// or https://]host[:port], "
                            "not '%.*s'",
                            word.length, word.text);
        if (needs_tls && strncmp(member, "https", strlen("https")) != 0)
            return KVF_FAIL(KVF_ERR_INVALID,
                            "KVFERRY_ETCD_CACERT and KVFERRY_ETCD_CERT need https, and "
                            "NIXL_ETCD_ENDPOINTS has %s",
                            member);
    }
    if (!gateway->member_count)
        return KVF_FAIL(KVF_ERR_INVALID, "NIXL_ETCD_ENDPOINTS names no endpoint");
    return KVF_OK;
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

kvf_status gateway_open(struct gateway *gateway, const struct store_config *config, int cancel_fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    *gateway = (struct gateway){.cancel_fd = cancel_fd, .config = config, .must_log_in = true};
    kvf_status status = parse_members(gateway, config->endpoints);
    if (status)
        return status;
    gateway->multi = curl_multi_init();
    return gateway->multi ? KVF_OK : FAIL_NO_MEMORY("a connection to etcd");
}

static void end_transfer(struct gateway *gateway, struct transfer *transfer)
{
    if (transfer->handle) {
        curl_multi_remove_handle(gateway->multi, transfer->handle);
        curl_easy_cleanup(transfer->handle);
    }
    curl_slist_free_all(transfer->headers);
    free(transfer->received.data);
    *transfer = (struct transfer){.handle = NULL};
}

void gateway_close(struct gateway *gateway)
{
    bool was_blocked = pipe_signal_hold();
    end_transfer(gateway, &gateway->stream);
    if (gateway->multi)
        curl_multi_cleanup(gateway->multi);
    free(gateway->authorization);
    pipe_signal_discard(was_blocked);
}

static size_t receive(char *data, size_t size, size_t count, void *argument)
{
    struct writer *received = argument;
    if (received->length + size * count > MAX_ANSWER_BYTES)
        return 0;
    write_raw(received, data, size * count);
    return received->failed ? 0 : size * count;
}

static bool list_headers(const struct gateway *gateway, struct curl_slist **list)
{
    /* With Hasleader, a member that is cut off from its cluster says so, and ends its watches. */
    const char *headers[] = {"Content-Type: application/json",
                             "Expect:", "Grpc-Metadata-Hasleader: true", gateway->authorization};
    for (size_t i = 0; i < COUNT_OF(headers) && headers[i]; i++) {
        struct curl_slist *longer = curl_slist_append(*list, headers[i]);
        if (!longer)
            return false;
        *list = longer;
    }
    return true;
}

/* Returns true on failure. libcurl reads the files for each connection, so they may be renewed. */
static bool set_tls_options(CURL *handle, const struct store_config *config)
{
    return (config->ca_file && (curl_easy_setopt(handle, CURLOPT_CAINFO, config->ca_file) ||
                                curl_easy_setopt(handle, CURLOPT_CAPATH, NULL))) ||
           (config->cert_file && curl_easy_setopt(handle, CURLOPT_SSLCERT, config->cert_file)) ||
           (config->key_file && curl_easy_setopt(handle, CURLOPT_SSLKEY, config->key_file));
}

static kvf_status begin_transfer(struct gateway *gateway, struct transfer *transfer,
                                 const char *path, const char *body)
{
    char url[URL_BYTES + 32];
    snprintf(url, sizeof url, "%s/v3/%s", gateway->members[gateway->preferred], path);
    CURL *handle = transfer->handle = curl_easy_init();
    transfer->member = gateway->preferred;
    if (!handle || !list_headers(gateway, &transfer->headers))
        return FAIL_NO_MEMORY("a request to etcd");
    if (set_usual_curl_options(handle) || set_tls_options(handle, gateway->config) ||
        curl_easy_setopt(handle, CURLOPT_URL, url) ||
        curl_easy_setopt(handle, CURLOPT_HTTPHEADER, transfer->headers) ||
        curl_easy_setopt(handle, CURLOPT_COPYPOSTFIELDS, body) ||
        curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive) ||
        curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer->received) ||
        curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, transfer->error) ||
        curl_multi_add_handle(gateway->multi, handle))
        return KVF_FAIL(KVF_ERR_BACKEND, "libcurl cannot prepare a request to %s", url);
    return KVF_OK;
}

/* The gateway ends each answer of a stream with a newline. */
static size_t first_line_length(const struct writer *received)
{
    const uint8_t *end = received->length ? memchr(received->data, '\n', received->length) : NULL;
    return end ? (size_t)(end - received->data) + 1 : 0;
}

static bool has_answer(const struct gateway *gateway, const struct transfer *transfer)
{
    return transfer->ended ||
           (transfer == &gateway->stream && first_line_length(&transfer->received));
}

static kvf_status await_answer(struct gateway *gateway, struct transfer *transfer, int wake_fd,
                               uint64_t deadline)
{
    for (bool woken = false; !has_answer(gateway, transfer);) {
        uint64_t now = clock_ns();
        if (woken || now >= deadline)
            return KVF_IN_PROGRESS;
        struct curl_waitfd fds[] = {{gateway->cancel_fd, CURL_WAIT_POLLIN, 0},
                                    {wake_fd, CURL_WAIT_POLLIN, 0}};
        int timeout_ms = (int)(min_u64(deadline - now, 60 * SECOND) / MILLISECOND) + 1;
        int count;
        CURLMcode code = curl_multi_wait(gateway->multi, fds, COUNT_OF(fds), timeout_ms, NULL);
        if (!code)
            code = curl_multi_perform(gateway->multi, &count);
        if (code)
            return KVF_FAIL(KVF_ERR_BACKEND, "libcurl failed: %s", curl_multi_strerror(code));
        if (fds[0].revents)
            return KVF_FAIL(KVF_ERR_CANCELED, "the request to etcd was canceled");
        woken = fds[1].revents;
        for (const CURLMsg *message; (message = curl_multi_info_read(gateway->multi, &count));) {
            struct transfer *done =
                message->easy_handle == gateway->call.handle ? &gateway->call : &gateway->stream;
            done->ended = true;
            done->result = message->data.result;
        }
    }
    return KVF_OK;
}

/* Errors that etcd's codes do not tell apart. Its own client matches their words too. */
static const struct refusal {
    const char *words;
    kvf_status status;
    bool needs_login;
    const char *advice;
} refusals[] = {
    {"already exists", KVF_ERR_ACTIVE, false, ""},
    {"too large", KVF_ERR_LIMIT, false, ""},
    {"larger than max", KVF_ERR_LIMIT, false, ""},
    {"lease not found", KVF_ERR_DISCONNECTED, false, ""}, /* the next attempt grants it again */
    {"too many requests", KVF_ERR_DISCONNECTED, false, ""},
    {"not supported for learner", KVF_ERR_DISCONNECTED, false, ""},
    {"not leader", KVF_ERR_DISCONNECTED, false, ""},
    {"not capable", KVF_ERR_DISCONNECTED, false, ""},
    {"user name is empty", KVF_ERR_BACKEND, true, ". It has authentication enabled" CHECK_LOGIN},
    {"invalid auth token", KVF_ERR_DISCONNECTED, true, ""},
    {"revision of auth store is old", KVF_ERR_DISCONNECTED, true, ""},
    {"revision in header is old", KVF_ERR_DISCONNECTED, true, ""},
    {"authentication failed", KVF_ERR_BACKEND, false, CHECK_LOGIN},
    {"authentication is not enabled", KVF_ERR_UNSUPPORTED, false, ""},
    {"permission denied", KVF_ERR_BACKEND, false,
     ". KVFERRY_ETCD_USER must be able to read and write the prefix NIXL_ETCD_NAMESPACE"},
    {"database space exceeded", KVF_ERR_BACKEND, false,
     ". Compact and defragment it, and then disarm its alarm"},
};

/* A call's error is the whole answer, and a stream's is its member "error". */
static kvf_status check_refusal(struct gateway *gateway, const char *member, const json_t *answer)
{
    const json_t *nested = json_object_get(answer, "error");
    const json_t *error = json_is_object(nested) ? nested : answer;
    const char *message = json_string_value(json_object_get(error, "message"));
    if (!message)
        return KVF_OK;
    for (const struct refusal *known = refusals; known < refusals + COUNT_OF(refusals); known++) {
        if (!strstr(message, known->words))
            continue;
        gateway->must_log_in |= known->needs_login;
        return KVF_FAIL(known->status, "etcd at %s refused: %.300s%s", member, message,
                        known->advice);
    }
    json_int_t code = json_integer_value(json_object_get(error, "code")) |
                      json_integer_value(json_object_get(error, "grpc_code"));
    bool is_transient = code == GRPC_CANCELED || code == GRPC_DEADLINE_EXCEEDED ||
                        code == GRPC_UNAVAILABLE || error == nested;
    return KVF_FAIL(is_transient ? KVF_ERR_DISCONNECTED : KVF_ERR_BACKEND,
                    "etcd at %s refused: %.300s", member, message);
}

/* A watch that etcd refuses, or whose events were compacted away, ends with no error. */
static kvf_status check_not_canceled(const char *member, const json_t *result)
{
    if (!json_is_true(json_object_get(result, "canceled")))
        return KVF_OK;
    const char *reason = json_string_value(json_object_get(result, "cancel_reason"));
    return KVF_FAIL(KVF_ERR_DISCONNECTED, "etcd at %s has ended the watch%s%.300s", member,
                    reason ? ": " : "", reason ? reason : "");
}

static kvf_status take_answer(struct gateway *gateway, struct transfer *transfer,
                              json_t **answer_out)
{
    const char *member = gateway->members[transfer->member];
    struct writer *received = &transfer->received;
    size_t length = transfer == &gateway->stream ? first_line_length(received) : 0;
    if (received->failed)
        return FAIL_NO_MEMORY("an answer from etcd");
    if (transfer->result == CURLE_SSL_CERTPROBLEM || transfer->result == CURLE_SSL_CACERT_BADFILE)
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "cannot use KVFERRY_ETCD_CACERT, KVFERRY_ETCD_CERT or KVFERRY_ETCD_KEY "
                        "for etcd at %s: %s",
                        member, transfer->error);
    if (!length && transfer->result)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "cannot reach etcd at %s: %s", member,
                        *transfer->error ? transfer->error : curl_easy_strerror(transfer->result));
    if (!received->length)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "etcd at %s closed the connection", member);
    if (memmem(received->data, min_u64(received->length, 32), "CommonName", strlen("CommonName")))
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "etcd at %s has authentication enabled, so its JSON gateway refuses a "
                        "certificate with a common name. Give KVFERRY_ETCD_CERT one without",
                        member);

    length = length ? length : received->length;
    json_t *answer = json_loadb((const char *)received->data, length, JSON_DISABLE_EOF_CHECK, NULL);
    received->length -= length;
    memmove(received->data, received->data + length, received->length);

    kvf_status status = check_refusal(gateway, member, answer);
    json_t *result = json_object_get(answer, "result");
    result = result ? result : answer;
    if (!status)
        status = check_not_canceled(member, result);
    if (!status && !json_object_get(result, "header")) {
        long code = 0;
        curl_easy_getinfo(transfer->handle, CURLINFO_RESPONSE_CODE, &code);
        status = KVF_FAIL(code >= 500 ? KVF_ERR_DISCONNECTED : KVF_ERR_MISMATCH,
                          "%s gave HTTP status %ld, and no answer of etcd's v3 JSON gateway",
                          member, code);
    }
    if (!status && answer_out)
        *answer_out = json_incref(result);
    json_decref(answer);
    return status;
}

/* The members share the timeout, so that a silent one leaves time for the others. */
static kvf_status try_members(struct gateway *gateway, struct transfer *transfer, const char *path,
                              const json_t *request, json_t **answer_out)
{
    char *body = request ? json_dumps(request, JSON_COMPACT) : NULL;
    if (!body)
        return FAIL_NO_MEMORY("a request to etcd");
    uint64_t share_ns = max_u64(gateway->config->timeout_ns / gateway->member_count, SECOND);
    char failures[ERROR_TEXT_BYTES] = "";
    kvf_status status = KVF_OK;
    for (size_t i = 0; i < gateway->member_count; i++) {
        end_transfer(gateway, transfer);
        status = begin_transfer(gateway, transfer, path, body);
        if (!status)
            status = await_answer(gateway, transfer, -1, clock_ns() + share_ns);
        if (!status)
            status = take_answer(gateway, transfer, answer_out);
        if (status == KVF_IN_PROGRESS)
            status =
                KVF_FAIL(KVF_ERR_DISCONNECTED, "etcd at %s did not answer within %" PRIu64 " ms",
                         gateway->members[gateway->preferred], share_ns / MILLISECOND);
        if ((status != KVF_ERR_DISCONNECTED && status != KVF_ERR_MISMATCH) ||
            (gateway->must_log_in && gateway->config->user))
            break;
        if (i)
            kvf_set_error("%s; %s", failures, kvf_last_error());
        snprintf(failures, sizeof failures, "%s", kvf_last_error());
        gateway->preferred = (gateway->preferred + 1) % gateway->member_count;
    }
    free(body);
    return status;
}

static kvf_status keep_token(struct gateway *gateway, const json_t *answer)
{
    const char *token = json_string_value(json_object_get(answer, "token"));
    const char *end = token;
    while (end && *end > ' ' && *end <= '~')
        end++;
    if (end == token || *end)
        return KVF_FAIL(KVF_ERR_MISMATCH, "etcd at %s answered the login with no usable token",
                        gateway->members[gateway->preferred]);
    gateway->authorization = malloc(sizeof AUTHORIZATION + strlen(token));
    if (!gateway->authorization)
        return FAIL_NO_MEMORY("a token of etcd");
    stpcpy(stpcpy(gateway->authorization, AUTHORIZATION), token);
    return KVF_OK;
}

static kvf_status log_in(struct gateway *gateway)
{
    json_error_t error;
    json_t *request = json_pack_ex(&error, 0, "{ss ss}", "name", gateway->config->user, "password",
                                   gateway->config->password);
    if (!request && json_error_code(&error) == json_error_invalid_utf8)
        return KVF_FAIL(KVF_ERR_BACKEND, "etcd takes only UTF-8" CHECK_LOGIN);
    free(gateway->authorization);
    gateway->authorization = NULL;
    gateway->must_log_in = false;
    json_t *answer = NULL;
    kvf_status status = try_members(gateway, &gateway->call, LOGIN_PATH, request, &answer);
    end_transfer(gateway, &gateway->call);
    if (!status)
        status = keep_token(gateway, answer);
    else if (status == KVF_ERR_UNSUPPORTED) /* it wants no login, and will say when it does */
        status = KVF_OK;
    gateway->must_log_in = status != KVF_OK;
    json_decref(request);
    json_decref(answer);
    return status;
}

/* A token may expire at any time, so a request that is refused for it is repeated with a new one.
 */
static kvf_status send_request(struct gateway *gateway, struct transfer *transfer, const char *path,
                               json_t *request, json_t **answer_out)
{
    bool has_user = gateway->config->user;
    kvf_status status = KVF_OK;
    for (unsigned attempts = 0; attempts < 2; attempts++) {
        status = has_user && gateway->must_log_in ? log_in(gateway) : KVF_OK;
        if (status)
            break;
        status = try_members(gateway, transfer, path, request, answer_out);
        if (!has_user || !gateway->must_log_in)
            break;
    }
    json_decref(request);
    return status;
}

kvf_status gateway_call(struct gateway *gateway, const char *path, json_t *request,
                        json_t **answer_out)
{
    bool was_blocked = pipe_signal_hold();
    kvf_status status = send_request(gateway, &gateway->call, path, request, answer_out);
    end_transfer(gateway, &gateway->call);
    pipe_signal_discard(was_blocked);
    return status;
}

kvf_status gateway_stream(struct gateway *gateway, const char *path, json_t *request)
{
    gateway->must_log_in = true; /* a watch with an expired token is ended, and not told why */
    return send_request(gateway, &gateway->stream, path, request, NULL);
}

kvf_status gateway_next(struct gateway *gateway, int wake_fd, uint64_t deadline,
                        json_t **answer_out)
{
    if (gateway->stream.member != gateway->preferred)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "etcd at %s has stopped answering",
                        gateway->members[gateway->stream.member]);
    kvf_status status = await_answer(gateway, &gateway->stream, wake_fd, deadline);
    return status ? status : take_answer(gateway, &gateway->stream, answer_out);
}
