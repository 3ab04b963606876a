#include "side.h"
#include "suites.h"

#include <unistd.h>

static const char *value_of(const struct capi_params *params, const char *wanted)
{
    struct capi_iterator *iterator;
    const char *found = "absent";
    MUST(params_create_iterator, params, &iterator);
    for (bool more = true; more;) {
        const char *key = "";
        const char *value = "";
        MUST(params_iterator_next, iterator, &key, &value, &more);
        if (strcmp(key, wanted) == 0)
            found = value;
    }
    MUST(params_destroy_iterator, iterator);
    return found;
}

static void the_backend_is_listed(void **state)
{
    struct sides *sides = *state;
    struct capi_names *names;
    size_t count;
    const char *name;
    int matches = 0;
    assert_false(FUNCTION(is_stub)());
    MUST(get_available_plugins, sides->target.agent, &names);
    MUST(string_list_size, names, &count);
    for (size_t i = 0; i < count; i++) {
        MUST(string_list_get, names, i, &name);
        matches += strcmp(name, backend_under_test) == 0;
    }
    assert_int_equal(matches, 1);
    REFUSED(CAPI_INVALID, "past the end", string_list_get, names, count, &name);
    MUST(destroy_string_list, names);
}

static void parameters_reach_the_backend(void **state)
{
    (void)state;
    struct capi_agent *agent;
    struct capi_mem_types *types;
    struct capi_params *params;
    struct capi_backend *backend;
    capi_mem_type type;
    size_t count;
    bool empty;
    MUST(create_agent, "agent", &agent);
    MUST(get_plugin_params, agent, backend_under_test, &types, &params);
    MUST(mem_list_size, types, &count);
    MUST(mem_list_is_empty, types, &empty);
    MUST(mem_list_get, types, 0, &type);
    assert_true(type == CAPI_DRAM && !empty);
    REFUSED(CAPI_INVALID, "past the end", mem_list_get, types, count, &type);
    MUST(destroy_mem_list, types);
    assert_string_equal(value_of(params, "num_workers"), "1");

    MUST(params_add, params, "num_workers", "many");
    REFUSED(CAPI_FAILED, "num_workers", create_backend, agent, backend_under_test, params,
            &backend);
    MUST(params_add, params, "num_workers", "2");
    MUST(params_add, params, "colour", "blue");
    REFUSED(CAPI_OK, "no parameter 'colour'", create_backend, agent, backend_under_test, params,
            &backend);
    REFUSED(CAPI_FAILED, "already", create_backend, agent, backend_under_test, params, &backend);
    MUST(destroy_params, params);

    MUST(get_backend_params, agent, backend, &types, &params);
    assert_string_equal(value_of(params, "num_workers"), "2");
    MUST(destroy_mem_list, types);
    MUST(destroy_params, params);
    MUST(destroy_backend, backend);
    MUST(destroy_agent, agent);
}

static void a_tuning_value_out_of_range_is_clamped(void **state)
{
    (void)state;
    struct capi_agent *agent;
    struct capi_params *params;
    struct capi_backend *backend;
    MUST(create_agent, "agent", &agent);
    MUST(create_params, &params);
    MUST(params_add, params, "num_workers", "0");
    REFUSED(CAPI_OK, "takes 1 to 64; using 1", create_backend, agent, backend_under_test, params,
            &backend);
    MUST(destroy_params, params);
    MUST(destroy_agent, agent);
}

static void unknown_backends_and_bad_names_are_refused(void **state)
{
    struct capi_agent *agent = ((struct sides *)*state)->target.agent;
    struct capi_mem_types *types;
    struct capi_params *params;
    struct capi_backend *backend;
    REFUSED(CAPI_FAILED, "no backend 'two?lines'", get_plugin_params, agent, "two\nlines", &types,
            &params);
    MUST(create_params, &params);
    REFUSED(CAPI_FAILED, "no backend 'NONE'", create_backend, agent, "NONE", params, &backend);
    MUST(destroy_params, params);
    REFUSED(CAPI_INVALID, "name", create_agent, "", &agent);
}

static void memory_is_deregistered_once(void **state)
{
    struct side *side = &((struct sides *)*state)->target;
    MUST(deregister_mem, side->agent, side->regions, NULL);
    REFUSED(CAPI_NOT_FOUND, "region 0", deregister_mem, side->agent, side->regions, NULL);

    struct capi_descs *objects;
    MUST(create_reg_dlist, CAPI_OBJECT, &objects);
    MUST(reg_dlist_add_desc, objects, 0, BLOCK, 1, "key", 3);
    REFUSED(CAPI_NOT_FOUND, "backend", register_mem, side->agent, objects, NULL);
    MUST(destroy_reg_dlist, objects);
}

