/* A client of PyTorch's TCPStore, in c10d's wire protocol.
 *
 * That store cannot announce a deletion, but it can wait for a key. So erasing a marker also adds
 * the agent's name to a numbered log, and a watch waits for the log's next key.
 */
#include "base/error.h"
#include "base/text.h"
#include "metadata/exchange/driver.h"
#include "metadata/exchange/tcp_client.h"
#include "metadata/exchange/waiting.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define HELLO_MAGIC 0x3C85F7CE
#define PING_NONCE 0x4B564652
#define MAX_VALUE_BYTES (8 * MIB) /* the server hangs up on more */
#define ENTRY_KEY(agent, label) make_key("/nixl/agents/%s/%s/NULL_AGENT", label, agent)
#define MARKER_KEY(agent) make_key("/kvferry/sessions/%s", agent)
#define LOG_LENGTH_KEY "/kvferry/invalidations"
#define LOG_KEY(number) make_key(LOG_LENGTH_KEY "/%" PRIu64, number)

enum query {
    QUERY_VALIDATE = 0,
    QUERY_SET = 1,
    QUERY_GET = 3,
    QUERY_ADD = 4,
    QUERY_CHECK = 5,
    QUERY_WAIT = 6,
    QUERY_DELETE = 8,
    QUERY_PING = 13,
};

struct key {
    char text[2 * sizeof(struct key_part) + 32];
};

struct tcpstore {
    struct tcp_client requests, watch;
    uint64_t awaited; /* the number of the log's next key */
    uint64_t quiet_until;
    bool overdue; /* the awaited number was already taken at the last check */
};

static KVF_PRINTF(1) struct key make_key(const char *format, ...)
{
    struct key key;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key.text, sizeof key.text, format, arguments);
    va_end(arguments);
    return key;
}

static void write_type(struct writer *query, enum query type)
{
    write_raw(query, &(uint8_t){(uint8_t)type}, 1);
}

static void write_sized(struct writer *query, const void *data, size_t length)
{
    write_u64(query, length);
    write_raw(query, data, length);
}

static struct writer begin_query(enum query type, const char *key)
{
    struct writer query = {0};
    write_type(&query, type);
    if (type == QUERY_CHECK || type == QUERY_WAIT)
        write_u64(&query, 1); /* these take a list of keys */
    write_sized(&query, key, strlen(key));
    return query;
}

/* Sends the query, frees it, and reads an answer of a fixed length. */
static kvf_status transact(struct tcp_client *tcp, struct writer *query, void *answer,
                           size_t length)
{
    tcp_client_restart_clock(tcp);
    kvf_status status = query->failed ? FAIL_NO_MEMORY("a request to the TCPStore")
                                      : tcp_client_send(tcp, query->data, query->length);
    free(query->data);
    return status ? status : tcp_client_receive(tcp, answer, length);
}

/* Ends a query that has no answer with one that has, which confirms both. */
static kvf_status transact_with_ping(struct tcp_client *tcp, struct writer *query)
{
    write_type(query, QUERY_PING);
    write_u32(query, PING_NONCE);
    uint8_t echo[4];
    kvf_status status = transact(tcp, query, echo, sizeof echo);
    if (!status && load_u32(echo) != PING_NONCE)
        status = KVF_FAIL(KVF_ERR_MISMATCH, "%s does not speak c10d's protocol", tcp->title);
    if (status)
        tcp_client_close(tcp);
    return status;
}

static kvf_status ensure_connected(struct tcp_client *tcp)
{
    if (tcp->fd >= 0 && !readable_by(tcp->fd, 0)) /* only a hang-up arrives unasked */
        return KVF_OK;
    tcp_client_close(tcp);
    kvf_status status = tcp_client_connect(tcp);
    if (status)
        return status;
    struct writer hello = {0};
    write_type(&hello, QUERY_VALIDATE);
    write_u32(&hello, HELLO_MAGIC);
    return transact_with_ping(tcp, &hello);
}

