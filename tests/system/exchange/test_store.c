/* One suite for every store. Usage: test_store PYTHON store_servers.py KIND [TESTS] */
#include "node.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LEASE_S 6
#define TEXT_OF(number) #number
#define AS_TEXT(number) TEXT_OF(number)

static const struct kvf_exchange_opts hasty = {.fetch_timeout_ms = 50};
static const struct kvf_exchange_opts plain = {0};

static struct {
    char **command;
    pid_t pid;
    FILE *orders, *answers;
    char setting[128];
    const char *endpoint;
    bool is_etcd;
} server;

static int start_server(void **state)
{
    (void)state;
    int down[2];
    int up[2];
    require(!pipe2(down, O_CLOEXEC) && !pipe2(up, O_CLOEXEC));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, down[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, up[1], STDOUT_FILENO);
    require(!posix_spawnp(&server.pid, server.command[0], &actions, NULL, server.command, environ));
    posix_spawn_file_actions_destroy(&actions);
    close(down[0]);
    close(up[1]);
    server.orders = fdopen(down[1], "w");
    server.answers = fdopen(up[0], "r");
    require(server.orders && server.answers);
    require(fgets(server.setting, sizeof server.setting, server.answers));
    char *rest = server.setting;
    strsep(&rest, "=");
    server.endpoint = strsep(&rest, "\n");
    require(server.endpoint);
    return 0;
}

static int stop_server(void **state)
{
    (void)state;
    fclose(server.orders);
    fclose(server.answers);
    int result;
    return waitpid(server.pid, &result, 0) != server.pid || result;
}

static void order(const char *method)
{
    char answer[16];
    fprintf(server.orders, "%s\n", method);
    fflush(server.orders);
    require(fgets(answer, sizeof answer, server.answers));
}

static int use_server(void **state)
{
    (void)state;
    return setenv(server.setting, server.endpoint, 1);
}

static void publish(const struct node *node)
{
    expect_ok(kvf_exchange_send(node->exchange, NULL, 0, NULL, NULL));
}

static struct node *join_and_publish(const char *name)
{
    struct node *node = node_join(name, plain);
    publish(node);
    return node;
}

static void invalidate(const struct node *node)
{
    expect_ok(kvf_exchange_invalidate(node->exchange, NULL, 0));
}

static void expect_unpublished(const char *peer, const char *label)
{
    struct node *asker = node_join("asker", hasty);
    expect_error(fetch(asker, peer, NULL, 0, label), KVF_ERR_NOT_FOUND, "published nothing");
    node_leave(asker);
}

/* Once the reader has seen one more peer come and go, it has heard all earlier news. */
static void catch_up(const struct node *reader)
{
    struct node *passer = join_and_publish("passer");
    expect_ok(fetch(reader, "passer", NULL, 0, NULL));
    invalidate(passer);
    eventually(!knows(reader, "passer"));
    node_leave(passer);
}

static void fetches_before_and_after_the_send(void **state)
{
    (void)state;
    struct node *owner = node_join("owner", plain);
    struct node *reader = join_and_publish("reader");
    expect_ok(kvf_exchange_fetch(reader->exchange, "owner", NULL, 0, NULL));
    assert_int_equal(kvf_exchange_wait(reader->exchange, "owner", 100), KVF_IN_PROGRESS);
    publish(owner);
    expect_ok(kvf_exchange_wait(reader->exchange, "owner", TEST_TIMEOUT_MS));
    expect_transfer(reader, owner);
    expect_ok(fetch(owner, "reader", NULL, 0, NULL));
    expect_transfer(owner, reader);
    node_leave(owner);
    expect_unpublished("owner", NULL);
    node_leave(reader);
}

static void labels_hold_parts(void **state)
{
    (void)state;
    struct node *owner = node_join("owner", plain);
    struct node *reader = node_join("reader", plain);
    expect_error(send_page(owner, 0, 0, NULL, 0, ""), KVF_ERR_INVALID, "needs a label");
    expect_ok(send_page(owner, 0, 0, NULL, 0, "first"));
    expect_ok(send_page(owner, 1, KVF_METADATA_NO_ADDRESSES, NULL, 0, "second"));
    expect_unpublished("owner", NULL);
    expect_ok(fetch(reader, "owner", NULL, 0, "first"));
    assert_true(knows_page(reader, owner, 0));
    assert_false(knows_page(reader, owner, 1));

    expect_ok(kvf_peer_remove(reader->agent, "owner"));
    expect_ok(kvf_exchange_fetch(reader->exchange, "owner", NULL, 0, "second"));
    expect_ok(fetch(reader, "owner", NULL, 0, "first"));
    assert_true(knows_page(reader, owner, 1));

    invalidate(owner);
    expect_unpublished("owner", "first");
    expect_unpublished("owner", "second");
    node_leave(owner);
    node_leave(reader);
}