static void queries_are_refused(void **state)
{
    struct side *side = &((struct sides *)*state)->target;
    struct capi_answers *answers;
    struct capi_options *options;
    struct capi_params *params;
    size_t count;
    bool found;
    MUST(create_query_resp_list, &answers);
    MUST(create_opt_args, &options);
    REFUSED(CAPI_INVALID, "name the backend", query_mem, side->agent, side->regions, answers,
            options);
    MUST(opt_args_add_backend, options, side->backend);
    REFUSED(CAPI_FAILED, "memory queries", query_mem, side->agent, side->regions, answers, options);
    MUST(query_resp_list_size, answers, &count);
    assert_int_equal(count, 0);
    REFUSED(CAPI_INVALID, "past the end", query_resp_list_has_value, answers, 0, &found);
    REFUSED(CAPI_INVALID, "past the end", query_resp_list_get_params, answers, 0, &params);
    MUST(destroy_opt_args, options);
    MUST(destroy_query_resp_list, answers);
}

static void add_path(struct capi_descs *list, uint64_t id, const char *prefix, const char *path)
{
    char meta[64];
    int length = snprintf(meta, sizeof meta, "%s%s", prefix, path);
    MUST(reg_dlist_add_desc, list, 0, 0, id, meta, (size_t)length);
}

static void files_are_opened_by_path_and_queried(void **state)
{
    struct side *side = &((struct sides *)*state)->initiator;
    char path[] = "/tmp/kvferry-capi-XXXXXX";
    require(close(mkstemp(path)) == 0);
    struct capi_options *options;
    struct capi_descs *files;
    MUST(create_opt_args, &options);
    MUST(opt_args_add_backend, options, add_backend(side->agent, "POSIX"));
    MUST(create_reg_dlist, CAPI_FILE, &files);
    add_path(files, 6, "rw:", "/no/such/file");
    add_path(files, 7, "rw:", path);
    REFUSED(CAPI_FAILED, "No such file", register_mem, side->agent, files, options);
    REFUSED(CAPI_INVALID, "NUL", reg_dlist_add_desc, files, 0, 0, 8, "a\0b", 3);
    MUST(reg_dlist_rem_desc, files, 0);
    MUST(register_mem, side->agent, files, options);
    MUST(register_mem, side->agent, side->regions, options);

    struct capi_descs *local = blocks_of(side, 1);
    struct capi_descs *remote;
    struct capi_request *request;
    MUST(create_xfer_dlist, CAPI_FILE, &remote);
    MUST(xfer_dlist_add_desc, remote, BLOCK, BLOCK, 7);
    MUST(create_xfer_req, side->agent, CAPI_WRITE, local, remote, side->name, &request, NULL);
    run_request(side->agent, request, NULL);
    drop_request(side->agent, request);

    struct capi_answers *answers;
    struct capi_params *params;
    bool found;
    add_path(files, 0, "", "/no/such/file");
    MUST(create_query_resp_list, &answers);
    MUST(query_mem, side->agent, files, answers, options);
    MUST(query_resp_list_has_value, answers, 1, &found);
    assert_false(found);
    MUST(query_resp_list_get_params, answers, 0, &params);
    assert_string_equal(value_of(params, "size"), "8192");
    MUST(destroy_params, params);
    MUST(destroy_query_resp_list, answers);
    MUST(destroy_xfer_dlist, remote);
    MUST(destroy_xfer_dlist, local);
    MUST(destroy_reg_dlist, files);
    MUST(destroy_opt_args, options);
    unlink(path);
}

static void views_are_refused(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_descs *local = blocks_of(&sides->initiator, 1);
    struct capi_descs *remote;
    struct capi_view *view;
    MUST(create_remote_dlist, CAPI_DRAM, &remote);
    MUST(remote_dlist_add_desc, remote, (uintptr_t)sides->target.memory, BLOCK, 0, "target");
    REFUSED(CAPI_FAILED, "memory views", prep_mem_view_local, agent, local, &view, NULL);
    REFUSED(CAPI_FAILED, "memory views", prep_mem_view_remote, agent, remote, &view, NULL);
    MUST(destroy_remote_dlist, remote);
    MUST(destroy_xfer_dlist, local);
}

int run_backends(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SIDES(the_backend_is_listed),
        cmocka_unit_test(parameters_reach_the_backend),
        cmocka_unit_test(a_tuning_value_out_of_range_is_clamped),
        WITH_SIDES(unknown_backends_and_bad_names_are_refused),
        WITH_SIDES(memory_is_deregistered_once),
        WITH_SIDES(queries_are_refused),
        WITH_SIDES(files_are_opened_by_path_and_queried),
        WITH_SIDES(views_are_refused),
    };
    return cmocka_run_group_tests_name("backends", tests, NULL, NULL);
}