/* As transact(), but connects first if need be. `answer` is NULL for a query that has none. */
static kvf_status ask(struct tcp_client *tcp, struct writer query, void *answer, size_t length)
{
    kvf_status status = ensure_connected(tcp);
    if (!status)
        return answer ? transact(tcp, &query, answer, length) : transact_with_ping(tcp, &query);
    free(query.data);
    return status;
}

static kvf_status set(struct tcp_client *tcp, struct key key, const void *value, size_t length)
{
    struct writer query = begin_query(QUERY_SET, key.text);
    write_sized(&query, value, length);
    return ask(tcp, query, NULL, 0);
}

/* Checks for the key first, because the older of PyTorch's two servers hangs up over a missing one.
 */
static kvf_status get(struct tcp_client *tcp, struct key key, struct writer *value)
{
    uint8_t missing;
    kvf_status status = ask(tcp, begin_query(QUERY_CHECK, key.text), &missing, 1);
    if (status || missing)
        return status;
    uint8_t length[8];
    status = ask(tcp, begin_query(QUERY_GET, key.text), length, sizeof length);
    return status ? status : tcp_client_append(tcp, load_u64(length), value);
}

/* Gives "" for a value that is missing or too long. */
static kvf_status get_text(struct tcp_client *tcp, struct key key, struct key_part *text_out)
{
    struct writer value = {0};
    kvf_status status = get(tcp, key, &value);
    *text_out = (struct key_part){""};
    if (!status && value.length && value.length < sizeof text_out->text)
        memcpy(text_out->text, value.data, value.length);
    free(value.data);
    return status;
}

static kvf_status delete_key(struct tcp_client *tcp, struct key key)
{
    uint8_t deleted[8];
    return ask(tcp, begin_query(QUERY_DELETE, key.text), deleted, sizeof deleted);
}

static kvf_status grow_log(struct tcp_client *tcp, uint64_t by, uint64_t *length_out)
{
    uint8_t sum[8];
    struct writer query = begin_query(QUERY_ADD, LOG_LENGTH_KEY);
    write_u64(&query, by);
    kvf_status status = ask(tcp, query, sum, sizeof sum);
    if (!status)
        *length_out = load_u64(sum);
    return status;
}

static kvf_status parse_endpoint(const char *text, struct host_port *address)
{
    const char *list = text;
    struct word trimmed;
    const char *colon = strrchr(text, ':');
    uint64_t port;
    if (!next_word(&list, '\0', &trimmed) || !colon || colon == trimmed.text ||
        !parse_number(colon + 1, &port) || !port || port > UINT16_MAX ||
        host_port_set(address, trimmed.text, (size_t)(colon - trimmed.text), (int)port))
        return KVF_FAIL(KVF_ERR_INVALID,
                        "NIXL_TCPSTORE_ENDPOINT is '%.300s'; it takes host:port, with a port from "
                        "1 to 65535",
                        text);
    return KVF_OK;
}

static kvf_status open_tcpstore(const struct store_config *config, int cancel_fd,
                                void **connection_out)
{
    struct host_port address;
    kvf_status status = parse_endpoint(config->endpoints, &address);
    if (status)
        return status;
    struct tcpstore *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a connection to the TCPStore");
    tcp_client_init(&store->requests, "TCPStore", &address, cancel_fd, config->timeout_ns);
    store->watch = store->requests;
    *connection_out = store;
    return KVF_OK;
}

static void close_tcpstore(void *connection)
{
    struct tcpstore *store = connection;
    tcp_client_close(&store->requests);
    tcp_client_close(&store->watch);
    free(store);
}

static kvf_status read_marker(void *connection, const char *agent, uint64_t *token_out)
{
    struct tcpstore *store = connection;
    struct key_part value;
    kvf_status status = get_text(&store->requests, MARKER_KEY(agent), &value);
    if (!status && !parse_number(value.text, token_out))
        *token_out = 0;
    return status;
}

static kvf_status write_marker(void *connection, const char *agent, uint64_t token)
{
    struct tcpstore *store = connection;
    char value[24];
    snprintf(value, sizeof value, "%" PRIu64, token);
    return set(&store->requests, MARKER_KEY(agent), value, strlen(value));
}

