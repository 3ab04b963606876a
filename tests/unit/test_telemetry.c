/* The exporters within one process. test_ranks.py has several. */
#include "support/testing.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define SETTING(name, value) setenv("NIXL_TELEMETRY_" name, value, 1)

static char directory[64];
static char memory[2][4096];
static struct sockaddr_in endpoint;

static int listen_on_a_free_port(void)
{
    endpoint = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof endpoint;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && bind(fd, (struct sockaddr *)&endpoint, length) == 0 && listen(fd, 1) == 0 &&
            getsockname(fd, (struct sockaddr *)&endpoint, &length) == 0);
    char port[8];
    snprintf(port, sizeof port, "%u", ntohs(endpoint.sin_port));
    SETTING("PROMETHEUS_PORT", port);
    return fd;
}

static int set_up(void **state)
{
    (void)state;
    clearenv();
    snprintf(directory, sizeof directory, "/tmp/kvferry-telemetry-XXXXXX");
    require(mkdtemp(directory));
    setenv("NIXL_CONFIG_FILE", "/dev/null", 1);
    SETTING("ENABLE", "y");
    SETTING("DIR", directory);
    SETTING("MULTIPROC_DIR", directory);
    SETTING("PROMETHEUS_LOCAL", "y");
    close(listen_on_a_free_port());
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    empty_folder(directory);
    return rmdir(directory);
}

static kvf_agent *start_agent(const char *name)
{
    kvf_agent *agent = make_agent(name, NULL, "TCP", NULL);
    register_block(agent, memory, sizeof memory);
    return agent;
}

static void move(kvf_agent *agent, kvf_op op, const char *peer, size_t bytes)
{
    kvf_xfer *xfer =
        make_xfer(agent, op, block_at(memory[0], bytes), peer, block_at(memory[1], bytes));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
}

/* In 64-bit words: write and read positions, versions, capacity, mask, then types and values. */
static uint64_t *map_ring(const char *file, off_t bytes)
{
    char path[128];
    snprintf(path, sizeof path, "%s/%s", directory, file);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    require(fd >= 0 && lseek(fd, 0, SEEK_END) == bytes);
    void *ring = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(ring != MAP_FAILED);
    close(fd);
    return ring;
}

static void the_ring_file_has_nixls_layout_and_events(void **state)
{
    (void)state;
    kvf_agent *agent = start_agent("a");
    move(agent, KVF_WRITE, "a", 100);
    move(agent, KVF_READ, "a", 200);
    expect_error(kvf_notification_send(agent, "nobody", "", 0, NULL), KVF_ERR_NOT_FOUND, "nobody");
    struct kvf_desc region = block_at(memory, sizeof memory);
    expect_ok(kvf_memory_deregister(agent, KVF_MEM_DRAM, &region, 1));
    kvf_agent_destroy(agent);

    const uint64_t *ring = map_ring("a", 65576);
    const uint64_t header[] = {11, 0, 4 | UINT64_C(4) << 32, 4096, 4095};
    assert_memory_equal(ring, header, sizeof header);
    const uint64_t events[][2] = {{4, 8192}, {7},      {6},    {0, 100}, {2, 1},   {7},
                                  {6},       {1, 200}, {3, 1}, {11, 1},  {5, 8192}};
    for (size_t i = 0; i < COUNT_OF(events); i++) {
        assert_int_equal(ring[5 + 2 * i], events[i][0]);
        assert_in_range(ring[6 + 2 * i], events[i][1] ? events[i][1] : 1,
                        events[i][1] ? events[i][1] : (uint64_t)TEST_TIMEOUT_MS * 1000);
    }
}

static void a_full_ring_says_how_much_it_lost(void **state)
{
    (void)state;
    SETTING("BUFFER_SIZE", "4");
    SETTING("ENABLED_METRICS", "agent_?x_bytes, *dropped");
    kvf_agent *agent = start_agent("../up");
    for (size_t bytes = 1; bytes <= 8; bytes++)
        move(agent, KVF_WRITE, "../up", bytes);
    uint64_t *ring = map_ring("..%2Fup", 40 + 4 * 16);
    ring[1] = ring[0];
    move(agent, KVF_READ, "../up", 9);
    kvf_agent_destroy(agent);
    const uint64_t events[] = {1, 9, 0, 2, 0, 3, 20, 5};
    assert_memory_equal(ring + 5, events, sizeof events);
}

static int dial(void)
{
    for (int waited = 0; waited < TEST_TIMEOUT_MS; waited += 20, sleep_ms(20)) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        require(fd >= 0);
        if (connect(fd, (struct sockaddr *)&endpoint, sizeof endpoint) == 0)
            return fd;
        close(fd);
    }
    give_up("nothing serves the port", __FILE__, __LINE__);
}

