/* A whole backend. It carries frames as packets over Unix sockets, and so only within one host.
 *
 *     cc -shared -fPIC -D_GNU_SOURCE unix.c -lkvferry -o libkvferry_plugin_unix.so
 *     KVFERRY_PLUGIN_DIR=$PWD kvferry doctor --only routes --backend UNIX
 */
#include <kvferry/backend.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PAYLOAD_BYTES ((size_t)32 << 10)
#define FRAME_BYTES KVF_FRAME_BYTES(PAYLOAD_BYTES)

/* Each begins with its watch, so that a handler can cast. */
struct port {
    struct kvf_watch listener;
    kvf_port *host;
    uint32_t window;
    struct sockaddr_un address;
    char incoming[FRAME_BYTES];
};

struct channel {
    struct kvf_watch socket;
    struct port *port;
    kvf_link *conn;
    size_t unsent; /* the length of a frame that found the socket full */
    char outgoing[FRAME_BYTES];
};

static void watch_or_break(struct channel *channel, uint32_t events)
{
    if (kvf_port_watch(channel->port->host, &channel->socket, events) != KVF_OK)
        kvf_link_break(channel->conn, KVF_ERR_BACKEND, "%s", kvf_last_error());
}

static void *frame_begin(void *state, size_t capacity, bool ordered)
{
    (void)capacity; /* at most FRAME_BYTES */
    (void)ordered;  /* one socket keeps every frame in order */
    struct channel *channel = state;
    return channel->unsent ? NULL : channel->outgoing;
}

static void frame_send(void *state, size_t length)
{
    struct channel *channel = state;
    bool sent = send(channel->socket.fd, channel->outgoing, length, MSG_NOSIGNAL) >= 0;
    if (!sent && errno != EAGAIN)
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "cannot send: %s", strerror(errno));
    channel->unsent = sent ? 0 : length;
    watch_or_break(channel, sent ? EPOLLIN : EPOLLIN | EPOLLOUT);
}

static bool socket_ready(struct kvf_watch *watch, uint32_t events)
{
    struct channel *channel = (struct channel *)watch;
    if (channel->unsent && (events & EPOLLOUT))
        frame_send(channel, channel->unsent);
    char *frame = channel->port->incoming;
    ssize_t length = recv(watch->fd, frame, FRAME_BYTES, MSG_TRUNC);
    if (length > (ssize_t)FRAME_BYTES)
        kvf_link_break(channel->conn, KVF_ERR_MISMATCH, "a frame is too long");
    else if (length > 0)
        kvf_link_receive(channel->conn, frame, (size_t)length);
    else if (length == 0 || errno != EAGAIN)
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the peer has closed or died");
    return true;
}

/* Takes the descriptor, also when it fails. */
static struct channel *channel_new(struct port *port, int fd)
{
    struct channel *channel = fd < 0 ? NULL : calloc(1, sizeof *channel);
    if (channel) {
        channel->socket = (struct kvf_watch){.handle = socket_ready, .fd = fd};
        channel->port = port;
    } else if (fd >= 0) {
        close(fd);
    }
    return channel;
}

static void channel_start(struct channel *channel)
{
    struct kvf_channel_traits traits = {.size = sizeof traits,
                                        .payload_bytes = PAYLOAD_BYTES,
                                        .window = channel->port->window,
                                        .description = "a Unix socket"};
    kvf_link_ready(channel->conn, &traits);
    watch_or_break(channel, EPOLLIN);
}

static void disconnect(void *state, bool abandon)
{
    (void)abandon;
    struct channel *channel = state;
    kvf_port_watch(channel->port->host, &channel->socket, 0);
    close(channel->socket.fd);
    free(channel);
}

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static kvf_status connect_to(void *state, struct kvf_bytes address, kvf_link *conn,
                             void **channel_out)
{
    /* A name that starts with a zero is abstract, so a peer cannot point us at a file. */
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    if (!address.length || address.length > sizeof name.sun_path || *(const char *)address.data)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    memcpy(name.sun_path, address.data, address.length);
    socklen_t length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + address.length);

    struct channel *channel = channel_new(state, open_socket());
    if (!channel || connect(channel->socket.fd, (struct sockaddr *)&name, length) != 0) {
        kvf_set_error("cannot connect: %s", strerror(errno));
        if (channel)
            disconnect(channel, true);
        return KVF_ERR_DISCONNECTED;
    }
    channel->conn = conn;
    *channel_out = channel;
    channel_start(channel);
    return KVF_OK;
}

static bool accept_peer(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct port *port = (struct port *)watch;
    struct channel *channel =
        channel_new(port, accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!channel)
        return false;
    if (kvf_port_accept(port->host, channel, &channel->conn) == KVF_OK)
        channel_start(channel);
    else
        disconnect(channel, true);
    return true;
}

static void port_close(void *state)
{
    struct port *port = state;
    kvf_port_watch(port->host, &port->listener, 0);
    if (port->listener.fd >= 0)
        close(port->listener.fd);
    free(port);
}

static kvf_status port_open(void *backend, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct port *port = calloc(1, sizeof *port);
    if (!port)
        return KVF_FAIL(KVF_ERR_NO_MEMORY, "out of memory for a port");
    int fd = open_socket();
    port->listener = (struct kvf_watch){.handle = accept_peer, .fd = fd};
    port->host = host;
    port->window = (uint32_t)kvf_option_number(backend, "window");

    /* Given no name, the kernel picks an abstract one. */
    port->address.sun_family = AF_UNIX;
    struct sockaddr *address = (struct sockaddr *)&port->address;
    socklen_t length = sizeof port->address;
    kvf_status status;
    if (fd < 0 || bind(fd, address, sizeof(sa_family_t)) || listen(fd, SOMAXCONN) ||
        getsockname(fd, address, &length))
        status = KVF_FAIL(KVF_ERR_BACKEND, "cannot listen: %s", strerror(errno));
    else
        status = kvf_port_watch(host, &port->listener, EPOLLIN);
    if (status != KVF_OK) {
        port_close(port);
        return status;
    }
    *state_out = port;
    *address_out =
        (struct kvf_bytes){port->address.sun_path, length - offsetof(struct sockaddr_un, sun_path)};
    return KVF_OK;
}

/* The options outlive the backend, and are all the state that this one needs. */
static kvf_status open_backend(const kvf_options *options, void **backend_out)
{
    *backend_out = (void *)options;
    return KVF_OK;
}

static void close_backend(void *backend)
{
    (void)backend;
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    static const struct kvf_option_spec options[] = {
        {"window", "16", "1 to 64", "Frames in flight"},
        {NULL, NULL, NULL, NULL},
    };
    static const struct kvf_carrier_ops transport = {
        .size = sizeof transport,
        .port_open = port_open,
        .port_close = port_close,
        .connect = connect_to,
        .disconnect = disconnect,
        .frame_begin = frame_begin,
        .frame_send = frame_send,
    };
    static const struct kvf_backend_ops ops = {
        .size = sizeof ops,
        .mem_types = 1U << KVF_MEM_DRAM,
        .name = "UNIX",
        .summary = "Unix sockets, as an example",
        .options = options,
        .carrier = &transport,
        .open = open_backend,
        .close = close_backend,
    };
    return &ops;
}
