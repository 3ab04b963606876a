#include "bench/group.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/channel.h"

#define HEARTBEATS_PER_S 4
#define MAX_MESSAGE_BYTES (KVF_MAX_METADATA_BYTES + MIB)

/* Ample for a target's longest step, which is to register or check its whole buffer. */
#define MIN_TIMEOUT_S 120

static bool is_connected(const struct group *group, uint64_t rank)
{
    return (group->rank == 0) != (rank == 0);
}

static const char *name_of(const struct group *group, uint64_t rank)
{
    return role_name(role_of(group->flags, rank));
}

void group_lose(const struct group *group, uint64_t rank)
{
    fail("lost the %s process of rank %" PRIu64 ": %s", name_of(group, rank), rank,
         strerror(errno));
}

/* Returns how many heartbeats in a row the rank has now missed. */
static uint64_t exchange_heartbeats(const struct group *group, uint64_t rank, uint64_t missed)
{
    char heartbeats[256] = "";
    int fd = group->sockets[rank].heartbeat;
    ssize_t received = recv(fd, heartbeats, sizeof heartbeats, MSG_DONTWAIT);
    if (received == 0)
        errno = ECONNRESET;
    if (received <= 0 && errno != EAGAIN)
        group_lose(group, rank);
    send(fd, heartbeats, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (received <= 0 && missed >= group->flags->peer_timeout * HEARTBEATS_PER_S)
        fail("the %s process of rank %" PRIu64 " has been silent for %" PRIu64
             " s (--peer_timeout)",
             name_of(group, rank), rank, group->flags->peer_timeout);
    return received > 0 ? 0 : missed + 1;
}

/* Runs on its own thread, so that a lost rank ends the run whatever the others wait for. It counts
 * heartbeats, not time, so that a run which was suspended as a whole goes on. */
static void *watch(void *argument)
{
    const struct group *group = argument;
    uint64_t missed[MAX_RANKS] = {0};
    while (!channel_is_ready(group->stop_fd, 1000 / HEARTBEATS_PER_S)) {
        for (uint64_t rank = 0; rank < group->size; rank++) {
            if (is_connected(group, rank))
                missed[rank] = exchange_heartbeats(group, rank, missed[rank]);
        }
    }
    return NULL;
}

static void send_message(const struct group *group, uint64_t rank, struct message message)
{
    uint64_t length = message.length;
    int fd = group->sockets[rank].control;
    if (!channel_send(fd, &length, sizeof length) || !channel_send(fd, message.bytes, length))
        group_lose(group, rank);
}

static void await_message(const struct group *group, uint64_t rank, const char *awaited)
{
    /* Initiators may post for any time. Targets are awaited after them, and so need little. */
    uint64_t timeout_s = larger(MIN_TIMEOUT_S, group->flags->peer_timeout);
    bool is_bounded = role_of(group->flags, rank) == TARGET || group->stop_fd < 0;
    uint64_t deadline = now_ns() + timeout_s * SECOND_NS;
    while (!channel_is_ready(group->sockets[rank].control, group->idle_agent ? 1 : 1000)) {
        if (group->idle_agent)
            kvf_agent_progress(group->idle_agent);
        if (is_bounded && now_ns() > deadline)
            fail("the %s process of rank %" PRIu64 " did not %s within %" PRIu64 " s",
                 name_of(group, rank), rank, awaited, timeout_s);
    }
}

static struct message receive_message(const struct group *group, uint64_t rank, const char *awaited)
{
    uint64_t length;
    int fd = group->sockets[rank].control;
    await_message(group, rank, awaited);
    if (!channel_receive(fd, &length, sizeof length, MIN_TIMEOUT_S * 1000))
        group_lose(group, rank);
    if (length > MAX_MESSAGE_BYTES)
        fail("the process of rank %" PRIu64 " sent a damaged message", rank);
    struct message message = {allocate(length + 1, 1), length};
    if (!channel_receive(fd, message.bytes, length, MIN_TIMEOUT_S * 1000))
        group_lose(group, rank);
    return message;
}

struct message *group_share(const struct group *group, const void *bytes, size_t length,
                            const char *awaited)
{
    struct message *all = allocate(group->size, sizeof *all);
    if (group->rank != 0) {
        send_message(group, 0, (struct message){(void *)bytes, length});
        for (uint64_t rank = 0; rank < group->size; rank++)
            all[rank] = receive_message(group, 0, awaited);
        return all;
    }
    all[0] = (struct message){memcpy(allocate(length + 1, 1), bytes, length), length};
    for (uint64_t rank = 1; rank < group->size; rank++)
        all[rank] = receive_message(group, rank, awaited);
    for (uint64_t rank = 1; rank < group->size; rank++) {
        for (uint64_t author = 0; author < group->size; author++)
            send_message(group, rank, all[author]);
    }
    return all;
}

void group_free_messages(const struct group *group, struct message *messages)
{
    for (uint64_t rank = 0; rank < group->size; rank++)
        free(messages[rank].bytes);
    free(messages);
}

void group_barrier(const struct group *group, const char *awaited)
{
    group_free_messages(group, group_share(group, "", 0, awaited));
}

void *group_gather(const struct group *group, const void *item, size_t size, const char *awaited)
{
    struct message *all = group_share(group, item, size, awaited);
    char *items = allocate(group->size, size);
    for (uint64_t rank = 0; rank < group->size; rank++) {
        if (all[rank].length != size)
            fail("the process of rank %" PRIu64 " sent a damaged message", rank);
        memcpy(items + rank * size, all[rank].bytes, size);
    }
    group_free_messages(group, all);
    return items;
}

static void compare_flags(const char *ours, const char *theirs, uint64_t rank)
{
    while (*ours) {
        size_t length = strcspn(ours, "\n");
        if (strncmp(ours, theirs, length + 1) != 0)
            refuse("this process has %.*s, and that of rank %" PRIu64 " has %.*s", (int)length,
                   ours, rank, (int)strcspn(theirs, "\n"), theirs);
        ours += length + 1;
        theirs += length + 1;
    }
}

void group_start(struct group *group)
{
    group->stop_fd = -1;
    char *ours = flags_describe_shared(group->flags);
    struct message *all = group_share(group, ours, strlen(ours), "send its flags");
    for (uint64_t rank = 0; rank < group->size; rank++)
        compare_flags(ours, all[rank].bytes, rank);
    group_free_messages(group, all);
    free(ours);

    group->stop_fd = eventfd(0, EFD_CLOEXEC);
    if (group->stop_fd < 0)
        fail("cannot watch the other processes: %s", strerror(errno));
    group->watcher = start_thread(watch, group);
}

void group_finish(struct group *group)
{
    /* The second barrier keeps every rank alive until all have stopped their heartbeats. */
    group_barrier(group, "finish");
    eventfd_write(group->stop_fd, 1);
    pthread_join(group->watcher, NULL);
    close(group->stop_fd);
    group->stop_fd = -1;
    group_barrier(group, "finish");
    if (group->has_children)
        pthread_join(group->reaper, NULL);
}
