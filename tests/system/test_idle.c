/* What an idle peer on this host holds. Both agents are in this process. */
#include "support/fake_clock.h"
#include "support/neighbours.h"

#include <sys/mman.h>
#include <unistd.h>

#define IDLE_NS UINT64_C(6000000000)
#define FEW_PAGES 16

static struct neighbours open_neighbours(uint32_t target_flags)
{
    const struct kvf_agent_opts opts = {.size = sizeof opts, .flags = target_flags};
    return neighbours_open(make_agent("initiator", NULL, "TCP", NULL),
                           make_agent("target", &opts, "TCP", NULL));
}

/* Those that exist, mapped or not. A ring counts once for each side. */
static size_t ring_pages(void)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    require(maps);
    for (char line[512]; fgets(line, sizeof line, maps);) {
        if (!strstr(line, "memfd:kvferry"))
            continue;
        char *dash;
        uintptr_t start = strtoull(line, &dash, 16);
        for (uintptr_t end = strtoull(dash + 1, NULL, 16); start < end; start += page) {
            unsigned char exists = 0;
            mincore((void *)start, page, &exists);
            count += exists & 1;
        }
    }
    fclose(maps);
    return count;
}

/* A request ends before its last frame has left the ring, and that frame's pages would be kept.
 * Flushing takes each worker's lock, and so waits for that. */
static kvf_route move_and_settle(struct neighbours *both)
{
    kvf_route route = neighbours_move(both, NULL).route;
    expect_ok(kvf_notification_flush(both->initiator, NULL, TEST_TIMEOUT_MS));
    expect_ok(kvf_notification_flush(both->target, NULL, TEST_TIMEOUT_MS));
    return route;
}

static void rings_are_freed_when_idle_and_work_afterwards(void **state)
{
    (void)state;
    struct neighbours both = open_neighbours(0);
    for (int round = 0; round < 6; round++) {
        for (int i = 0; i <= round; i++)
            assert_int_equal(move_and_settle(&both), KVF_ROUTE_SHARED_MEMORY);
        assert_true(ring_pages() > 2 * FEW_PAGES);
        eventually((fake_clock_advance(IDLE_NS), ring_pages() <= FEW_PAGES));
    }
    neighbours_close(&both);
}

static void frames_that_a_frozen_peer_has_yet_to_read_are_kept(void **state)
{
    (void)state;
    struct neighbours both = open_neighbours(KVF_AGENT_NO_THREADS);
    kvf_xfer *xfer = make_xfer(both.initiator, KVF_WRITE, block_at(both.ours, NEIGHBOUR_BYTES),
                               "target", block_at(both.theirs, NEIGHBOUR_BYTES));
    for (uint64_t round = 0; round < 6; round++) {
        fill_random(both.ours, NEIGHBOUR_BYTES, round);
        post_xfer(xfer);
        for (int i = 0; round && i < 2; i++) {
            sleep_ms(20);
            fake_clock_advance(IDLE_NS / 2);
        }
        sleep_ms(20);
        eventually((kvf_agent_progress(both.target), kvf_xfer_test(xfer) != KVF_IN_PROGRESS));
        expect_ok(kvf_xfer_test(xfer));
        assert_true(memcmp(both.ours, both.theirs, NEIGHBOUR_BYTES) == 0);
    }
    expect_ok(kvf_xfer_destroy(xfer));
    neighbours_close(&both);
}

static void a_connection_holds_one_descriptor_and_notices_an_idle_peers_end(void **state)
{
    (void)state;
    struct neighbours both = open_neighbours(0);
    size_t before = count_files("/proc/self/fd");
    move_and_settle(&both);
    assert_int_equal(count_files("/proc/self/fd"), before + 2);
    eventually((fake_clock_advance(IDLE_NS), ring_pages() <= FEW_PAGES));
    kvf_agent_close(both.target);
    eventually(kvf_peer_check(both.initiator, "target", KVF_MEM_DRAM, NULL, 0) ==
               KVF_ERR_DISCONNECTED);
    neighbours_close(&both);
}

int main(void)
{
    setenv("KVFERRY_CPUS", "2", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rings_are_freed_when_idle_and_work_afterwards),
        cmocka_unit_test(frames_that_a_frozen_peer_has_yet_to_read_are_kept),
        cmocka_unit_test(a_connection_holds_one_descriptor_and_notices_an_idle_peers_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
