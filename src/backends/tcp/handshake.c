/* The TCP handshake. The initiator tries the peer's addresses, starting another every 100 ms, and
 * the first to answer wins. More streams then join the channel. On each stream both sides send a
 * hello: a magic number, the target port's token, and the channel's id, or zero to ask for a new
 * one. */
#include "backends/tcp/tcp.h"

#include "sys/identity.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

#include <unistd.h>

#define MAGIC UINT64_C(0x313050435446564B) /* "KVFTCP01" */
#define NEXT_ADDRESS_NS (100 * MILLISECOND)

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

static kvf_status receive_hello(struct stream *stream, uint64_t token, uint64_t *channel_id_out)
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
    if (load_u64(stream->hello) != MAGIC || load_u64(stream->hello + 8) != token)
        return KVF_FAIL(KVF_ERR_DISCONNECTED, "something else listens there");
    *channel_id_out = load_u64(stream->hello + 16);
    return KVF_OK;
}

static void join(struct tcp_channel *channel, struct stream *stream)
{
    list_remove(&stream->pending.node);
    stream->channel = channel;
    channel->streams[channel->stream_count++] = stream;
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

static void drop_handshakes(struct tcp_channel *channel)
{
    for (struct list *node; (node = list_pop(&channel->handshakes));)
        stream_free(CONTAINER_OF(node, struct pending_conn, node));
}

void tcp_disconnect(void *state, bool abandon)
{
    (void)abandon; /* an initiator's streams always drop what is queued */
    struct tcp_channel *channel = state;
    channel->conn = NULL;
    drop_handshakes(channel);
    for (unsigned i = 0; i < channel->stream_count; i++)
        stream_free(&channel->streams[i]->pending);
    channel_stop_zc(channel);
    list_remove(&channel->node);
    free(channel->dialer);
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

/* KVF_ERR_BACKEND: this process lacks descriptors or memory, whatever the address. */
static kvf_status dial(struct tcp_channel *channel, const struct address_pair *pair)
{
    const union ip_address *address = &pair->remote;
    int fd = kvf_socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return KVF_FAIL(errno_is_shortage(errno) ? KVF_ERR_BACKEND : KVF_ERR_DISCONNECTED, "%s",
                        errno_text(errno));
    if (!bind_source(fd, pair) ||
        (connect(fd, &address->any, address_length(address)) && errno != EINPROGRESS)) {
        kvf_set_error("%s", errno_text(errno));
        close(fd);
        return KVF_ERR_DISCONNECTED;
    }
    struct stream *stream = stream_new(channel->port, fd, dialed_stream_ready, EPOLLOUT);
    if (!stream)
        return KVF_ERR_BACKEND;
    stream->channel = channel;
    stream->pair = *pair;
    list_append(&channel->handshakes, &stream->pending.node);
    return KVF_OK;
}

static void record_failure(struct tcp_channel *channel, const struct address_pair *pair)
{
    char remote[ADDRESS_TEXT_BYTES];
    char local[ADDRESS_TEXT_BYTES];
    char text[2 * ADDRESS_TEXT_BYTES + 8];
    bool has_source = pair->local.any.sa_family != AF_UNSPEC;
    snprintf(text, sizeof text, "%s%s%s", address_text(&pair->remote, remote),
             has_source ? " from " : "", has_source ? address_text(&pair->local, local) : "");
    if (!channel->dialer) {
        kvf_log(KVF_LOG_WARN, "going on with fewer streams to %s: %s", text, kvf_last_error());
        return;
    }
    char *failures = channel->dialer->failures;
    size_t used = strlen(failures);
    snprintf(failures + used, sizeof channel->dialer->failures - used, "%s%s (%s)",
             used ? ", " : "", text, kvf_last_error());
}

static void try_next_address(struct tcp_channel *channel)
{
    struct dialer *dialer = channel->dialer;
    dialer->next_try_ns = clock_ns() + NEXT_ADDRESS_NS;
    while (dialer->tried < dialer->count) {
        const struct address_pair *pair = &dialer->pairs[dialer->tried++];
        kvf_status status = dial(channel, pair);
        if (!status) {
            kvf_port_request_tick(channel->port->host);
            return;
        }
        record_failure(channel, pair);
        if (status == KVF_ERR_BACKEND) {
            kvf_link_break(channel->conn, status, "cannot connect to %s", dialer->failures);
            return;
        }
    }
    if (list_is_empty(&channel->handshakes))
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "cannot connect to %s",
                       dialer->failures);
}

static void open_first_stream(struct tcp_channel *channel, struct stream *stream, uint64_t id)
{
    join(channel, stream);
    drop_handshakes(channel);
    free(channel->dialer);
    channel->dialer = NULL;
    channel->id = id;
    for (unsigned i = 0; i < channel->port->backend->streams; i++) {
        if (dial(channel, &stream->pair) != KVF_OK)
            record_failure(channel, &stream->pair);
    }
    char text[ADDRESS_TEXT_BYTES];
    char description[ADDRESS_TEXT_BYTES + 16];
    snprintf(description, sizeof description, "TCP to %s",
             address_text(&stream->pair.remote, text));
    announce(channel, description);
}

static bool dialed_stream_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    struct tcp_channel *channel = stream->channel;
    uint64_t id = 0;
    kvf_status status;
    if (watch->events & EPOLLOUT) {
        status = send_hello(stream, channel->peer_token, channel->id);
        if (!status)
            status = kvf_port_watch(stream->port->host, watch, EPOLLIN);
        if (!status)
            return true;
    } else {
        status = receive_hello(stream, channel->peer_token, &id);
    }

    if (status == KVF_OK && channel->dialer) {
        open_first_stream(channel, stream, id);
    } else if (status == KVF_OK) {
        join(channel, stream);
    } else if (status != KVF_IN_PROGRESS) {
        record_failure(channel, &stream->pair);
        stream_free(&stream->pending);
        if (channel->dialer)
            try_next_address(channel);
    }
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

kvf_status tcp_connect(void *state, struct kvf_bytes address, kvf_link *conn, void **channel_out)
{
    struct tcp_port *port = state;
    struct tcp_channel *channel = channel_new(port);
    if (!channel)
        return FAIL_NO_MEMORY("a connection");
    struct dialer *dialer = channel->dialer = calloc(1, sizeof *dialer);
    struct address_record record;
    if (!dialer || !address_record_read(address, &record)) {
        kvf_status status = dialer ? KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed")
                                   : FAIL_NO_MEMORY("a connection");
        tcp_disconnect(channel, true);
        return status;
    }
    dialer->count = pair_addresses(&record, &port->backend->interfaces, port->backend->network,
                                   dialer->pairs, COUNT_OF(dialer->pairs));
    if (!dialer->count)
        snprintf(dialer->failures, sizeof dialer->failures, "%s", why_no_pair(&record));
    channel->conn = conn;
    channel->peer_token = record.token;
    *channel_out = channel;
    try_next_address(channel);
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

static bool pending_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct stream *stream = CONTAINER_OF(watch, struct stream, watch);
    struct tcp_port *port = stream->port;
    uint64_t id = 0;
    kvf_status status = receive_hello(stream, port->token, &id);
    if (status == KVF_IN_PROGRESS)
        return false;
    struct tcp_channel *channel = NULL;
    if (status == KVF_OK)
        channel = id ? find_inbound(port, id) : open_inbound(port);
    if (!channel) {
        stream_free(&stream->pending);
        return false;
    }
    join(channel, stream);
    announce(channel, "TCP");
    /* If this fails, reading the stream will too. */
    send_hello(stream, port->token, channel->id);
    return true;
}

bool tcp_accept(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct tcp_port *port = CONTAINER_OF(watch, struct tcp_port, listener.watch);
    kvf_port_request_tick(port->host);
    int fd = listener_accept(&port->listener);
    struct stream *stream = fd < 0 ? NULL : stream_new(port, fd, pending_ready, EPOLLIN);
    if (stream) {
        stream->pending.deadline_ns = clock_ns() + kvf_port_handshake_timeout_ns(port->host);
        listener_hold(&port->listener, &stream->pending, max_pending_conns());
    } else if (fd >= 0) {
        kvf_log(KVF_LOG_WARN, "cannot accept a TCP connection: %s", kvf_last_error());
    }
    return stream;
}

void tcp_tick(void *state, uint64_t now_ns)
{
    struct tcp_port *port = state;
    bool again = listener_tick(&port->listener, now_ns) != NEVER;
    LIST_FOR_EACH (node, &port->channels) {
        struct tcp_channel *channel = CONTAINER_OF(node, struct tcp_channel, node);
        struct dialer *dialer = channel->dialer;
        bool more_to_try = dialer && dialer->tried < dialer->count;
        if (more_to_try && now_ns >= dialer->next_try_ns)
            try_next_address(channel);
        if (channel->break_at_ns && now_ns >= channel->break_at_ns)
            kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "one of the TCP streams ended");
        again |= more_to_try || channel->break_at_ns;
        again |= channel_tick_zc(channel, now_ns);
    }
    if (again)
        kvf_port_request_tick(port->host);
}
