/* The transport within one host. Frames go through shared rings. A Unix socket, abstract or in
 * a shared folder, connects the two sides, carries the doorbell that wakes one, and reports when
 * one has gone. */
#include "backends/builtin.h"
#include "backends/same_host/folder.h"
#include "backends/same_host/segment.h"
#include "base/error.h"
#include "sys/clock.h"
#include "sys/identity.h"
#include "sys/listener.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

/* A cache line from another die or socket hardly ever arrives this fast. One from a shared cache
 * usually does, but at times queues behind the frames, so a change of verdict takes several
 * samples. */
#define NEAR_NS 80
#define NEAR_SAMPLES 2
#define DISTANT_SAMPLES 5
#define MAX_PASSED_FDS 4
#define UNSEEN_DEATH_NS (2 * SECOND)

struct ring_port {
    kvf_port *host;
    struct listener listener;
    uint64_t name;
    const char *folder;   /* or NULL */
    struct list channels; /* that are polled: their segment is mapped, and they are not idle */
    bool armed;
};

struct ring_channel {
    struct list node;
    struct ring_port *port;
    kvf_link *conn;
    struct kvf_watch socket;
    struct kvf_watch process; /* the peer's, while its death is awaited; else fd is -1 */
    unsigned side;
    struct shared_segment *segment;
    struct ring_writer out;
    struct ring_reader in;
    atomic_uint *our_wake_flags, *their_wake_flags;
    int passed_fds[MAX_PASSED_FDS]; /* oldest first */
    unsigned passed_count;
    bool full, hung_up;
    bool distance_matters; /* a large frame was sent since the distance was last measured */
    bool is_near;
    unsigned contrary_samples; /* in a row */
};

