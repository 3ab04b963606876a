/* CUDA IPC: what can be mapped, the way round what cannot, and the end of mappings. */
#include "groups.h"

static enum memory memory_of(void **state)
{
    return is_variant(state, "virtual") ? VIRTUAL : PLAIN;
}

static void expect_mappings(struct party *party, long count)
{
    if (standin_is_loaded())
        assert_int_equal(party_count(party, "ipc_mappings"), count);
}

static size_t count_text(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

TEST(a_region_inside_a_larger_allocation)
{
    const size_t offset = CHUNK + 12345;
    const size_t length = 2 * CHUNK + 77;
    struct party them = party_spawn("them", NULL);
    struct party us = party_here("us");
    struct buffer whole = allocate_in(&them, memory_of(state), 5 * CHUNK, 0, NULL);
    struct buffer before = slice(whole, 0, offset);
    struct buffer inside = slice(whole, offset, length);
    struct buffer after = slice(whole, offset + length, 5 * CHUNK - offset - length);
    paint(before, 5);
    paint(after, 6);
    expect_done(&them, enrol(inside));
    party_introduce(&them, &us);

    struct buffer ours = slice(offer(&us, memory_of(state), 3 * CHUNK, OURS), 3, length);
    assert_int_equal(expect_round_trip(ours, inside, KVF_ROUTE_CUDA_IPC).direct_bytes, length);
    expect_round_trip(offer(&us, PINNED, length, OURS), inside, KVF_ROUTE_CUDA_IPC);
    assert_true(shows(before, 5) && shows(after, 6));
    expect_mappings(&us, memory_of(state) == VIRTUAL ? 3 : 1);
    party_end(&us);
    party_end(&them);
}

TEST(one_block_over_several_chunks)
{
    struct scene scene;
    scene_open(&scene, *state, VIRTUAL, VIRTUAL, 3 * CHUNK);
    kvf_xfer *xfer = request(KVF_WRITE, scene.ours, scene.theirs, 3 * CHUNK);
    expect_ok(run_xfer(xfer));
    assert_true(shows(scene.theirs, OURS));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

static void expect_fallback(struct buffer ours, struct buffer theirs, const char *reason,
                            size_t warnings)
{
    struct kvf_xfer_info info;
    capture_log();
    kvf_status status = transfer(KVF_WRITE, ours, theirs, &info);
    transfer(KVF_READ, ours, theirs, NULL);
    const char *log = captured_log();
    expect_done(ours.party, status);
    expect_text(info.route_reason, reason);
    assert_int_equal(count_text(log, "slower way"), warnings);
    if (warnings)
        expect_text(log, reason);
    info = expect_round_trip(ours, theirs, KVF_ROUTE_SHARED_MEMORY);
    expect_text(info.route_reason, reason);
    assert_int_equal(info.direct_bytes, 0);
    expect_mappings(ours.party, 0);
}

TEST(memory_without_a_handle_is_staged)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, is_variant(state, "managed") ? MANAGED : VIRTUAL_UNSHARED,
               CHUNK);
    struct buffer shareable = offer(&scene.them, PLAIN, CHUNK, THEIRS);
    party_introduce(&scene.them, &scene.us);
    expect_fallback(scene.ours, scene.theirs, "without a shareable handle", 1);
    expect_round_trip(scene.ours, shareable, KVF_ROUTE_CUDA_IPC);

    /* The initiator's memory needs none. */
    party_introduce(&scene.us, &scene.them);
    expect_round_trip(scene.theirs, scene.ours, KVF_ROUTE_CUDA_IPC);
    scene_close(&scene);
}

