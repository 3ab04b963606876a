/* Fails each allocation and system call of set-up in turn. The step must then give an error that
 * names the cause, or do without; it must succeed when repeated, and nothing may leak. */
#include "fault_injector.h"
#include "steps.h"

#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#define UNTHREADED KVF_AGENT_NO_THREADS
#define FEWEST_CALLS 20 /* fewer would mean that the fault injector does not see them */

static const struct plan plans[] = {
    {"shared_memory", "TCP", KVF_ROUTE_SHARED_MEMORY, UNTHREADED, .params = {{"ip_version", "4"}}},
    {"tcp", "TCP", KVF_ROUTE_RELAY, UNTHREADED, .params = {{"streams", "2"}, {"num_workers", "2"}}},
    {"spray", "SPRAY", KVF_ROUTE_RELAY, UNTHREADED, .params = {{"paths", "2"}, {"wire", "udp"}}},
    {"listener", "TCP", KVF_ROUTE_RELAY, .uses_listener = true, .params = {{"streams", "1"}}},
    {"etcd", "TCP", KVF_ROUTE_SHARED_MEMORY, .uses_store = true,
     .first_faulted = "create_exchange"},
    {"gds", "GDS", KVF_ROUTE_STORAGE, .params = {{"cufile", "always"}}},
    {"obj", "OBJ", KVF_ROUTE_STORAGE, .object = "starvation"},
    {"posix", "POSIX", KVF_ROUTE_STORAGE, KVF_AGENT_TELEMETRY, .exporter = "prometheus_mp"},
    {"posix_no_threads", "POSIX", KVF_ROUTE_STORAGE, UNTHREADED | KVF_AGENT_TELEMETRY,
     .exporter = "BUFFER", .params = {{"engine", "threads"}}},
    {"ucx", "UCX", KVF_ROUTE_RELAY,
     .params = {{"engine_config", "TLS=tcp,KEEPALIVE_INTERVAL=300ms"}}},
};

static unsigned char contents[MEMORY_BYTES];
static int file;
static char folder[] = "/tmp/kvferry-starvation-XXXXXX";

static bool has_shared_memory(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps);
    bool found = false;
    for (char line[512]; !found && fgets(line, sizeof line, maps);)
        found = strstr(line, "memfd:kvferry") || strstr(line, "[io_uring]") || strstr(line, folder);
    fclose(maps);
    return found;
}

static bool has_leaked_memory(void)
{
#ifdef __SANITIZE_ADDRESS__
    return __lsan_do_recoverable_leak_check();
#else
    return false;
#endif
}

static void complain(size_t number, const struct step *step, const char *what, kvf_status status)
{
    const struct fault *fault = fault_injector_result();
    print_error("with call %zu (%s) failing, %s %s: %s, %s\n", number, fault ? fault->call : "none",
                step->name, what, kvf_status_name(status), kvf_last_error());
    fail();
}

static void take_step(struct application *application, const struct step *step, size_t number)
{
    struct side *side = step->on_target ? &application->target : &application->initiator;
    kvf_status status = step->take(application, side);
    const struct fault *fault = fault_injector_result();
    if (status && (!fault || status > 0 || status == KVF_ERR_STALLED))
        complain(number, step, "does not end as it should", status);
    if (!status || !fault)
        return;
    bool was_hung_up_on = step->involves_target && status == KVF_ERR_DISCONNECTED &&
                          strstr(kvf_last_error(), "target");
    if (!was_hung_up_on && !strcasestr(kvf_last_error(), fault->cause))
        complain(number, step, "does not name the cause", status);
    status = step->take(application, side);
    if (status)
        complain(number, step, "fails again", status);
}

