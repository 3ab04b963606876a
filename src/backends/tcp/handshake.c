/* The TCP handshake. The initiator tries its paths to the peer, best first, starting another every
 * 100 ms, and the first to answer wins. Bulk streams join the channel later. On each stream both
 * sides send a hello: a magic number, the target port's token, and the channel's id, or one of two
 * values that are none. */
#include "backends/tcp/tcp.h"

#include "sys/identity.h"

#include <stdio.h>
#include <stdlib.h>

#include <unistd.h>

#define MAGIC UINT64_C(0x313050435446564B) /* "KVFTCP01" */
#define NEXT_PATH_NS (100 * MILLISECOND)
#define ANSWER_NS SECOND /* for a bulk stream or a probe */

enum {
    ID_NEW = 0,   /* asks for a channel */
    ID_PROBE = 1, /* asks only for an answer */
};

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Takes over the socket, even on failure. */
static struct stream *stream_new(struct tcp_port *port, int fd,
                                 bool (*handle)(struct kvf_watch *, uint32_t), uint32_t events)
{
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream) {
        close(fd);
        kvf_set_error("out of memory for a connection");
        return NULL;
    }
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* A target sends no requests, so only keepalive tells it that a host has vanished. */
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    stream->port = port;
    stream->watch = (struct kvf_watch){.handle = handle, .fd = fd};
    list_init(&stream->pending.node);
    if (kvf_port_watch(port->host, &stream->watch, events) == KVF_OK)
        return stream;
    stream_free(&stream->pending);
    return NULL;
}

static kvf_status send_hello(struct stream *stream, uint64_t token, uint64_t channel_id)
{
    char hello[HELLO_BYTES];
    store_u64(hello, MAGIC);
    store_u64(hello + 8, token);
    store_u64(hello + 16, channel_id);
    if (send(stream->watch.fd, hello, sizeof hello, MSG_NOSIGNAL) != sizeof hello)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s", errno_text(errno));
    return KVF_OK;
}

static uint64_t token_in_hello(const struct stream *stream)
{
    return load_u64(stream->hello + 8);
}

static uint64_t id_in_hello(const struct stream *stream)
{
    return load_u64(stream->hello + 16);
}

static kvf_status receive_hello(struct stream *stream)
{
    ssize_t received = recv(stream->watch.fd, stream->hello + stream->hello_length,
                            HELLO_BYTES - stream->hello_length, 0);
    if (received < 0 && errno != EAGAIN)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s", errno_text(errno));
    stream->hello_length += received > 0 ? (size_t)received : 0;
    if (received && stream->hello_length < HELLO_BYTES)
        return KVF_IN_PROGRESS;
    if (!received)
        return KVF_FAIL(KVF_ERR_DISCONNECTED,
                        "something else listens there, or it has too many pending connections");
    if (load_u64(stream->hello) != MAGIC ||
        (stream->path && token_in_hello(stream) != stream->channel->peer_token))
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "something else listens there");
    return KVF_OK;
}

static void join(struct tcp_channel *channel, struct stream *stream)
{
    assert(channel->stream_count < MAX_STREAMS);
    list_remove(&stream->pending.node);
    stream->channel = channel;
    channel->streams[channel->stream_count++] = channel->streams[channel->open_count];
    channel->streams[channel->open_count++] = stream;
    if (channel->stream_count == 1)
        channel->rtt_us = socket_info(stream).tcpi_rtt;
    bulk_balance(channel, stream);
    kvf_port_request_tick(channel->port->host);
    if (stream_begin_frames(stream) != KVF_OK)
        kvf_link_break(channel->conn, KVF_ERR_BACKEND, "%s", kvf_last_error());
}

static void announce(struct tcp_channel *channel, const char *description)
{
    kvf_link_ready(channel->conn, &(struct kvf_channel_traits){
                                      .size = sizeof(struct kvf_channel_traits),
                                      .payload_bytes = TCP_PAYLOAD,
                                      .window = TCP_WINDOW,
                                      .description = description,
                                      .window_grows = 1,
                                  });
}

static struct tcp_channel *channel_new(struct tcp_port *port)
{
    struct tcp_channel *channel = calloc(1, sizeof *channel);
    if (channel) {
        channel->port = port;
        list_init(&channel->handshakes);
        list_append(&port->channels, &channel->node);
    }
    return channel;
}