TEST(a_request_falls_back_half_way)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, PLAIN, 2 * CHUNK);
    struct buffer unshared = offer(&scene.them, VIRTUAL_UNSHARED, CHUNK, THEIRS);
    party_introduce(&scene.them, &scene.us);
    struct buffer halves[] = {slice(scene.ours, 0, CHUNK), slice(scene.ours, CHUNK, CHUNK)};
    struct kvf_desc local[] = {halves[0].desc, halves[1].desc};
    struct kvf_desc remote[] = {slice(scene.theirs, 0, CHUNK).desc, unshared.desc};
    paint(halves[1], 7);
    kvf_xfer *xfer = NULL;
    expect_ok(kvf_xfer_create(scene.us.agent, KVF_WRITE, KVF_MEM_VRAM, local, "them", KVF_MEM_VRAM,
                              remote, 2, NULL, &xfer));
    expect_ok(run_xfer(xfer));
    assert_int_equal(describe_xfer(xfer).direct_bytes, CHUNK);
    assert_true(shows(slice(scene.theirs, 0, CHUNK), OURS) && shows(unshared, 7));
    expect_ok(kvf_xfer_destroy(xfer));
    scene_close(&scene);
}

TEST(a_gpu_out_of_reach_is_staged)
{
    need_standin();
    setenv("STANDIN_PEER_ACCESS", "0", 1);
    struct party them = party_spawn("them", NULL);
    struct party us = party_here("us");
    struct buffer theirs = allocate_in(&them, memory_of(state), CHUNK, 1, NULL);
    expect_done(&them, enrol(theirs));
    party_introduce(&them, &us);
    expect_fallback(offer(&us, PLAIN, CHUNK, OURS), theirs, "CUDA cannot", 1);
    expect_done(&them, withdraw(theirs));
    release(theirs);
    assert_int_equal(party_count(&them, "device_bytes"), 0);
    party_end(&us);
    party_end(&them);
}

TEST(either_side_can_forbid_it)
{
    bool here = is_variant(state, "here");
    struct party them = party_spawn("them", here ? NULL : "KVFERRY_CUDA_IPC=0");
    setenv("KVFERRY_CUDA_IPC", here ? "0" : "1", 1);
    struct party us = party_here("us");
    struct buffer theirs = offer(&them, PLAIN, MIB, THEIRS);
    party_introduce(&them, &us);
    expect_fallback(offer(&us, PLAIN, MIB, OURS), theirs, "KVFERRY_CUDA_IPC is off", !here);
    party_end(&us);
    party_end(&them);
}

TEST(pageable_memory_is_staged_without_a_warning)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PAGEABLE, PLAIN, MIB);
    expect_fallback(scene.ours, scene.theirs, "not pinned", 0);
    scene_close(&scene);
}

TEST(two_agents_in_one_process)
{
    struct party them = party_here("them");
    struct party us = party_here("us");
    struct buffer ours = offer(&us, PLAIN, 2 * CHUNK, OURS);
    struct buffer theirs = offer(&them, memory_of(state), 2 * CHUNK, THEIRS);
    party_introduce(&them, &us);
    expect_round_trip(ours, theirs, KVF_ROUTE_CUDA_IPC);
    expect_done(&them, withdraw(theirs));
    release(theirs);
    assert_int_equal(transfer(KVF_WRITE, ours, theirs, NULL), KVF_ERR_NOT_FOUND);
    party_end(&them);
    party_end(&us);
}

static void map_theirs(struct scene *scene, void **state)
{
    need_standin();
    scene_open(scene, "cuda_ipc", PLAIN, memory_of(state), 2 * CHUNK);
    expect_round_trip(scene->ours, scene->theirs, KVF_ROUTE_CUDA_IPC);
    expect_mappings(&scene->us, memory_of(state) == VIRTUAL ? 2 : 1);
}

static void expect_really_freed(struct buffer buffer)
{
    assert_int_equal(party_count(buffer.party, "device_bytes"), buffer.desc.length);
    release(buffer);
    assert_int_equal(party_count(buffer.party, "device_bytes"), 0);
}

TEST(mappings_go_when_the_owner_deregisters)
{
    struct scene scene;
    map_theirs(&scene, state);
    expect_done(&scene.them, withdraw(scene.theirs));
    expect_mappings(&scene.us, 0);
    expect_really_freed(scene.theirs);
    scene_close(&scene);
}

TEST(mappings_go_when_the_owner_closes)
{
    struct scene scene;
    map_theirs(&scene, state);
    party_close_agent(&scene.them);
    eventually(standin_count("ipc_mappings") == 0);
    expect_really_freed(scene.theirs);
    scene_close(&scene);
}