static const char *ask(const char *request)
{
    static char response[4 * MIB];
    int fd = dial();
    send(fd, request, strlen(request), MSG_NOSIGNAL);
    ssize_t length = recv(fd, response, sizeof response - 1, MSG_WAITALL);
    close(fd);
    response[length > 0 ? length : 0] = '\0';
    return response;
}

static const char *scrape(void)
{
    return ask("GET /metrics?x=1 HTTP/1.1\r\nHost: localhost\r\n\r\n");
}

static void names_stay_text_in_labels(void **state)
{
    (void)state;
    const char *name = "a\"} 1\n\\\xC3\xA9\xFF\xED\xA0\x80\xE2\x82";
    SETTING("EXPORTER", "prometheus_mp");
    kvf_agent *agent = start_agent(name);
    move(agent, KVF_WRITE, name, 10);
    expect_text(scrape(),
                ",peer=\"a\\\"} 1\\n\\\\\xC3\xA9\\\\xff\\\\xed\\\\xa0\\\\x80\\\\xe2\\\\x82\","
                "route=\"self\",direction=\"tx\"} 10\n");
    kvf_agent_destroy(agent);
}

static kvf_agent *start_reader(int number, kvf_agent *hub)
{
    char name[16];
    snprintf(name, sizeof name, "p%d", number);
    kvf_agent *peer = start_agent(name);
    introduce(hub, peer);
    move(peer, KVF_READ, "hub", 7);
    return peer;
}

static bool shows(const char *peer, const char *rest)
{
    char text[128];
    snprintf(text, sizeof text, "peer=\"%s\",%s\n", peer, rest);
    return strstr(scrape(), text);
}

#define SERVED(bytes) "route=\"shared_memory\",direction=\"tx\"} " #bytes

static void peers_that_have_left_make_way_for_new_ones(void **state)
{
    (void)state;
    SETTING("EXPORTER", "prometheus_mp");
    kvf_agent *hub = start_agent("hub");
    SETTING("ENABLE", "n");
    kvf_agent *idle = start_reader(0, hub);
    for (int i = 1; i <= 300; i++)
        kvf_agent_destroy(start_reader(i, hub));
    eventually(strstr(scrape(), "direction=\"tx\"} 2107\n"));
    assert_true(shows("p0", SERVED(7)) && shows("p300", SERVED(7)) && shows("p50", SERVED(7)));
    assert_null(strstr(scrape(), "peer=\"p40\""));
    assert_null(strstr(scrape(), "(others)"));
    kvf_agent_destroy(idle);
    kvf_agent_destroy(hub);
}

