/* Threads that use two agents at once, each in another way. make/races.mk runs this under
 * ThreadSanitizer. */
#include "support/testing.h"

#include <kvferry/exchange.h>

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROUNDS 40
#define SLICE_BYTES (96 * KIB)
#define BLOCK_BYTES (4 * KIB)
#define MAX_ROLES 16

/* cmocka's own checks may not fail on another thread. */
#define must(condition) ((condition) ? (void)0 : stop(#condition, __LINE__))

struct route {
    const char *name, *backend;
    kvf_route route;
    uint32_t flags;
    struct kvf_param params[3];
};

static const struct route routes[] = {
    {"self", "TCP", KVF_ROUTE_SELF, .flags = 0},
    {"shared_memory", "TCP", KVF_ROUTE_SHARED_MEMORY, .flags = KVF_AGENT_TELEMETRY},
    {"tcp", "TCP", KVF_ROUTE_RELAY, .params = {{"num_workers", "2"}}},
    {"tcp_no_threads", "TCP", KVF_ROUTE_RELAY, .flags = KVF_AGENT_NO_THREADS},
    {"spray", "SPRAY", KVF_ROUTE_RELAY, .params = {{"wire", "udp"}, {"interfaces", "lo"}}},
    {"posix", "POSIX", KVF_ROUTE_STORAGE, .flags = 0},
    {"posix_sync", "POSIX", KVF_ROUTE_STORAGE, .params = {{"sync", "true"}}},
    {"obj", "OBJ", KVF_ROUTE_STORAGE, .params = {{"num_threads", "4"}, {"max_attempts", "20"}}},
    {"ucx", "UCX", KVF_ROUTE_RELAY, .flags = 0},
};

static const struct route *route;
static kvf_agent *initiator, *target;
static int file;
static unsigned char ours[MAX_ROLES][SLICE_BYTES], theirs[MAX_ROLES][SLICE_BYTES];

static _Noreturn void stop(const char *why, int line)
{
    fprintf(stderr, __FILE__ ":%d: %s does not hold; last error: %s\n", line, why,
            kvf_last_error());
    abort();
}

static bool is_storage(void)
{
    return route->route == KVF_ROUTE_STORAGE;
}

/* Each slice is an object of its own, or a part of the one file. */
static bool has_objects(void)
{
    return strcmp(route->backend, "OBJ") == 0;
}

static kvf_mem_type remote_type(void)
{
    if (!is_storage())
        return KVF_MEM_DRAM;
    return has_objects() ? KVF_MEM_OBJECT : KVF_MEM_FILE;
}

static kvf_xfer *start(kvf_op op, size_t slice)
{
    struct kvf_strided_desc blocks = {(uintptr_t)ours[slice], BLOCK_BYTES, 0, BLOCK_BYTES,
                                      SLICE_BYTES / BLOCK_BYTES};
    kvf_list *local = NULL;
    kvf_list *remote = NULL;
    must(!kvf_list_prepare_strided(initiator, NULL, KVF_MEM_DRAM, &blocks, 1, &local));
    blocks.address = is_storage() ? slice * SLICE_BYTES : (uintptr_t)theirs[slice];
    blocks.device = is_storage() ? (uint64_t)file : 0;
    if (has_objects()) {
        blocks.address = 0;
        blocks.device = slice;
    }
    must(!kvf_list_prepare_strided(initiator, kvf_agent_name(target), remote_type(), &blocks, 1,
                                   &remote));
    int64_t backwards[SLICE_BYTES / BLOCK_BYTES];
    for (size_t i = 0; i < COUNT_OF(backwards); i++)
        backwards[i] = (int64_t)(COUNT_OF(backwards) - 1 - i);
    kvf_xfer *xfer = NULL;
    must(!kvf_xfer_pick(op, local, backwards, remote, backwards, COUNT_OF(backwards), NULL, &xfer));
    kvf_list_destroy(local);
    kvf_list_destroy(remote);
    must(kvf_xfer_post(xfer) >= 0);
    return xfer;
}

static void release(kvf_xfer *xfer)
{
    kvf_status status;
    while ((status = kvf_xfer_destroy(xfer)) == KVF_ERR_BUSY) {
    }
    must(!status);
}

static void round_trip(size_t slice, int round, kvf_status (*finish)(kvf_xfer *))
{
    for (int reading = 0; reading < 2; reading++) {
        memset(ours[slice], reading ? 0 : round, SLICE_BYTES);
        kvf_xfer *xfer = start(reading ? KVF_READ : KVF_WRITE, slice);
        must(finish(xfer) == KVF_OK);
        struct kvf_xfer_info info = {.size = sizeof info};
        must(!kvf_xfer_describe(xfer, &info) && info.route == route->route);
        must(is_storage() || !kvf_xfer_estimate(xfer, &(uint64_t){0}, &(uint64_t){0}));
        release(xfer);
    }
    must(count_bytes(ours[slice], SLICE_BYTES, round) == SLICE_BYTES);
}

