#include "side.h"
#include "suites.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREADS 4

static struct capi_prepared *prepare(const struct sides *sides, const struct side *side,
                                     const char *name)
{
    struct capi_descs *blocks = blocks_of(side, BLOCKS);
    struct capi_prepared *prepared;
    MUST(prep_xfer_dlist, sides->initiator.agent, name, blocks, &prepared, NULL);
    MUST(destroy_xfer_dlist, blocks);
    return prepared;
}

static uint64_t descriptors_moved(struct capi_agent *agent, struct capi_request *request)
{
    struct capi_telemetry telemetry;
    run_request(agent, request, NULL);
    MUST(get_xfer_telemetry, agent, request, &telemetry);
    drop_request(agent, request);
    return telemetry.descriptors;
}

static void reads_and_writes_move_every_byte(void **state)
{
    struct sides *sides = *state;
    static char wanted[SIDE_BYTES];
    for (capi_op op = CAPI_READ; op <= CAPI_WRITE; op++) {
        struct side *from = op == CAPI_READ ? &sides->target : &sides->initiator;
        struct side *to = op == CAPI_READ ? &sides->initiator : &sides->target;
        struct capi_request *request = create_request(sides, op, BLOCKS, NULL);
        for (unsigned post = 0; post < 2; post++) {
            fill_random(wanted, SIDE_BYTES, 1000 + 2 * op + post);
            memcpy(from->memory, wanted, SIDE_BYTES);
            run_request(sides->initiator.agent, request, NULL);
            assert_memory_equal(to->memory, wanted, SIDE_BYTES);
        }
        drop_request(sides->initiator.agent, request);
    }
}

static void a_removed_descriptor_does_not_move(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    char *memory = sides->initiator.memory;
    struct capi_descs *to = blocks_of(&sides->initiator, 2);
    struct capi_descs *from = blocks_of(&sides->initiator, 5);
    size_t count;
    MUST(xfer_dlist_rem_desc, from, 3);
    MUST(xfer_dlist_rem_desc, from, 0);
    MUST(xfer_dlist_rem_desc, from, 0);
    MUST(xfer_dlist_len, from, &count);
    assert_int_equal(count, 2);

    struct capi_request *request;
    MUST(create_xfer_req, agent, CAPI_READ, to, from, "initiator", &request, NULL);
    assert_int_equal(descriptors_moved(agent, request), 2);
    assert_memory_equal(memory, memory + 2 * BLOCK, BLOCK);
    assert_memory_equal(memory + BLOCK, memory + 4 * BLOCK, BLOCK);
    MUST(destroy_xfer_dlist, to);
    MUST(destroy_xfer_dlist, from);
}

static void indices_pick_blocks_and_neighbours_merge(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_prepared *local = prepare(sides, &sides->initiator, "");
    struct capi_prepared *remote = prepare(sides, &sides->target, "target");
    const int ours[] = {0, 1, 2, 200};
    const int theirs[] = {7, 8, 9, 3};
    struct capi_request *request;
    MUST(make_xfer_req, agent, CAPI_WRITE, local, ours, 4, remote, theirs, 4, &request, NULL);
    assert_int_equal(descriptors_moved(agent, request), 2);
    for (size_t i = 0; i < COUNT_OF(ours); i++)
        assert_memory_equal(sides->initiator.memory + ours[i] * BLOCK,
                            sides->target.memory + theirs[i] * BLOCK, BLOCK);

    struct capi_options *options;
    MUST(create_opt_args, &options);
    MUST(opt_args_set_skip_desc_merge, options, true);
    MUST(make_xfer_req, agent, CAPI_WRITE, local, ours, 4, remote, theirs, 4, &request, options);
    assert_int_equal(descriptors_moved(agent, request), 4);
    assert_int_equal(descriptors_moved(agent, create_request(sides, CAPI_READ, 2, NULL)), 2);
    MUST(destroy_opt_args, options);
    MUST(release_xfer_dlist_handle, agent, local);
    MUST(release_xfer_dlist_handle, agent, remote);
}

