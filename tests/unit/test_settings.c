#include "support/testing.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PORT "NIXL_TELEMETRY_PROMETHEUS_PORT"
#define DIRECTORY "NIXL_TELEMETRY_DIR"

static void write_config(const void *text, size_t length)
{
    static int fd = -1;
    if (fd < 0)
        fd = memfd_create("nixl.cfg", MFD_CLOEXEC);
    require(ftruncate(fd, 0) == 0 && pwrite(fd, text, length, 0) == (ssize_t)length);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv("NIXL_CONFIG_FILE", path, 1);
}

static void use_config(const char *text)
{
    write_config(text, strlen(text));
}

static void expect_setting(const char *name, const char *wanted)
{
    char *value = NULL;
    expect_ok(kvf_setting(name, &value));
    assert_string_equal(value ? value : "(unset)", wanted);
    kvf_free(value);
}

/* First, since a process warns once. */
static void entries_that_do_not_count_are_reported_with_their_lines(void **state)
{
    (void)state;
    use_config("NIXL_TELEMETRY_PORT = 1\nNIXL_LOG_LEVEL = 'DEBUG'\n[telemetry]\n" PORT " = 2\n");
    capture_log();
    char *value = NULL;
    kvf_status status = kvf_setting(DIRECTORY, &value);
    const char *log = captured_log();
    expect_ok(status);
    assert_null(value);
    expect_text(log, "line 1: ignoring NIXL_TELEMETRY_PORT");
    expect_text(log, "line 2: ignoring NIXL_LOG_LEVEL, which can be set only in the environment");
    expect_text(log, "line 4: ignoring " PORT ", which counts only above the first [table]");
}

static void an_entry_that_would_change_the_outcome_is_never_ignored(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"[kvferry]\nKVFERRY_SECRET = 'x'\n", "line 2: KVFERRY_SECRET counts only above"},
        {"kvferry_tcp_streams = 2\n", "line 1: KVFERRY_TCP_STREAMS can be set only in the env"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        use_config(cases[i][0]);
        kvf_agent *agent = NULL;
        struct kvf_agent_opts opts = {.size = sizeof opts, .flags = KVF_AGENT_NO_BACKENDS};
        kvf_status status = kvf_agent_create("agent", &opts, &agent);
        if (!status)
            status = kvf_agent_add_backend(agent, "TCP", NULL, 0);
        expect_error(status, KVF_ERR_INVALID, cases[i][1]);
        kvf_agent_destroy(agent);
    }
}

static void a_file_reads_the_same_however_it_was_saved(void **state)
{
    (void)state;
    static const char *const spellings[] = {
        PORT " = 9100\n",
        PORT "=9100",
        "\xEF\xBB\xBF" PORT " = 9100\r\n",
        "# ports\r\r" PORT " = 9100\r",
        "\n\t " PORT "\t=\xC2\xA0"
        "9100 # the usual one is taken\n",
        "nixl_telemetry_prometheus_port = 9100\n",
        "\"" PORT "\" = \"9100\"\n",
        "'" PORT "' = ' 9100 '\n",
        PORT " = +9_100\n",
        PORT " = 0x238C\n",
        "export " PORT "=9100\n",
        "other = [\n 1, # ]\n [\"]\", {a = 'b'}],\n]\nwhen = 2026-01-01 10:00:00\n" PORT
        " = 9100\n",
        "a.\"b c\" = \"\"\"\n" PORT " = 1\n\"\"\"\"\n" PORT " = 9100\n[[later]]\n" PORT " = 2\n",
    };
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        use_config(spellings[i]);
        expect_setting(PORT, "9100");
        expect_setting(DIRECTORY, "(unset)");
    }
}

