#include "side.h"
#include "suites.h"

static void a_map_collects_messages_by_sender(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *target = sides->target.agent;
    struct capi_notifs *map;
    MUST(create_notif_map, &map);
    MUST(gen_notif, sides->initiator.agent, "target", "a\0b", 3, NULL);
    await_messages(target, map, "initiator", 1, NULL);
    MUST(gen_notif, sides->initiator.agent, "target", "", 0, NULL);
    MUST(gen_notif, target, "target", "own", 3, NULL);
    await_messages(target, map, "initiator", 2, NULL);
    await_messages(target, map, "target", 1, NULL);
    expect_message(map, "initiator", 0, "a\0b", 3);
    expect_message(map, "initiator", 1, "", 0);
    expect_message(map, "target", 0, "own", 3);

    size_t count;
    const char *name;
    const void *message;
    MUST(notif_map_size, map, &count);
    assert_int_equal(count, 2);
    MUST(notif_map_get_agent_at, map, 1, &name);
    assert_string_equal(name, "target");
    REFUSED(CAPI_INVALID, "past the end", notif_map_get_agent_at, map, 5, &name);
    REFUSED(CAPI_INVALID, "past the end", notif_map_get_notif, map, "target", 1, &message, &count);
    MUST(notif_map_clear, map);
    REFUSED(CAPI_INVALID, NULL, notif_map_get_notifs_size, map, "target", &count);
    REFUSED(CAPI_INVALID, "nothing from", notif_map_get_notif, map, "target", 0, &message, &count);
    REFUSED(CAPI_NOT_FOUND, "nobody", gen_notif, target, "nobody", "", 0, NULL);
    REFUSED(CAPI_INVALID, "NULL", gen_notif, target, "target", NULL, 1, NULL);
    MUST(destroy_notif_map, map);
}

static void the_options_of_a_post_replace_its_message(void **state)
{
    struct sides *sides = *state;
    struct capi_agent *agent = sides->initiator.agent;
    struct capi_options *options = options_with_message("first", 5);
    struct capi_request *request = create_request(sides, CAPI_WRITE, 1, options);
    run_request(agent, request, NULL);
    run_request(agent, request, options);
    MUST(opt_args_set_notif_msg, options, "other", 5);
    run_request(agent, request, options);
    run_request(agent, request, NULL);
    MUST(opt_args_set_has_notif, options, false);
    run_request(agent, request, options);
    run_request(agent, request, NULL);
    MUST(opt_args_set_has_notif, options, true);
    MUST(opt_args_set_notif_msg, options, NULL, 0);
    run_request(agent, request, options);
    MUST(get_xfer_status, agent, request);
    MUST(gen_notif, agent, "target", "last", 4, NULL);

    const char *const wanted[] = {"first", "first", "other", "other", "", "last"};
    struct capi_notifs *map;
    MUST(create_notif_map, &map);
    await_messages(sides->target.agent, map, "initiator", COUNT_OF(wanted), NULL);
    for (size_t i = 0; i < COUNT_OF(wanted); i++)
        expect_message(map, "initiator", i, wanted[i], strlen(wanted[i]));
    MUST(destroy_notif_map, map);
    MUST(destroy_opt_args, options);
    drop_request(agent, request);
}

static void messages_of_another_backend_wait(void **state)
{
    if (strcmp(backend_under_test, "TCP") == 0) {
        skip(); /* It takes two backends. */
        return;
    }
    struct sides *sides = *state;
    struct capi_agent *agent = sides->target.agent;
    struct capi_options *first;
    struct capi_options *second;
    MUST(create_opt_args, &first);
    MUST(create_opt_args, &second);
    MUST(opt_args_add_backend, first, sides->target.backend);
    MUST(opt_args_add_backend, second, add_backend(agent, "TCP"));
    MUST(gen_notif, agent, "target", "first", 5, first);
    MUST(gen_notif, agent, "target", "second", 6, second);

    struct capi_notifs *map;
    MUST(create_notif_map, &map);
    await_messages(agent, map, "target", 1, second);
    expect_message(map, "target", 0, "second", 6);
    MUST(opt_args_add_backend, second, sides->target.backend);
    await_messages(agent, map, "target", 2, second);
    expect_message(map, "target", 1, "first", 5);
    MUST(destroy_notif_map, map);
    MUST(destroy_opt_args, first);
    MUST(destroy_opt_args, second);
}

int run_notifications(void)
{
    const struct CMUnitTest tests[] = {
        WITH_SIDES(a_map_collects_messages_by_sender),
        WITH_SIDES(the_options_of_a_post_replace_its_message),
        WITH_SIDES(messages_of_another_backend_wait),
    };
    return cmocka_run_group_tests_name("notifications", tests, NULL, NULL);
}