static kvf_route set_up_and_transfer(const struct plan *plan, size_t number)
{
    static struct application application;
    application = (struct application){.plan = plan};
    snprintf(application.file, sizeof application.file, "ro:/proc/self/fd/%d", file);
    memcpy(application.target.memory, contents, MEMORY_BYTES);

    fault_injector_arm(0);
    bool is_aimed = false;
    for (const struct step *step = steps_of(plan); step->name; step++) {
        if (!is_aimed && (!plan->first_faulted || strcmp(step->name, plan->first_faulted) == 0)) {
            fault_injector_arm(number);
            is_aimed = true;
        }
        take_step(&application, step, number);
    }
    assert_true(memcmp(application.initiator.memory, contents, MEMORY_BYTES) == 0);
    kvf_route route = describe_xfer(application.xfer).route;
    application_close(&application);
    return route;
}

static void expect_warning_of_detour(const struct plan *plan, size_t number)
{
    capture_log();
    kvf_route route = set_up_and_transfer(plan, number);
    const char *log = captured_log();
    if (route != plan->route)
        expect_text(log, "slower network route");
}

static void choose_exporter(const char *exporter)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    require(probe >= 0 && !bind(probe, (struct sockaddr *)&address, sizeof address));
    require(!getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    close(probe);
    char free_port[8];
    snprintf(free_port, sizeof free_port, "%u", ntohs(address.sin_port));
    setenv("NIXL_TELEMETRY_PROMETHEUS_PORT", free_port, 1);
    setenv("NIXL_TELEMETRY_PROMETHEUS_LOCAL", "y", 1);
    setenv("NIXL_TELEMETRY_EXPORTER", exporter, 1);
    setenv("NIXL_TELEMETRY_DIR", folder, 1);
    setenv("NIXL_TELEMETRY_MULTIPROC_DIR", folder, 1);
}

static int make_folder(void **state)
{
    (void)state;
    return !mkdtemp(folder);
}

static int remove_folder(void **state)
{
    (void)state;
    empty_folder(folder);
    return rmdir(folder);
}

static void each_call_fails_in_turn(void **state)
{
    const struct plan *plan = *state;
    setenv("KVFERRY_SAME_HOST", plan->route == KVF_ROUTE_SHARED_MEMORY ? "1" : "0", 1);
    if (plan->exporter)
        choose_exporter(plan->exporter);
    if (plan->object)
        object_store(plan, contents);
    assert_int_equal(set_up_and_transfer(plan, 0), plan->route); /* also loads the plugin */
    /* Starting UCX is slow, and the other plans cover the calls of the core. */
    fault_injector_attach(strcmp(plan->backend, "UCX") == 0 ? "libkvferry_ucx" : "libkvferry");

    size_t descriptors = count_files("/proc/self/fd");
    size_t number = 0;
    do {
        if (set_up_and_transfer(plan, ++number) != plan->route)
            expect_warning_of_detour(plan, number);
        if (count_files("/proc/self/fd") != descriptors || has_shared_memory())
            fail_msg("with call %zu failing, a descriptor or a mapping leaks", number);
        empty_folder(folder);
    } while (fault_injector_result());
    fault_injector_arm(0);
    assert_false(has_leaked_memory());
    assert_true(number > FEWEST_CALLS);
    print_message("%zu calls failed in turn\n", number - 1);
}

int main(int argc, char **argv)
{
    keep_to_loopback();
    setenv("KVFERRY_SPRAY_INTERFACES", "lo", 1);
    fill_random(contents, sizeof contents, 1);
    file = memfd_create("contents", 0);
    require(file >= 0 && write(file, contents, sizeof contents) == sizeof contents);
    for (size_t i = 0; argc == 2 && i < COUNT_OF(plans); i++) {
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(each_call_fails_in_turn, (void *)&plans[i])};
        if (strcmp(plans[i].name, argv[1]) == 0)
            return cmocka_run_group_tests_name(argv[1], tests, make_folder, remove_folder);
    }
    fprintf(stderr, "usage: test_starvation PLAN, one of those in " __FILE__ "\n");
    return 2;
}
