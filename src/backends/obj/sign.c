/* AWS Signature Version 4. libcurl can sign too, but how it treats an S3 key and a payload's hash
 * has changed from version to version, and the wheel runs with whichever the host has. */
#include "backends/obj/obj.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#define HASH_BYTES crypto_hash_sha256_BYTES
#define PATH_BYTES (3 * MOST_KEY_BYTES + 300)

char *uri_encode(char *to, const char *text, bool keep_slashes)
{
    for (const char *at = text, *end = text + strlen(text); at < end; at++) {
        bool is_plain = (*at >= 'a' && *at <= 'z') || (*at >= 'A' && *at <= 'Z') ||
                        (*at >= '0' && *at <= '9') || strchr("-._~", *at) ||
                        (*at == '/' && keep_slashes);
        if (is_plain)
            *to++ = *at;
        else
            to += snprintf(to, 4, "%%%02X", (unsigned char)*at);
    }
    *to = '\0';
    return to;
}

static void write_path(const struct account *account, const char *key, char path[PATH_BYTES])
{
    char *end = path;
    if (!account->bucket_in_host)
        end = stpcpy(stpcpy(end, "/"), account->bucket);
    if (key || account->bucket_in_host)
        uri_encode(stpcpy(end, "/"), key ? key : "", true);
}

/* Takes strings up to a NULL. */
static void hash_texts(crypto_hash_sha256_state *state, ...)
{
    va_list texts;
    va_start(texts, state);
    for (const char *text; (text = va_arg(texts, const char *));)
        crypto_hash_sha256_update(state, (const unsigned char *)text, strlen(text));
    va_end(texts);
}

static void end_hash(crypto_hash_sha256_state *state, char hex[SHA256_HEX_BYTES])
{
    unsigned char hash[HASH_BYTES];
    crypto_hash_sha256_final(state, hash);
    sodium_bin2hex(hex, SHA256_HEX_BYTES, hash, sizeof hash);
}

static void hash_body(const struct store *store, const struct call *call,
                      char hex[SHA256_HEX_BYTES])
{
    if (call_is(call, "PUT") && !store->signs_bodies) {
        snprintf(hex, SHA256_HEX_BYTES, "UNSIGNED-PAYLOAD");
        return;
    }
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    uint64_t left = call_is(call, "GET") ? 0 : call->length;
    for (const struct iovec *vector = call->vectors; left; left -= vector++->iov_len)
        crypto_hash_sha256_update(&state, vector->iov_base, vector->iov_len);
    end_hash(&state, hex);
}

/* The result may take the key's place. */
static void authenticate(const void *key, size_t key_bytes, const char *text,
                         unsigned char result[HASH_BYTES])
{
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256_init(&state, key, key_bytes);
    crypto_auth_hmacsha256_update(&state, (const unsigned char *)text, strlen(text));
    crypto_auth_hmacsha256_final(&state, result);
}

struct signing {
    char day[16], moment[32], scope[320];
    char path[PATH_BYTES];
    char body_hash[SHA256_HEX_BYTES], signature[SHA256_HEX_BYTES];
    char header_names[128];
};

static bool sign(const struct account *account, const struct call *call, struct signing *signing)
{
    const char *token = call->credentials->parts[SESSION_TOKEN];
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    hash_texts(&state, call->method, "\n", signing->path, "\n", call->query ? call->query : "",
               "\nhost:", account->host, "\nx-amz-content-sha256:", signing->body_hash,
               "\nx-amz-date:", signing->moment, call->mark ? "\n" MARK_HEADER ":" : "",
               call->mark ? call->mark : "", token ? "\nx-amz-security-token:" : "",
               token ? token : "", "\n\n", signing->header_names, "\n", signing->body_hash, NULL);
    char request_hash[SHA256_HEX_BYTES];
    end_hash(&state, request_hash);
    char statement[512];
    snprintf(statement, sizeof statement, "AWS4-HMAC-SHA256\n%s\n%s\n%s", signing->moment,
             signing->scope, request_hash);

    char *first_key;
    int first_key_bytes = asprintf(&first_key, "AWS4%s", call->credentials->parts[SECRET_KEY]);
    if (first_key_bytes < 0)
        return false;
    unsigned char key[HASH_BYTES];
    authenticate(first_key, (size_t)first_key_bytes, signing->day, key);
    sodium_memzero(first_key, (size_t)first_key_bytes);
    free(first_key);
    const char *steps[] = {account->region, "s3", "aws4_request", statement};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        authenticate(key, sizeof key, steps[i], key);
    sodium_bin2hex(signing->signature, sizeof signing->signature, key, sizeof key);
    return true;
}

static KVF_PRINTF(2) bool add_header(struct call *call, const char *format, ...)
{
    char *line;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0)
        return false;
    struct curl_slist *longer = curl_slist_append(call->headers, line);
    free(line);
    call->headers = longer ? longer : call->headers;
    return longer;
}

static bool add_headers(const struct account *account, struct call *call,
                        const struct signing *signing)
{
    const char *token = call->credentials->parts[SESSION_TOKEN];
    return add_header(call, "Host: %s", account->host) && add_header(call, "Expect:") &&
           add_header(call, "x-amz-content-sha256: %s", signing->body_hash) &&
           add_header(call, "x-amz-date: %s", signing->moment) &&
           (!call->mark || add_header(call, MARK_HEADER ": %s", call->mark)) &&
           (!token || add_header(call, "x-amz-security-token: %s", token)) &&
           (!call_is(call, "GET") || add_header(call, "Range: bytes=%" PRIu64 "-%" PRIu64,
                                                call->offset, call->offset + call->length - 1)) &&
           add_header(call,
                      "Authorization: AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, "
                      "Signature=%s",
                      call->credentials->parts[ACCESS_KEY], signing->scope, signing->header_names,
                      signing->signature);
}

char *call_sign(const struct store *store, struct call *call)
{
    const struct account *account = &store->account;
    struct signing signing;
    snprintf(signing.header_names, sizeof signing.header_names,
             "host;x-amz-content-sha256;x-amz-date%s%s", call->mark ? ";" MARK_HEADER : "",
             call->credentials->parts[SESSION_TOKEN] ? ";x-amz-security-token" : "");
    hash_body(store, call, signing.body_hash);
    write_path(account, call->key, signing.path);
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(signing.day, sizeof signing.day, "%Y%m%d", &now);
    strftime(signing.moment, sizeof signing.moment, "%Y%m%dT%H%M%SZ", &now);
    snprintf(signing.scope, sizeof signing.scope, "%s/%s/s3/aws4_request", signing.day,
             account->region);

    char *url;
    if (!sign(account, call, &signing) || !add_headers(account, call, &signing) ||
        asprintf(&url, "%s%s%s%s", account->origin, signing.path, call->query ? "?" : "",
                 call->query ? call->query : "") < 0)
        return NULL;
    return url;
}
