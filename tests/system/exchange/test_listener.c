#include "node.h"

#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct kvf_exchange_opts listening = {.flags = KVF_EXCHANGE_LISTEN,
                                                   .listen_address = LOOPBACK};
static const struct kvf_exchange_opts hasty = {.fetch_timeout_ms = 50};
static const struct kvf_exchange_opts plain = {0};

struct pair {
    struct node *server, *client;
};

static int make_pair(void **state)
{
    static struct pair pair;
    pair = (struct pair){node_join("server", listening), node_join("client", plain)};
    *state = &pair;
    return 0;
}

static int end_pair(void **state)
{
    struct pair *pair = *state;
    node_leave(pair->client);
    node_leave(pair->server);
    return 0;
}

static void put_head(int fd, const char *text, uint64_t payload_bytes)
{
    uint64_t length = strlen(text) + payload_bytes;
    require(send(fd, &length, sizeof length, MSG_NOSIGNAL | MSG_MORE) == sizeof length);
    require(send(fd, text, strlen(text), MSG_NOSIGNAL) == (ssize_t)strlen(text));
}

static bool is_hung_up(int fd)
{
    return poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) == 1;
}

static void costs_nothing_until_used(void **state)
{
    (void)state;
    kvf_agent *agent = make_agent("idle", NULL, NULL, NULL);
    size_t threads = count_files("/proc/self/task");
    size_t descriptors = count_files("/proc/self/fd");
    kvf_exchange *exchange;
    expect_ok(kvf_exchange_create(agent, NULL, &exchange));
    assert_int_equal(count_files("/proc/self/task"), threads);
    assert_int_equal(count_files("/proc/self/fd"), descriptors);
    assert_int_equal(kvf_exchange_port(exchange), 0);
    expect_ok(kvf_exchange_wait(exchange, "anyone", -1));
    kvf_exchange_destroy(exchange);
    kvf_agent_destroy(agent);
}

static void fetches_sends_and_invalidates(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    expect_ok(fetch(client, "server", LOOPBACK, server->port, NULL));
    expect_transfer(client, server);
    assert_false(knows(server, "client"));

    expect_error(send_page(client, 0, KVF_METADATA_NO_ADDRESSES, LOOPBACK, server->port, NULL),
                 KVF_ERR_NOT_FOUND, "without addresses");
    expect_ok(send_page(client, 0, 0, LOOPBACK, server->port, NULL));
    expect_transfer(server, client);
    assert_false(knows_page(server, client, 1));
    expect_ok(kvf_exchange_send(client->exchange, LOOPBACK, server->port, NULL, NULL));
    assert_true(knows_page(server, client, 1));

    for (int round = 0; round < 2; round++) {
        expect_ok(kvf_exchange_invalidate(client->exchange, LOOPBACK, server->port));
        assert_false(knows(server, "client"));
    }
}

static void a_namesake_neither_displaces_nor_invalidates_a_live_peer(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    struct node *namesake = node_join("client", listening);
    expect_ok(kvf_exchange_send(client->exchange, LOOPBACK, server->port, NULL, NULL));
    expect_error(kvf_exchange_send(namesake->exchange, LOOPBACK, server->port, NULL, NULL),
                 KVF_ERR_NAME_TAKEN, "still alive");
    expect_error(fetch(server, "client", LOOPBACK, namesake->port, NULL), KVF_ERR_NAME_TAKEN,
                 "still alive");
    expect_ok(kvf_exchange_invalidate(namesake->exchange, LOOPBACK, server->port));
    expect_transfer(server, client);

    kvf_agent_close(client->agent);
    expect_ok(kvf_exchange_send(namesake->exchange, LOOPBACK, server->port, NULL, NULL));
    expect_transfer(server, namesake);
    node_leave(namesake);
}

static void *send_to_port(void *argument)
{
    struct node *node = argument;
    return kvf_exchange_send(node->exchange, LOOPBACK, node->port, NULL, NULL) ? node : NULL;
}