static void bad_requests_are_refused(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_descs *one = blocks_of(&sides->initiator, 1);
    struct capi_descs *two = blocks_of(&sides->target, 2);
    struct capi_request *request;
    struct capi_prepared *prepared;
    REFUSED(CAPI_FAILED, "1 local", create_xfer_req, agent, CAPI_READ, one, two, "target", &request,
            NULL);
    REFUSED(CAPI_FAILED, "nobody", create_xfer_req, agent, CAPI_READ, one, one, "nobody", &request,
            NULL);
    REFUSED(CAPI_NOT_FOUND, "descriptor 0", prep_xfer_dlist, agent, "target", one, &prepared, NULL);

    struct capi_prepared *local = prepare(sides, &sides->initiator, "");
    struct capi_prepared *remote = prepare(sides, &sides->target, "target");
    const int good[] = {0, 1};
    const int bad[] = {-1, BLOCKS};
    REFUSED(CAPI_INVALID, "-1", make_xfer_req, agent, CAPI_READ, local, good, 1, remote, bad, 1,
            &request, NULL);
    REFUSED(CAPI_INVALID, "256", make_xfer_req, agent, CAPI_READ, local, bad + 1, 1, remote, good,
            1, &request, NULL);
    REFUSED(CAPI_INVALID, "2 local and 1", make_xfer_req, agent, CAPI_READ, local, good, 2, remote,
            good, 1, &request, NULL);
    REFUSED(CAPI_INVALID, "at least one", make_xfer_req, agent, CAPI_READ, local, good, 0, remote,
            good, 0, &request, NULL);
    REFUSED(CAPI_INVALID, "other side", make_xfer_req, agent, CAPI_READ, remote, good, 1, local,
            good, 1, &request, NULL);
    MUST(release_xfer_dlist_handle, agent, local);
    MUST(release_xfer_dlist_handle, agent, remote);
    MUST(destroy_xfer_dlist, one);
    MUST(destroy_xfer_dlist, two);
}

static void a_request_is_released_and_then_destroyed(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_request *request = create_request(sides, CAPI_READ, BLOCKS, NULL);
    REFUSED(CAPI_FAILED, "not been posted", get_xfer_status, agent, request);
    REFUSED(CAPI_WRONG_STATE, "not been released", destroy_xfer_req, request);
    require(CALL(post_xfer_req, agent, request, NULL) >= CAPI_OK);
    MUST(release_xfer_req, agent, request);
    memset(sides->initiator.memory, 0, SIDE_BYTES);
    REFUSED(CAPI_INVALID, "released", release_xfer_req, agent, request);
    REFUSED(CAPI_INVALID, "released", post_xfer_req, agent, request, NULL);
    MUST(destroy_xfer_req, request);

    /* Whatever was still on its way has arrived once a later request has ended. */
    descriptors_moved(agent, create_request(sides, CAPI_WRITE, 1, NULL));
    assert_int_equal(count_bytes(sides->initiator.memory, SIDE_BYTES, 0), SIDE_BYTES);
}

static void a_request_describes_itself(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_request *request = create_request(sides, CAPI_WRITE, 3, NULL);
    int64_t duration;
    int64_t margin;
    capi_cost_method method;
    MUST(estimate_xfer_cost, agent, request, NULL, &duration, &margin, &method);
    assert_true(duration > 0 && margin >= 0 && method == CAPI_COST_FROM_BACKEND);

    struct capi_telemetry telemetry;
    run_request(agent, request, NULL);
    MUST(get_xfer_telemetry, agent, request, &telemetry);
    assert_int_equal(telemetry.bytes, 3 * BLOCK);
    assert_true(telemetry.start_us && telemetry.post_us);
    assert_true(telemetry.transfer_us >= telemetry.post_us);

    struct capi_backend *backend;
    MUST(query_xfer_backend, agent, request, &backend);
    assert_ptr_equal(backend, sides->initiator.backend);
    drop_request(agent, request);

    struct capi_descs *block = blocks_of(&sides->target, 1);
    agent = sides->target.agent;
    MUST(create_xfer_req, agent, CAPI_READ, block, block, "target", &request, NULL);
    REFUSED(CAPI_NO_TELEMETRY, "NIXL_TELEMETRY_ENABLE", get_xfer_telemetry, agent, request,
            &telemetry);
    drop_request(agent, request);
    MUST(destroy_xfer_dlist, block);
}