static void stop_dialer(struct tcp_channel *channel)
{
    LIST_FOR_EACH (node, &channel->handshakes) {
        if (STREAM_OF(node)->role != STREAM_BULK)
            stream_close(STREAM_OF(node));
    }
    free(channel->dialer);
    channel->dialer = NULL;
}

void tcp_disconnect(void *state, bool abandon)
{
    (void)abandon; /* an initiator's streams always drop what is queued */
    struct tcp_channel *channel = state;
    channel->conn = NULL;
    LIST_FOR_EACH (node, &channel->handshakes)
        stream_close(STREAM_OF(node));
    for (unsigned i = 0; i < channel->stream_count; i++)
        stream_close(channel->streams[i]);
    channel_stop_zc(channel);
    list_remove(&channel->node);
    free(channel->dialer);
    free(channel->paths);
    free(channel);
}

/* ---- The initiator ---- */

static bool dialed_stream_ready(struct kvf_watch *watch, uint32_t events);

static bool bind_source(int fd, const struct address_pair *pair)
{
    if (pair->local.any.sa_family == AF_UNSPEC)
        return true;
    socket_bind_device(fd, pair->device);
    set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1); /* so that peers can share a port */
    return bind(fd, &pair->local.any, address_length(&pair->local)) == 0;
}

static kvf_status start_connecting(struct stream *stream, const struct address_pair *pair)
{
    /* Without this linger the kernel would go on sending the WRITEs of a closed or killed initiator
     * for minutes, and they would overwrite what the target has put there since. */
    const struct linger discard = {.l_onoff = 1, .l_linger = 0};
    int fd = stream->watch.fd;
    if (setsockopt(fd, SOL_SOCKET, SO_LINGER, &discard, sizeof discard))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot set SO_LINGER");
    if (!bind_source(fd, pair) ||
        (connect(fd, &pair->remote.any, address_length(&pair->remote)) && errno != EINPROGRESS))
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "%s", errno_text(errno));
    return kvf_port_watch(stream->port->host, &stream->watch, EPOLLOUT);
}

kvf_status channel_dial(struct tcp_channel *channel, struct path *path, enum stream_role role)
{
    int fd = kvf_socket(path->pair.remote.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return KVF_FAIL(errno_is_shortage(errno) ? KVF_ERR_BACKEND : KVF_ERR_DISCONNECTED, "%s",
                        errno_text(errno));
    struct stream *stream = stream_new(channel->port, fd, dialed_stream_ready, 0);
    if (!stream)
        return KVF_ERR_BACKEND;
    kvf_status status = role == STREAM_BULK ? bulk_admit(stream) : KVF_OK;
    if (!status)
        status = start_connecting(stream, &path->pair);
    if (status) {
        stream_close(stream);
        return status;
    }
    stream->channel = channel;
    stream->path = path;
    stream->role = role;
    stream->dialed_ns = clock_ns();
    list_append(&channel->handshakes, &stream->pending.node);
    kvf_port_request_tick(channel->port->host);
    return KVF_OK;
}

static void record_failure(struct dialer *dialer, const struct path *path)
{
    char text[PAIR_TEXT_BYTES];
    size_t used = strlen(dialer->failures);
    snprintf(dialer->failures + used, sizeof dialer->failures - used, "%s%s (%s)", used ? ", " : "",
             pair_text(&path->pair, text), kvf_last_error());
}

static void tell_attempts(const struct tcp_channel *channel)
{
    if (!channel->dialer || channel->dialer->role != STREAM_FIRST)
        return;
    char list[sizeof channel->dialer->failures] = "";
    LIST_FOR_EACH (node, &channel->handshakes) {
        char text[PAIR_TEXT_BYTES];
        size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s (%s)", used ? ", " : "",
                 pair_text(&STREAM_OF(node)->path->pair, text),
                 stream_has_sent_hello(STREAM_OF(node)) ? "connected, but silent"
                                                        : "no answer, as behind a firewall");
    }
    const char *failures = channel->dialer->failures;
    kvf_link_set_tried(channel->conn, "TCP to %s%s%s", list, *list && *failures ? ", " : "",
                       failures);
}

