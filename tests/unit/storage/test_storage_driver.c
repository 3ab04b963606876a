/* The storage engine over a driver that is built from the public headers. Usage: PROGRAM PLUGIN */
#include "ramdisk.h"
#include "support/testing.h"

#include <limits.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

#define FILES 3
#define MAX_LOGGED 512

static char memory[RAMDISK_FILE_BYTES];

/* What the driver is to do, and what it has done. File N has the id N. */
static struct script {
    const char *name;
    struct kvf_storage_traits traits;
    uint64_t batch_bytes[FILES];
    uint32_t max_threads[FILES];
    bool skips_batches;
    bool holds[FILES]; /* its batches wait for `release` */
    sem_t held, release;

    enum {
        START_DECLINES,
        START_MOVES,
        START_SUBMITS
    } start;
    atomic_bool has_landed, lands_short; /* what was submitted */
    atomic_uint starts, waits;

    atomic_uint running[FILES], overlaps[FILES];
    atomic_size_t logged;
    struct {
        uint64_t file, bytes;
    } log[MAX_LOGGED];
} script;

static kvf_status fail_query(const struct kvf_batch *batch, const char *const *names, size_t count,
                             struct kvf_stored *answers)
{
    (void)batch, (void)names, (void)count, (void)answers;
    return KVF_FAIL(KVF_ERR_BACKEND, "this entry lies beyond the table's size");
}

static bool start(struct kvf_batch *batch)
{
    script.starts++;
    if (script.start == START_MOVES)
        batch->extents->done = batch->extents->length;
    return script.start == START_SUBMITS;
}

static bool reap(struct kvf_batch *batch, bool may_wait)
{
    script.waits += may_wait;
    while (may_wait && !script.has_landed)
        sleep_ms(1);
    if (!script.has_landed)
        return false;
    batch->extents->done = batch->extents->length - script.lands_short;
    return true;
}

void ramdisk_on_load(struct kvf_backend_ops *backend, struct kvf_storage_ops *storage)
{
    backend->name = script.name;
    if (strcmp(script.name, "idle") == 0) {
        storage->run = NULL;
    } else if (strcmp(script.name, "newer") == 0) {
        storage->size += sizeof(uint64_t);
    } else if (strcmp(script.name, "older") == 0) {
        storage->size = offsetof(struct kvf_storage_ops, query);
        storage->query = fail_query;
    } else if (strcmp(script.name, "inline") == 0) {
        storage->start = start;
        storage->reap = reap;
    }
}

void ramdisk_on_describe(struct kvf_storage_traits *traits)
{
    traits->threads = script.traits.threads;
    traits->max_parts = script.traits.max_parts;
}

void ramdisk_on_open(struct kvf_file *file)
{
    file->batch_bytes = script.batch_bytes[file->id];
    file->max_threads = script.max_threads[file->id];
}

bool ramdisk_on_batch(const struct kvf_batch *batch)
{
    uint64_t file = batch->extents->file->id;
    size_t index = script.logged++;
    if (index < MAX_LOGGED) {
        script.log[index].file = file;
        script.log[index].bytes = batch->extents->length;
    }
    script.overlaps[file] += script.running[file]++ != 0;
    if (script.holds[file]) {
        sem_post(&script.held);
        sem_wait(&script.release);
        sem_post(&script.release);
    } else if (script.traits.threads > 1) {
        sleep_ms(1); /* so that batches that may overlap do */
    }
    script.running[file]--;
    return !script.skips_batches;
}

static int reset_script(void **state)
{
    (void)state;
    script = (struct script){.name = "ramdisk"};
    return sem_init(&script.held, 0, 0) || sem_init(&script.release, 0, 0);
}

/* It has threads only if the script asks for some. */
static kvf_agent *open_agent(void)
{
    const struct kvf_agent_opts opts = {
        .size = sizeof opts,
        .flags = KVF_AGENT_NO_BACKENDS | (script.traits.threads ? 0 : KVF_AGENT_NO_THREADS)};
    kvf_agent *agent;
    expect_ok(kvf_agent_create("me", &opts, &agent));
    return agent;
}

static kvf_agent *open_ramdisk(void)
{
    kvf_agent *agent = open_agent();
    expect_ok(kvf_agent_add_backend(agent, script.name, NULL, 0));
    register_block(agent, memory, sizeof memory);
    for (uint64_t id = 0; id < FILES; id++)
        expect_ok(kvf_memory_register(agent, KVF_MEM_FILE, &(struct kvf_desc){0, 0, id}, 1, NULL));
    return agent;
}

