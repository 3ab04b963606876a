/* Damaged addresses, keys and messages fail requests at worst. */
#include "fixture.h"

#include "base/codec.h"

#define DEADLINE_MS 20
#define KEY_BYTES (8 + 8 * 12) /* of host memory, on eight NICs */
#define CHECKSUM_BYTES 8

/* Returns whether it worked. */
static bool try_read(size_t length, size_t block, int64_t deadline_ms)
{
    struct buffer ours = slice(sides[US].buffer, 0, length);
    kvf_xfer *xfer = request(KVF_READ, ours, slice(sides[THEM].buffer, 0, length), block);
    expect_ok(kvf_xfer_set_deadline(xfer, deadline_ms));
    kvf_status status = run_xfer(xfer);
    assert_int_not_equal(status, KVF_IN_PROGRESS);
    eventually(kvf_xfer_destroy(xfer) == KVF_OK);
    return !status;
}

/* Damages each byte of that part of the metadata in turn. Returns how many READs failed. */
static unsigned damage(const struct metadata *sound, size_t start, size_t length)
{
    kvf_agent *agent = sides[US].process.agent;
    unsigned failures = 0;
    for (size_t at = start; at < start + length; at++) {
        struct metadata blob = *sound;
        size_t checked = blob.length - CHECKSUM_BYTES;
        blob.bytes[at] = (char)(blob.bytes[at] ^ 1 << at % 8);
        store_u64(blob.bytes + checked, checksum(blob.bytes, checked));
        expect_ok(kvf_peer_remove(agent, "them"));
        expect_ok(kvf_peer_add(agent, blob.bytes, blob.length, NULL));
        failures += !try_read(8 * RMA_BLOCK, RMA_BLOCK, DEADLINE_MS);
    }
    expect_ok(kvf_peer_remove(agent, "them"));
    expect_ok(kvf_peer_add(agent, sound->bytes, sound->length, NULL));
    return failures;
}

static void damaged_addresses_and_keys_harm_nothing(void **state)
{
    (void)state;
    struct metadata blob;
    open_sides(PAGEABLE, "", "");
    process_export(&sides[THEM].process, &blob);
    /* An address has its length before it, and begins with a version and the provider. */
    const char *provider = memmem(blob.bytes, blob.length, "\3\0\0\0efa", 7);
    require(provider);
    assert_true(damage(&blob, (size_t)(provider - 4 - blob.bytes), load_u32(provider - 8)) > 0);
    size_t key = blob.length - CHECKSUM_BYTES - KEY_BYTES;
    assert_int_equal(load_u32(blob.bytes + key - 4), KEY_BYTES);
    assert_true(damage(&blob, key, 32) > 0);
    assert_true(has_pattern(sides[THEM].buffer, 0));
    move_to(&sides[THEM], KVF_WRITE, RMA_BLOCK);
}

static void damaged_messages_harm_nothing(void **state)
{
    (void)state;
    open_sides(PAGEABLE, "", "");
    for (int side = US; side <= THEM; side++) {
        for (size_t bus = 0; bus < EFA_BUSES; bus++)
            fail_nic(&sides[side].host->nics[bus], EFA_GARBLING, 0);
        for (int round = 0; round < 40; round++)
            try_read(MIB, round % 2 ? RMA_BLOCK : FRAME_BLOCK, DEADLINE_MS);
        heal_nics(&sides[side]);
        expect_ok(kvf_peer_remove(sides[US].process.agent, "them"));
        process_introduce(&sides[THEM].process, &sides[US].process);
        eventually(try_read(MIB, FRAME_BLOCK, TEST_TIMEOUT_MS));
        move_to(&sides[THEM], KVF_READ, FRAME_BLOCK);
    }
}

int test_bad_input(void)
{
    const struct CMUnitTest tests[] = {
        EFA_TEST(damaged_addresses_and_keys_harm_nothing),
        EFA_TEST(damaged_messages_harm_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