static void peers_past_the_limit_share_one_series_until_another_leaves(void **state)
{
    (void)state;
    struct rlimit files;
    require(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    if (files.rlim_max < 8192 || setrlimit(RLIMIT_NOFILE, &files))
        skip();
    SETTING("EXPORTER", "prometheus_mp");
    setenv("KVFERRY_CPUS", "1", 1);
    kvf_agent *hub = start_agent("hub");
    SETTING("ENABLE", "n");
    kvf_agent *peers[258];
    for (int i = 0; i < (int)COUNT_OF(peers); i++)
        peers[i] = start_reader(i, hub);
    eventually(shows("p254", SERVED(7)) && shows("(others)", SERVED(21)));
    assert_true(shows("(others)", "direction=\"inbound\"} 3"));

    kvf_agent_destroy(peers[0]);
    eventually(shows("p0", "direction=\"inbound\"} 0"));
    move(peers[257], KVF_READ, "hub", 5);
    eventually(shows("p257", SERVED(5)));
    assert_true(shows("(others)", "direction=\"inbound\"} 2"));
    for (size_t i = 1; i < COUNT_OF(peers); i++)
        kvf_agent_destroy(peers[i]);
    kvf_agent_destroy(hub);
}

static void silent_and_odd_clients_do_not_keep_a_scraper_out(void **state)
{
    (void)state;
    SETTING("EXPORTER", "prometheus_mp");
    kvf_agent *agent = start_agent("a");
    int silent[40];
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = dial();
    static char endless[100000];
    assert_string_equal(ask(memset(endless, 'x', sizeof endless - 1)), "");
    const char *opening = "GET /metrics/ HTTP/1.1\r\nAuthorization: ";
    memcpy(endless, opening, strlen(opening)); /* NOLINT(bugprone-not-null-terminated-result) */
    memcpy(endless + 20000, "\r\n\r\n", 5);
    expect_text(ask(endless), "200 OK");
    expect_text(ask("\n\n"), "501 Not Implemented");
    expect_text(ask("GET /metricsx HTTP/1.0\n\n"), "404 Not Found");
    assert_null(strstr(ask("HEAD /metrics HTTP/1.1\r\n\r\n"), "# TYPE"));
    expect_text(scrape(), "# TYPE agent_errors_total counter");
    kvf_agent_destroy(agent);
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        close(silent[i]);
}

static void a_taken_port_is_a_warning_and_is_served_once_it_is_free(void **state)
{
    (void)state;
    SETTING("EXPORTER", "prometheus_mp");
    int squatter = listen_on_a_free_port();
    capture_log();
    kvf_agent *agent = start_agent("a");
    expect_text(captured_log(), "Address already in use");
    close(squatter);
    expect_text(scrape(), "agent_name=\"a\"");
    kvf_agent_destroy(agent);
}

static void a_directory_that_was_made_again_is_still_served(void **state)
{
    SETTING("EXPORTER", "prometheus_mp");
    kvf_agent *old = start_agent("old");
    require(tear_down(state) == 0);
    kvf_agent *agent = start_agent("new");
    expect_text(scrape(), "agent_name=\"new\"");
    kvf_agent_destroy(agent);
    kvf_agent_destroy(old);
}

static void bad_settings_are_refused_by_name(void **state)
{
    static const char *const cases[][4] = {
        {"doca", "NIXL_TELEMETRY_ENABLE", "y", "NIXL_TELEMETRY_EXPORTER is 'doca'"},
        {"BUFFER", "NIXL_TELEMETRY_ENABLE", "perhaps", "NIXL_TELEMETRY_ENABLE is 'perhaps'"},
        {"BUFFER", "NIXL_TELEMETRY_DIR", "", "needs NIXL_TELEMETRY_DIR"},
        {"BUFFER", "NIXL_TELEMETRY_DIR", "/dev/null/x", "cannot use /dev/null/x"},
        {"BUFFER\r", "NIXL_TELEMETRY_DIR", "~/t", "~ is not expanded"},
        {"BUFFER", "NIXL_TELEMETRY_BUFFER_SIZE", "1000", "a power of two"},
        {"prometheus", "NIXL_TELEMETRY_PROMETHEUS_PORT", "65536", "PORT is '65536'"},
        {"prometheus", "NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US", "1_000,5", "has '5'"},
        {"prometheus", "NIXL_TELEMETRY_HISTOGRAM_BUCKETS_US", "1,2ms", "has '2ms'"},
        {"prometheus_mp", "NIXL_TELEMETRY_MULTIPROC_DIR", "", "needs NIXL_TELEMETRY_MULTIPROC_DIR"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tear_down(state);
        set_up(state);
        SETTING("EXPORTER", cases[i][0]);
        setenv(cases[i][1], cases[i][2], 1);
        kvf_agent *agent = NULL;
        struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
        assert_true(kvf_agent_create("a", &opts, &agent) < KVF_OK);
        expect_text(kvf_last_error(), cases[i][3]);
    }
}

static void an_estimate_grows_with_the_request_and_learns_from_it(void **state)
{
    (void)state;
    static char pool[2][MIB];
    kvf_agent *agent = start_agent("a");
    register_block(agent, pool, sizeof pool);
    move(agent, KVF_READ, "a", 1);
    uint64_t durations[2];
    uint64_t margin = 0;
    for (size_t i = 0; i < 2; i++) {
        size_t bytes = i ? MIB : 1;
        kvf_xfer *xfer =
            make_xfer(agent, KVF_READ, block_at(pool[0], bytes), "a", block_at(pool[1], bytes));
        expect_ok(kvf_xfer_estimate(xfer, &durations[i], &margin));
        if (i) {
            assert_true(durations[1] > durations[0] && durations[0] > 0);
            expect_ok(run_xfer(xfer));
            expect_ok(kvf_xfer_estimate(xfer, &durations[i], &margin));
            uint64_t took = describe_xfer(xfer).transfer_ns;
            assert_in_range(durations[1], took - 2000, took + durations[0]);
        }
        expect_ok(kvf_xfer_destroy(xfer));
    }
    kvf_agent_destroy(agent);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_ring_file_has_nixls_layout_and_events),
        TEST(a_full_ring_says_how_much_it_lost),
        TEST(names_stay_text_in_labels),
        TEST(peers_that_have_left_make_way_for_new_ones),
        TEST(peers_past_the_limit_share_one_series_until_another_leaves),
        TEST(silent_and_odd_clients_do_not_keep_a_scraper_out),
        TEST(a_taken_port_is_a_warning_and_is_served_once_it_is_free),
        TEST(a_directory_that_was_made_again_is_still_served),
        TEST(bad_settings_are_refused_by_name),
        TEST(an_estimate_grows_with_the_request_and_learns_from_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