/* One after another, their probes would take longer than a client waits. */
static void the_agents_of_a_vanished_host_all_return_at_once(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    static const char *const names[] = {"a", "b", "c", "d"};
    kvf_agent *silent[COUNT_OF(names)];
    struct node *restarted[COUNT_OF(names)];
    pthread_t threads[COUNT_OF(names)];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        silent[i] = make_threadless_tcp_agent(names[i]);
        introduce(silent[i], server->agent);
        restarted[i] = node_join(names[i], plain);
        restarted[i]->port = server->port;
        require(!pthread_create(&threads[i], NULL, send_to_port, restarted[i]));
    }
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        void *failed;
        require(!pthread_join(threads[i], &failed));
        assert_null(failed);
        expect_transfer(server, restarted[i]);
        node_leave(restarted[i]);
        kvf_agent_destroy(silent[i]);
    }
}

static void carries_large_metadata(void **state)
{
    struct pair *pair = *state;
    enum {
        COUNT = 100000
    };
    static char memory[COUNT];
    static struct kvf_desc regions[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        regions[i] = block_at(memory + i, 1);
    expect_ok(kvf_memory_register(pair->server->agent, KVF_MEM_DRAM, regions, COUNT, NULL));
    expect_ok(kvf_memory_register(pair->client->agent, KVF_MEM_DRAM, regions, COUNT, NULL));
    expect_ok(fetch(pair->client, "server", LOOPBACK, pair->server->port, NULL));
    expect_ok(kvf_exchange_send(pair->client->exchange, LOOPBACK, pair->server->port, NULL, NULL));
    expect_ok(kvf_peer_check(pair->client->agent, "server", KVF_MEM_DRAM, regions, COUNT));
    expect_ok(kvf_peer_check(pair->server->agent, "client", KVF_MEM_DRAM, regions, COUNT));
}

static void takes_both_families_and_names(void **state)
{
    struct node *client = ((struct pair *)*state)->client;
    const char *const addresses[] = {"127.0.0.1, [::1]", NULL};
    const char *const hosts[] = {LOOPBACK, "::1", "[::1]", "localhost"};
    for (size_t a = 0; a < COUNT_OF(addresses); a++) {
        struct node *both =
            node_join("both", (struct kvf_exchange_opts){.flags = KVF_EXCHANGE_LISTEN,
                                                         .listen_address = addresses[a]});
        for (size_t h = 0; h < COUNT_OF(hosts); h++) {
            expect_ok(fetch(client, "both", hosts[h], both->port, NULL));
            expect_ok(kvf_peer_remove(client->agent, "both"));
        }
        node_leave(both);
    }
}

static void listens_only_where_it_is_set_to(void **state)
{
    struct node *client = ((struct pair *)*state)->client;
    setenv("KVFERRY_LISTEN_ADDRESS", "localhost", 1);
    struct node *named = node_join("named", (struct kvf_exchange_opts){.flags = listening.flags});
    unsetenv("KVFERRY_LISTEN_ADDRESS");
    expect_ok(kvf_exchange_send(client->exchange, LOOPBACK, named->port, NULL, NULL));
    expect_error(kvf_exchange_send(client->exchange, "127.0.0.2", named->port, NULL, NULL),
                 KVF_ERR_DISCONNECTED, "refused");
    node_leave(named);
}

static void a_fetch_may_come_before_the_listener_and_its_backend(void **state)
{
    struct node *client = ((struct pair *)*state)->client;
    struct kvf_exchange_opts opts = listening;
    opts.size = sizeof opts;
    int holder = bind_loopback(&opts.listen_port);
    expect_ok(kvf_exchange_fetch(client->exchange, "late", LOOPBACK, opts.listen_port, NULL));
    assert_int_equal(kvf_exchange_wait(client->exchange, "late", 100), KVF_IN_PROGRESS);

    kvf_agent *late = make_agent("late", NULL, NULL, NULL);
    kvf_exchange *exchange;
    expect_ok(kvf_exchange_create(late, &opts, &exchange));
    assert_int_equal(kvf_exchange_wait(client->exchange, "late", 500), KVF_IN_PROGRESS);
    expect_ok(kvf_agent_add_backend(late, "TCP", NULL, 0));
    expect_ok(kvf_exchange_wait(client->exchange, "late", TEST_TIMEOUT_MS));
    assert_true(knows(client, "late"));
    kvf_exchange_destroy(exchange);
    kvf_agent_destroy(late);
    close(holder);
}

static void failures_reach_the_caller(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *me = node_join("me", hasty);
    int port;
    int holder = bind_loopback(&port);
    char where[32];
    snprintf(where, sizeof where, LOOPBACK ":%d", port);
    expect_error(kvf_exchange_send(me->exchange, LOOPBACK, port, NULL, NULL), KVF_ERR_DISCONNECTED,
                 where);
    expect_error(fetch(me, "absent", LOOPBACK, port, NULL), KVF_ERR_DISCONNECTED, where);
    expect_ok(kvf_exchange_wait(me->exchange, "absent", 0));
    expect_ok(kvf_exchange_invalidate(me->exchange, LOOPBACK, port));

    expect_error(fetch(me, "other", LOOPBACK, server->port, NULL), KVF_ERR_NOT_FOUND,
                 "named 'server'");
    assert_false(knows(me, "server"));
    expect_error(kvf_exchange_send(server->exchange, LOOPBACK, server->port, NULL, NULL),
                 KVF_ERR_INVALID, "own name");
    node_leave(me);
    close(holder);
}

static void a_silent_listener_holds_up_no_other_fetch(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    int port;
    int silent = bind_loopback(&port);
    require(!listen(silent, 8));
    expect_ok(kvf_exchange_fetch(client->exchange, "silent", LOOPBACK, port, NULL));
    expect_ok(fetch(client, "server", LOOPBACK, server->port, NULL));
    assert_int_equal(kvf_exchange_wait(client->exchange, "silent", 0), KVF_IN_PROGRESS);
    expect_error(kvf_exchange_invalidate(client->exchange, LOOPBACK, port), KVF_ERR_DISCONNECTED,
                 "did not answer");
    close(silent);
}

static void refuses_a_listener_that_talks_nonsense(void **state)
{
    struct node *client = ((struct pair *)*state)->client;
    const struct {
        const char *head;
        uint64_t announced;
        const char *naming;
    } answers[] = {{"HTTP/1.1 400 ", 0, "protocol"},
                   {"NIXLCOMM:LOAD", UINT64_C(1) << 40, "protocol"},
                   {"NIXLCOMM:DONE", 1 * MIB, "protocol"},
                   {"NIXLCOMM:LOAD", 0, "is NVIDIA's NIXL"}};
    int port;
    int fake = bind_loopback(&port);
    require(!listen(fake, 8));
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        expect_ok(kvf_exchange_fetch(client->exchange, "fake", LOOPBACK, port, NULL));
        int fd = accept(fake, NULL, NULL);
        require(fd >= 0);
        put_head(fd, answers[i].head, answers[i].announced);
        expect_error(kvf_exchange_wait(client->exchange, "fake", TEST_TIMEOUT_MS), KVF_ERR_MISMATCH,
                     answers[i].naming);
        close(fd);
    }
    close(fake);
}