static void text_keeps_its_characters(void **state)
{
    (void)state;
    static const char *const pairs[][2] = {
        {DIRECTORY " = \"/a #b\\t\\\"c\\\\\" # d", "/a #b\t\"c\\"},
        {DIRECTORY " = '/a\\n'", "/a\\n"},
        {DIRECTORY " = \"\\u00e9\\u20AC\\U0001F600\\u0041\"", "\xC3\xA9\xE2\x82\xAC\xF0\x9F\x98\x80"
                                                              "A"},
        {DIRECTORY " = \"\"\"\r\n/a/\\\r\n   b\"\"\"", "/a/b"},
        {DIRECTORY " = /var/run/my metrics  # bare", "/var/run/my metrics"},
        {DIRECTORY " = [\"a:1\",\n  'b:2', 3,]", "a:1,b:2,3"},
        {DIRECTORY " = \"\"", ""},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        use_config(pairs[i][0]);
        expect_setting(DIRECTORY, pairs[i][1]);
    }
}

static void a_mistake_is_named_with_its_line(void **state)
{
    (void)state;
    static const char *const pairs[][2] = {
        {"\r\n\r\n" PORT ": 9100", "line 3: expected = after the name, but found ': 9100'"},
        {PORT " =\n9100", "line 1: expected a value before the end of the line"},
        {"\n" PORT " = 9,100", "line 2: " PORT " is '9,100'; it takes a port"},
        {PORT " = 70000", "line 1: " PORT " is '70000'; it takes a port"},
        {PORT " = -1", "line 1: " PORT " is '-1'"},
        {"#\nNIXL_TELEMETRY_ENABLE = maybe", "line 2: NIXL_TELEMETRY_ENABLE is 'maybe'"},
        {PORT " = 1\n\n" PORT " = 2", "line 3: " PORT " was already set on line 1"},
        {DIRECTORY " = \"/a\n", "line 1: the closing \" is missing"},
        {"\n" DIRECTORY " = '''/a\n\n", "line 2: the closing ''' is missing"},
        {DIRECTORY " = [1,\n2", "line 1: the closing bracket is missing"},
        {DIRECTORY " = \"C:\\data\"", "line 1: \\d is no escape"},
        {DIRECTORY " = \xE2\x80\x9C/a\xE2\x80\x9D", "line 1: expected a value in straight quotes"},
        {DIRECTORY " = \"/a\" \"/b\"", "line 1: expected the end of the line"},
        {DIRECTORY " = $HOME/t", "line 1: variables are not expanded"},
        {"[table\n", "line 1: expected a closing bracket"},
    };
    char *value = NULL;
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        use_config(pairs[i][0]);
        expect_error(kvf_setting(DIRECTORY, &value), KVF_ERR_INVALID, pairs[i][1]);
        assert_null(value);
    }
    kvf_agent *agent = NULL;
    expect_error(kvf_agent_create("a", NULL, &agent), KVF_ERR_INVALID, "line 1");
    use_config("NIXL_TELEMETRY_ENABLE = true\nNIXL_TELEMETRY_EXPORTER = 'prometheus.'");
    struct kvf_agent_opts bare = {.size = sizeof bare, .flags = KVF_AGENT_NO_BACKENDS};
    expect_error(kvf_agent_create("a", &bare, &agent), KVF_ERR_UNSUPPORTED,
                 "line 2: NIXL_TELEMETRY_EXPORTER is 'prometheus.'");
}

static void what_is_no_settings_file_is_refused(void **state)
{
    (void)state;
    char *value = NULL;
    write_config("\xFF\xFEN\0I\0", 6);
    expect_error(kvf_setting(PORT, &value), KVF_ERR_INVALID, "save it as UTF-8");
    static char huge[2 * MIB];
    write_config(memset(huge, '\n', sizeof huge), sizeof huge);
    expect_error(kvf_setting(PORT, &value), KVF_ERR_LIMIT, "over 1048576 bytes");
    setenv("NIXL_CONFIG_FILE", "/no/such.cfg", 1);
    expect_error(kvf_setting(PORT, &value), KVF_ERR_INVALID, "/no/such.cfg: No such file");
    setenv("NIXL_CONFIG_FILE", "/", 1);
    expect_error(kvf_setting(PORT, &value), KVF_ERR_INVALID, "not a regular file");
}

