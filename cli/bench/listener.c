#include "bench/listener.h"

#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "bench/channel.h"

/* The protocol number changes with any message between the processes, and also tells byte orders
 * apart. */
#define PROTOCOL UINT64_C(0x6b76662d62656e31)

#define CONNECT_TIMEOUT_S 2
#define HANDSHAKE_TIMEOUT_MS 2000
#define ANSWER_TIMEOUT_MS 15000

/* A client sends the handshake, and the listener echoes a correct one. */
struct handshake {
    uint64_t protocol;
    uint64_t password;
};

struct rank_assignment {
    uint64_t rank;
    uint64_t size;
    uint64_t heartbeat_password; /* for the client's second connection */
};

size_t address_look_up(const char *setting, const char *host, union address *found, size_t capacity)
{
    struct addrinfo *list;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error != 0)
        refuse("%s %s: %s", setting, host, gai_strerror(error));
    size_t count = 0;
    for (const struct addrinfo *entry = list; entry && count < capacity; entry = entry->ai_next)
        memcpy(&found[count++], entry->ai_addr, smaller(entry->ai_addrlen, sizeof *found));
    freeaddrinfo(list);
    return count;
}

/* Closes `fd` if it is open, keeps errno, and returns -1. */
static int close_on_error(int fd)
{
    int error = errno;
    if (fd >= 0)
        close(fd);
    errno = error;
    return -1;
}

/* Accepted sockets inherit TCP_NODELAY. */
static int make_socket(const union address *address)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0)
        return close_on_error(fd);
    return fd;
}

static int connect_to(const union address *address)
{
    int fd = make_socket(address);
    if (fd < 0)
        return -1;
    struct timeval timeout = {.tv_sec = CONNECT_TIMEOUT_S};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    if (connect(fd, &address->any, sizeof *address) != 0) {
        errno = errno == EINPROGRESS ? ETIMEDOUT : errno;
        return close_on_error(fd);
    }
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0}, sizeof timeout);
    return fd;
}

bool listener_open(struct listener *listener, const union address *address, uint64_t password)
{
    union address bound = *address;
    socklen_t length = sizeof bound;
    int fd = make_socket(address);
    if (fd < 0)
        return false;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &address->any, length) != 0 || listen(fd, MAX_RANKS) != 0 ||
        getsockname(fd, &bound.any, &length) != 0) {
        close_on_error(fd);
        return false;
    }
    *listener = (struct listener){.fd = fd, .port = bound.v4.sin_port, .password = password};
    return true;
}

void listener_close(struct listener *listener)
{
    close(listener->fd);
    while (listener->client_count > 0)
        close(listener->clients[--listener->client_count]);
}

static bool receive_handshake(int fd, uint64_t password, int timeout_ms)
{
    struct handshake handshake;
    if (!channel_receive(fd, &handshake, sizeof handshake, timeout_ms))
        return false;
    errno = EPROTO;
    return handshake.protocol == PROTOCOL && handshake.password == password;
}

static bool send_handshake(int fd, uint64_t password)
{
    return channel_send(fd, &(struct handshake){PROTOCOL, password}, sizeof(struct handshake));
}

static int milliseconds_until(uint64_t deadline_ns)
{
    uint64_t now = now_ns();
    return deadline_ns > now ? (int)((deadline_ns - now) / 1000000) + 1 : 0;
}

/* Returns a socket whose handshake had the password, or -1 at the deadline. */
static int accept_client(const struct listener *listener, uint64_t password, uint64_t deadline_ns)
{
    for (int left; (left = milliseconds_until(deadline_ns)) > 0;) {
        if (!channel_is_ready(listener->fd, left))
            break;
        int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
        if (fd >= 0 && receive_handshake(fd, password, HANDSHAKE_TIMEOUT_MS) &&
            send_handshake(fd, password))
            return fd;
        close_on_error(fd);
    }
    return -1;
}