static void speaks_nixls_framing(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    char *blob;
    size_t length;
    expect_ok(kvf_metadata_export(client->agent, NULL, (void **)&blob, &length));
    int fd = connect_loopback(server->port);
    put_head(fd, "NIXLCOMM:LOAD", length);
    for (size_t i = 0; i < length; i++)
        require(send(fd, blob + i, 1, MSG_NOSIGNAL) == 1);
    kvf_free(blob);

    put_head(fd, "NIXLCOMM:SEND", 0);
    char answer[4096];
    uint64_t announced;
    require(recv(fd, &announced, sizeof announced, MSG_WAITALL) == sizeof announced);
    require(announced < sizeof answer);
    require(recv(fd, answer, announced, MSG_WAITALL) == (ssize_t)announced);
    assert_memory_equal(answer, "NIXLCOMM:LOAD", 13);
    expect_ok(kvf_peer_add(client->agent, answer + 13, announced - 13, NULL));
    assert_true(knows(server, "client"));

    put_head(fd, "NIXLCOMM:INVLclient", 0);
    eventually(!knows(server, "client"));
    close(fd);
}

static void bad_clients_leave_nothing_behind(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    expect_ok(fetch(client, "server", LOOPBACK, server->port, NULL));
    size_t descriptors = count_files("/proc/self/fd");

    int fds[300];
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        int fd = fds[i] = connect_loopback(server->port);
        char noise[64];
        fill_random(noise, sizeof noise, i + 1);
        switch (i % 32) {
        case 0: /* silent */
            break;
        case 1:
            require(send(fd, noise, sizeof noise, MSG_NOSIGNAL) > 0);
            break;
        case 2:
            put_head(fd, "NIXLCOMM:LOAD", KVF_MAX_METADATA_BYTES + 1);
            break;
        case 3:
            put_head(fd, "NIXLCOMM:INVL", KVF_MAX_NAME_BYTES + 1);
            break;
        case 4:
            put_head(fd, "NIXLCOMM:LOAD", sizeof noise);
            require(send(fd, noise, sizeof noise, MSG_NOSIGNAL) > 0);
            break;
        default: /* announces much, and sends nothing */
            put_head(fd, "NIXLCOMM:LOAD", KVF_MAX_METADATA_BYTES);
        }
    }
    int trickle = connect_loopback(server->port);
    put_head(trickle, "NIXLCOMM:LOAD", MIB);
    expect_ok(kvf_exchange_send(client->exchange, LOOPBACK, server->port, NULL, NULL));

    eventually(send(trickle, "x", 1, MSG_NOSIGNAL) < 0);
    close(trickle);
    for (size_t i = 0; i < COUNT_OF(fds); i++) {
        eventually(is_hung_up(fds[i]));
        close(fds[i]);
    }
    eventually(count_files("/proc/self/fd") <= descriptors);
    expect_transfer(client, server);
}