static void a_request_keeps_its_telemetry_when_exporters_are_off(void **state)
{
    setenv("NIXL_TELEMETRY_ENABLE", "n", 1);
    sides_set_up(state);
    unsetenv("NIXL_TELEMETRY_ENABLE");
    struct sides *sides = *state;
    struct capi_request *request = create_request(sides, CAPI_WRITE, 3, NULL);
    assert_int_equal(descriptors_moved(sides->initiator.agent, request), 3);
    sides_tear_down(state);
}

/* Requests to this target stay running, because its process has stopped. */
static pid_t open_with_stopped_target(struct sides *sides)
{
    struct {
        char *memory;
        size_t length;
        char blob[16384];
    } *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED);
    pid_t target = fork();
    require(target >= 0);
    if (!target) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        void *blob;
        side_open(&sides->target, "target", (struct capi_config){0});
        MUST(get_local_md, sides->target.agent, &blob, &shared->length);
        require(shared->length <= sizeof shared->blob);
        memcpy(shared->blob, blob, shared->length);
        shared->memory = sides->target.memory;
        raise(SIGSTOP);
        _exit(0);
    }
    int status;
    require(waitpid(target, &status, WUNTRACED) == target && WIFSTOPPED(status));
    char *name;
    side_open(&sides->initiator, "initiator", (struct capi_config){0});
    MUST(load_remote_md, sides->initiator.agent, shared->blob, shared->length, &name);
    free(name);
    sides->target = (struct side){.name = "target", .memory = shared->memory};
    munmap(shared, sizeof *shared);
    return target;
}

static void releasing_warns_if_it_cancels_an_unpolled_request(void **state)
{
    (void)state;
    struct sides sides;
    pid_t target = open_with_stopped_target(&sides);
    struct capi_agent *agent = sides.initiator.agent;
    for (int polled = 0; polled < 2; polled++) {
        struct capi_request *request = create_request(&sides, CAPI_WRITE, 1, NULL);
        assert_int_equal(CALL(post_xfer_req, agent, request, NULL), CAPI_IN_PROGRESS);
        if (polled)
            assert_int_equal(CALL(get_xfer_status, agent, request), CAPI_IN_PROGRESS);
        capture_log();
        drop_request(agent, request);
        assert_int_equal(strstr(captured_log(), "never polled") != NULL, !polled);
    }
    kill(target, SIGKILL);
    waitpid(target, NULL, 0);
    side_close(&sides.initiator);
}

static void a_failure_is_logged_once_and_stays(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_request *request = create_request(sides, CAPI_READ, 1, NULL);
    MUST(deregister_mem, sides->target.agent, sides->target.regions, NULL);
    capture_log();
    CALL(post_xfer_req, agent, request, NULL);
    capi_status status = await_request(agent, request);
    expect_text(captured_log(), "'target'");
    assert_true(status < CAPI_OK);
    REFUSED(status, NULL, get_xfer_status, agent, request);
    drop_request(agent, request);
}

/* The Rust crate lets a prepared list outlive its agent. */
static void a_prepared_list_is_released_after_its_agent(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_prepared *remote = prepare(sides, &sides->target, "target");
    side_close(&sides->initiator);
    MUST(release_xfer_dlist_handle, agent, remote);
}

