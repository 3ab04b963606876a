#include "side.h"
#include "suites.h"

/* The two kinds of list have the same functions under two prefixes. */
#define EXERCISE_LIST(kind, ...)                                                                   \
    do {                                                                                           \
        struct capi_descs *list;                                                                   \
        capi_mem_type type;                                                                        \
        size_t count;                                                                              \
        bool empty;                                                                                \
        MUST(create_##kind##_dlist, CAPI_VRAM, &list);                                             \
        MUST(kind##_dlist_get_type, list, &type);                                                  \
        assert_int_equal(type, CAPI_VRAM);                                                         \
        for (int i = 0; i < 100; i++)                                                              \
            MUST(kind##_dlist_add_desc, list, __VA_ARGS__);                                        \
        MUST(kind##_dlist_rem_desc, list, 99);                                                     \
        REFUSED(CAPI_FAILED, "index 99", kind##_dlist_rem_desc, list, 99);                         \
        REFUSED(CAPI_FAILED, "index -1", kind##_dlist_rem_desc, list, -1);                         \
        REFUSED(CAPI_FAILED, "limit", kind##_dlist_resize, list, SIZE_MAX);                        \
        MUST(kind##_dlist_trim, list);                                                             \
        MUST(kind##_dlist_desc_count, list, &count);                                               \
        MUST(kind##_dlist_is_empty, list, &empty);                                                 \
        assert_true(count == 99 && !empty);                                                        \
        MUST(kind##_dlist_resize, list, 1000);                                                     \
        MUST(kind##_dlist_desc_count, list, &count);                                               \
        assert_int_equal(count, 1000);                                                             \
        MUST(kind##_dlist_clear, list);                                                            \
        MUST(kind##_dlist_is_empty, list, &empty);                                                 \
        assert_true(empty);                                                                        \
        MUST(destroy_##kind##_dlist, list);                                                        \
    } while (0)

static void lists_grow_and_shrink(void **state)
{
    (void)state;
    EXERCISE_LIST(xfer, 4096, 16, 0);
    EXERCISE_LIST(reg, 4096, 16, 0, NULL, 0);
}

static void memory_types_have_names(void **state)
{
    (void)state;
    const char *const wanted[] = {"DRAM", "VRAM", "BLOCK", "OBJECT", "FILE", "UNKNOWN"};
    const char *name;
    for (capi_mem_type type = CAPI_DRAM; type <= CAPI_UNKNOWN_MEMORY; type++) {
        MUST(mem_type_to_string, type, &name);
        assert_string_equal(name, wanted[type]);
    }
    capi_mem_type unknown = CAPI_UNKNOWN_MEMORY;
    unknown++;
    struct capi_descs *list;
    REFUSED(CAPI_INVALID, "6 is no memory type", mem_type_to_string, unknown, &name);
    REFUSED(CAPI_INVALID, "6 is no memory type", create_xfer_dlist, unknown, &list);
}

static void a_parameter_keeps_its_last_value(void **state)
{
    (void)state;
    struct capi_params *params;
    bool empty;
    MUST(create_params, &params);
    MUST(params_is_empty, params, &empty);
    assert_true(empty);
    MUST(params_add, params, "key", "first");
    MUST(params_add, params, "key", "second");
    REFUSED(CAPI_INVALID, "nixl_capi_params_add: value is NULL", params_add, params, "key", NULL);
    MUST(params_is_empty, params, &empty);
    assert_false(empty);

    struct capi_iterator *iterator;
    const char *key;
    const char *value;
    bool more;
    MUST(params_create_iterator, params, &iterator);
    MUST(params_iterator_next, iterator, &key, &value, &more);
    assert_string_equal(key, "key");
    assert_string_equal(value, "second");
    assert_false(more);
    key = NULL; /* The Rust crate tells the end by this. */
    MUST(params_iterator_next, iterator, &key, &value, &more);
    assert_true(!key && !more);
    MUST(params_destroy_iterator, iterator);
    MUST(destroy_params, params);
}

static void options_give_back_what_was_set(void **state)
{
    (void)state;
    struct capi_options *options;
    void *data;
    size_t length;
    bool notify;
    bool skip;
    MUST(create_opt_args, &options);
    MUST(opt_args_get_notif_msg, options, &data, &length);
    assert_true(!data && !length);

    MUST(opt_args_set_notif_msg, options, "a\0b", 3);
    MUST(opt_args_set_custom_param, options, "custom", 6);
    REFUSED(CAPI_INVALID, "data is NULL", opt_args_set_notif_msg, options, NULL, 1);
    MUST(opt_args_get_notif_msg, options, &data, &length);
    assert_int_equal(length, 3);
    assert_memory_equal(data, "a\0b", 3);
    free(data);
    MUST(opt_args_get_custom_param, options, &data, &length);
    assert_int_equal(length, 6);
    assert_memory_equal(data, "custom", 6);
    free(data);

    MUST(opt_args_get_has_notif, options, &notify);
    MUST(opt_args_get_skip_desc_merge, options, &skip);
    assert_true(!notify && !skip);
    MUST(opt_args_set_has_notif, options, true);
    MUST(opt_args_set_skip_desc_merge, options, true);
    MUST(opt_args_get_has_notif, options, &notify);
    MUST(opt_args_get_skip_desc_merge, options, &skip);
    assert_true(notify && skip);
    REFUSED(CAPI_INVALID, "limit", opt_args_set_notif_msg, options, "",
            KVF_MAX_NOTIFICATION_BYTES + 1);
    MUST(destroy_opt_args, options);
}

static void the_log_can_be_silenced(void **state)
{
    (void)state;
    setenv("NIXL_LOG_LEVEL", "fatal", 1);
    REFUSED(CAPI_INVALID, NULL, create_params, NULL);
    unsetenv("NIXL_LOG_LEVEL");
    REFUSED(CAPI_INVALID, "params_out is NULL", create_params, NULL);
}

int run_containers(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_grow_and_shrink),
        cmocka_unit_test(memory_types_have_names),
        cmocka_unit_test(a_parameter_keeps_its_last_value),
        cmocka_unit_test(options_give_back_what_was_set),
        cmocka_unit_test(the_log_can_be_silenced),
    };
    return cmocka_run_group_tests_name("containers", tests, NULL, NULL);
}
