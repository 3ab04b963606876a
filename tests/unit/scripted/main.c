/* Tests through a plugin: test_scripted PLUGIN_FILE [PATTERN] */
#include "scripted/stage.h"
#include "support/fake_clock.h"

#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

/* The library goes by a file's name, so the one file can stand for many plugins. */
static const char *const names[] = {"foreign",    "garbage", "script", "misnamed",
                                    "incomplete", "newer",   "older",  "unwell",
                                    "empty",      "plain",   "passing"};

static char directory[] = "/tmp/kvferry-plugins-XXXXXX";

static const char *path_of(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/libkvferry_plugin_%s.so", directory, name);
    return path;
}

static bool lay_out(const char *plugin)
{
    Dl_info library;
    char library_path[PATH_MAX];
    if (!dladdr(kvf_version(), &library) || !realpath(library.dli_fname, library_path))
        return false;
    const char *unusual[COUNT_OF(names)] = {library_path, "/dev/null"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (symlink(unusual[i] ? unusual[i] : plugin, path_of(names[i])))
            return false;
    }
    return true;
}

int main(int argc, char **argv)
{
    char plugin[PATH_MAX];
    if (argc < 2 || !realpath(argv[1], plugin)) {
        fprintf(stderr, "usage: test_scripted PLUGIN_FILE [PATTERN]\n");
        return 2;
    }
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    require(mkdtemp(directory) && lay_out(plugin));
    setenv("KVFERRY_PLUGIN_DIR", directory, 1);
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_LOG_LEVEL", "ERROR", 1);
    fake_clock_skip_sleeps(true);
    fake_clock_stop();

    int failed = test_loading();
    failed += test_ordering();
    failed += test_damage();
    failed += test_one_copy();
    failed += test_handshake();
    failed += test_resuming();
    failed += test_rma();
    failed += test_fencing();
    failed += test_liveness();
    failed += test_scheduling();
    failed += test_rerouting();
    failed += test_long_path();
    failed += test_totals();

    for (size_t i = 0; i < COUNT_OF(names); i++)
        unlink(path_of(names[i]));
    rmdir(directory);
    return failed != 0;
}