static void the_environment_wins_and_the_home_directory_is_next(void **state)
{
    (void)state;
    char home[] = "/tmp/kvferry-home-XXXXXX";
    char path[64];
    require(mkdtemp(home));
    snprintf(path, sizeof path, "%s/.nixl.cfg", home);
    FILE *file = fopen(path, "we");
    require(file);
    fputs(PORT " = 3\n", file);
    fclose(file);
    setenv("HOME", home, 1);
    use_config(PORT " = 99999\n");
    setenv(PORT, "1", 1);

    expect_setting(PORT, "1");
    expect_setting(DIRECTORY, "(unset)");
    unsetenv(PORT);
    use_config(PORT " = 2\n");
    expect_setting(PORT, "2");
    unsetenv("NIXL_CONFIG_FILE");
    expect_setting(PORT, "3");
    require(unlink(path) == 0 && rmdir(home) == 0);
}

static bool has_telemetry(uint32_t flags)
{
    kvf_agent *agent = make_agent("a", &(struct kvf_agent_opts){.flags = flags}, NULL, NULL);
    bool on = kvf_agent_flags(agent) & KVF_AGENT_TELEMETRY;
    kvf_agent_destroy(agent);
    return on;
}

static void the_file_reaches_an_agent(void **state)
{
    (void)state;
    use_config("");
    assert_false(has_telemetry(0));
    assert_true(has_telemetry(KVF_AGENT_TELEMETRY));
    use_config("NIXL_TELEMETRY_ENABLE = True");
    assert_true(has_telemetry(0));
    use_config("NIXL_TELEMETRY_ENABLE = \"No\"");
    assert_false(has_telemetry(KVF_AGENT_TELEMETRY));
}

static void damaged_files_give_a_value_or_a_line(void **state)
{
    (void)state;
    static const char sound[] = "# c\r\n" DIRECTORY " = \"\"\"a\\u00e9\\\n b\"\"\"\n"
                                "x.'y' = [1, {z = '''q'''}]\n" PORT " = 0x1_0\n[[t]]\nk = v\n";
    static const char marks[] = "\"'\\[]{}=#\n\r. u0\xC2";
    uint64_t seed = 1;
    int refused = 0;
    for (int round = 0; round < 5000; round++) {
        char text[sizeof sound];
        memcpy(text, sound, sizeof sound);
        for (uint64_t changes = random_below(&seed, 4); changes--;)
            text[random_below(&seed, sizeof sound - 1)] =
                marks[random_below(&seed, sizeof marks - 1)];
        write_config(text, round % 2 ? sizeof sound - 1 : random_below(&seed, sizeof sound));
        char *value = NULL;
        kvf_status status = kvf_setting(DIRECTORY, &value);
        kvf_free(value);
        if (status)
            expect_error(status, KVF_ERR_INVALID, ", line ");
        refused += status != KVF_OK;
    }
    assert_in_range(refused, 500, 4500);
}

static void every_numeric_setting_has_a_valid_default_and_refuses_nonsense(void **state)
{
    (void)state;
    use_config("");
    struct kvf_option_info info = {.size = sizeof info};
    size_t count = 0;
    for (; kvf_setting_describe(count, &info) == KVF_OK; count++) {
        uint64_t value = 7;
        if (strcmp(info.accepts, "text") == 0) {
            expect_error(kvf_setting_number(info.name, &value), KVF_ERR_NOT_FOUND, info.name);
            continue;
        }
        setenv(info.name, "nonsense", 1);
        expect_error(kvf_setting_number(info.name, &value), KVF_ERR_INVALID, info.name);
        assert_int_equal(value, 7);
        setenv(info.name, info.default_value, 1);
        expect_ok(kvf_setting_number(info.name, &value));
        unsetenv(info.name);
        uint64_t unset = 7;
        expect_ok(kvf_setting_number(info.name, &unset));
        assert_int_equal(unset, value);
        assert_int_equal(unset == 7, !*info.default_value);
    }
    assert_true(count > 0);
}

