#include "side.h"

const char *backend_under_test;

struct capi_backend *add_backend(struct capi_agent *agent, const char *name)
{
    struct capi_mem_types *types;
    struct capi_params *defaults;
    struct capi_backend *backend;
    MUST(get_plugin_params, agent, name, &types, &defaults);
    MUST(create_backend, agent, name, defaults, &backend);
    MUST(destroy_mem_list, types);
    MUST(destroy_params, defaults);
    return backend;
}

void side_open(struct side *side, const char *name, struct capi_config config)
{
    static uint64_t seed;
    *side = (struct side){.name = name, .memory = malloc(SIDE_BYTES)};
    require(side->memory);
    fill_random(side->memory, SIDE_BYTES, ++seed);
    config.progress_thread = true;
    MUST(create_configured_agent, name, &config, &side->agent);
    side->backend = add_backend(side->agent, backend_under_test);
    MUST(create_reg_dlist, CAPI_DRAM, &side->regions);
    MUST(reg_dlist_add_desc, side->regions, (uintptr_t)side->memory, SIDE_BYTES, 0, "meta", 4);
    MUST(register_mem, side->agent, side->regions, NULL);
}

void side_close(struct side *side)
{
    if (!side->agent)
        return;
    MUST(destroy_reg_dlist, side->regions);
    MUST(destroy_backend, side->backend);
    MUST(destroy_agent, side->agent);
    free(side->memory);
    *side = (struct side){0};
}

void side_learn(struct side *side, const struct side *peer)
{
    void *blob;
    size_t length;
    char *name;
    MUST(get_local_md, peer->agent, &blob, &length);
    MUST(load_remote_md, side->agent, blob, length, &name);
    assert_string_equal(name, peer->name);
    free(name);
    free(blob);
}

int sides_set_up(void **state)
{
    static struct sides sides;
    side_open(&sides.initiator, "initiator", (struct capi_config){.telemetry = true});
    side_open(&sides.target, "target", (struct capi_config){0});
    side_learn(&sides.initiator, &sides.target);
    *state = &sides;
    return 0;
}

int sides_tear_down(void **state)
{
    struct sides *sides = *state;
    side_close(&sides->initiator);
    side_close(&sides->target);
    return 0;
}

struct capi_descs *blocks_of(const struct side *side, size_t count)
{
    struct capi_descs *list;
    MUST(create_xfer_dlist, CAPI_DRAM, &list);
    for (size_t i = 0; i < count; i++)
        MUST(xfer_dlist_add_desc, list, (uintptr_t)side->memory + i * BLOCK, BLOCK, 0);
    return list;
}

struct capi_options *options_with_message(const void *message, size_t length)
{
    struct capi_options *options;
    MUST(create_opt_args, &options);
    MUST(opt_args_set_has_notif, options, true);
    MUST(opt_args_set_notif_msg, options, message, length);
    return options;
}

struct capi_request *create_request(const struct sides *sides, capi_op op, size_t blocks,
                                    const struct capi_options *options)
{
    struct capi_descs *local = blocks_of(&sides->initiator, blocks);
    struct capi_descs *remote = blocks_of(&sides->target, blocks);
    struct capi_request *request;
    MUST(create_xfer_req, sides->initiator.agent, op, local, remote, "target", &request, options);
    MUST(destroy_xfer_dlist, local);
    MUST(destroy_xfer_dlist, remote);
    return request;
}

capi_status await_request(struct capi_agent *agent, struct capi_request *request)
{
    capi_status status;
    eventually((status = CALL(get_xfer_status, agent, request)) <= CAPI_OK);
    return status;
}

void run_request(struct capi_agent *agent, struct capi_request *request,
                 const struct capi_options *options)
{
    require(CALL(post_xfer_req, agent, request, options) >= CAPI_OK);
    require(await_request(agent, request) == CAPI_OK);
}

void drop_request(struct capi_agent *agent, struct capi_request *request)
{
    MUST(release_xfer_req, agent, request);
    MUST(destroy_xfer_req, request);
}

void await_messages(struct capi_agent *agent, struct capi_notifs *map, const char *sender,
                    size_t count, const struct capi_options *options)
{
    size_t held = 0;
    for (int waited = 0; held < count; waited++) {
        require(waited < TEST_TIMEOUT_MS);
        sleep_ms(1);
        MUST(get_notifs, agent, map, options);
        CALL(notif_map_get_notifs_size, map, sender, &held);
    }
    assert_int_equal(held, count);
}

void expect_message(const struct capi_notifs *map, const char *sender, size_t index,
                    const void *wanted, size_t wanted_length)
{
    const void *message;
    size_t length;
    MUST(notif_map_get_notif, map, sender, index, &message, &length);
    assert_int_equal(length, wanted_length);
    assert_memory_equal(message, wanted, length);
}