static socklen_t make_address(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(address->sun_path + 1, sizeof address->sun_path - 1, SOCKET_NAME_FORMAT, name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static void start_polling(struct ring_channel *channel)
{
    if (list_is_linked(&channel->node))
        return;
    atomic_store_explicit(channel->our_wake_flags, 0, memory_order_relaxed);
    list_append(&channel->port->channels, &channel->node);
}

static void begin(struct ring_channel *channel, unsigned side)
{
    struct shared_segment *segment = channel->segment;
    channel->side = side;
    channel->out.memory = &segment->rings[side];
    channel->in.memory = &segment->rings[!side];
    channel->our_wake_flags = &segment->sides[side].wake_flags;
    channel->their_wake_flags = &segment->sides[!side].wake_flags;
    start_polling(channel);
    kvf_link_set_reader_distant(channel->conn, true);
    kvf_link_ready(channel->conn, &(struct kvf_channel_traits){
                                      .size = sizeof(struct kvf_channel_traits),
                                      .payload_bytes = RING_PAYLOAD,
                                      .window = RING_WINDOW,
                                      .description = "the peer is on this host",
                                  });
}

/* Pairs with port_arm(): the peer sees the change to the ring, or we see its wake flags. */
static void wake_peer(struct ring_channel *channel, unsigned reason)
{
    if ((atomic_load(channel->their_wake_flags) & reason) &&
        atomic_exchange(channel->their_wake_flags, 0))
        send(channel->socket.fd, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Either side may be moved to another core at any time, in a virtual machine without knowing. */
static void measure_distance(struct ring_channel *channel)
{
    uint64_t took_ns = ring_time_poll(&channel->in);
    if (!took_ns)
        return;
    channel->distance_matters = false;
    bool is_contrary = (took_ns <= NEAR_NS) != channel->is_near;
    channel->contrary_samples = is_contrary ? channel->contrary_samples + 1 : 0;
    if (channel->contrary_samples < (channel->is_near ? DISTANT_SAMPLES : NEAR_SAMPLES))
        return;
    channel->contrary_samples = 0;
    channel->is_near = !channel->is_near;
    kvf_link_set_reader_distant(channel->conn, !channel->is_near);
}

static bool receive_frame(struct ring_channel *channel)
{
    if (channel->distance_matters)
        measure_distance(channel);
    struct kvf_bytes frame;
    enum ring_state state = ring_peek(&channel->in, &frame);
    if (state == RING_FRAME) {
        kvf_link_count_wait(channel->conn, ring_stamp_of(frame));
        kvf_link_receive(channel->conn, frame.data, frame.length);
        ring_release(&channel->in);
        wake_peer(channel, WAKE_FOR_ROOM);
        /* For short frames a doorbell each would cost the peer more than it gains. */
        if (max_u64(frame.length, channel->out.last_length) > KVF_SHORT_FRAME_BYTES &&
            atomic_load(&channel->segment->sides[!channel->side].cpu) == sched_getcpu())
            kvf_port_stop_spinning(channel->port->host);
        return true;
    }
    if (state == RING_DAMAGED)
        kvf_link_break(channel->conn, KVF_ERR_MISMATCH, "the shared ring is damaged");
    if (channel->hung_up) /* only once the ring is empty, so that no frame is lost */
        kvf_link_break(channel->conn, KVF_ERR_DISCONNECTED, "the peer has closed or died");
    return false;
}

/* Zero where the peer is in a PID namespace that we cannot see. */
static pid_t peer_process(const struct ring_channel *channel)
{
    struct ucred peer = {0};
    socklen_t length = sizeof peer;
    getsockopt(channel->socket.fd, SOL_SOCKET, SO_PEERCRED, &peer, &length);
    return peer.pid;
}

/* Stands in for the pidfd of a process that has no number here. */
static int start_grace_period(void)
{
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (fd >= 0 && timerfd_settime(
                       fd, 0, &(struct itimerspec){.it_value = to_timespec(UNSEEN_DEATH_NS)}, NULL))
        close_fd(&fd);
    return fd;
}

/* Trades the socket for a pidfd, so that a connection never holds two descriptors. Returns false if
 * the process has gone, or cannot be watched. Before Linux 6.5 there is only its number: if that
 * has been reused already, we wait longer than we need. */
static bool await_death(struct ring_channel *channel)
{
    pid_t pid = peer_process(channel);
    socklen_t length = sizeof channel->process.fd;
    bool needs_number =
        getsockopt(channel->socket.fd, SOL_SOCKET, SO_PEERPIDFD, &channel->process.fd, &length) &&
        errno != ESRCH && errno != EINVAL;
    watch_close(channel->port->host, &channel->socket);
    if (needs_number)
        channel->process.fd = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : start_grace_period();
    return channel->process.fd >= 0 &&
           kvf_port_watch(channel->port->host, &channel->process, EPOLLIN) == KVF_OK;
}

static bool receive_doorbells(struct ring_channel *channel)
{
    char doorbells[64];
    int fd = -1;
    ssize_t received =
        receive_descriptor(channel->socket.fd, (struct iovec){doorbells, sizeof doorbells}, &fd);
    if (fd >= 0 && channel->passed_count < MAX_PASSED_FDS)
        channel->passed_fds[channel->passed_count++] = fd;
    else
        close_fd(&fd);
    if (received > 0 || (received < 0 && errno == EAGAIN))
        return received > 0;
    /* A dying process may lose its socket before the driver has stopped its GPU work. */
    if (channel->socket.fd >= 0)
        channel->hung_up = !link_info(channel->conn).has_leases ||
                           atomic_load(&channel->segment->sides[!channel->side].has_left) ||
                           !await_death(channel);
    return false;
}

static bool process_ended(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct ring_channel *channel = CONTAINER_OF(watch, struct ring_channel, process);
    channel->hung_up = true;
    start_polling(channel);
    kvf_port_watch(channel->port->host, watch, 0);
    return true;
}

static bool socket_ready(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct ring_channel *channel = CONTAINER_OF(watch, struct ring_channel, socket);
    if (!channel->segment) {
        kvf_status status = segment_take(watch->fd, &channel->segment);
        if (status == KVF_OK)
            begin(channel, 1);
        else if (status != KVF_IN_PROGRESS)
            kvf_link_break(channel->conn, status, "%s", kvf_last_error());
        return true;
    }
    start_polling(channel);
    receive_doorbells(channel);
    return true;
}

static void disconnect(void *state, bool abandon)
{
    (void)abandon;
    struct ring_channel *channel = state;
    list_remove(&channel->node);
    if (channel->segment)
        atomic_store(&channel->segment->sides[channel->side].has_left, true);
    watch_close(channel->port->host, &channel->process);
    watch_close(channel->port->host, &channel->socket);
    segment_unmap(channel->segment);
    while (channel->passed_count)
        close(channel->passed_fds[--channel->passed_count]);
    free(channel);
}

/* Takes over the socket, even on failure. */
static kvf_status channel_new(struct ring_port *port, int socket, struct ring_channel **channel_out)
{
    struct ring_channel *channel = calloc(1, sizeof *channel);
    if (!channel) {
        close(socket);
        return FAIL_NO_MEMORY("a connection");
    }
    list_init(&channel->node);
    channel->port = port;
    channel->socket = (struct kvf_watch){.handle = socket_ready, .fd = socket};
    channel->process = (struct kvf_watch){.handle = process_ended, .fd = -1};
    kvf_status status = kvf_port_watch(port->host, &channel->socket, EPOLLIN);
    if (status)
        disconnect(channel, true);
    else
        *channel_out = channel;
    return status;
}

/* The library limits and expires pending connections here, since the handshake is all its own. */
static bool accept_peer(struct kvf_watch *watch, uint32_t events)
{
    (void)events;
    struct ring_port *port = CONTAINER_OF(watch, struct ring_port, listener.watch);
    int socket = listener_accept(&port->listener);
    if (socket < 0) {
        kvf_port_request_tick(port->host);
        return false;
    }
    struct ring_channel *channel;
    kvf_status status = channel_new(port, socket, &channel);
    if (!status) {
        status = kvf_port_accept(port->host, channel, &channel->conn);
        if (status)
            disconnect(channel, true);
    }
    if (status)
        kvf_log(KVF_LOG_WARN, "cannot accept a peer on this host: %s", kvf_last_error());
    return true;
}

static kvf_status connect_to(void *state, struct kvf_bytes address, kvf_link *conn,
                             void **channel_out)
{
    uint64_t name;
    if (address.length != sizeof name)
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's address is malformed");
    memcpy(&name, address.data, sizeof name);
    struct sockaddr_un target;
    socklen_t length = make_address(name, &target);

    int fd = kvf_socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot create a socket");
    const char *folder = ((struct ring_port *)state)->folder;
    int error = connect(fd, (struct sockaddr *)&target, length) ? errno : 0;
    bool tries_folder = error == ECONNREFUSED && folder;
    if (tries_folder)
        error = folder_connect(folder, name, fd);
    if (error) {
        kvf_set_error("%s: %s",
                      tries_folder ? "the peer's socket in KVFERRY_SOCKET_DIR"
                                   : "cannot reach the peer's local socket",
                      errno_text(error));
        close(fd);
        return KVF_ERR_DISCONNECTED;
    }
    struct ring_channel *channel;
    kvf_status status = channel_new(state, fd, &channel);
    if (status)
        return status;
    status = segment_offer(fd, &channel->segment);
    if (status) {
        disconnect(channel, true);
        return status;
    }
    channel->conn = conn;
    *channel_out = channel;
    begin(channel, 0);
    return KVF_OK;
}

static void *frame_begin(void *state, size_t capacity, bool ordered)
{
    (void)ordered;
    struct ring_channel *channel = state;
    start_polling(channel);
    void *frame = ring_reserve(&channel->out, capacity);
    channel->full |= !frame;
    return frame;
}

static void frame_send(void *state, size_t length)
{
    struct ring_channel *channel = state;
    /* The peer keeps this line in its cache for as long as we do not write it. */
    atomic_int *cpu = &channel->segment->sides[channel->side].cpu;
    if (atomic_load_explicit(cpu, memory_order_relaxed) != sched_getcpu())
        atomic_store_explicit(cpu, sched_getcpu(), memory_order_relaxed);
    ring_stamp(&channel->out, kvf_port_now_ns(channel->port->host));
    ring_commit(&channel->out, length);
    channel->distance_matters |= length > KVF_SHORT_FRAME_BYTES;
    wake_peer(channel, WAKE_FOR_FRAMES);
}

static bool port_progress(void *state)
{
    struct ring_port *port = state;
    bool worked = false;
    LIST_FOR_EACH (node, &port->channels) {
        struct ring_channel *channel = CONTAINER_OF(node, struct ring_channel, node);
        if (port->armed)
            atomic_store_explicit(channel->our_wake_flags, 0, memory_order_relaxed);
        channel->full = false; /* whoever still wants room asks again in this round */
        worked |= receive_frame(channel);
    }
    port->armed = false;
    return worked;
}

static bool port_arm(void *state)
{
    struct ring_port *port = state;
    port->armed = true;
    LIST_FOR_EACH (node, &port->channels) {
        struct ring_channel *channel = CONTAINER_OF(node, struct ring_channel, node);
        atomic_store(channel->our_wake_flags,
                     WAKE_FOR_FRAMES | (channel->full ? WAKE_FOR_ROOM : 0));
        if (ring_has_frames(&channel->in) || (channel->full && ring_was_drained(&channel->out)))
            return false;
    }
    return true;
}

/* From now on the doorbell announces its frames, so idle peers add nothing to a round. */
static void trim(void *state)
{
    struct ring_channel *channel = state;
    ring_free_pages(&channel->out);
    ring_unmap_pages(&channel->in);
    /* Pairs with wake_peer(). */
    atomic_fetch_or(channel->our_wake_flags, WAKE_FOR_FRAMES);
    if (!ring_has_frames(&channel->in) && !channel->full && !channel->hung_up)
        list_remove(&channel->node);
}

static void port_tick(void *state, uint64_t now_ns)
{
    struct ring_port *port = state;
    if (listener_tick(&port->listener, now_ns) != NEVER)
        kvf_port_request_tick(port->host);
}

static void port_close(void *state)
{
    struct ring_port *port = state;
    kvf_port_watch(port->host, &port->listener.watch, 0);
    if (port->folder)
        folder_unlink(port->folder, port->name);
    listener_close(&port->listener);
    free(port);
}

static kvf_status port_open(void *folder, kvf_port *host, void **state_out,
                            struct kvf_bytes *address_out)
{
    struct ring_port *port = calloc(1, sizeof *port);
    if (!port)
        return FAIL_NO_MEMORY("a port");
    port->host = host;
    port->folder = folder;
    list_init(&port->channels);
    kvf_status status = listener_open(&port->listener, accept_peer, NULL);
    if (!status)
        status = random_id(&port->name);
    struct sockaddr_un address;
    socklen_t length = make_address(port->name, &address);
    int error = status ? 0 : listener_add(&port->listener, &address, length, 0);
    if (error)
        status = KVF_FAIL(KVF_ERR_BACKEND, "cannot listen: %s", errno_text(error));
    if (!status)
        status = kvf_port_watch(host, &port->listener.watch, EPOLLIN);
    if (status) {
        port_close(port);
        return status;
    }
    error = folder ? folder_listen(folder, port->name, &port->listener) : 0;
    if (error)
        kvf_log(KVF_LOG_WARN,
                "other containers will take the slower network route: cannot listen in "
                "KVFERRY_SOCKET_DIR, '%s': %s",
                port->folder, errno_text(error));
    *state_out = port;
    *address_out = (struct kvf_bytes){&port->name, sizeof port->name};
    return KVF_OK;
}

static bool pass_descriptor(void *state, int fd)
{
    return send_descriptor(((struct ring_channel *)state)->socket.fd, fd);
}

static int take_descriptor(void *state)
{
    struct ring_channel *channel = state;
    /* Each doorbell is a packet of its own, and the socket holds only a few hundred. */
    for (int reads = 0; reads < 1000 && !channel->passed_count && receive_doorbells(channel);
         reads++) {
    }
    if (!channel->passed_count)
        return -1;
    int fd = channel->passed_fds[0];
    memmove(channel->passed_fds, channel->passed_fds + 1, --channel->passed_count * sizeof fd);
    return fd;
}

static bool is_this_process(void *state)
{
    return peer_process(state) == getpid();
}

const struct kvf_carrier_ops same_host_transport = {
    .size = sizeof same_host_transport,
    .port_open = port_open,
    .port_close = port_close,
    .port_progress = port_progress,
    .polls_itself = true,
    .port_arm = port_arm,
    .port_tick = port_tick,
    .connect = connect_to,
    .disconnect = disconnect,
    .frame_begin = frame_begin,
    .frame_send = frame_send,
    .send_fd = pass_descriptor,
    .take_fd = take_descriptor,
    .is_this_process = is_this_process,
    .fds_per_channel = 1,
    .trim = trim,
};