struct task {
    struct capi_agent *agent;
    struct capi_prepared *local;
    struct capi_prepared *remote;
    const struct capi_options *options;
    int first;
};

static void *write_share(void *argument)
{
    const struct task *task = argument;
    for (int block = task->first; block < BLOCKS; block += THREADS) {
        struct capi_request *request;
        MUST(make_xfer_req, task->agent, CAPI_WRITE, task->local, &block, 1, task->remote, &block,
             1, &request, NULL);
        run_request(task->agent, request, task->options);
        drop_request(task->agent, request);
    }
    return NULL;
}

static void threads_share_an_agent_its_lists_and_options(void **state)
{
    struct sides *sides = *state;
    struct capi_options *options = options_with_message("done", 4);
    struct task shared = {sides->initiator.agent, prepare(sides, &sides->initiator, ""),
                          prepare(sides, &sides->target, "target"), options, 0};
    struct task tasks[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        tasks[i] = shared;
        tasks[i].first = i;
        require(!pthread_create(&threads[i], NULL, write_share, &tasks[i]));
    }
    struct capi_notifs *map;
    MUST(create_notif_map, &map);
    await_messages(sides->target.agent, map, "initiator", BLOCKS, NULL);
    assert_memory_equal(sides->initiator.memory, sides->target.memory, SIDE_BYTES);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    MUST(destroy_notif_map, map);
    MUST(destroy_opt_args, options);
    MUST(release_xfer_dlist_handle, shared.agent, shared.local);
    MUST(release_xfer_dlist_handle, shared.agent, shared.remote);
}

static _Thread_local size_t allocations;

static void count_allocation(const volatile void *memory, size_t length)
{
    (void)memory;
    (void)length;
    allocations++;
}

static void ignore_free(const volatile void *memory)
{
    (void)memory;
}

static void posting_and_polling_allocate_nothing(void **state)
{
    union {
        void *symbol;
        int (*call)(__typeof__(&count_allocation), __typeof__(&ignore_free));
    } install_hooks = {dlsym(RTLD_DEFAULT, "__sanitizer_install_malloc_and_free_hooks")};
    if (!install_hooks.symbol) {
        skip(); /* Only a sanitizer can count. */
        return;
    }
    require(install_hooks.call(count_allocation, ignore_free));

    struct sides *sides = *state;
    static const char message[1000];
    struct capi_options *options = options_with_message(message, sizeof message);
    struct capi_request *request = create_request(sides, CAPI_WRITE, 16, NULL);
    for (int post = 0; post < 10; post++)
        run_request(sides->initiator.agent, request, options);
    assert_true(allocations > 0);
    allocations = 0;
    for (int post = 0; post < 100; post++)
        run_request(sides->initiator.agent, request, options);
    assert_int_equal(allocations, 0);
    drop_request(sides->initiator.agent, request);
    MUST(destroy_opt_args, options);
}

int run_transfers(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SIDES(reads_and_writes_move_every_byte),
        WITH_SIDES(a_removed_descriptor_does_not_move),
        WITH_SIDES(indices_pick_blocks_and_neighbours_merge),
        WITH_SIDES(bad_requests_are_refused),
        WITH_SIDES(a_request_is_released_and_then_destroyed),
        WITH_SIDES(a_request_describes_itself),
        cmocka_unit_test(a_request_keeps_its_telemetry_when_exporters_are_off),
        cmocka_unit_test(releasing_warns_if_it_cancels_an_unpolled_request),
        WITH_SIDES(a_failure_is_logged_once_and_stays),
        WITH_SIDES(a_prepared_list_is_released_after_its_agent),
        WITH_SIDES(threads_share_an_agent_its_lists_and_options),
        WITH_SIDES(posting_and_polling_allocate_nothing),
    };
    return cmocka_run_group_tests_name("transfers", tests, NULL, NULL);
}
