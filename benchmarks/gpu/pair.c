#include "pair.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum command {
    CLEAR,
    VERIFY,
    QUIT,
};

/* The target sends this, and then its metadata. */
struct target_info {
    uint64_t address;
    size_t metadata_length;
};

static void send_all(int socket, const void *bytes, size_t length)
{
    if (send(socket, bytes, length, MSG_NOSIGNAL) != (ssize_t)length)
        fail("the other process is gone");
}

static void receive_all(int socket, void *bytes, size_t length)
{
    if (recv(socket, bytes, length, MSG_WAITALL) != (ssize_t)length)
        fail("the other process is gone");
}

static kvf_agent *open_agent(const char *name, const char *backend, const struct pool *pool)
{
    kvf_agent *agent;
    struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    struct kvf_desc region = {pool->address, pool->blocks * BLOCK_BYTES, 0};
    require(kvf_agent_create(name, &opts, &agent), "create an agent");
    require(kvf_agent_add_backend(agent, backend, NULL, 0), "add the backend");
    require(kvf_memory_register(agent, type_of(pool->memory), &region, 1, NULL), "register");
    return agent;
}

static void serve(const struct plan *plan, int socket)
{
    start_cuda();
    struct pool pool = pool_create(plan->remote, plan->blocks, plan->op == KVF_READ);
    kvf_agent *agent = open_agent("target", plan->backend, &pool);

    void *metadata;
    struct target_info info = {.address = pool.address};
    require(kvf_metadata_export(agent, NULL, &metadata, &info.metadata_length), "export metadata");
    send_all(socket, &info, sizeof info);
    send_all(socket, metadata, info.metadata_length);
    kvf_free(metadata);

    enum command command;
    do {
        receive_all(socket, &command, sizeof command);
        if (command == CLEAR)
            pool_clear(&pool);
        if (command == VERIFY)
            pool_verify(&pool);
        send_all(socket, &command, sizeof command);
    } while (command != QUIT);
    kvf_agent_destroy(agent);
    pool_destroy(&pool);
}

static void start_target(struct pair *pair)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) != 0)
        fail("cannot make a socket: %s", strerror(errno));
    pair->target = fork();
    if (pair->target < 0)
        fail("cannot start the target: %s", strerror(errno));
    if (pair->target == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(sockets[0]);
        serve(pair->plan, sockets[1]);
        _exit(EXIT_SUCCESS);
    }
    close(sockets[1]);
    pair->socket = sockets[0];
}

/* Returns the address of the target's pool. */
static uint64_t add_target(const struct pair *pair)
{
    struct target_info info;
    receive_all(pair->socket, &info, sizeof info);
    void *metadata = allocate(info.metadata_length);
    receive_all(pair->socket, metadata, info.metadata_length);
    require(kvf_peer_add(pair->agent, metadata, info.metadata_length, NULL), "add the target");
    free(metadata);
    return info.address;
}

static kvf_list *prepare(const struct pair *pair, const char *peer, enum memory memory,
                         uint64_t address)
{
    kvf_list *list;
    struct kvf_strided_desc blocks = {address, BLOCK_BYTES, 0, BLOCK_BYTES, pair->plan->blocks};
    require(kvf_list_prepare_strided(pair->agent, peer, type_of(memory), &blocks, 1, &list),
            "prepare a list");
    return list;
}

struct pair pair_open(const struct plan *plan)
{
    struct pair pair = {.plan = plan};
    start_target(&pair);
    start_cuda();
    pair.pool = pool_create(plan->local, plan->blocks, plan->op == KVF_WRITE);
    pair.agent = open_agent("initiator", plan->backend, &pair.pool);
    pair.local = prepare(&pair, NULL, plan->local, pair.pool.address);
    pair.remote = prepare(&pair, "target", plan->remote, add_target(&pair));
    pair.remote_order = shuffled_order(plan->blocks, plan->op == KVF_READ);
    return pair;
}

static void tell_target(const struct pair *pair, enum command command)
{
    send_all(pair->socket, &command, sizeof command);
    receive_all(pair->socket, &command, sizeof command);
}

void pair_close(struct pair *pair)
{
    kvf_list_destroy(pair->local);
    kvf_list_destroy(pair->remote);
    kvf_agent_destroy(pair->agent);
    pool_destroy(&pair->pool);
    free(pair->remote_order);

    int status;
    tell_target(pair, QUIT);
    if (waitpid(pair->target, &status, 0) < 0 || status != 0)
        fail("the target failed");
    close(pair->socket);
}

kvf_xfer *pair_request(const struct pair *pair)
{
    kvf_xfer *xfer;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    require(kvf_xfer_pick(pair->plan->op, pair->local, pair->pool.order, pair->remote,
                          pair->remote_order, pair->plan->blocks, &opts, &xfer),
            "make a request");
    return xfer;
}

void post_and_poll(kvf_xfer *xfer)
{
    kvf_status status = kvf_xfer_post(xfer);
    while (status == KVF_IN_PROGRESS)
        status = kvf_xfer_test(xfer);
    require(status, "transfer");
}

void pair_clear(struct pair *pair)
{
    pool_clear(&pair->pool);
    tell_target(pair, CLEAR);
}

void pair_verify(struct pair *pair)
{
    pool_verify(&pair->pool);
    tell_target(pair, VERIFY);
}