static void invalidation_reaches_peers_each_time(void **state)
{
    (void)state;
    struct node *owner = node_join("owner", plain);
    struct node *readers[] = {node_join("one", plain), node_join("two", plain)};
    invalidate(owner);
    for (int round = 0; round < 5; round++) {
        publish(owner);
        for (size_t i = 0; i < COUNT_OF(readers); i++) {
            expect_ok(fetch(readers[i], "owner", NULL, 0, NULL));
            expect_transfer(readers[i], owner);
        }
        invalidate(owner);
        if (round % 2)
            publish(owner); /* which must not hide the invalidation */
        for (size_t i = 0; i < COUNT_OF(readers); i++)
            eventually(!knows(readers[i], "owner"));
    }
    node_leave(readers[0]);
    node_leave(readers[1]);
    node_leave(owner);
}

static void a_forked_child_holds_no_connection_to_the_store(void **state)
{
    (void)state;
    size_t before = count_sockets_of_child();
    struct node *owner = join_and_publish("owner");
    assert_int_equal(count_sockets_of_child(), before);
    invalidate(owner);
    node_leave(owner);
}

static void names_stay_apart(void **state)
{
    (void)state;
    char longest[KVF_MAX_NAME_BYTES + 1] = "";
    memset(longest, '/', KVF_MAX_NAME_BYTES);
    const char *const names[] = {"a", "a/b", "a%2Fb", "a0", "\"\\\n\xff", longest};
    struct node *owners[COUNT_OF(names)];
    struct node *reader = node_join("reader", plain);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        owners[i] = node_join(names[i], plain);
        expect_ok(kvf_exchange_send(owners[i]->exchange, NULL, 0, names[i], NULL));
    }
    for (size_t gone = 0; gone < COUNT_OF(names); gone++) {
        for (size_t i = gone; i < COUNT_OF(names); i++)
            expect_ok(fetch(reader, names[i], NULL, 0, names[i]));
        invalidate(owners[gone]);
        eventually(!knows(reader, names[gone]));
        for (size_t i = gone + 1; i < COUNT_OF(names); i++)
            assert_true(knows(reader, names[i]));
        node_leave(owners[gone]);
    }
    node_leave(reader);
}

static void a_live_agent_keeps_its_name(void **state)
{
    (void)state;
    struct node *reader = node_join("reader", plain);
    struct node *owner = join_and_publish("owner");
    struct node *namesake = node_join("owner", plain);
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    expect_error(send_page(namesake, 0, 0, NULL, 0, "part"), KVF_ERR_NAME_TAKEN, "still alive");
    invalidate(namesake);
    catch_up(reader);
    expect_transfer(reader, owner);

    /* A peer that came by another way is not displaced by the store's either. */
    expect_ok(kvf_peer_remove(reader->agent, "owner"));
    introduce(namesake->agent, reader->agent);
    expect_error(fetch(reader, "owner", NULL, 0, NULL), KVF_ERR_NAME_TAKEN, "still alive");
    expect_transfer(reader, namesake);
    node_leave(namesake);
    node_leave(owner);
    node_leave(reader);
}

static void a_successor_takes_the_name_over(void **state)
{
    (void)state;
    struct node *reader = node_join("reader", plain);
    struct node *old = join_and_publish("owner");
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    kvf_agent_close(old->agent); /* its entries stay, as after a crash */
    struct node *successor = join_and_publish("owner");
    eventually(!knows(reader, "owner"));
    node_leave(old);
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    catch_up(reader);
    expect_transfer(reader, successor);

    struct node *unpublished = node_join("owner", plain);
    kvf_agent_close(successor->agent);
    introduce(unpublished->agent, reader->agent);
    invalidate(successor);
    catch_up(reader);
    expect_transfer(reader, unpublished);
    node_leave(unpublished);
    node_leave(successor);
    node_leave(reader);
}