/* A WRITE, since concurrent ones only read the shared memory. */
static kvf_xfer *post_write(kvf_agent *agent, uint64_t file, size_t bytes, kvf_priority priority)
{
    const struct kvf_xfer_opts opts = {.size = sizeof opts, .priority = priority};
    const struct kvf_desc local = block_at(memory, bytes);
    kvf_xfer *xfer;
    expect_ok(kvf_xfer_create(agent, KVF_WRITE, KVF_MEM_DRAM, &local, "me", KVF_MEM_FILE,
                              &(struct kvf_desc){0, bytes, file}, 1, &opts, &xfer));
    post_xfer(xfer);
    return xfer;
}

static void finish(kvf_xfer *xfer)
{
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    expect_ok(kvf_xfer_destroy(xfer));
}

/* The bytes of `file` that were logged before `other` had `other_bytes`. */
static uint64_t bytes_before(uint64_t file, uint64_t other, uint64_t other_bytes)
{
    uint64_t bytes[FILES] = {0};
    for (size_t i = 0; bytes[other] < other_bytes; i++) {
        require(i < script.logged && i < MAX_LOGGED);
        bytes[script.log[i].file] += script.log[i].bytes;
    }
    return bytes[file];
}

static kvf_agent *open_inline_ramdisk(int start)
{
    script.name = "inline";
    script.traits.threads = 2;
    script.start = start;
    return open_ramdisk();
}

static void a_short_block_ends_in_its_post_or_else_goes_to_a_thread(void **state)
{
    (void)state;
    kvf_agent *agent = open_inline_ramdisk(START_MOVES);
    kvf_xfer *xfer = post_write(agent, 0, 64 * KIB, KVF_PRIORITY_NORMAL);
    assert_int_equal(kvf_xfer_post(xfer), KVF_OK);
    assert_int_equal(script.logged, 0);
    finish(post_write(agent, 0, 64 * KIB + 1, KVF_PRIORITY_NORMAL));
    assert_true(script.starts == 2 && script.logged == 1);

    script.start = START_DECLINES;
    expect_ok(run_xfer(xfer));
    script.start = START_SUBMITS;
    script.has_landed = script.lands_short = true;
    expect_ok(run_xfer(xfer));
    assert_true(script.starts == 4 && script.logged == 3 && script.log[2].bytes == 64 * KIB);
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(agent);
}

static void a_thread_ends_a_submitted_block_that_nobody_polls(void **state)
{
    (void)state;
    kvf_agent *agent = open_inline_ramdisk(START_SUBMITS);
    kvf_xfer *xfer = post_write(agent, 0, KIB, KVF_PRIORITY_NORMAL);
    eventually(script.waits);
    finish(post_write(agent, 1, KIB, KVF_PRIORITY_NORMAL));
    assert_true(script.starts == 1 && script.logged == 1);
    assert_int_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
    script.has_landed = true;
    struct kvf_xfer_info info = {.size = sizeof info};
    eventually(kvf_xfer_describe(xfer, &info) == KVF_OK && info.route == KVF_ROUTE_STORAGE);
    finish(xfer);
    kvf_agent_destroy(agent);
}

static void *land_later(void *unused)
{
    eventually(script.waits);
    script.has_landed = true;
    return unused;
}

static void cancelling_and_closing_wait_for_a_submitted_block(void **state)
{
    for (int closes = 0; closes < 2; closes++) {
        reset_script(state);
        kvf_agent *agent = open_inline_ramdisk(START_SUBMITS);
        script.lands_short = true;
        kvf_xfer *xfer = post_write(agent, 0, KIB, KVF_PRIORITY_NORMAL);
        pthread_t device;
        require(!pthread_create(&device, NULL, land_later, NULL));
        if (closes)
            kvf_agent_close(agent);
        else
            expect_ok(kvf_xfer_cancel(xfer));
        assert_true(script.has_landed);
        assert_int_not_equal(kvf_xfer_test(xfer), KVF_IN_PROGRESS);
        pthread_join(device, NULL);
        expect_ok(kvf_xfer_destroy(xfer));
        kvf_agent_destroy(agent);
    }
}

static void blocks_come_back_and_a_failed_one_is_named(void **state)
{
    (void)state;
    kvf_agent *agent = open_ramdisk();
    fill_random(memory, MIB, 1);
    finish(post_write(agent, 1, MIB, KVF_PRIORITY_NORMAL));

    const struct kvf_desc local[] = {block_at(memory + MIB, 100), block_at(memory + 2 * MIB, MIB)};
    const struct kvf_desc remote[] = {{RAMDISK_FILE_BYTES, 100, 1}, {0, MIB, 1}};
    kvf_xfer *xfer;
    expect_ok(kvf_xfer_create(agent, KVF_READ, KVF_MEM_DRAM, local, "me", KVF_MEM_FILE, remote, 2,
                              NULL, &xfer));
    expect_error(run_xfer(xfer), KVF_ERR_BACKEND, "the disk ends before it; 1 of 2");
    kvf_status outcomes[2];
    expect_ok(kvf_xfer_outcomes(xfer, outcomes, 2));
    assert_int_equal(outcomes[0], KVF_ERR_NOT_FOUND);
    assert_int_equal(outcomes[1], KVF_OK);
    assert_memory_equal(memory, memory + 2 * MIB, MIB);
    assert_string_equal(describe_xfer(xfer).route_reason, "memcpy");
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(agent);
}

