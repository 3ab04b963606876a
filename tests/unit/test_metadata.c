#include "base/codec.h"
#include "support/fake_clock.h"
#include "support/testing.h"

#include <sys/resource.h>
#include <time.h>

#define PART ((size_t)4096)
#define VERSION_AT 4
#define BODY_AT 16
#define STARTED_AT (BODY_AT + 4 + sizeof "owner" - 1 + 16)
#define CHECKSUM_BYTES 8

struct blob {
    unsigned char *data;
    size_t length;
};

/* An owner with three registered parts, and a reader that does not know it yet. */
static kvf_agent *owner, *reader;
static char parts[3][2 * PART];

static int open_agents(void **state)
{
    (void)state;
    owner = make_agent("owner", NULL, "TCP", NULL);
    reader = make_threadless_tcp_agent("reader");
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        register_block(owner, parts[i], PART);
    return 0;
}

static int close_agents(void **state)
{
    (void)state;
    kvf_agent_destroy(reader);
    kvf_agent_destroy(owner);
    return 0;
}

/* With KVF_METADATA_PARTIAL, of that part alone. */
static struct blob export(uint32_t flags, size_t part)
{
    struct kvf_desc region = block_at(parts[part], PART);
    struct kvf_metadata_opts opts = {.size = sizeof opts,
                                     .flags = flags,
                                     .regions = &region,
                                     .region_count = flags & KVF_METADATA_PARTIAL ? 1 : 0};
    struct blob blob = {NULL, 0};
    expect_ok(kvf_metadata_export(owner, &opts, (void **)&blob.data, &blob.length));
    return blob;
}

static kvf_status load(struct blob blob)
{
    kvf_status status = kvf_peer_add(reader, blob.data, blob.length, NULL);
    kvf_free(blob.data);
    return status;
}

/* Exactly as long as it claims, so that the sanitizer sees a read past its end. */
static struct blob copy_of(struct blob blob, size_t length)
{
    struct blob copy = {calloc(length ? length : 1, 1), length};
    require(copy.data);
    memcpy(copy.data, blob.data, min_u64(length, blob.length));
    return copy;
}

static struct blob resealed(struct blob blob)
{
    size_t checked = blob.length - CHECKSUM_BYTES;
    store_u64(blob.data + checked, checksum(blob.data, checked));
    return blob;
}

/* Bit N: the reader knows part N. */
static unsigned known_parts(void)
{
    unsigned known = 0;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        struct kvf_desc part = block_at(parts[i], PART);
        known |= kvf_peer_check(reader, "owner", KVF_MEM_DRAM, &part, 1) == KVF_OK ? 1U << i : 0;
    }
    return known;
}

static void deregister_part(size_t part)
{
    struct kvf_desc region = block_at(parts[part], PART);
    expect_ok(kvf_memory_deregister(owner, KVF_MEM_DRAM, &region, 1));
}

static void every_truncation_and_every_flipped_bit_is_refused(void **state)
{
    (void)state;
    struct blob blob = export(0, 0);
    for (size_t length = 0; length < blob.length; length++)
        expect_error(load(copy_of(blob, length)), KVF_ERR_MISMATCH, "truncated");
    expect_error(load(copy_of(blob, blob.length + 1)), KVF_ERR_MISMATCH, "damaged");
    for (size_t bit = 0; bit < 8 * blob.length; bit++) {
        struct blob damaged = copy_of(blob, blob.length);
        damaged.data[bit / 8] ^= (unsigned char)(1U << bit % 8);
        expect_error(load(damaged), KVF_ERR_MISMATCH, "damaged");
    }
    expect_error(kvf_peer_check(reader, "owner", KVF_MEM_DRAM, NULL, 0), KVF_ERR_NOT_FOUND,
                 "owner");
    expect_ok(load(blob));
    assert_int_equal(known_parts(), 07);
}

static void a_newer_format_says_who_is_too_old(void **state)
{
    (void)state;
    struct blob blob = export(0, 0);
    store_u32(blob.data + VERSION_AT, 99);
    expect_error(load(resealed(blob)), KVF_ERR_MISMATCH, "version 99; this kvferry is too old");
}