static void try_next_path(struct tcp_channel *channel)
{
    struct dialer *dialer = channel->dialer;
    kvf_status status = KVF_ERR_DISCONNECTED;
    dialer->next_try_ns = clock_ns() + NEXT_PATH_NS;
    while (status == KVF_ERR_DISCONNECTED && dialer->tried < dialer->count) {
        struct path *path = &channel->paths[dialer->tried++];
        status = channel_dial(channel, path, dialer->role);
        if (status)
            record_failure(dialer, path);
    }
    if (dialer->role == STREAM_FIRST && status &&
        (status != KVF_ERR_DISCONNECTED || list_is_empty(&channel->handshakes))) {
        kvf_link_set_tried(channel->conn, "%s", "");
        kvf_link_break(channel->conn, status, "cannot connect to %s", dialer->failures);
    } else {
        tell_attempts(channel);
    }
}

static bool make_dialer(struct tcp_channel *channel, enum stream_role role, size_t count)
{
    channel->dialed_ns = clock_ns();
    channel->dialer = malloc(sizeof *channel->dialer);
    if (channel->dialer)
        *channel->dialer = (struct dialer){.role = role, .count = count};
    return channel->dialer;
}

void channel_probe(struct tcp_channel *channel, size_t count)
{
    kvf_port_request_tick(channel->port->host);
    if (channel->stream_count && make_dialer(channel, STREAM_PROBE, count))
        try_next_path(channel);
}

static void open_first_stream(struct tcp_channel *channel, struct stream *stream)
{
    channel->id = id_in_hello(stream);
    join(channel, stream);
    stop_dialer(channel);
    char text[ADDRESS_TEXT_BYTES];
    char description[ADDRESS_TEXT_BYTES + 16];
    snprintf(description, sizeof description, "TCP to %s",
             address_text(&stream->path->pair.remote, text));
    kvf_link_set_tried(channel->conn, "%s", description);
    announce(channel, description);
}

static void dial_failed(struct stream *stream)
{
    struct tcp_channel *channel = stream->channel;
    struct path *path = stream->path;
    bool is_bulk = stream->role == STREAM_BULK;
    stream_close(stream);
    if (is_bulk) {
        bulk_dial_failed(channel, path);
    } else {
        record_failure(channel->dialer, path);
        try_next_path(channel);
    }
}

static bool dialed_stream_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    struct tcp_channel *channel = stream->channel;
    uint64_t id = stream->role == STREAM_PROBE ? ID_PROBE : channel->id;
    kvf_status status;
    if (!stream_has_sent_hello(stream)) {
        status = send_hello(stream, channel->peer_token, id);
        if (!status)
            status = kvf_port_watch(stream->port->host, watch, EPOLLIN);
        if (!status) {
            tell_attempts(channel);
            return true;
        }
    } else {
        status = receive_hello(stream);
    }

    if (status == KVF_IN_PROGRESS)
        return true;
    if (status) {
        dial_failed(stream);
    } else if (stream->role == STREAM_FIRST) {
        open_first_stream(channel, stream);
    } else if (stream->role == STREAM_BULK) {
        join(channel, stream);
    } else {
        failover_take_answer(channel, stream->path);
        stop_dialer(channel);
    }
    return true;
}

bool handshakes_tick(struct tcp_channel *channel, uint64_t now_ns)
{
    bool again = false;
    /* After its hello the target may have frames on it, so it can no longer be dropped. */
    LIST_FOR_EACH (node, &channel->handshakes) {
        struct stream *stream = STREAM_OF(node);
        if (stream->role != STREAM_BULK || stream_has_sent_hello(stream))
            continue;
        again = true;
        if (now_ns >= stream->dialed_ns + ANSWER_NS) {
            kvf_set_error("no answer within a second");
            dial_failed(stream);
        }
    }
    const struct dialer *dialer = channel->dialer;
    if (!dialer || (dialer->role == STREAM_FIRST && dialer->tried == dialer->count))
        return again;
    if (dialer->tried < dialer->count && now_ns >= dialer->next_try_ns)
        try_next_path(channel);
    else if (now_ns >= dialer->next_try_ns + ANSWER_NS)
        stop_dialer(channel);
    return true;
}