static kvf_status by_waiting(kvf_xfer *xfer)
{
    return kvf_xfer_wait(xfer, TEST_TIMEOUT_MS);
}

static kvf_status by_spinning(kvf_xfer *xfer)
{
    kvf_status status;
    while ((status = kvf_xfer_test(xfer)) == KVF_IN_PROGRESS) {
    }
    return status;
}

static kvf_status by_descriptor(kvf_xfer *xfer)
{
    struct pollfd agent = {.events = POLLIN};
    must(!kvf_agent_fd(initiator, &agent.fd));
    kvf_status status;
    while ((status = kvf_xfer_test(xfer)) == KVF_IN_PROGRESS) {
        poll(&agent, 1, 10);
        kvf_agent_progress(initiator);
    }
    return status;
}

static void waits(size_t slice, int round)
{
    round_trip(slice, round, by_waiting);
}

static void spins(size_t slice, int round)
{
    round_trip(slice, round, by_spinning);
}

static void polls(size_t slice, int round)
{
    round_trip(slice, round, by_descriptor);
}

/* Released memory is the caller's again, so the sanitizer objects if the library still uses it. */
static void cancels(size_t slice, int round)
{
    kvf_xfer *xfer = start(round % 2 ? KVF_READ : KVF_WRITE, slice);
    usleep((unsigned)round * 10);
    release(xfer);
    memset(ours[slice], round, SLICE_BYTES);
}

/* Memory is the caller's again once a deadline has ended its request, at whatever moment. */
static void runs_out_of_time(size_t slice, int round)
{
    kvf_xfer *xfer = start(round % 2 ? KVF_READ : KVF_WRITE, slice);
    must(by_waiting(xfer) == KVF_OK);
    must(!kvf_xfer_set_deadline(xfer, round % 3));
    kvf_status status = kvf_xfer_post(xfer);
    status = status < 0 ? status : by_waiting(xfer);
    must(status == KVF_OK || status == KVF_ERR_STALLED);
    memset(ours[slice], round, SLICE_BYTES);
    release(xfer);
}

static void registers(size_t slice, int round)
{
    const struct kvf_desc region = block_at(theirs[slice] + round, BLOCK_BYTES);
    must(!kvf_memory_register(target, KVF_MEM_DRAM, &region, 1, NULL));
    void *blob = NULL;
    size_t length = 0;
    if (target != initiator) {
        must(!kvf_metadata_export(target, NULL, &blob, &length));
        must(!kvf_peer_add(initiator, blob, length, NULL));
    }
    kvf_free(blob);
    must(!kvf_memory_deregister(target, KVF_MEM_DRAM, &region, 1));
}

static void notifies(size_t slice, int round)
{
    (void)slice;
    if (is_storage())
        return;
    struct kvf_notification *heard = NULL;
    must(!kvf_notification_send(initiator, kvf_agent_name(target), &round, sizeof round, NULL));
    while (kvf_notification_receive(target, 1, &heard) == KVF_IN_PROGRESS)
        kvf_agent_progress(initiator);
    must(heard && heard->length == sizeof round && !memcmp(heard->message, &round, sizeof round));
    kvf_free(heard);
}

/* The initiator removes the peer while its request runs. */
static void comes_and_goes(size_t slice, int round)
{
    if (is_storage() || round % 8)
        return;
    const struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
    const struct kvf_exchange_opts listening = {
        .size = sizeof listening, .flags = KVF_EXCHANGE_LISTEN, .listen_address = "127.0.0.1"};
    const struct kvf_desc local = block_at(ours[slice], SLICE_BYTES);
    const struct kvf_desc remote = block_at(theirs[slice], SLICE_BYTES);
    kvf_agent *guest = NULL;
    kvf_exchange *listener = NULL;
    kvf_exchange *fetcher = NULL;
    kvf_xfer *xfer = NULL;
    must(!kvf_agent_create("guest", &opts, &guest));
    /* The first backend's worker then accepts the second's streams, and closes before it. */
    must(strcmp(route->backend, "UCX") != 0 || !kvf_agent_add_backend(guest, "TCP", NULL, 0));
    must(!kvf_agent_add_backend(guest, route->backend, NULL, 0));
    must(!kvf_memory_register(guest, KVF_MEM_DRAM, &remote, 1, NULL));
    must(!kvf_exchange_create(guest, &listening, &listener));
    must(!kvf_exchange_create(initiator, NULL, &fetcher));
    must(!kvf_exchange_fetch(fetcher, "guest", "127.0.0.1", kvf_exchange_port(listener), NULL));
    must(!kvf_exchange_wait(fetcher, "guest", TEST_TIMEOUT_MS));
    must(!kvf_xfer_create(initiator, KVF_READ, KVF_MEM_DRAM, &local, "guest", KVF_MEM_DRAM, &remote,
                          1, NULL, &xfer));
    must(kvf_xfer_post(xfer) >= 0);
    usleep((unsigned)round * 100);
    must(!kvf_peer_remove(initiator, "guest"));
    kvf_exchange_destroy(fetcher);
    kvf_exchange_destroy(listener);
    kvf_agent_destroy(guest);
    release(xfer);
}

