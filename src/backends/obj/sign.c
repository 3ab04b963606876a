/* AWS Signature Version 4. libcurl can sign too, but how it treats an S3 key and a payload's hash
 * has changed from version to version, and the wheel runs with whichever the host has. */
#include "backends/obj/obj.h"
#include "sys/crypto.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

#define SHA256_HEX_BYTES 65
#define PATH_BYTES (3 * MAX_KEY_BYTES + MAX_PREFIX_BYTES + 300)
#define MAX_SIGNED_HEADERS 10

char *uri_encode(char *to, const char *text, bool keep_slashes)
{
    for (; *text; text++) {
        if (strchr(NAME_LETTERS "~", *text) || (*text == '/' && keep_slashes))
            *to++ = *text;
        else
            to += snprintf(to, 4, "%%%02X", (unsigned char)*text);
    }
    *to = '\0';
    return to;
}

static void write_path(const struct account *account, const char *key, char path[PATH_BYTES])
{
    char *end = stpcpy(path, account->path);
    if (key || account->bucket_in_host)
        uri_encode(stpcpy(end, "/"), key ? key : "", true);
}

void hex_encode(char *to, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        snprintf(to + 2 * i, 3, "%02x", bytes[i]);
}

static bool hash(const struct iovec *vectors, uint64_t length, char hex[SHA256_HEX_BYTES])
{
    uint8_t digest[SHA256_BYTES] = {0};
    bool hashed = sha256(vectors, length, digest);
    hex_encode(hex, digest, sizeof digest);
    return hashed;
}

struct signing {
    char day[16], moment[32], scope[320];
    char path[PATH_BYTES];
    char body_hash[SHA256_HEX_BYTES], signature[SHA256_HEX_BYTES];
    char header_names[256];
    struct header {
        const char *name, *value;
    } headers[MAX_SIGNED_HEADERS];
    size_t header_count;
};

static void list_headers(const struct account *account, const struct call *call,
                         struct signing *signing)
{
    const char *crc = *call->body_crc ? call->body_crc : NULL;
    bool is_checked = call->has_checksum_headers;
    bool starts_checked_upload = is_checked && call->nonce;
    /* By name. A multipart upload's checksum is that of all its bytes, however they are cut. */
    const struct header all[MAX_SIGNED_HEADERS] = {
        {"host", account->host},
        {"x-amz-checksum-algorithm", starts_checked_upload ? "CRC32C" : NULL},
        {CRC32C_HEADER, is_checked ? crc : NULL},
        {"x-amz-checksum-mode", is_checked && call->checked_bytes ? "ENABLED" : NULL},
        {CRC_TYPE_HEADER, starts_checked_upload ? "FULL_OBJECT" : NULL},
        {"x-amz-content-sha256", signing->body_hash},
        {"x-amz-date", signing->moment},
        {OWN_CRC_HEADER, call->query ? NULL : crc},
        {NONCE_HEADER, call->nonce},
        {"x-amz-security-token", call->credentials->parts[SESSION_TOKEN]},
    };
    char *end = signing->header_names;
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        if (!all[i].value)
            continue;
        end = stpcpy(stpcpy(end, i ? ";" : ""), all[i].name);
        signing->headers[signing->header_count++] = all[i];
    }
}

/* The caller frees it. NULL when out of memory. */
static char *canonical_request(const struct call *call, const struct signing *signing)
{
    const char *query = call->query ? call->query : "";
    size_t bytes = sizeof *signing + strlen(query);
    for (size_t i = 0; i < signing->header_count; i++)
        bytes += strlen(signing->headers[i].name) + strlen(signing->headers[i].value) + 2;
    char *text = malloc(bytes);
    if (!text)
        return NULL;
    int used = snprintf(text, bytes, "%s\n%s\n%s\n", call->method, signing->path, query);
    for (size_t i = 0; i < signing->header_count; i++)
        used += snprintf(text + used, bytes - (size_t)used, "%s:%s\n", signing->headers[i].name,
                         signing->headers[i].value);
    snprintf(text + used, bytes - (size_t)used, "\n%s\n%s", signing->header_names,
             signing->body_hash);
    return text;
}

static bool sign(const struct account *account, const struct call *call, struct signing *signing)
{
    char *request = canonical_request(call, signing);
    if (!request)
        return false;
    size_t length = strlen(request);
    char request_hash[SHA256_HEX_BYTES];
    bool ok = hash(&(struct iovec){request, length}, length, request_hash);
    free(request);
    char statement[512];
    snprintf(statement, sizeof statement, "AWS4-HMAC-SHA256\n%s\n%s\n%s", signing->moment,
             signing->scope, request_hash);

    char *first_key;
    int first_key_bytes = asprintf(&first_key, "AWS4%s", call->credentials->parts[SECRET_KEY]);
    if (first_key_bytes < 0)
        return false;
    uint8_t digest[SHA256_BYTES] = {0};
    struct kvf_bytes key = {first_key, (size_t)first_key_bytes};
    const char *steps[] = {signing->day, account->region, "s3", "aws4_request", statement};
    for (size_t i = 0; ok && i < COUNT_OF(steps); i++) {
        ok = hmac_sha256(key, (struct kvf_bytes){steps[i], strlen(steps[i])}, digest);
        key = (struct kvf_bytes){digest, sizeof digest};
    }
    explicit_bzero(first_key, (size_t)first_key_bytes);
    free(first_key);
    hex_encode(signing->signature, digest, sizeof digest);
    return ok;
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

static bool add_headers(struct call *call, const struct signing *signing)
{
    for (size_t i = 0; i < signing->header_count; i++) {
        if (!add_header(call, "%s: %s", signing->headers[i].name, signing->headers[i].value))
            return false;
    }
    return add_header(call, "Expect:") &&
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
    struct signing signing = {.body_hash = "UNSIGNED-PAYLOAD"};
    checksum_prepare(store, call);
    list_headers(account, call, &signing);
    if ((!call_is(call, "PUT") || store->signs_bodies) &&
        !hash(call->vectors, call_is(call, "GET") ? 0 : call->length, signing.body_hash))
        return NULL;
    write_path(account, call->key, signing.path);
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(signing.day, sizeof signing.day, "%Y%m%d", &now);
    strftime(signing.moment, sizeof signing.moment, "%Y%m%dT%H%M%SZ", &now);
    snprintf(signing.scope, sizeof signing.scope, "%s/%s/s3/aws4_request", signing.day,
             account->region);

    char *url;
    if (!sign(account, call, &signing) || !add_headers(call, &signing) ||
        asprintf(&url, "%s%s%s%s", account->origin, signing.path, call->query ? "?" : "",
                 call->query ? call->query : "") < 0)
        return NULL;
    return url;
}