/* The peers that this makes must never be contacted, since their addresses could be anyone's. Each
 * is therefore removed before a namesake could make the reader probe it. */
static void nonsense_under_a_good_checksum_is_refused_or_harmless(void **state)
{
    (void)state;
    static const uint32_t values[] = {0, 1, 16, 17, 64, 65, 255, 256, INT32_MAX, UINT32_MAX};
    struct blob blob = export(0, 0);
    size_t taken = 0;
    size_t malformed = 0;
    for (size_t at = BODY_AT; at + sizeof values[0] + CHECKSUM_BYTES <= blob.length; at++) {
        for (size_t i = 0; i < COUNT_OF(values); i++) {
            struct blob forged = copy_of(blob, blob.length);
            store_u32(forged.data + at, values[i]);
            char *name = NULL;
            kvf_status status = kvf_peer_add(reader, resealed(forged).data, forged.length, &name);
            taken += status == KVF_OK;
            malformed += status == KVF_ERR_MISMATCH;
            known_parts();
            if (name)
                expect_ok(kvf_peer_remove(reader, name));
            kvf_free(name);
            free(forged.data);
        }
    }
    assert_true(taken > 100 && malformed > 100);
    expect_ok(load(blob));
    assert_int_equal(known_parts(), 07);
}

static void partial_blobs_add_up(void **state)
{
    (void)state;
    const uint32_t bare = KVF_METADATA_PARTIAL | KVF_METADATA_NO_ADDRESSES;
    expect_error(load(export(bare, 0)), KVF_ERR_NOT_FOUND, "without addresses");
    expect_ok(load(export(KVF_METADATA_PARTIAL, 1)));
    assert_int_equal(known_parts(), 02);
    expect_ok(load(export(bare, 2)));
    assert_int_equal(known_parts(), 06);

    static char local[PART];
    register_block(reader, local, PART);
    fill_random(parts[2], PART, 1);
    kvf_xfer *xfer =
        make_xfer(reader, KVF_READ, block_at(local, PART), "owner", block_at(parts[2], PART));
    expect_ok(run_xfer(xfer));
    assert_memory_equal(local, parts[2], PART);

    /* The same address under a new key. */
    deregister_part(2);
    register_block(owner, parts[2], PART);
    expect_ok(load(export(bare, 2)));
    assert_int_equal(known_parts(), 06);
    expect_error(run_xfer(xfer), KVF_ERR_NOT_FOUND, "prepare again");
    expect_ok(kvf_xfer_destroy(xfer));
}

static void load_for_backend(const char *backend)
{
    struct kvf_metadata_opts opts = {.size = sizeof opts, .backends = backend};
    struct blob blob = {NULL, 0};
    expect_ok(kvf_metadata_export(owner, &opts, (void **)&blob.data, &blob.length));
    expect_ok(load(blob));
}

