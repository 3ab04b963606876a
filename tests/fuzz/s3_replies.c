/* An object store's headers and bodies, handed over as libcurl does. */
#include "fuzz.h"

#include "backends/obj/obj.h"

#define HALF_BYTES 8

static const struct account account = {.origin = (char[]){"http://127.0.0.1"},
                                       .bucket = (char[]){"bucket"}};
static struct credentials credentials = {.parts[SECRET_KEY] = (char[]){"secret"}};

/* The last of the parts is the body. */
static void hear(struct call *call, struct tamperer *tamperer, const char *const *parts)
{
    for (; *parts; parts++) {
        struct writer part = tamper(tamperer, (struct kvf_bytes){*parts, strlen(*parts)});
        (parts[1] ? call_take_header : call_take_body)((char *)part.data, 1, part.length, call);
        free(part.data);
    }
    call->credentials = &credentials;
    call_classify(&account, call, CURLE_OK);
    require(call->status == KVF_OK || *call->error);
    require(!strstr(call->error, credentials.parts[SECRET_KEY]));
}

static bool reads_a_range(struct tamperer *tamperer)
{
    const struct iovec halves[] = {{malloc(HALF_BYTES), HALF_BYTES},
                                   {malloc(HALF_BYTES), HALF_BYTES}};
    struct call call = {.method = "GET",
                        .key = "key",
                        .vectors = halves,
                        .cursor.vector = halves,
                        .offset = 4,
                        .length = 2 * HALF_BYTES};
    hear(&call, tamperer,
         (const char *[]){"HTTP/1.1 206 Partial Content\r\n", "Content-Range: bytes 4-19/100\r\n",
                          "Content-Length: 16\r\n", "ETag: \"abc\"\r\n",
                          "Last-Modified: Sun, 06 Nov 1994 08:49:37 GMT\r\n", "0123456789abcdef",
                          NULL});
    require(call.status != KVF_OK || call.cursor.position == call.length);
    free(halves[0].iov_base);
    free(halves[1].iov_base);
    return call.status == KVF_OK;
}

static bool checks_an_object(struct tamperer *tamperer)
{
    char bytes[9];
    const struct iovec whole = {bytes, sizeof bytes};
    struct call call = {.method = "GET",
                        .key = "key",
                        .vectors = &whole,
                        .cursor.vector = &whole,
                        .length = sizeof bytes,
                        .checked_bytes = sizeof bytes};
    hear(&call, tamperer,
         (const char *[]){"HTTP/1.1 200 OK\r\n", "Content-Length: 9\r\n",
                          "x-amz-checksum-crc32: y/Q5Jg==\r\n",
                          "x-amz-meta-kvferry-crc32c: 4waSgw==\r\n", "123456789", NULL});
    return call.status == KVF_OK;
}

static bool finds_an_upload(struct tamperer *tamperer)
{
    struct call call = {.method = "POST", .key = "key", .query = "uploads="};
    hear(&call, tamperer,
         (const char *[]){"HTTP/1.1 200 OK\r\n", " \r\n<R><UploadId>id</UploadId></R>", NULL});
    char id[8];
    return call.status == KVF_OK && response_find(&call.response, "UploadId", id, sizeof id);
}

static bool is_refused(struct tamperer *tamperer)
{
    struct call call = {.method = "PUT", .key = "key"};
    hear(&call, tamperer,
         (const char *[]){"HTTP/1.1 503 Slow Down\r\n", "Retry-After: 1\r\n",
                          "<Error><Code>SlowDown</Code><Message>No secrets</Message></Error>",
                          NULL});
    return strcmp(call.code, "SlowDown") == 0;
}

void fuzz_prepare(void)
{
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    struct tamperer tamperer = tamperer_from(input);
    bool succeeded = reads_a_range(&tamperer);
    succeeded &= checks_an_object(&tamperer);
    succeeded &= finds_an_upload(&tamperer);
    return is_refused(&tamperer) && succeeded;
}