struct visitor {
    pthread_t thread;
    struct node *node;
    int port;
    kvf_status status;
};

static void *visit(void *argument)
{
    struct visitor *visitor = argument;
    for (int round = 0; round < 10 && !visitor->status; round++) {
        kvf_exchange *exchange = visitor->node->exchange;
        visitor->status = kvf_exchange_invalidate(exchange, LOOPBACK, visitor->port);
        if (!visitor->status)
            visitor->status = kvf_exchange_send(exchange, LOOPBACK, visitor->port, NULL, NULL);
        if (!visitor->status)
            visitor->status = fetch(visitor->node, "server", LOOPBACK, visitor->port, NULL);
    }
    return NULL;
}

static void serves_many_at_once(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct visitor visitors[24];
    for (size_t i = 0; i < COUNT_OF(visitors); i++) {
        char name[32];
        snprintf(name, sizeof name, "visitor %zu", i);
        visitors[i] = (struct visitor){.node = node_join(name, plain), .port = server->port};
    }
    for (size_t i = 0; i < COUNT_OF(visitors); i++)
        require(!pthread_create(&visitors[i].thread, NULL, visit, &visitors[i]));
    for (size_t i = 0; i < COUNT_OF(visitors); i++)
        pthread_join(visitors[i].thread, NULL);
    for (size_t i = 0; i < COUNT_OF(visitors); i++) {
        assert_int_equal(visitors[i].status, KVF_OK);
        assert_true(knows_page(server, visitors[i].node, 1));
        assert_true(knows_page(visitors[i].node, server, 1));
        node_leave(visitors[i].node);
    }
}

static void a_forked_child_holds_no_port_and_harms_nothing(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    pid_t child = fork();
    require(child >= 0);
    if (!child) {
        for (int fd = 0; fd < 1024; fd++) {
            struct sockaddr_in address = {0};
            if (!getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) &&
                address.sin_family == AF_INET && ntohs(address.sin_port) == server->port)
                _exit(1);
        }
        kvf_status status = kvf_exchange_fetch(server->exchange, "x", LOOPBACK, server->port, NULL);
        kvf_exchange_destroy(server->exchange);
        _exit(status == KVF_ERR_CLOSED ? 0 : 2);
    }
    int result;
    require(waitpid(child, &result, 0) == child);
    assert_int_equal(result, 0);
    expect_ok(fetch(client, "server", LOOPBACK, server->port, NULL));
}

