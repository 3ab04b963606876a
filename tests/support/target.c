#include "support/target.h"

#include "control.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define SERVE_FLAG "--serve"
#define SOCKET_FD 100
#define POOL_FD 101

enum verb {
    REGISTER,
    DEREGISTER,
    EXPORT,
    RECEIVE,
    PULL,
    FETCH,
    STORE,
    RENEW /* answered as a start is */
};

/* An order and an answer are each followed by `length` bytes. */
struct order {
    uint64_t verb, length;
    struct kvf_desc block;
    int64_t timeout_ms;
    char name[32];
};

struct answer {
    int64_t status;
    uint64_t length;
    char sender[KVF_MAX_NAME_BYTES + 1];
};

/* The setup as the target sees it, in the target's process. */
static struct setup reversed;

/* A stopped target whose process awaits the next start, because a real driver is slow to load. */
static struct target spare;

static void send_all(int socket, const void *data, size_t length)
{
    for (size_t sent = 0; sent < length;) {
        ssize_t part = send(socket, (const char *)data + sent, length - sent, MSG_NOSIGNAL);
        require(part > 0);
        sent += (size_t)part;
    }
}

/* Returns false at the end of the stream. */
static bool receive_all(int socket, void *data, size_t length, kvf_agent *driver)
{
    struct pollfd fds[] = {{.fd = socket, .events = POLLIN}, {.fd = -1, .events = POLLIN}};
    if (driver)
        expect_ok(kvf_agent_fd(driver, &fds[1].fd));
    for (size_t received = 0; received < length;) {
        require(poll(fds, COUNT_OF(fds), 2 * TEST_TIMEOUT_MS) > 0);
        if (fds[1].revents)
            kvf_agent_progress(driver);
        if (!fds[0].revents)
            continue;
        ssize_t part = recv(socket, (char *)data + received, length - received, 0);
        if (part <= 0)
            return false;
        received += (size_t)part;
    }
    return true;
}

static char *receive_body(int socket, size_t length)
{
    char *body = malloc(length + 1);
    require(body && receive_all(socket, body, length, NULL));
    return body;
}