static void a_replaced_agent_cannot_invalidate_its_successor(void **state)
{
    (void)state;
    struct node *reader = node_join("reader", plain);
    struct node *old = join_and_publish("owner");
    kvf_agent_close(old->agent);
    struct node *successor = join_and_publish("owner");
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    for (int round = 0; round < 2; round++) { /* in its session, and after it */
        invalidate(old);
        catch_up(reader);
        assert_true(knows(reader, "owner"));
    }
    expect_ok(kvf_peer_remove(reader->agent, "owner"));
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    expect_transfer(reader, successor);

    /* One that has yet to publish may still clear the name of what an earlier run left. */
    node_leave(successor);
    struct node *restarted = node_join("owner", plain);
    invalidate(restarted);
    eventually(!knows(reader, "owner"));
    node_leave(restarted);
    node_leave(old);
    node_leave(reader);
}

static void survive_restart(bool with_data)
{
    struct node *reader = node_join("reader", plain);
    struct node *live = node_join("live", plain);
    struct node *quitter = join_and_publish("quitter");
    expect_ok(send_page(live, 0, 0, NULL, 0, "first"));
    publish(live);
    expect_ok(fetch(reader, "live", NULL, 0, NULL));
    expect_ok(fetch(reader, "quitter", NULL, 0, NULL));
    catch_up(reader);

    order("stop");
    expect_error(kvf_exchange_invalidate(quitter->exchange, NULL, 0), KVF_ERR_DISCONNECTED,
                 server.endpoint);
    if (!with_data)
        order("wipe");
    order("start");

    struct node *newcomer = node_join("newcomer", plain);
    expect_ok(fetch(newcomer, "live", NULL, 0, "first"));
    expect_ok(fetch(newcomer, "live", NULL, 0, NULL));
    eventually(!knows(reader, "quitter"));
    catch_up(reader);
    expect_transfer(reader, live);
    invalidate(live);
    eventually(!knows(reader, "live") && !knows(newcomer, "live"));
    node_leave(newcomer);
    node_leave(quitter);
    node_leave(live);
    node_leave(reader);
}

static void survives_a_restart_without_data(void **state)
{
    (void)state;
    survive_restart(false);
}

static void survives_a_restart_with_data(void **state)
{
    (void)state;
    survive_restart(true);
}

static void a_missing_store_fails_each_call(void **state)
{
    (void)state;
    int port;
    int holder = bind_loopback(&port);
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, LOOPBACK ":%d", port);
    setenv(server.setting, endpoint, 1);
    struct node *me = node_join("me", hasty);
    expect_error(kvf_exchange_send(me->exchange, NULL, 0, NULL, NULL), KVF_ERR_DISCONNECTED,
                 endpoint);
    expect_error(fetch(me, "peer", NULL, 0, NULL), KVF_ERR_DISCONNECTED, endpoint);

    require(!listen(holder, 8));
    expect_error(kvf_exchange_invalidate(me->exchange, NULL, 0), KVF_ERR_DISCONNECTED,
                 "did not answer");
    expect_ok(kvf_exchange_fetch(me->exchange, "peer", NULL, 0, NULL));
    node_leave(me);
    close(holder);
}

static void another_service_is_not_taken_for_the_store(void **state)
{
    (void)state;
    int port;
    int fake = bind_loopback(&port);
    require(!listen(fake, 8));
    char endpoint[32];
    snprintf(endpoint, sizeof endpoint, LOOPBACK ":%d", port);
    setenv(server.setting, endpoint, 1);
    struct node *me = node_join("me", plain);
    expect_ok(kvf_exchange_fetch(me->exchange, "peer", NULL, 0, NULL));
    int fd = accept(fake, NULL, NULL);
    static const char page[] = "HTTP/1.1 404 Not Found\r\nContent-Length: 4\r\n\r\nnope";
    require(fd >= 0 && send(fd, page, strlen(page), MSG_NOSIGNAL) > 0);
    expect_error(kvf_exchange_wait(me->exchange, "peer", TEST_TIMEOUT_MS), KVF_ERR_MISMATCH,
                 endpoint);
    node_leave(me);
    close(fd);
    close(fake);
}

static void register_bytes(const struct node *node, char *memory, size_t count)
{
    struct kvf_desc *regions = calloc(count, sizeof *regions);
    require(regions);
    for (size_t i = 0; i < count; i++)
        regions[i] = block_at(memory + i, 1);
    expect_ok(kvf_memory_register(node->agent, KVF_MEM_DRAM, regions, count, NULL));
    free(regions);
}

