/* The store driver for etcd. A session is a lease, and its token is the lease's ID.
 *
 *   <namespace>/<agent>/         the marker, which is empty
 *   <namespace>/<agent>/<label>  a blob
 */
#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/util.h"
#include "metadata/etcd/gateway.h"
#include "metadata/exchange/driver.h"
#include "sys/clock.h"
#include "sys/crypto.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_NAMESPACE_BYTES 1024

struct etcd {
    struct gateway gateway;
    const char *prefix;
    uint64_t lease_s;
    json_t *watch_answer; /* the watch's latest answer */
    size_t next_event;
    uint64_t quiet_until;
};

/* '0' follows '/', so a key that ends in it is the end of the range that begins with the slash. */
enum boundary {
    RANGE_START = '/',
    RANGE_END = '0'
};

/* The JSON gateway carries keys and values in base64. */
static json_t *base64_encode(const void *data, size_t length)
{
    char *text = malloc(length / 3 * 4 + 5);
    if (text)
        libcrypto.encode_base64(text, data, (int)length);
    json_t *string = json_string_nocheck(text);
    free(text);
    return string;
}

/* Appends. Returns false for anything but a base64 string, or when memory runs out. */
static bool base64_decode(const json_t *string, struct writer *bytes)
{
    const char *text = json_string_value(string);
    size_t length = json_string_length(string);
    if (!length)
        return text;
    size_t decoded = length / 4 * 3; /* OpenSSL writes zeros for the padding */
    if (length % 4 || !writer_reserve(bytes, decoded) ||
        libcrypto.decode_base64(bytes->data + bytes->length, text, (int)length) != (int)decoded)
        return false;
    bytes->length += decoded - (text[length - 1] == '=') - (text[length - 2] == '=');
    return true;
}

/* A NULL agent means the whole namespace. */
static json_t *make_key(const struct etcd *etcd, const char *agent, enum boundary boundary,
                        const char *label)
{
    char key[MAX_NAMESPACE_BYTES + 2 * sizeof(struct key_part) + 2];
    snprintf(key, sizeof key, "%s%s%s%c%s", etcd->prefix, agent ? "/" : "", agent ? agent : "",
             (char)boundary, label);
    return base64_encode(key, strlen(key));
}

static json_t *one_key(const struct etcd *etcd, const char *agent, const char *label)
{
    return json_pack("{so}", "key", make_key(etcd, agent, RANGE_START, label));
}

static void close_etcd(void *connection)
{
    struct etcd *etcd = connection;
    gateway_close(&etcd->gateway);
    json_decref(etcd->watch_answer);
    free(etcd);
}

static kvf_status open_etcd(const struct store_config *config, int cancel_fd, void **connection_out)
{
    const char *prefix = config->prefix ? config->prefix : DEFAULT_ETCD_NAMESPACE;
    if (strlen(prefix) > MAX_NAMESPACE_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT, "NIXL_ETCD_NAMESPACE has over %d bytes",
                        MAX_NAMESPACE_BYTES);
    struct etcd *etcd = calloc(1, sizeof *etcd);
    if (!etcd)
        return FAIL_NO_MEMORY("a connection to etcd");
    etcd->prefix = prefix;
    etcd->lease_s = config->lease_s;
    kvf_status status = crypto_load("etcd");
    if (!status)
        status = gateway_open(&etcd->gateway, config, cancel_fd);
    if (status) {
        close_etcd(etcd);
        return status;
    }
    *connection_out = etcd;
    return KVF_OK;
}

/* Returns a field of a kv/range answer's one key. The gateway leaves out those that are empty or
 * zero, so they give NULL, as a missing key does. */
static const json_t *field_of(const json_t *answer, const char *field)
{
    return json_object_get(json_array_get(json_object_get(answer, "kvs"), 0), field);
}

static kvf_status read_marker(void *connection, const char *agent, uint64_t *token_out)
{
    struct etcd *etcd = connection;
    json_t *answer = NULL;
    kvf_status status = gateway_call(&etcd->gateway, "kv/range", one_key(etcd, agent, ""), &answer);
    if (!status && !parse_number(json_string_value(field_of(answer, "lease")), token_out))
        *token_out = 0;
    json_decref(answer);
    return status;
}

static kvf_status read_entry(void *connection, const char *agent, const char *label,
                             struct writer *blob)
{
    struct etcd *etcd = connection;
    json_t *answer = NULL;
    kvf_status status =
        gateway_call(&etcd->gateway, "kv/range", one_key(etcd, agent, label), &answer);
    const json_t *value = field_of(answer, "value");
    if (value && !base64_decode(value, blob))
        status = blob->failed ? FAIL_NO_MEMORY("metadata")
                              : KVF_FAIL(KVF_ERR_MISMATCH, "etcd sent a value that is not base64");
    json_decref(answer);
    return status;
}

static kvf_status write_entry(void *connection, const char *agent, const char *label,
                              uint64_t token, struct kvf_bytes blob)
{
    struct etcd *etcd = connection;
    json_t *request =
        json_pack("{so so sI}", "key", make_key(etcd, agent, RANGE_START, label), "value",
                  base64_encode(blob.data, blob.length), "lease", (json_int_t)token);
    kvf_status status = gateway_call(&etcd->gateway, "kv/put", request, NULL);
    if (status == KVF_ERR_LIMIT)
        kvf_set_error("%s. The metadata has %zu bytes; send it in parts, or raise etcd's "
                      "--max-request-bytes",
                      kvf_last_error(), blob.length);
    return status;
}