static kvf_status erase_marker(void *connection, const char *agent, uint64_t token)
{
    (void)token;
    struct tcpstore *store = connection;
    uint64_t number;
    kvf_status status = delete_key(&store->requests, MARKER_KEY(agent));
    if (!status)
        status = grow_log(&store->requests, 1, &number);
    return status ? status : set(&store->requests, LOG_KEY(number), agent, strlen(agent));
}

static kvf_status read_entry(void *connection, const char *agent, const char *label,
                             struct writer *blob)
{
    struct tcpstore *store = connection;
    return get(&store->requests, ENTRY_KEY(agent, label), blob);
}

static kvf_status write_entry(void *connection, const char *agent, const char *label,
                              uint64_t token, struct kvf_bytes blob)
{
    (void)token;
    struct tcpstore *store = connection;
    if (blob.length > MAX_VALUE_BYTES)
        return KVF_FAIL(KVF_ERR_LIMIT,
                        "the metadata has %zu bytes, and a TCPStore takes %zu; send it in parts",
                        blob.length, MAX_VALUE_BYTES);
    return set(&store->requests, ENTRY_KEY(agent, label), blob.data, blob.length);
}

static kvf_status erase_entry(void *connection, const char *agent, const char *label,
                              uint64_t token)
{
    (void)token;
    struct tcpstore *store = connection;
    return delete_key(&store->requests, ENTRY_KEY(agent, label));
}

static kvf_status await_next_key(struct tcpstore *store)
{
    struct key key = LOG_KEY(++store->awaited);
    struct writer query = begin_query(QUERY_WAIT, key.text);
    store->quiet_until = clock_ns() + WATCH_QUIET_NS;
    store->overdue = false;
    return transact(&store->watch, &query, NULL, 0);
}

static kvf_status watch(void *connection)
{
    struct tcpstore *store = connection;
    tcp_client_close(&store->watch);
    kvf_status status = grow_log(&store->watch, 0, &store->awaited);
    return status ? status : await_next_key(store);
}

/* An agent may have died between taking a number and writing its key. */
static kvf_status check_quiet_log(struct tcpstore *store)
{
    uint64_t length;
    kvf_status status = grow_log(&store->requests, 0, &length);
    if (status)
        return status;
    if (store->overdue || length + 1 < store->awaited)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s has lost an invalidation", store->watch.title);
    store->overdue = length >= store->awaited;
    store->quiet_until = clock_ns() + WATCH_QUIET_NS;
    return KVF_IN_PROGRESS;
}

static kvf_status next_erased(void *connection, int wake_fd, uint64_t deadline,
                              struct key_part *agent_out)
{
    struct tcpstore *store = connection;
    struct tcp_client *tcp = &store->watch;
    struct pollfd fds[] = {{tcp->fd, POLLIN, 0}, {tcp->cancel_fd, POLLIN, 0}, {wake_fd, POLLIN, 0}};
    poll_until(fds, COUNT_OF(fds), min_u64(deadline, store->quiet_until));
    if (fds[1].revents)
        return KVF_FAIL(KVF_ERR_CANCELED, "the watch was canceled");
    if (!fds[0].revents)
        return clock_ns() < store->quiet_until ? KVF_IN_PROGRESS : check_quiet_log(store);

    uint8_t answer;
    tcp_client_restart_clock(tcp);
    kvf_status status = tcp_client_receive(tcp, &answer, 1);
    if (!status)
        status = get_text(&store->requests, LOG_KEY(store->awaited), agent_out);
    return status ? status : await_next_key(store);
}

const struct store_driver tcpstore_driver = {
    .open = open_tcpstore,
    .close = close_tcpstore,
    .read_marker = read_marker,
    .write_marker = write_marker,
    .erase_marker = erase_marker,
    .read = read_entry,
    .write = write_entry,
    .erase = erase_entry,
    .watch = watch,
    .next_erased = next_erased,
};
