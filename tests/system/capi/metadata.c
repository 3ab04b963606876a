#include "side.h"
#include "suites.h"

#include <unistd.h>

static struct capi_options *options_for_port(int port)
{
    struct capi_options *options;
    MUST(create_opt_args, &options);
    MUST(opt_args_set_ip_addr, options, "127.0.0.1");
    MUST(opt_args_set_port, options, (uint16_t)port);
    return options;
}

static void await_check(struct capi_agent *agent, const char *peer, const struct capi_descs *descs,
                        capi_status wanted)
{
    eventually(CALL(check_remote_md, agent, peer, descs) == wanted);
}

static void a_removed_peer_is_unknown(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_descs *inside = blocks_of(&sides->target, BLOCKS);
    struct capi_descs *beyond = blocks_of(&sides->target, BLOCKS + 1);
    MUST(agent_make_connection, agent, "target", NULL);
    MUST(check_remote_md, agent, "target", NULL);
    MUST(check_remote_md, agent, "target", inside);
    REFUSED(CAPI_NOT_FOUND, NULL, check_remote_md, agent, "target", beyond);

    struct capi_request *request = create_request(sides, CAPI_READ, 1, NULL);
    MUST(invalidate_remote_md, agent, "target");
    REFUSED(CAPI_NOT_FOUND, NULL, invalidate_remote_md, agent, "target");
    REFUSED(CAPI_NOT_FOUND, NULL, check_remote_md, agent, "target", NULL);
    REFUSED(CAPI_NOT_FOUND, "target", agent_make_connection, agent, "target", NULL);
    REFUSED(CAPI_NOT_FOUND, "target", post_xfer_req, agent, request, NULL);
    drop_request(agent, request);
    MUST(destroy_xfer_dlist, inside);
    MUST(destroy_xfer_dlist, beyond);
}

static void only_an_empty_partial_blob_introduces_a_peer(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->target.agent;
    struct capi_descs *nothing;
    struct capi_descs *blocks = blocks_of(&sides->initiator, BLOCKS);
    void *addresses;
    void *regions;
    size_t addresses_length;
    size_t regions_length;
    char *name;
    MUST(create_reg_dlist, CAPI_DRAM, &nothing);
    MUST(get_local_partial_md, sides->initiator.agent, nothing, &addresses, &addresses_length,
         NULL);
    MUST(get_local_partial_md, sides->initiator.agent, sides->initiator.regions, &regions,
         &regions_length, NULL);

    REFUSED(CAPI_NOT_FOUND, "initiator", load_remote_md, agent, regions, regions_length, &name);
    MUST(load_remote_md, agent, addresses, addresses_length, &name);
    free(name);
    REFUSED(CAPI_NOT_FOUND, NULL, check_remote_md, agent, "initiator", blocks);
    MUST(load_remote_md, agent, regions, regions_length, &name);
    free(name);
    MUST(check_remote_md, agent, "initiator", blocks);
    free(addresses);
    free(regions);
    MUST(destroy_reg_dlist, nothing);
    MUST(destroy_xfer_dlist, blocks);
}

static void bad_blobs_are_refused(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->target.agent;
    void *blob;
    size_t length;
    char *name;
    MUST(get_local_md, agent, &blob, &length);
    REFUSED(CAPI_INVALID, "own", load_remote_md, agent, blob, length, &name);
    REFUSED(CAPI_INVALID, "empty", load_remote_md, agent, blob, 0, &name);
    REFUSED(CAPI_FAILED, "metadata", load_remote_md, sides->initiator.agent, blob, length / 2,
            &name);
    free(blob);
}

static void metadata_passes_through_a_listener(void **state)
{
    struct sides *sides = *state;
    int port = 0;
    int reservation = bind_loopback(&port);
    struct capi_config listening = {.listen = true, .listen_port = port};
    struct capi_options *options = options_for_port(port);
    struct capi_agent *agent = sides->initiator.agent;
    MUST(invalidate_remote_md, agent, "target");
    side_close(&sides->target);
    side_open(&sides->target, "target", listening);
    struct capi_agent *rival;
    REFUSED(CAPI_FAILED, "in use", create_configured_agent, "rival", &listening, &rival);

    MUST(fetch_remote_md, agent, "target", options);
    await_check(agent, "target", NULL, CAPI_OK);
    struct capi_request *request = create_request(sides, CAPI_READ, BLOCKS, NULL);
    run_request(agent, request, NULL);
    assert_memory_equal(sides->initiator.memory, sides->target.memory, SIDE_BYTES);
    drop_request(agent, request);

    MUST(send_local_md, agent, options);
    MUST(check_remote_md, sides->target.agent, "initiator", NULL);

    static char later[BLOCK];
    struct capi_descs *regions;
    struct capi_descs *blocks = blocks_of(&(struct side){.memory = later}, 1);
    MUST(create_reg_dlist, CAPI_DRAM, &regions);
    MUST(reg_dlist_add_desc, regions, (uintptr_t)later, sizeof later, 0, NULL, 0);
    MUST(register_mem, agent, regions, NULL);
    REFUSED(CAPI_NOT_FOUND, NULL, check_remote_md, sides->target.agent, "initiator", blocks);
    MUST(send_local_partial_md, agent, regions, options);
    MUST(check_remote_md, sides->target.agent, "initiator", blocks);

    MUST(invalidate_local_md, agent, options);
    await_check(sides->target.agent, "initiator", NULL, CAPI_NOT_FOUND);
    MUST(destroy_reg_dlist, regions);
    MUST(destroy_xfer_dlist, blocks);
    MUST(destroy_opt_args, options);
    close(reservation);
}

static void failed_exchanges_reach_the_caller(void **state)
{
    struct capi_agent *agent = ((struct sides *)*state)->initiator.agent;
    int port = 0;
    int reservation = bind_loopback(&port);
    struct capi_options *options = options_for_port(port);
    REFUSED(CAPI_INVALID, "NIXL_ETCD_ENDPOINTS", send_local_md, agent, NULL);
    REFUSED(CAPI_FAILED, "127.0.0.1", send_local_md, agent, options);

    capture_log();
    MUST(fetch_remote_md, agent, "nobody", options);
    await_check(agent, "nobody", NULL, CAPI_FAILED);
    expect_text(captured_log(), "nixl_capi_check_remote_md");
    REFUSED(CAPI_NOT_FOUND, NULL, check_remote_md, agent, "nobody", NULL);

    struct capi_config config = {.listen = true, .listen_port = 70000};
    REFUSED(CAPI_INVALID, "70000", create_configured_agent, "agent", &config, &agent);
    MUST(destroy_opt_args, options);
    close(reservation);
}

int run_metadata(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SIDES(a_removed_peer_is_unknown),
        WITH_SIDES(only_an_empty_partial_blob_introduces_a_peer),
        WITH_SIDES(bad_blobs_are_refused),
        WITH_SIDES(metadata_passes_through_a_listener),
        WITH_SIDES(failed_exchanges_reach_the_caller),
    };
    return cmocka_run_group_tests_name("metadata", tests, NULL, NULL);
}