/* Compares the lease and deletes in one transaction, so that a successor's keys stay. A missing
 * marker compares as lease zero. */
static kvf_status delete_keys(struct etcd *etcd, const char *agent, uint64_t token, json_t *range)
{
    if (token == ANY_TOKEN)
        return gateway_call(&etcd->gateway, "kv/deleterange", range, NULL);
    json_t *request =
        json_pack("{s[{so ss ss sI}] s[{so}]}", "compare", "key",
                  make_key(etcd, agent, RANGE_START, ""), "target", "LEASE", "result", "EQUAL",
                  "lease", (json_int_t)token, "success", "request_delete_range", range);
    return gateway_call(&etcd->gateway, "kv/txn", request, NULL);
}

static kvf_status erase_entry(void *connection, const char *agent, const char *label,
                              uint64_t token)
{
    struct etcd *etcd = connection;
    return delete_keys(etcd, agent, token, one_key(etcd, agent, label));
}

static kvf_status renew(void *connection, uint64_t token)
{
    struct etcd *etcd = connection;
    return gateway_call(&etcd->gateway, "lease/keepalive",
                        json_pack("{sI}", "ID", (json_int_t)token), NULL);
}

static kvf_status write_marker(void *connection, const char *agent, uint64_t token)
{
    struct etcd *etcd = connection;
    json_t *request =
        json_pack("{sI sI}", "ID", (json_int_t)token, "TTL", (json_int_t)etcd->lease_s);
    kvf_status status = gateway_call(&etcd->gateway, "lease/grant", request, NULL);
    if (status == KVF_ERR_ACTIVE)
        status = renew(etcd, token);
    return status ? status : write_entry(etcd, agent, "", token, (struct kvf_bytes){"", 0});
}

static kvf_status erase_marker(void *connection, const char *agent, uint64_t token)
{
    struct etcd *etcd = connection;
    json_t *request = json_pack("{so so}", "key", make_key(etcd, agent, RANGE_START, ""),
                                "range_end", make_key(etcd, agent, RANGE_END, ""));
    return delete_keys(etcd, agent, token, request);
}

/* One watch covers all peers. It starts at the present: revisions mean nothing once etcd has lost
 * its data, so after a gap the markers are read again instead. */
static kvf_status watch(void *connection)
{
    struct etcd *etcd = connection;
    json_decref(etcd->watch_answer);
    etcd->watch_answer = NULL;
    etcd->quiet_until = clock_ns() + WATCH_QUIET_NS;
    json_t *request =
        json_pack("{s{so so s[s]}}", "create_request", "key", make_key(etcd, NULL, RANGE_START, ""),
                  "range_end", make_key(etcd, NULL, RANGE_END, ""), "filters", "NOPUT");
    return gateway_stream(&etcd->gateway, "watch", request);
}

static bool names_marker(const struct etcd *etcd, const json_t *event, struct key_part *agent_out)
{
    struct writer key = {0};
    size_t before = strlen(etcd->prefix) + 1;
    bool is_marker = base64_decode(json_object_get(json_object_get(event, "kv"), "key"), &key) &&
                     key.length > before && key.length - before <= sizeof agent_out->text &&
                     key.data[key.length - 1] == '/';
    if (is_marker) {
        *agent_out = (struct key_part){""};
        memcpy(agent_out->text, key.data + before, key.length - before - 1);
    }
    free(key.data);
    return is_marker;
}

static kvf_status next_erased(void *connection, int wake_fd, uint64_t deadline,
                              struct key_part *agent_out)
{
    struct etcd *etcd = connection;
    const json_t *events = json_object_get(etcd->watch_answer, "events");
    while (etcd->next_event < json_array_size(events)) {
        if (names_marker(etcd, json_array_get(events, etcd->next_event++), agent_out))
            return KVF_OK;
    }
    json_decref(etcd->watch_answer);
    etcd->watch_answer = NULL;
    etcd->next_event = 0;

    kvf_status status = gateway_next(&etcd->gateway, wake_fd, min_u64(deadline, etcd->quiet_until),
                                     &etcd->watch_answer);
    if (status == KVF_IN_PROGRESS && clock_ns() >= etcd->quiet_until) {
        etcd->quiet_until = clock_ns() + WATCH_QUIET_NS;
        status = gateway_call(&etcd->gateway, "kv/range", one_key(etcd, NULL, ""), NULL);
    }
    return status ? status : KVF_IN_PROGRESS;
}

const struct store_driver kvf_etcd_driver_3 = {
    .has_transactions = true,
    .open = open_etcd,
    .close = close_etcd,
    .read_marker = read_marker,
    .write_marker = write_marker,
    .erase_marker = erase_marker,
    .renew = renew,
    .read = read_entry,
    .write = write_entry,
    .erase = erase_entry,
    .watch = watch,
    .next_erased = next_erased,
};