static void (*const roles[])(size_t slice, int round) = {
    waits,     waits,    spins,         polls, cancels, cancels, runs_out_of_time,
    registers, notifies, comes_and_goes};
static atomic_size_t roles_taken, roles_played;

static void *play(void *unused)
{
    size_t role = roles_taken++;
    for (int round = 1; round <= ROUNDS; round++)
        roles[role](role, round);
    roles_played++;
    return unused;
}

static int open_agents(void **state)
{
    (void)state;
    const struct kvf_agent_opts opts = {.flags = route->flags, .stall_timeout_ms = TEST_TIMEOUT_MS};
    initiator = target = make_agent("initiator", &opts, route->backend, route->params);
    if (route->route != KVF_ROUTE_SELF && !is_storage())
        target = make_agent("target", &opts, route->backend, route->params);
    register_block(initiator, ours, sizeof ours);
    register_block(target, theirs, sizeof theirs);
    if (target != initiator)
        introduce(target, initiator);
    for (size_t slice = 0; has_objects() && slice < MAX_ROLES; slice++) {
        expect_ok(
            kvf_memory_register(target, KVF_MEM_OBJECT, &(struct kvf_desc){0, 0, slice}, 1, NULL));
        waits(slice, 0);
    }
    if (remote_type() == KVF_MEM_FILE)
        expect_ok(kvf_memory_register(target, KVF_MEM_FILE,
                                      &(struct kvf_desc){0, 0, (uint64_t)file}, 1, NULL));
    return 0;
}

static int close_agents(void **state)
{
    (void)state;
    if (target != initiator)
        kvf_agent_destroy(target);
    kvf_agent_destroy(initiator);
    return 0;
}

static void every_kind_of_call_runs_beside_every_other(void **state)
{
    (void)state;
    pthread_t threads[COUNT_OF(roles)];
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        require(!pthread_create(&threads[i], NULL, play, NULL));
    while ((route->flags & KVF_AGENT_NO_THREADS) && roles_played < COUNT_OF(roles))
        kvf_agent_progress(target);
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        pthread_join(threads[i], NULL);
}

static atomic_size_t reposters;

static void *repost_until_closed(void *xfer)
{
    kvf_status status = KVF_OK;
    for (reposters++; !status;) {
        status = kvf_xfer_post(xfer);
        status = status < 0 && status != KVF_ERR_ACTIVE ? status : by_waiting(xfer);
    }
    must(status == KVF_ERR_CLOSED);
    release(xfer);
    return NULL;
}

static void closing_ends_the_calls_of_other_threads(void **state)
{
    (void)state;
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        require(!pthread_create(&threads[i], NULL, repost_until_closed, start(KVF_READ, i)));
    while (reposters < COUNT_OF(threads))
        kvf_agent_progress(target);
    kvf_agent_close(initiator);
    memset(ours, 0, sizeof ours);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
    for (size_t i = 0; argc == 2 && i < COUNT_OF(routes); i++)
        route = strcmp(routes[i].name, argv[1]) == 0 ? &routes[i] : route;
    if (!route) {
        fprintf(stderr, "usage: test_races ROUTE, one of those in " __FILE__ "\n");
        return 2;
    }
    setenv("KVFERRY_SAME_HOST", route->route == KVF_ROUTE_SHARED_MEMORY ? "1" : "0", 1);
    setenv("KVFERRY_SPRAY_INTERFACES", "lo", 1);
    /* The sanitizer does not see shmdt(), so it would take one agent's pool of UCX buffers for
     * that of another, which lay at the same address before. */
    setenv("UCX_ALLOC_PRIO", "heap", 1);
    file = memfd_create("file", 0);
    require(file >= 0 && !ftruncate(file, sizeof theirs));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(every_kind_of_call_runs_beside_every_other, open_agents,
                                        close_agents),
        cmocka_unit_test_setup_teardown(closing_ends_the_calls_of_other_threads, open_agents,
                                        close_agents),
    };
    return cmocka_run_group_tests_name(route->name, tests, NULL, NULL);
}
