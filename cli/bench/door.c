#include "bench/door.h"

#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "bench/channel.h"

/* Changes with any message between the processes. It also tells byte orders apart. */
#define PROTOCOL UINT64_C(0x6b76662d62656e31)

#define CONNECT_TIMEOUT_S 2
#define GREETING_TIMEOUT_MS 2000
#define ANSWER_TIMEOUT_MS 15000

/* A guest sends it, and gets it back if it is right. */
struct greeting {
    uint64_t protocol;
    uint64_t password;
};

struct seat {
    uint64_t rank;
    uint64_t size;
    uint64_t pulse_password; /* for the guest's second connection */
};

size_t address_look_up(const char *setting, const char *host, union address *found, size_t most)
{
    struct addrinfo *list;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error != 0)
        refuse("%s %s: %s", setting, host, gai_strerror(error));
    size_t count = 0;
    for (const struct addrinfo *entry = list; entry && count < most; entry = entry->ai_next)
        memcpy(&found[count++], entry->ai_addr, smaller(entry->ai_addrlen, sizeof *found));
    freeaddrinfo(list);
    return count;
}

/* Returns -1, and keeps errno. */
static int give_up(int fd)
{
    int error = errno;
    if (fd >= 0)
        close(fd);
    errno = error;
    return -1;
}

/* Accepted sockets inherit the option. */
static int make_socket(const union address *address)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) != 0)
        return give_up(fd);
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
        return give_up(fd);
    }
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0}, sizeof timeout);
    return fd;
}

bool door_open(struct door *door, const union address *address, uint64_t password)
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
        give_up(fd);
        return false;
    }
    *door = (struct door){.listener = fd, .port = bound.v4.sin_port, .password = password};
    return true;
}

void door_close(struct door *door)
{
    close(door->listener);
    while (door->guest_count > 0)
        close(door->guests[--door->guest_count]);
}

static bool receive_greeting(int fd, uint64_t password, int timeout_ms)
{
    struct greeting greeting;
    if (!channel_receive(fd, &greeting, sizeof greeting, timeout_ms))
        return false;
    errno = EPROTO;
    return greeting.protocol == PROTOCOL && greeting.password == password;
}

static bool send_greeting(int fd, uint64_t password)
{
    return channel_send(fd, &(struct greeting){PROTOCOL, password}, sizeof(struct greeting));
}

static int milliseconds_until(uint64_t deadline_ns)
{
    uint64_t now = now_ns();
    return deadline_ns > now ? (int)((deadline_ns - now) / 1000000) + 1 : 0;
}

/* Returns -1 if nobody came with the password by the deadline. */
static int let_in(const struct door *door, uint64_t password, uint64_t deadline_ns)
{
    for (int left; (left = milliseconds_until(deadline_ns)) > 0;) {
        if (!channel_is_ready(door->listener, left))
            break;
        int fd = accept4(door->listener, NULL, NULL, SOCK_CLOEXEC);
        if (fd >= 0 && receive_greeting(fd, password, GREETING_TIMEOUT_MS) &&
            send_greeting(fd, password))
            return fd;
        give_up(fd);
    }
    return -1;
}

/* A guest says nothing until it has a rank, so what can be read is its end. */
static void forget_those_gone(struct door *door)
{
    size_t kept = 0;
    for (size_t i = 0; i < door->guest_count; i++) {
        if (channel_is_ready(door->guests[i], 0))
            close(door->guests[i]);
        else
            door->guests[kept++] = door->guests[i];
    }
    door->guest_count = kept;
}

bool door_admit(struct door *door, const struct group *group, int timeout_ms)
{
    uint64_t deadline_ns = now_ns() + (uint64_t)timeout_ms * 1000000;
    while (door->guest_count + 1 < rank_count(group->flags)) {
        int fd = let_in(door, door->password, deadline_ns);
        if (fd >= 0)
            door->guests[door->guest_count++] = fd;
        forget_those_gone(door);
        if (fd < 0)
            return false;
    }
    return true;
}

void door_assign_ranks(struct door *door, struct group *group)
{
    group->size = door->guest_count + 1;
    for (uint64_t rank = 1; rank < group->size; rank++) {
        struct seat seat = {rank, group->size, unguessable_number()};
        struct tie *tie = &group->ties[rank];
        tie->talk = door->guests[rank - 1];
        if (!channel_send(tie->talk, &seat, sizeof seat))
            group_lose(group, rank);
        tie->pulse =
            let_in(door, seat.pulse_password, now_ns() + ANSWER_TIMEOUT_MS * UINT64_C(1000000));
        errno = ETIMEDOUT;
        if (tie->pulse < 0)
            group_lose(group, rank);
    }
    door->guest_count = 0;
}

static int knock(const union address *address, uint64_t password, int timeout_ms)
{
    int fd = connect_to(address);
    if (fd < 0 || !send_greeting(fd, password) || !receive_greeting(fd, password, timeout_ms))
        return give_up(fd);
    return fd;
}

bool door_enter(const union address *address, uint64_t password, uint64_t deadline_ns,
                struct group *group)
{
    int patience_ms = milliseconds_until(deadline_ns) + GREETING_TIMEOUT_MS;
    int fd = knock(address, password, (int)smaller(ANSWER_TIMEOUT_MS, (uint64_t)patience_ms));
    if (fd < 0)
        return false;
    struct seat seat;
    if (!channel_receive(fd, &seat, sizeof seat, milliseconds_until(deadline_ns) + 500)) {
        errno = errno == ETIMEDOUT ? EINPROGRESS : errno;
        give_up(fd);
        return false;
    }
    if (seat.rank == 0 || seat.rank >= seat.size || seat.size > MAX_RANKS)
        fail("the process of rank 0 sent a damaged message");
    group->rank = seat.rank;
    group->size = seat.size;
    group->ties[0] = (struct tie){fd, knock(address, seat.pulse_password, ANSWER_TIMEOUT_MS)};
    if (group->ties[0].pulse < 0)
        group_lose(group, 0);
    return true;
}

bool door_make_loopback_pair(int fds[2])
{
    union address address = {.v4 = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    struct door door;
    if (!door_open(&door, &address, unguessable_number()))
        return false;
    address_set_port(&address, door.port);
    fds[0] = connect_to(&address);
    fds[1] = -1;
    if (fds[0] >= 0 && send_greeting(fds[0], door.password))
        fds[1] = let_in(&door, door.password, now_ns() + CONNECT_TIMEOUT_S * SECOND_NS);
    door_close(&door);
    if (fds[1] >= 0 && receive_greeting(fds[0], door.password, GREETING_TIMEOUT_MS))
        return true;
    give_up(fds[0]);
    give_up(fds[1]);
    return false;
}