static void an_extent_that_the_driver_skips_fails_the_request(void **state)
{
    (void)state;
    script.skips_batches = true;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *xfer = post_write(agent, 0, KIB, KVF_PRIORITY_NORMAL);
    expect_error(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS), KVF_ERR_BACKEND, "unfinished");
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_agent_destroy(agent);
}

/* Each batch would replace the object, and the last descriptor alone would be left. */
static void an_object_of_one_part_is_one_batch_by_default(void **state)
{
    (void)state;
    script.traits.max_parts = 1;
    kvf_agent *agent = open_ramdisk();
    const struct kvf_desc local[] = {block_at(memory, KIB), block_at(memory + MIB, KIB)};
    const struct kvf_desc remote[] = {{0, KIB, 0}, {KIB, KIB, 0}};
    kvf_xfer *xfer;
    expect_ok(kvf_xfer_create(agent, KVF_WRITE, KVF_MEM_DRAM, local, "me", KVF_MEM_FILE, remote, 2,
                              NULL, &xfer));
    post_xfer(xfer);
    finish(xfer);
    assert_int_equal(script.logged, 1);
    assert_int_equal(script.log[0].bytes, 2 * KIB);
    kvf_agent_destroy(agent);
}

static void a_part_that_the_driver_skips_is_not_blamed_on_an_older_error(void **state)
{
    script.traits.max_parts = 1;
    kvf_set_error("an older error");
    an_extent_that_the_driver_skips_fails_the_request(state);
}

static void expect_refused(const char *name, const char *why)
{
    script.name = name;
    kvf_agent *agent = open_agent();
    expect_error(kvf_agent_add_backend(agent, name, NULL, 0), KVF_ERR_BACKEND, why);
    kvf_agent_destroy(agent);
}

static void an_unusable_table_is_refused(void **state)
{
    (void)state;
    expect_refused("idle", "lacks a required operation");
    expect_refused("newer", "newer than this library");
    script.traits.max_parts = 2;
    expect_refused("ramdisk", "commit");
}

static void a_table_is_read_only_up_to_its_size(void **state)
{
    (void)state;
    script.name = "older";
    kvf_agent *agent = open_ramdisk();
    finish(post_write(agent, 0, KIB, KVF_PRIORITY_NORMAL));
    struct kvf_stored answer;
    expect_error(kvf_storage_query(agent, KVF_MEM_FILE, (const char *[]){"a"}, 1, NULL, &answer),
                 KVF_ERR_UNSUPPORTED, "queries");
    kvf_agent_destroy(agent);
}

static void requests_share_bytes_equally_whatever_their_batches(void **state)
{
    (void)state;
    script.batch_bytes[0] = 4 * MIB;
    script.batch_bytes[1] = 256 * KIB;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *coarse = post_write(agent, 0, 32 * MIB, KVF_PRIORITY_NORMAL);
    finish(post_write(agent, 1, 32 * MIB, KVF_PRIORITY_NORMAL));
    finish(coarse);
    for (uint64_t bytes = 4 * MIB; bytes < 32 * MIB; bytes += 4 * MIB)
        assert_in_range(bytes_before(0, 1, bytes), bytes, bytes + 4 * MIB);
    kvf_agent_destroy(agent);
}

static void high_priority_goes_ahead_and_low_gets_a_sixteenth(void **state)
{
    (void)state;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *low = post_write(agent, 0, 32 * MIB, KVF_PRIORITY_LOW);
    finish(post_write(agent, 1, 32 * MIB, KVF_PRIORITY_HIGH));
    finish(low);
    assert_int_equal(bytes_before(0, 1, 15 * MIB), 0);
    assert_in_range(bytes_before(0, 1, 32 * MIB), MIB, 2 * MIB);
    kvf_agent_destroy(agent);
}

static void a_short_request_waits_for_one_batch_at_most(void **state)
{
    (void)state;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *first = post_write(agent, 0, 8 * MIB, KVF_PRIORITY_NORMAL);
    kvf_xfer *second = post_write(agent, 1, 8 * MIB, KVF_PRIORITY_NORMAL);
    finish(post_write(agent, 2, KIB, KVF_PRIORITY_NORMAL));
    finish(first);
    finish(second);
    assert_in_range(bytes_before(0, 2, KIB) + bytes_before(1, 2, KIB), 0, 256 * KIB);
    kvf_agent_destroy(agent);
}