TEST(mappings_go_when_the_owner_is_removed)
{
    struct scene scene;
    map_theirs(&scene, state);
    expect_ok(kvf_peer_remove(scene.us.agent, "them"));
    eventually(standin_count("ipc_mappings") == 0);
    expect_done(&scene.them, withdraw(scene.theirs));
    expect_really_freed(scene.theirs);
    scene_close(&scene);
}

TEST(mappings_go_when_the_owner_is_killed)
{
    struct scene scene;
    map_theirs(&scene, state);
    party_kill(&scene.them);
    eventually(standin_count("ipc_mappings") == 0);
    assert_int_equal(transfer(KVF_READ, scene.ours, scene.theirs, NULL), KVF_ERR_DISCONNECTED);
    scene_close(&scene);
}

TEST(mappings_go_when_the_holder_closes)
{
    struct scene scene;
    map_theirs(&scene, state);
    kvf_agent_close(scene.us.agent);
    expect_mappings(&scene.us, 0);
    expect_done(&scene.them, withdraw(scene.theirs));
    expect_really_freed(scene.theirs);
    scene_close(&scene);
}

TEST(stale_metadata_is_no_cause_for_a_warning)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, PLAIN, MIB);
    expect_done(&scene.them, withdraw(scene.theirs));
    capture_log();
    kvf_status status = transfer(KVF_WRITE, scene.ours, scene.theirs, NULL);
    assert_int_equal(count_text(captured_log(), "slower way"), 0);
    expect_refusal(&scene.us, status, KVF_ERR_NOT_FOUND, "deregistered");
    assert_true(shows(scene.theirs, THEIRS));
    scene_close(&scene);
}

TEST(new_memory_at_an_old_address_is_mapped_anew)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, memory_of(state), CHUNK);
    for (int round = 0; round < 3; round++) {
        expect_round_trip(scene.ours, scene.theirs, KVF_ROUTE_CUDA_IPC);
        expect_done(&scene.them, withdraw(scene.theirs));
        release(scene.theirs);
        scene.theirs = offer(&scene.them, memory_of(state), CHUNK, THEIRS);
        party_introduce(&scene.them, &scene.us);
    }
    scene_close(&scene);
}

TEST(overlapping_regions_in_one_allocation)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, memory_of(state), 2 * CHUNK);
    struct buffer inner = slice(scene.theirs, MIB, CHUNK);
    expect_done(&scene.them, enrol(inner));
    party_introduce(&scene.them, &scene.us);
    expect_round_trip(scene.ours, scene.theirs, KVF_ROUTE_CUDA_IPC);
    expect_round_trip(slice(scene.ours, 0, CHUNK), inner, KVF_ROUTE_CUDA_IPC);

    /* Our metadata goes stale. One request finds that out, and the next maps the other region. */
    expect_done(&scene.them, withdraw(inner));
    paint(slice(scene.ours, 0, CHUNK), 7);
    expect_done(&scene.us, transfer(KVF_WRITE, slice(scene.ours, 0, CHUNK), inner, NULL));
    assert_true(shows(inner, 7));
    expect_round_trip(slice(scene.ours, 0, CHUNK), inner, KVF_ROUTE_CUDA_IPC);
    expect_done(&scene.them, withdraw(scene.theirs));
    expect_mappings(&scene.us, 0);
    assert_int_equal(transfer(KVF_WRITE, scene.ours, scene.theirs, NULL), KVF_ERR_NOT_FOUND);
    scene_close(&scene);
}

TEST(a_mapped_target_may_be_frozen)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, PLAIN, MIB);
    expect_round_trip(scene.ours, scene.theirs, KVF_ROUTE_CUDA_IPC);
    paint(scene.ours, 7);
    party_freeze(&scene.them);
    expect_done(&scene.us, transfer(KVF_WRITE, scene.ours, scene.theirs, NULL));
    party_thaw(&scene.them);
    assert_true(shows(scene.theirs, 7));
    scene_close(&scene);
}