static void metadata_for_more_backends_leaves_requests_valid(void **state)
{
    (void)state;
    static char local[PART];
    expect_ok(kvf_agent_add_backend(owner, "SPRAY", NULL, 0));
    expect_ok(kvf_agent_add_backend(reader, "SPRAY", NULL, 0));
    deregister_part(0);
    register_block(owner, parts[0], PART);
    register_block(reader, local, PART);
    load_for_backend("TCP");
    kvf_xfer *xfer =
        make_xfer(reader, KVF_READ, block_at(local, PART), "owner", block_at(parts[0], PART));
    load_for_backend("SPRAY");
    expect_ok(run_xfer(xfer));

    /* A second registration of the range, beside the first. */
    struct kvf_register_opts opts = {.size = sizeof opts, .backends = "TCP"};
    struct kvf_desc part = block_at(parts[0], PART);
    expect_ok(kvf_memory_register(owner, KVF_MEM_DRAM, &part, 1, &opts));
    load_for_backend(NULL);
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_partial_blob_takes_regions_exactly_as_registered(void **state)
{
    (void)state;
    struct kvf_desc regions[] = {block_at(parts[0], PART), block_at(parts[1], PART - 1)};
    struct kvf_metadata_opts opts = {
        .size = sizeof opts, .flags = KVF_METADATA_PARTIAL, .regions = regions, .region_count = 2};
    void *blob = NULL;
    size_t length = 0;
    expect_error(kvf_metadata_export(owner, &opts, &blob, &length), KVF_ERR_NOT_FOUND, "region 1");
    assert_null(blob);
}

static void a_blob_drops_what_was_deregistered_but_nothing_newer(void **state)
{
    (void)state;
    expect_ok(load(export(0, 0)));
    kvf_list *local = NULL;
    kvf_list *remote = NULL;
    const struct kvf_desc blocks[] = {block_at(parts[0], PART), block_at(parts[1], PART)};
    register_block(reader, parts[2], PART);
    struct kvf_desc ours = block_at(parts[2], PART);
    expect_ok(kvf_list_prepare(reader, NULL, KVF_MEM_DRAM, &ours, 1, &local));
    expect_ok(kvf_list_prepare(reader, "owner", KVF_MEM_DRAM, blocks, 2, &remote));

    deregister_part(1);
    expect_ok(load(export(KVF_METADATA_PARTIAL, 0)));
    assert_int_equal(known_parts(), 05);

    const int64_t indices[] = {0, 1};
    kvf_xfer *xfer = NULL;
    expect_error(kvf_xfer_pick(KVF_READ, local, indices, remote, indices + 1, 1, NULL, &xfer),
                 KVF_ERR_NOT_FOUND, "peer 'owner'");
    expect_ok(kvf_xfer_pick(KVF_READ, local, indices, remote, indices, 1, NULL, &xfer));
    expect_ok(run_xfer(xfer));
    expect_ok(kvf_xfer_destroy(xfer));
    kvf_list_destroy(local);
    kvf_list_destroy(remote);

    struct blob delayed = export(0, 0);
    register_block(owner, parts[1], PART);
    expect_ok(load(export(KVF_METADATA_PARTIAL, 1)));
    expect_ok(load(delayed));
    assert_int_equal(known_parts(), 07);
}

static void a_late_blob_brings_no_dead_region_back(void **state)
{
    (void)state;
    struct blob full = export(0, 0);
    struct blob partial = export(KVF_METADATA_PARTIAL, 1);
    deregister_part(1);
    expect_ok(load(export(KVF_METADATA_PARTIAL, 0)));
    expect_ok(load(partial));
    assert_int_equal(known_parts(), 01);
    expect_ok(load(full));
    assert_int_equal(known_parts(), 05);
}

#define BUFFERS 6000
#define LIVE_BUFFERS 500

static char arena[BUFFERS];

static bool knows_buffer(size_t index)
{
    struct kvf_desc buffer = block_at(arena + index, 1);
    return kvf_peer_check(reader, "owner", KVF_MEM_DRAM, &buffer, 1) == KVF_OK;
}

/* Each byte of the arena is registered and announced in turn, and ends a random earlier one. */
static void announce_buffers(struct blob *blobs, bool *is_live)
{
    size_t live[LIVE_BUFFERS];
    for (size_t i = 0; i < BUFFERS; i++) {
        size_t slot = i < LIVE_BUFFERS ? i : mix_u64(i) % LIVE_BUFFERS;
        if (i >= LIVE_BUFFERS) {
            struct kvf_desc old = block_at(arena + live[slot], 1);
            expect_ok(kvf_memory_deregister(owner, KVF_MEM_DRAM, &old, 1));
            is_live[live[slot]] = false;
        }
        live[slot] = i;
        is_live[i] = true;
        register_block(owner, arena + i, 1);
        struct kvf_desc buffer = block_at(arena + i, 1);
        struct kvf_metadata_opts opts = {.size = sizeof opts,
                                         .flags = KVF_METADATA_PARTIAL,
                                         .regions = &buffer,
                                         .region_count = 1};
        expect_ok(kvf_metadata_export(owner, &opts, (void **)&blobs[i].data, &blobs[i].length));
        assert_true(blobs[i].length < blobs[0].length + 1024);
    }
}

static void dead_regions_stay_few_in_any_order_and_live_ones_stay(void **state)
{
    (void)state;
    static struct blob blobs[BUFFERS];
    static bool is_live[BUFFERS];
    announce_buffers(blobs, is_live);
    /* Forwards, backwards and scrambled. */
    static const size_t strides[] = {1, BUFFERS - 1, 2711};
    for (size_t order = 0; order < COUNT_OF(strides); order++) {
        for (size_t i = 0; i < BUFFERS; i++) {
            struct blob blob = blobs[((i + 1) * strides[order] - (order == 0)) % BUFFERS];
            expect_ok(kvf_peer_add(reader, blob.data, blob.length, NULL));
        }
        size_t dead = 0;
        for (size_t i = 0; i < BUFFERS; i++) {
            assert_true(!is_live[i] || knows_buffer(i));
            dead += !is_live[i] && knows_buffer(i);
        }
        assert_in_range(dead, 0, LIVE_BUFFERS / 8);
        expect_ok(load(export(0, 0)));
        for (size_t i = 0; i < BUFFERS; i++)
            assert_int_equal(knows_buffer(i), is_live[i]);
        expect_ok(kvf_peer_remove(reader, "owner"));
    }
    for (size_t i = 0; i < BUFFERS; i++)
        kvf_free(blobs[i].data);
}

static void a_restarted_peer_replaces_its_predecessor(void **state)
{
    (void)state;
    expect_ok(load(export(0, 0)));
    kvf_agent_destroy(owner);
    owner = make_agent("owner", NULL, "TCP", NULL);
    register_block(owner, parts[1], PART);
    expect_error(load(export(KVF_METADATA_NO_ADDRESSES, 0)), KVF_ERR_NOT_FOUND, "addresses");
    assert_int_equal(known_parts(), 07);

    struct blob blob = export(KVF_METADATA_PARTIAL, 1);
    char *name = NULL;
    expect_ok(kvf_peer_add(reader, blob.data, blob.length, &name));
    assert_string_equal(name, "owner");
    assert_int_equal(known_parts(), 02);
    expect_error(kvf_peer_add(owner, blob.data, blob.length, NULL), KVF_ERR_INVALID, "own name");
    kvf_free(name);
    kvf_free(blob.data);
}

static void restart_owner(size_t part)
{
    kvf_agent_destroy(owner);
    owner = make_agent("owner", NULL, "TCP", NULL);
    register_block(owner, parts[part], PART);
}

static void an_older_instance_is_refused_even_when_its_successor_has_gone(void **state)
{
    (void)state;
    struct blob older = export(0, 0);
    restart_owner(1);
    expect_ok(load(export(0, 0)));
    expect_error(load(copy_of(older, older.length)), KVF_ERR_NAME_TAKEN, "still alive");
    kvf_agent_close(owner);
    expect_error(load(older), KVF_ERR_NAME_TAKEN, "older agent");
    expect_ok(kvf_peer_remove(reader, "owner"));
}

static void a_restart_on_a_host_whose_clock_is_behind_replaces_its_predecessor(void **state)
{
    (void)state;
    expect_ok(load(export(0, 0)));
    restart_owner(1);
    struct blob blob = export(0, 0);
    uint64_t started_s = load_u64(blob.data + STARTED_AT) / 1000000000;
    assert_in_range(started_s, (uint64_t)time(NULL) - 3600, (uint64_t)time(NULL) + 1);
    store_u64(blob.data + STARTED_AT, (started_s - 3600) * 1000000000);
    expect_ok(load(resealed(blob)));
    assert_int_equal(known_parts(), 02);
}

/* An agent without threads that nobody calls takes connections and never answers. */
static void a_silent_predecessor_is_replaced(void **state)
{
    (void)state;
    kvf_agent *silent = make_threadless_tcp_agent("owner");
    introduce(silent, reader);
    restart_owner(1);
    fake_clock_skip_sleeps(true);
    kvf_status status = load(export(0, 0));
    fake_clock_skip_sleeps(false);
    expect_ok(status);
    assert_int_equal(known_parts(), 02);
    kvf_agent_destroy(silent);
}

static void a_peer_that_refuses_us_is_alive(void **state)
{
    (void)state;
    for (int has_secret = 0; has_secret < 2; has_secret++) {
        if (has_secret)
            setenv("KVFERRY_SECRET", "a secret that the reader lacks", 1);
        kvf_agent *known = make_agent("refuser", NULL, "TCP", NULL);
        unsetenv("KVFERRY_SECRET");
        if (!has_secret)
            expect_ok(kvf_peer_revoke(known, "reader", 0));
        introduce(known, reader);
        kvf_agent *namesake = make_agent("refuser", NULL, "TCP", NULL);
        void *blob;
        size_t length;
        expect_ok(kvf_metadata_export(namesake, NULL, &blob, &length));
        expect_error(kvf_peer_add(reader, blob, length, NULL), KVF_ERR_NAME_TAKEN, "still alive");
        kvf_agent_destroy(known);
        expect_ok(kvf_peer_add(reader, blob, length, NULL));
        kvf_free(blob);
        kvf_agent_destroy(namesake);
    }
}

/* After one of these numbers of steps, the refusal has been sent and is still unread. */
static void a_refusal_from_before_its_death_does_not_keep_the_name(void **state)
{
    (void)state;
    for (int steps = 1; steps <= 8; steps++) {
        kvf_agent *asker = make_threadless_tcp_agent("asker");
        kvf_agent *known = make_threadless_tcp_agent("refuser");
        expect_ok(kvf_peer_revoke(known, "asker", 0));
        introduce(known, asker);
        expect_ok(kvf_peer_connect(asker, "refuser", NULL));
        for (int step = 0; step < steps; step++) {
            kvf_agent_progress(asker);
            for (int turn = 0; turn < 8; turn++)
                kvf_agent_progress(known);
        }
        kvf_agent_destroy(known);
        kvf_agent *successor = make_agent("refuser", NULL, "TCP", NULL);
        introduce(successor, asker);
        kvf_agent_destroy(successor);
        kvf_agent_destroy(asker);
    }
}

static void a_peer_stays_when_we_lack_the_descriptors_to_ask_it(void **state)
{
    (void)state;
    expect_ok(load(export(0, 0)));
    kvf_agent *known = owner;
    owner = make_agent("owner", NULL, "TCP", NULL);
    struct blob namesake = export(0, 0);
    struct rlimit files;
    require(!getrlimit(RLIMIT_NOFILE, &files));
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}));
    kvf_status status = load(namesake);
    require(!setrlimit(RLIMIT_NOFILE, &files));
    expect_error(status, KVF_ERR_BACKEND, "ulimit -n");
    assert_int_equal(known_parts(), 07);
    kvf_agent_destroy(known);
}

