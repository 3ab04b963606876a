/* Whatever waits for one peer holds up no other. The scripted backend gives peers hardware, so that
 * removing a dead one takes a second. Run it as `test_waiting PLUGIN_FILE`, with a store set. */
#include "metadata/exchange/frame.h"
#include "node.h"
#include "scripted/stage.h"

#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

static struct node host, dead[8];

static void join(struct node *node, const char *name, uint32_t flags)
{
    const struct kvf_exchange_opts opts = {sizeof opts, flags, LOOPBACK, 0, TEST_TIMEOUT_MS};
    node->agent = stage_agent(name, "SCRIPT");
    expect_ok(kvf_exchange_create(node->agent, &opts, &node->exchange));
    node->port = kvf_exchange_port(node->exchange);
}

static void deliver_all(void)
{
    for (int round = 0; round < 8; round++) {
        kvf_agent_progress(host.agent);
        for (size_t i = 0; i < COUNT_OF(dead); i++)
            kvf_agent_progress(dead[i].agent);
        while (script.frame_count)
            script_deliver(script_take(0));
    }
}

/* Afterwards no frame arrives, so the peers are as good as dead. */
static int connect_peers(void **state)
{
    (void)state;
    script = (struct script){.traits = {.size = sizeof script.traits,
                                        .payload_bytes = KVF_MIN_PAYLOAD,
                                        .direct_threshold = LARGE,
                                        .description = "by script"}};
    join(&host, "host", KVF_EXCHANGE_LISTEN);
    for (size_t i = 0; i < COUNT_OF(dead); i++) {
        join(&dead[i], (char[]){(char)('a' + i), '\0'}, 0);
        introduce(host.agent, dead[i].agent);
        expect_ok(kvf_peer_connect(dead[i].agent, "host", NULL));
    }
    deliver_all();
    return 0;
}

static int close_all(void **state)
{
    (void)state;
    kvf_exchange_destroy(host.exchange);
    script_cut();
    deliver_all();
    for (size_t i = 0; i < COUNT_OF(dead); i++) {
        kvf_exchange_destroy(dead[i].exchange);
        kvf_agent_destroy(dead[i].agent);
    }
    kvf_agent_destroy(host.agent);
    return 0;
}

static size_t count_before(const char *text, const char *part, const char *end)
{
    size_t count = 0;
    for (text = strstr(text, part); text && (!end || text < end); text = strstr(text + 1, part))
        count++;
    return count;
}

static void *invalidate_at_host(void *argument)
{
    struct node *node = argument;
    return kvf_exchange_invalidate(node->exchange, LOOPBACK, host.port) ? node : NULL;
}

/* One after another, they would take longer than a client waits. */
static void a_listener_removes_dead_peers_side_by_side(void **state)
{
    (void)state;
    pthread_t threads[COUNT_OF(dead)];
    for (size_t i = 0; i < COUNT_OF(dead); i++)
        introduce(dead[i].agent, host.agent);
    capture_log();
    for (size_t i = 0; i < COUNT_OF(dead); i++)
        require(!pthread_create(&threads[i], NULL, invalidate_at_host, &dead[i]));
    size_t failures = 0;
    for (size_t i = 0; i < COUNT_OF(dead); i++) {
        void *failed;
        require(!pthread_join(threads[i], &failed));
        failures += failed != NULL;
    }
    const char *log = captured_log();
    assert_int_equal(failures, 0);
    assert_int_equal(count_before(log, "does not answer", NULL), COUNT_OF(dead));
}

static void a_follower_removes_dead_peers_side_by_side(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(dead); i++) {
        expect_ok(kvf_exchange_send(dead[i].exchange, NULL, 0, NULL, NULL));
        expect_ok(fetch(&host, kvf_agent_name(dead[i].agent), NULL, 0, NULL));
    }
    capture_log();
    for (size_t i = 0; i < COUNT_OF(dead); i++)
        expect_ok(kvf_exchange_invalidate(dead[i].exchange, NULL, 0));
    for (size_t i = 0; i < COUNT_OF(dead); i++)
        eventually(!knows(&host, kvf_agent_name(dead[i].agent)));
    kvf_exchange_destroy(host.exchange); /* which waits for the fences */
    host.exchange = NULL;

    const char *log = captured_log();
    const char *last_removal = log;
    for (const char *found = log; (found = strstr(found, "removed peer")); found++)
        last_removal = found;
    assert_int_equal(count_before(log, "removed peer", NULL), COUNT_OF(dead));
    assert_int_equal(count_before(log, "does not answer", NULL), COUNT_OF(dead));
    assert_true(count_before(log, "does not answer", last_removal) < COUNT_OF(dead) - 1);
}

static int fetching;
static kvf_status meanwhile;

static bool call_during_registration(const struct kvf_memory *memory)
{
    (void)memory;
    struct frame_head head = frame_head("SEND", 0);
    require(send(fetching, &head, sizeof head, MSG_NOSIGNAL) == sizeof head);
    meanwhile = kvf_exchange_invalidate(dead->exchange, LOOPBACK, host.port);
    return true;
}

/* Registering holds the same lock as deregistering, which waits for peers. */
static void a_fetch_that_waits_for_the_agent_holds_up_no_other_client(void **state)
{
    (void)state;
    struct sockaddr_in address = {
        AF_INET, htons((uint16_t)host.port), {htonl(INADDR_LOOPBACK)}, {0}};
    fetching = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fetching >= 0 && !connect(fetching, (struct sockaddr *)&address, sizeof address));
    meanwhile = KVF_IN_PROGRESS;
    script.gives_key = call_during_registration;
    register_block(host.agent, host.pages[0], PAGE_BYTES);
    expect_ok(meanwhile);
    struct frame_head head;
    require(recv(fetching, &head, sizeof head, MSG_WAITALL) == sizeof head);
    assert_true(frame_is(&head, "LOAD", KVF_MAX_METADATA_BYTES));
    close(fetching);
}

int main(int argc, char **argv)
{
    require(argc == 2);
    stage_install_plugin(argv[1]);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_LOG_LEVEL", "INFO", 1);
    offered_backend = &script_backend;
#define WITH_PEERS(test) cmocka_unit_test_setup_teardown(test, connect_peers, close_all)
    const struct CMUnitTest tests[] = {
        WITH_PEERS(a_listener_removes_dead_peers_side_by_side),
        WITH_PEERS(a_follower_removes_dead_peers_side_by_side),
        WITH_PEERS(a_fetch_that_waits_for_the_agent_holds_up_no_other_client),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    stage_remove_plugin();
    return failed;
}