/* A client sends nothing until it has a rank, so a readable socket has been closed. */
static void drop_closed_clients(struct listener *listener)
{
    size_t kept = 0;
    for (size_t i = 0; i < listener->client_count; i++) {
        if (channel_is_ready(listener->clients[i], 0))
            close(listener->clients[i]);
        else
            listener->clients[kept++] = listener->clients[i];
    }
    listener->client_count = kept;
}

bool listener_accept(struct listener *listener, const struct group *group, int timeout_ms)
{
    uint64_t deadline_ns = now_ns() + (uint64_t)timeout_ms * 1000000;
    while (listener->client_count + 1 < rank_count(group->flags)) {
        int fd = accept_client(listener, listener->password, deadline_ns);
        if (fd >= 0)
            listener->clients[listener->client_count++] = fd;
        drop_closed_clients(listener);
        if (fd < 0)
            return false;
    }
    return true;
}

void listener_assign_ranks(struct listener *listener, struct group *group)
{
    group->size = listener->client_count + 1;
    for (uint64_t rank = 1; rank < group->size; rank++) {
        struct rank_assignment assignment = {rank, group->size, secure_random()};
        struct rank_sockets *sockets = &group->sockets[rank];
        sockets->control = listener->clients[rank - 1];
        if (!channel_send(sockets->control, &assignment, sizeof assignment))
            group_lose(group, rank);
        sockets->heartbeat = accept_client(listener, assignment.heartbeat_password,
                                           now_ns() + ANSWER_TIMEOUT_MS * UINT64_C(1000000));
        errno = ETIMEDOUT;
        if (sockets->heartbeat < 0)
            group_lose(group, rank);
    }
    listener->client_count = 0;
}

static int connect_and_handshake(const union address *address, uint64_t password, int timeout_ms)
{
    int fd = connect_to(address);
    if (fd < 0 || !send_handshake(fd, password) || !receive_handshake(fd, password, timeout_ms))
        return close_on_error(fd);
    return fd;
}

bool listener_join(const union address *address, uint64_t password, uint64_t deadline_ns,
                   struct group *group)
{
    int timeout_ms = milliseconds_until(deadline_ns) + HANDSHAKE_TIMEOUT_MS;
    int fd = connect_and_handshake(address, password,
                                   (int)smaller(ANSWER_TIMEOUT_MS, (uint64_t)timeout_ms));
    if (fd < 0)
        return false;
    struct rank_assignment assignment;
    if (!channel_receive(fd, &assignment, sizeof assignment,
                         milliseconds_until(deadline_ns) + 500)) {
        errno = errno == ETIMEDOUT ? EINPROGRESS : errno;
        close_on_error(fd);
        return false;
    }
    if (assignment.rank == 0 || assignment.rank >= assignment.size || assignment.size > MAX_RANKS)
        fail("the process of rank 0 sent a damaged message");
    group->rank = assignment.rank;
    group->size = assignment.size;
    group->sockets[0] = (struct rank_sockets){
        fd, connect_and_handshake(address, assignment.heartbeat_password, ANSWER_TIMEOUT_MS)};
    if (group->sockets[0].heartbeat < 0)
        group_lose(group, 0);
    return true;
}

bool listener_make_loopback_pair(int fds[2])
{
    union address address = {.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    struct listener listener;
    if (!listener_open(&listener, &address, secure_random()))
        return false;
    address_set_port(&address, listener.port);
    fds[0] = connect_to(&address);
    fds[1] = -1;
    if (fds[0] >= 0 && send_handshake(fds[0], listener.password))
        fds[1] =
            accept_client(&listener, listener.password, now_ns() + CONNECT_TIMEOUT_S * SECOND_NS);
    listener_close(&listener);
    if (fds[1] >= 0 && receive_handshake(fds[0], listener.password, HANDSHAKE_TIMEOUT_MS))
        return true;
    close_on_error(fds[0]);
    close_on_error(fds[1]);
    return false;
}