static const char *why_no_pair(const struct address_record *record)
{
    for (size_t i = 0; i < record->count; i++) {
        if (!address_is_loopback(&record->addresses[i]))
            return "the peer from the interfaces that this agent may use; check `interfaces`, "
                   "KVFERRY_TCP_INTERFACES and UCX_NET_DEVICES";
    }
    return "a peer that listens only on another host's loopback";
}

static kvf_status list_paths(struct tcp_channel *channel, const struct address_record *record)
{
    const struct tcp_backend *backend = channel->port->backend;
    struct address_pair pairs[2 * MAX_ADDRESSES];
    size_t count =
        pair_addresses(record, &backend->interfaces, backend->network, pairs, COUNT_OF(pairs));
    if (!count) {
        char text[ERROR_TEXT_BYTES / 2];
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "cannot connect to %s. Its addresses are %s",
                        why_no_pair(record), address_record_text(record, text, sizeof text));
    }
    pairs_sort(pairs, count);
    channel->paths = calloc(count, sizeof *channel->paths);
    if (!channel->paths || !make_dialer(channel, STREAM_FIRST, count))
        return FAIL_NO_MEMORY("a connection");
    for (size_t i = 0; i < count; i++)
        channel->paths[i].pair = pairs[i];
    channel->path_count = count;
    return KVF_OK;
}

kvf_status tcp_connect(void *state, struct kvf_bytes address, kvf_link *conn, void **channel_out)
{
    struct address_record record;
    if (!address_record_read(address, &record))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    struct tcp_channel *channel = channel_new(state);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    kvf_status status = list_paths(channel, &record);
    if (status) {
        tcp_disconnect(channel, true);
        return status;
    }
    channel->conn = conn;
    channel->peer_token = record.token;
    channel->open_bulk = bulk_open;
    *channel_out = channel;
    try_next_path(channel);
    return KVF_OK;
}

/* ---- The target ---- */

static struct tcp_channel *open_inbound(struct tcp_port *port)
{
    struct tcp_channel *channel = channel_new(port);
    if (!channel)
        return NULL;
    channel->inbound = true;
    if (random_id(&channel->id) == KVF_OK &&
        kvf_port_accept(port->host, channel, &channel->conn) == KVF_OK)
        return channel;
    tcp_disconnect(channel, true);
    return NULL;
}

static struct tcp_channel *find_inbound(struct tcp_port *port, uint64_t id)
{
    LIST_FOR_EACH (node, &port->channels) {
        struct tcp_channel *channel = CONTAINER_OF(node, struct tcp_channel, node);
        if (channel->inbound && channel->id == id && channel->stream_count < MAX_STREAMS)
            return channel;
    }
    return NULL;
}

void stream_answer_hello(struct stream *stream)
{
    struct tcp_port *port = stream->port;
    uint64_t id = id_in_hello(stream);
    struct tcp_channel *channel = NULL;
    if (id == ID_PROBE)
        send_hello(stream, port->token, id);
    else if (id == ID_NEW)
        channel = open_inbound(port);
    else if (bulk_admit(stream) == KVF_OK)
        channel = find_inbound(port, id);
    if (!channel) {
        stream_close(stream);
        return;
    }
    join(channel, stream);
    announce(channel, "TCP");
    /* If this fails, reading the stream will too. */
    send_hello(stream, port->token, channel->id);
}

static bool pending_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    kvf_status status = receive_hello(stream);
    if (status == KVF_IN_PROGRESS)
        return false;
    if (!status && token_in_hello(stream) == stream->port->token) {
        stream_answer_hello(stream);
        return true;
    }
    if (status || !acceptor_pass_on(stream, token_in_hello(stream)))
        stream_close(stream);
    return false;
}

bool tcp_accept(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct acceptor *acceptor = CONTAINER_OF(watch, struct acceptor, listener.watch);
    struct tcp_port *port = acceptor->owner;
    kvf_port_request_tick(port->host);
    int fd = listener_accept(&acceptor->listener);
    struct stream *stream = fd < 0 ? NULL : stream_new(port, fd, pending_ready, EPOLLIN);
    if (stream) {
        stream->pending.deadline_ns = clock_ns() + kvf_port_handshake_timeout_ns(port->host);
        listener_hold(&acceptor->listener, &stream->pending, max_pending_conns());
    } else if (fd >= 0) {
        kvf_log(KVF_LOG_WARN, "cannot accept a TCP connection: %s", kvf_last_error());
    }
    return stream;
}