static void large_metadata_fits_or_is_refused(void **state)
{
    (void)state;
    enum {
        FITTING = 15000
    };
    static char memory[160000];
    struct node *owner = node_join("owner", plain);
    struct node *reader = node_join("reader", plain);
    register_bytes(owner, memory, FITTING);
    publish(owner);
    register_bytes(owner, memory + FITTING, (server.is_etcd ? 50000 : sizeof memory) - FITTING);
    expect_error(kvf_exchange_send(owner->exchange, NULL, 0, NULL, NULL), KVF_ERR_LIMIT,
                 "in parts");
    expect_ok(fetch(reader, "owner", NULL, 0, NULL));
    struct kvf_desc all = block_at(memory, FITTING);
    expect_ok(kvf_peer_check(reader->agent, "owner", KVF_MEM_DRAM, &all, 1));
    node_leave(owner);
    node_leave(reader);
}

static void etcd_endpoints_are_tried_in_turn(void **state)
{
    (void)state;
    int refusing_port;
    int silent_port;
    int refusing = bind_loopback(&refusing_port);
    int silent = bind_loopback(&silent_port);
    require(!listen(silent, 8));
    char text[256];
    snprintf(text, sizeof text, "http://" LOOPBACK ":%d", refusing_port);
    setenv("http_proxy", text, 1);
    setenv("no_proxy", "", 1);
    snprintf(text, sizeof text, LOOPBACK ":%d, http://localhost:%d/ ,HTTP://%s", refusing_port,
             silent_port, server.endpoint);
    setenv(server.setting, text, 1);
    struct node *reader = node_join("reader", plain);
    catch_up(reader);
    node_leave(reader);
    unsetenv("http_proxy");
    close(silent);
    close(refusing);
}

static void etcd_refuses_bad_settings(void **state)
{
    (void)state;
    kvf_agent *agent = make_agent("me", NULL, NULL, NULL);
    kvf_exchange *exchange;
    const char *const endpoints[] = {"ftp://localhost", "localhost:99999", "localhost/v3", ",",
                                     "localhost?x",     "me:pw@localhost", "local host"};
    for (size_t i = 0; i < COUNT_OF(endpoints); i++) {
        setenv(server.setting, endpoints[i], 1);
        expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_INVALID, server.setting);
    }
    setenv("KVFERRY_ETCD_LEASE_S", "1", 1);
    expect_error(kvf_exchange_create(agent, NULL, &exchange), KVF_ERR_INVALID, "LEASE_S");
    setenv("KVFERRY_ETCD_LEASE_S", AS_TEXT(LEASE_S), 1);
    kvf_agent_destroy(agent);
}

int main(int argc, char **argv)
{
    if (argc != 4 && argc != 5) {
        fprintf(stderr, "usage: %s PYTHON store_servers.py KIND [TESTS]\n", argv[0]);
        return 2;
    }
    cmocka_set_test_filter(argv[4]);
    argv[4] = NULL;
    server.command = argv + 1;
    server.is_etcd = strcmp(argv[3], "etcd") == 0;
    unsetenv("NIXL_ETCD_ENDPOINTS");
    unsetenv("NIXL_TCPSTORE_ENDPOINT");
    setenv("KVFERRY_ETCD_LEASE_S", AS_TEXT(LEASE_S), 1);
#define WITH_SERVER(test) cmocka_unit_test_setup(test, use_server)
    const struct CMUnitTest tests[] = {
        WITH_SERVER(fetches_before_and_after_the_send),
        WITH_SERVER(labels_hold_parts),
        WITH_SERVER(invalidation_reaches_peers_each_time),
        WITH_SERVER(a_forked_child_holds_no_connection_to_the_store),
        WITH_SERVER(names_stay_apart),
        WITH_SERVER(a_live_agent_keeps_its_name),
        WITH_SERVER(a_successor_takes_the_name_over),
        WITH_SERVER(a_replaced_agent_cannot_invalidate_its_successor),
        WITH_SERVER(survives_a_restart_without_data),
        WITH_SERVER(a_missing_store_fails_each_call),
        WITH_SERVER(another_service_is_not_taken_for_the_store),
        WITH_SERVER(large_metadata_fits_or_is_refused),
    };
    const struct CMUnitTest etcd_tests[] = {
        WITH_SERVER(survives_a_restart_with_data),
        WITH_SERVER(etcd_endpoints_are_tried_in_turn),
        WITH_SERVER(etcd_refuses_bad_settings),
    };
    int failed = cmocka_run_group_tests(tests, start_server, stop_server);
    if (server.is_etcd)
        failed += cmocka_run_group_tests(etcd_tests, start_server, stop_server);
    return failed;
}