static void a_peer_needs_a_backend_in_common(void **state)
{
    (void)state;
    kvf_agent_destroy(reader);
    reader = make_agent("reader", NULL, NULL, NULL);
    expect_error(load(export(0, 0)), KVF_ERR_BACKEND, "no backend of peer 'owner', such as TCP");
}

#define BLOB_TEST(test) cmocka_unit_test_setup_teardown(test, open_agents, close_agents)

int main(void)
{
    const struct CMUnitTest tests[] = {
        BLOB_TEST(every_truncation_and_every_flipped_bit_is_refused),
        BLOB_TEST(a_newer_format_says_who_is_too_old),
        BLOB_TEST(nonsense_under_a_good_checksum_is_refused_or_harmless),
        BLOB_TEST(partial_blobs_add_up),
        BLOB_TEST(metadata_for_more_backends_leaves_requests_valid),
        BLOB_TEST(a_partial_blob_takes_regions_exactly_as_registered),
        BLOB_TEST(a_blob_drops_what_was_deregistered_but_nothing_newer),
        BLOB_TEST(a_late_blob_brings_no_dead_region_back),
        BLOB_TEST(dead_regions_stay_few_in_any_order_and_live_ones_stay),
        BLOB_TEST(a_restarted_peer_replaces_its_predecessor),
        BLOB_TEST(an_older_instance_is_refused_even_when_its_successor_has_gone),
        BLOB_TEST(a_restart_on_a_host_whose_clock_is_behind_replaces_its_predecessor),
        BLOB_TEST(a_silent_predecessor_is_replaced),
        BLOB_TEST(a_peer_that_refuses_us_is_alive),
        BLOB_TEST(a_refusal_from_before_its_death_does_not_keep_the_name),
        BLOB_TEST(a_peer_stays_when_we_lack_the_descriptors_to_ask_it),
        BLOB_TEST(a_peer_needs_a_backend_in_common),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