static void refuses_bad_arguments(void **state)
{
    struct node *server = ((struct pair *)*state)->server;
    struct node *client = ((struct pair *)*state)->client;
    kvf_exchange *exchange = client->exchange;
    char long_text[300] = "";
    memset(long_text, 'x', sizeof long_text - 1);
    expect_error(kvf_exchange_send(exchange, "", 1, NULL, NULL), KVF_ERR_INVALID, "NIXL_ETCD");
    expect_error(kvf_exchange_send(exchange, LOOPBACK, 0, NULL, NULL), KVF_ERR_INVALID, "port");
    expect_error(kvf_exchange_invalidate(exchange, LOOPBACK, 65536), KVF_ERR_INVALID, "65536");
    expect_error(kvf_exchange_invalidate(exchange, "a b", 1), KVF_ERR_INVALID, "'a b'");
    expect_error(kvf_exchange_invalidate(exchange, long_text, 1), KVF_ERR_LIMIT, "host");
    expect_error(fetch(client, "", LOOPBACK, server->port, NULL), KVF_ERR_INVALID, "empty");
    expect_error(fetch(client, "client", LOOPBACK, server->port, NULL), KVF_ERR_INVALID, "own");
    expect_error(fetch(client, long_text, LOOPBACK, server->port, NULL), KVF_ERR_LIMIT, "255");
    expect_error(kvf_exchange_wait(NULL, "server", 0), KVF_ERR_INVALID, "NULL");

    struct kvf_exchange_opts opts = listening;
    opts.size = sizeof opts;
    opts.listen_port = server->port;
    char naming[80];
    snprintf(naming, sizeof naming, "port %d of " LOOPBACK ": %s", server->port,
             strerror(EADDRINUSE));
    expect_error(kvf_exchange_create(client->agent, &opts, &exchange), KVF_ERR_BACKEND, naming);
    opts.listen_port = -1;
    expect_error(kvf_exchange_create(client->agent, &opts, &exchange), KVF_ERR_INVALID, "-1");
}

/* In the build tree, etcd's module does not lie beside the library. */
static void refuses_bad_settings(void **state)
{
    kvf_agent *agent = ((struct pair *)*state)->client->agent;
    kvf_exchange *exchange;
    const char *const endpoints[] = {"localhost", ":1", "localhost:0", "localhost:1x", "tcp://a:1"};
    for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
        setenv("NIXL_TCPSTORE_ENDPOINT", endpoints[i], 1);
        expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_INVALID, endpoints[i]);
    }
    setenv("NIXL_TCPSTORE_OP_TIMEOUT_MS", "soon", 1);
    expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_INVALID, "OP_TIMEOUT_MS");
    unsetenv("NIXL_TCPSTORE_OP_TIMEOUT_MS");
    setenv("NIXL_ETCD_ENDPOINTS", LOOPBACK, 1);
    expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_INVALID, "both set");
    unsetenv("NIXL_TCPSTORE_ENDPOINT");
    expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_UNSUPPORTED, "libcurl");
    unsetenv("NIXL_ETCD_ENDPOINTS");
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    unsetenv("NIXL_ETCD_ENDPOINTS");
    unsetenv("NIXL_TCPSTORE_ENDPOINT");
    unsetenv("KVFERRY_LISTEN_ADDRESS");
    unsetenv("KVFERRY_PLUGIN_DIR");
#define WITH_PAIR(test) cmocka_unit_test_setup_teardown(test, make_pair, end_pair)
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(costs_nothing_until_used),
        WITH_PAIR(fetches_sends_and_invalidates),
        WITH_PAIR(a_namesake_neither_displaces_nor_invalidates_a_live_peer),
        WITH_PAIR(the_agents_of_a_vanished_host_all_return_at_once),
        WITH_PAIR(carries_large_metadata),
        WITH_PAIR(takes_both_families_and_names),
        WITH_PAIR(listens_only_where_it_is_set_to),
        WITH_PAIR(a_fetch_may_come_before_the_listener_and_its_backend),
        WITH_PAIR(failures_reach_the_caller),
        WITH_PAIR(a_silent_listener_holds_up_no_other_fetch),
        WITH_PAIR(refuses_a_listener_that_talks_nonsense),
        WITH_PAIR(speaks_nixls_framing),
        WITH_PAIR(bad_clients_leave_nothing_behind),
        WITH_PAIR(serves_many_at_once),
        WITH_PAIR(a_forked_child_holds_no_port_and_harms_nothing),
        WITH_PAIR(refuses_bad_arguments),
        WITH_PAIR(refuses_bad_settings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