static void nixls_tuning_settings_are_clamped_and_its_port_is_not(void **state)
{
    (void)state;
    static const char name[] = "NIXL_TCPSTORE_OP_TIMEOUT_MS";
    uint64_t value = 0;
    use_config("NIXL_TCPSTORE_OP_TIMEOUT_MS = 1_000_000_000");
    capture_log();
    expect_ok(kvf_setting_number(name, &value));
    assert_int_equal(value, 86400000);
    expect_text(captured_log(), "is 1000000000, and kvferry takes 1 to 86400000; using 86400000");
    setenv(name, "-1", 1);
    expect_ok(kvf_setting_number(name, &value));
    assert_int_equal(value, 1);
    setenv(name, "long", 1);
    expect_error(kvf_setting_number(name, &value), KVF_ERR_INVALID, "from 1 to 86400000");
    unsetenv(name);
    use_config("NIXL_TELEMETRY_PROMETHEUS_PORT = 65536");
    expect_error(kvf_setting_number("NIXL_TELEMETRY_PROMETHEUS_PORT", &value), KVF_ERR_INVALID,
                 "a port from 0 to 65535");
}

static void a_number_is_checked_alike_in_the_file_and_the_environment(void **state)
{
    (void)state;
    static const char name[] = "KVFERRY_ETCD_LEASE_S";
    uint64_t value = 0;
    use_config("KVFERRY_ETCD_LEASE_S = 0x10");
    expect_ok(kvf_setting_number(name, &value));
    assert_int_equal(value, 16);
    use_config("\nKVFERRY_ETCD_LEASE_S = 1");
    expect_error(kvf_setting_number(name, &value), KVF_ERR_INVALID,
                 "line 2: KVFERRY_ETCD_LEASE_S is '1'; it takes a whole number from 2 to 86400");
    setenv(name, "86_401", 1);
    expect_error(kvf_setting_number(name, &value), KVF_ERR_INVALID, "from 2 to 86400");
    setenv(name, "86_400", 1);
    expect_ok(kvf_setting_number(name, &value));
    assert_int_equal(value, 86400);
    unsetenv(name);
    expect_error(kvf_setting_number("KVFERRY_NONE", &value), KVF_ERR_NOT_FOUND, "KVFERRY_NONE");
    expect_error(kvf_setting_number(name, NULL), KVF_ERR_INVALID, "NULL");
}

static void any_file_can_be_listed(void **state)
{
    (void)state;
    struct kvf_param *entries;
    use_config("colour = 'red'\nempty = \"\"\n[sizes]\nsmall = [1, 2]\n");
    const char *path = getenv("NIXL_CONFIG_FILE");
    expect_ok(kvf_settings_read(path, &entries));
    const struct kvf_param wanted[] = {{"colour", "red"}, {"empty", ""}, {"sizes.small", "1,2"}};
    for (size_t i = 0; i < 3; i++) {
        assert_string_equal(entries[i].name, wanted[i].name);
        assert_string_equal(entries[i].value, wanted[i].value);
    }
    assert_null(entries[3].name);
    kvf_free(entries);

    expect_ok(kvf_settings_read("/dev/null", &entries));
    assert_null(entries[0].name);
    kvf_free(entries);
    use_config("colour = 'red'\nsize\n");
    expect_error(kvf_settings_read(getenv("NIXL_CONFIG_FILE"), &entries), KVF_ERR_INVALID,
                 "line 2");
    expect_error(kvf_settings_read(NULL, &entries), KVF_ERR_INVALID, "NULL");
}

int main(void)
{
    unsetenv("NIXL_LOG_LEVEL");
    unsetenv("KVFERRY_LOG_LEVEL");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(entries_that_do_not_count_are_reported_with_their_lines),
        cmocka_unit_test(an_entry_that_would_change_the_outcome_is_never_ignored),
        cmocka_unit_test(a_file_reads_the_same_however_it_was_saved),
        cmocka_unit_test(text_keeps_its_characters),
        cmocka_unit_test(a_mistake_is_named_with_its_line),
        cmocka_unit_test(what_is_no_settings_file_is_refused),
        cmocka_unit_test(the_environment_wins_and_the_home_directory_is_next),
        cmocka_unit_test(the_file_reaches_an_agent),
        cmocka_unit_test(damaged_files_give_a_value_or_a_line),
        cmocka_unit_test(every_numeric_setting_has_a_valid_default_and_refuses_nonsense),
        cmocka_unit_test(a_number_is_checked_alike_in_the_file_and_the_environment),
        cmocka_unit_test(nixls_tuning_settings_are_clamped_and_its_port_is_not),
        cmocka_unit_test(any_file_can_be_listed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