static kvf_status pull(kvf_agent *agent, const struct pool *pool, const struct order *order,
                       const void *blob)
{
    expect_ok(kvf_peer_add(agent, blob, order->length, NULL));
    size_t length = order->block.length;
    kvf_xfer *xfer =
        make_typed_xfer(agent, KVF_READ, pool_type(pool->kind), pool_block(pool, 0, length),
                        order->name, setup_type(&reversed, THERE), order->block, length);
    kvf_status status = run_xfer(xfer);
    if (status == KVF_OK)
        setup_expect_route(&reversed, xfer, length);
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

static struct message obey(kvf_agent *agent, const struct pool *pool, const struct order *order,
                           const void *body)
{
    struct message reply = {0};
    struct kvf_notification *notification = NULL;
    if (order->verb == REGISTER) {
        reply.status = pool_register(pool, agent, order->block);
    } else if (order->verb == DEREGISTER) {
        reply.status = kvf_memory_deregister(agent, pool_type(pool->kind), &order->block, 1);
    } else if (order->verb == EXPORT) {
        reply.status = kvf_metadata_export(agent, NULL, (void **)&reply.data, &reply.length);
    } else if (order->verb == PULL) {
        reply.status = pull(agent, pool, order, body);
    } else if (order->verb == FETCH) {
        pool_fetch(pool, order->block.address - pool->address, order->block.length);
    } else if (order->verb == STORE) {
        pool_store(pool, order->block.address - pool->address, order->block.length);
    } else {
        reply.status = kvf_notification_receive(agent, order->timeout_ms, &notification);
    }
    if (notification) {
        reply.length = notification->length;
        reply.data = malloc(reply.length + 1);
        require(reply.data);
        memcpy(reply.data, notification->message, reply.length);
        snprintf(reply.sender, sizeof reply.sender, "%s", notification->sender);
        kvf_free(notification);
    }
    return reply;
}

/* Returns false if the test has hung up instead. */
static bool serve_until_renewed(const char *name)
{
    struct pool pool = pool_open(reversed.memory[HERE], POOL_FD);
    kvf_agent *agent = setup_agent(&reversed, name, TEST_TIMEOUT_MS);
    send_all(SOCKET_FD, &pool.address, sizeof pool.address);

    kvf_agent *driver = reversed.agent_flags & KVF_AGENT_NO_THREADS ? agent : NULL;
    struct order order = {0};
    while (receive_all(SOCKET_FD, &order, sizeof order, driver) && order.verb != RENEW) {
        char *body = receive_body(SOCKET_FD, order.length);
        struct message reply = obey(agent, &pool, &order, body);
        struct answer answer = {.status = reply.status, .length = reply.length};
        memcpy(answer.sender, reply.sender, sizeof answer.sender);
        send_all(SOCKET_FD, &answer, sizeof answer);
        send_all(SOCKET_FD, reply.data, reply.length);
        free(reply.data);
        free(body);
    }
    kvf_agent_destroy(agent);
    pool_close(&pool);
    return order.verb == RENEW;
}

void target_serve_if_asked(int argc, char **argv)
{
    if (argc != 5 || strcmp(argv[1], SERVE_FLAG) != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const char *host = getenv("TARGET_NETNS"); /* from conformance/routed.sh */
    require(!host || setns(open(host, O_RDONLY | O_CLOEXEC), CLONE_NEWNET) == 0);
    const struct setup *setup = setup_named(argv[2]);
    if (!setup)
        setup = setup_for_backend(argv[2]);
    require(setup);
    reversed = *setup;
    require(setup_choose_memory(&reversed, argv[4]));
    /* Where addresses are not randomised, the two pools would have the same one, and a request that
     * confused them would pass. */
    require(mmap(NULL, 8 * POOL_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
            MAP_FAILED);
    while (serve_until_renewed(argv[3]))
        continue;
    exit(0);
}

/* The target's is the only one of the library's memfds that has the size of a pool. */
static void view_allocation(struct target *target)
{
    for (int number = 0;; number++) {
        require(number < 1000);
        char path[64];
        struct stat file;
        snprintf(path, sizeof path, "/proc/%d/fd/%d", target->pid, number);
        if (number == POOL_FD || stat(path, &file) || file.st_size != POOL_BYTES)
            continue;
        int fd = open(path, O_RDWR | O_CLOEXEC);
        view_unmap(target->pool.view);
        target->pool.view = view_map(fd);
        close(fd);
        return;
    }
}

struct target target_start(const struct setup *setup, const char *name)
{
    if (spare.pid && strcmp(spare.name, name) == 0) {
        struct target renewed = spare;
        spare.pid = 0;
        return renewed;
    }
    int sockets[2];
    int pool = memfd_create("pool", MFD_CLOEXEC);
    require(pool >= 0 && ftruncate(pool, POOL_BYTES) == 0);
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0);
    struct target target = {.name = name,
                            .pool = {.kind = setup->memory[THERE], .view = view_map(pool)},
                            .socket = sockets[0]};

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], SOCKET_FD);
    posix_spawn_file_actions_adddup2(&actions, pool, POOL_FD);
    char memory[32];
    setup_name_memory(setup, THERE, memory, sizeof memory);
    char *arguments[] = {"target", SERVE_FLAG, (char *)setup->name, (char *)name, memory, NULL};
    require(posix_spawn(&target.pid, "/proc/self/exe", &actions, NULL, arguments, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(sockets[1]);
    close(pool);
    require(receive_all(target.socket, &target.pool.address, sizeof target.pool.address, NULL));
    if (target.pool.kind == POOL_ALLOCATED)
        view_allocation(&target);
    return target;
}

struct target target_self(const struct setup *setup, kvf_agent *agent, const char *name)
{
    return (struct target){
        .name = name, .pool = pool_open(setup->memory[THERE], -1), .agent = agent};
}

void target_kill(struct target *target)
{
    require(target->pid > 0 && kill(target->pid, SIGKILL) == 0);
    require(waitpid(target->pid, NULL, 0) == target->pid);
    close(target->socket);
    target->pid = 0;
}

static bool keep_as_spare(const struct target *target)
{
    if (spare.pid || target->pool.kind == POOL_DRAM || pool_find_gpu() || fake_cuda_is_loaded() ||
        strcmp(target->name, "target") != 0)
        return false;
    spare = *target;
    send_all(spare.socket, &(struct order){.verb = RENEW}, sizeof(struct order));
    require(receive_all(spare.socket, &spare.pool.address, sizeof spare.pool.address, NULL));
    return true;
}

void target_stop(struct target *target)
{
    int ending = 0;
    if (target->pid) {
        target_thaw(target);
        if (keep_as_spare(target))
            return;
        close(target->socket);
        require(waitpid(target->pid, &ending, 0) == target->pid);
    }
    if (target->agent)
        pool_close(&target->pool);
    else
        view_unmap(target->pool.view);
    assert_int_equal(ending, 0);
}

void target_freeze(const struct target *target)
{
    require(target->pid > 0 && kill(target->pid, SIGSTOP) == 0);
    require(waitpid(target->pid, NULL, WUNTRACED) == target->pid);
}

void target_thaw(const struct target *target)
{
    require(target->pid > 0 && kill(target->pid, SIGCONT) == 0);
}

static struct message ask(const struct target *target, struct order order, const void *body,
                          kvf_agent *driver)
{
    if (target->agent)
        return obey(target->agent, &target->pool, &order, body);
    send_all(target->socket, &order, sizeof order);
    send_all(target->socket, body, order.length);
    struct answer answer;
    require(receive_all(target->socket, &answer, sizeof answer, driver));
    struct message reply = {.status = (kvf_status)answer.status,
                            .length = answer.length,
                            .data = receive_body(target->socket, answer.length)};
    memcpy(reply.sender, answer.sender, sizeof reply.sender);
    return reply;
}

static kvf_status status_of(struct message reply)
{
    free(reply.data);
    return reply.status;
}

static void update(const struct target *target, enum verb verb, size_t offset, size_t length)
{
    struct order order = {.verb = verb, .block = pool_block(&target->pool, offset, length)};
    if (pool_type(target->pool.kind) != KVF_MEM_DRAM)
        expect_ok(status_of(ask(target, order, NULL, NULL)));
}

void target_fetch(const struct target *target, size_t offset, size_t length)
{
    update(target, FETCH, offset, length);
}

void target_store(const struct target *target, size_t offset, size_t length)
{
    update(target, STORE, offset, length);
}

kvf_status target_register(const struct target *target, size_t offset, size_t length)
{
    struct order order = {.verb = REGISTER, .block = pool_block(&target->pool, offset, length)};
    return status_of(ask(target, order, NULL, NULL));
}

kvf_status target_deregister(const struct target *target, kvf_agent *driver, size_t offset,
                             size_t length)
{
    struct order order = {.verb = DEREGISTER, .block = pool_block(&target->pool, offset, length)};
    return status_of(ask(target, order, NULL, driver));
}

void target_introduce(const struct target *target, kvf_agent *to)
{
    if (target->agent == to)
        return;
    struct message blob = ask(target, (struct order){.verb = EXPORT}, NULL, NULL);
    expect_ok(blob.status);
    expect_ok(kvf_peer_add(to, blob.data, blob.length, NULL));
    free(blob.data);
}

kvf_status target_pull(const struct target *target, kvf_agent *owner, const char *name,
                       struct kvf_desc from)
{
    void *blob = NULL;
    size_t length = 0;
    expect_ok(kvf_metadata_export(owner, NULL, &blob, &length));
    struct order order = {.verb = PULL, .length = length, .block = from};
    snprintf(order.name, sizeof order.name, "%s", name);
    kvf_status status = status_of(ask(target, order, blob, owner));
    kvf_free(blob);
    return status;
}

struct message target_receive(const struct target *target, kvf_agent *driver, int timeout_ms)
{
    return ask(target, (struct order){.verb = RECEIVE, .timeout_ms = timeout_ms}, NULL, driver);
}