static void bulk_requests_leave_a_thread_for_short_ones(void **state)
{
    (void)state;
    script.traits.threads = script.max_threads[0] = 4;
    script.holds[0] = true;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *bulk = post_write(agent, 0, 8 * MIB, KVF_PRIORITY_HIGH);
    for (int i = 0; i < 3; i++)
        sem_wait(&script.held);
    finish(post_write(agent, 1, KIB, KVF_PRIORITY_LOW));
    assert_int_equal(script.running[0], 3);
    sem_post(&script.release);
    finish(bulk);
    kvf_agent_destroy(agent);
}

static void an_outranked_request_goes_on_with_one_thread(void **state)
{
    (void)state;
    script.traits.threads = script.max_threads[1] = 8;
    script.holds[0] = true;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *high = post_write(agent, 0, 8 * MIB, KVF_PRIORITY_HIGH);
    sem_wait(&script.held);
    finish(post_write(agent, 1, 8 * MIB, KVF_PRIORITY_NORMAL));
    assert_int_equal(script.overlaps[1], 0);
    sem_post(&script.release);
    finish(high);
    kvf_agent_destroy(agent);
}

static void a_deadline_passes_while_every_thread_is_blocked(void **state)
{
    (void)state;
    script.traits.threads = 1;
    script.holds[0] = true;
    kvf_agent *agent = open_ramdisk();
    kvf_xfer *blocked = post_write(agent, 0, KIB, KVF_PRIORITY_NORMAL);
    sem_wait(&script.held);
    kvf_xfer *late = make_typed_xfer(agent, KVF_WRITE, KVF_MEM_DRAM, block_at(memory, KIB), "me",
                                     KVF_MEM_FILE, (struct kvf_desc){0, KIB, 1}, KIB);
    expect_ok(kvf_xfer_set_deadline(late, 1));
    expect_error(run_xfer(late), KVF_ERR_STALLED, "deadline");
    assert_int_equal(script.logged, 1);
    sem_post(&script.release);
    finish(blocked);
    expect_ok(kvf_xfer_destroy(late));
    kvf_agent_destroy(agent);
}

/* Links the plugin into the folder under each of its names, or without a plugin removes them. */
static void link_plugin(const char *folder, const char *plugin)
{
    static const char *const names[] = {"ramdisk", "idle", "inline", "newer", "older"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/libkvferry_plugin_%s.so", folder, names[i]);
        require((plugin ? symlink(plugin, path) : unlink(path)) == 0);
    }
}

int main(int argc, char **argv)
{
    char plugin[PATH_MAX];
    char folder[] = "/tmp/kvferry-ramdisk-XXXXXX";
    require(argc == 2 && realpath(argv[1], plugin) && mkdtemp(folder));
    link_plugin(folder, plugin);
    setenv("KVFERRY_PLUGIN_DIR", folder, 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(blocks_come_back_and_a_failed_one_is_named, reset_script),
        cmocka_unit_test_setup(an_extent_that_the_driver_skips_fails_the_request, reset_script),
        cmocka_unit_test_setup(an_object_of_one_part_is_one_batch_by_default, reset_script),
        cmocka_unit_test_setup(a_part_that_the_driver_skips_is_not_blamed_on_an_older_error,
                               reset_script),
        cmocka_unit_test_setup(a_short_block_ends_in_its_post_or_else_goes_to_a_thread,
                               reset_script),
        cmocka_unit_test_setup(a_thread_ends_a_submitted_block_that_nobody_polls, reset_script),
        cmocka_unit_test(cancelling_and_closing_wait_for_a_submitted_block),
        cmocka_unit_test_setup(an_unusable_table_is_refused, reset_script),
        cmocka_unit_test_setup(a_table_is_read_only_up_to_its_size, reset_script),
        cmocka_unit_test_setup(requests_share_bytes_equally_whatever_their_batches, reset_script),
        cmocka_unit_test_setup(high_priority_goes_ahead_and_low_gets_a_sixteenth, reset_script),
        cmocka_unit_test_setup(a_short_request_waits_for_one_batch_at_most, reset_script),
        cmocka_unit_test_setup(bulk_requests_leave_a_thread_for_short_ones, reset_script),
        cmocka_unit_test_setup(an_outranked_request_goes_on_with_one_thread, reset_script),
        cmocka_unit_test_setup(a_deadline_passes_while_every_thread_is_blocked, reset_script),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    link_plugin(folder, NULL);
    rmdir(folder);
    return failures;
}