TEST(read_only_memory_is_never_mapped)
{
    struct party them = party_spawn("them", "KVFERRY_LOG_LEVEL=ERROR");
    struct party us = party_here("us");
    struct buffer ours = allocate_in(&us, PLAIN, CHUNK, 0, NULL);
    struct buffer theirs = offer(&them, PLAIN, CHUNK, THEIRS);
    paint(ours, OURS);
    struct kvf_register_opts opts = {.size = sizeof opts, .flags = KVF_REGISTER_READ_ONLY};
    expect_ok(kvf_memory_register(us.agent, KVF_MEM_VRAM, &ours.desc, 1, &opts));
    party_introduce(&us, &them);
    struct kvf_xfer_info info;
    expect_refusal(&them, transfer(KVF_WRITE, theirs, ours, NULL), KVF_ERR_INVALID, "read-only");
    expect_done(&them, transfer(KVF_READ, theirs, ours, &info));
    assert_true(shows(theirs, OURS));
    expect_text(info.route_reason, "read-only");
    expect_mappings(&them, 0);
    party_end(&them);
    party_end(&us);
}

TEST(revoking_waits_for_the_holder_to_unmap_or_die)
{
    struct scene scene;
    scene_open(&scene, "cuda_ipc", PLAIN, PLAIN, CHUNK);
    party_introduce(&scene.us, &scene.them);
    expect_round_trip(scene.theirs, scene.ours, KVF_ROUTE_CUDA_IPC);
    party_freeze(&scene.them);
    expect_error(kvf_peer_revoke(scene.us.agent, "them", 20), KVF_ERR_BUSY, "'them'");
    party_thaw(&scene.them);
    expect_ok(kvf_peer_revoke(scene.us.agent, "them", PATIENCE_MS));
    expect_mappings(&scene.them, 0);
    expect_refusal(&scene.them, transfer(KVF_WRITE, scene.theirs, scene.ours, NULL),
                   KVF_ERR_DISCONNECTED, "revoked");

    expect_ok(kvf_peer_admit(scene.us.agent, "them"));
    expect_round_trip(scene.theirs, scene.ours, KVF_ROUTE_CUDA_IPC);
    party_freeze(&scene.them);
    assert_int_equal(kvf_peer_revoke(scene.us.agent, "them", 0), KVF_ERR_BUSY);
    party_kill(&scene.them);
    expect_ok(kvf_peer_revoke(scene.us.agent, "them", PATIENCE_MS));
    party_end(&scene.us);
}

#define BOTH_KINDS(test) VARIANT(test, "plain"), VARIANT(test, "virtual")

const struct CMUnitTest sharing_tests[] = {
    BOTH_KINDS(a_region_inside_a_larger_allocation),
    EVERY_WAY(one_block_over_several_chunks),
    VARIANT(memory_without_a_handle_is_staged, "virtual"),
    VARIANT(memory_without_a_handle_is_staged, "managed"),
    cmocka_unit_test(a_request_falls_back_half_way),
    BOTH_KINDS(a_gpu_out_of_reach_is_staged),
    VARIANT(either_side_can_forbid_it, "here"),
    VARIANT(either_side_can_forbid_it, "there"),
    cmocka_unit_test(pageable_memory_is_staged_without_a_warning),
    BOTH_KINDS(two_agents_in_one_process),
    BOTH_KINDS(mappings_go_when_the_owner_deregisters),
    BOTH_KINDS(mappings_go_when_the_owner_closes),
    BOTH_KINDS(mappings_go_when_the_owner_is_removed),
    BOTH_KINDS(mappings_go_when_the_owner_is_killed),
    BOTH_KINDS(mappings_go_when_the_holder_closes),
    cmocka_unit_test(stale_metadata_is_no_cause_for_a_warning),
    BOTH_KINDS(new_memory_at_an_old_address_is_mapped_anew),
    BOTH_KINDS(overlapping_regions_in_one_allocation),
    cmocka_unit_test(a_mapped_target_may_be_frozen),
    cmocka_unit_test(read_only_memory_is_never_mapped),
    cmocka_unit_test(revoking_waits_for_the_holder_to_unmap_or_die),
    {0},
};
