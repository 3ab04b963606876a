/* The plugin that the library opens. It links no UCX, so that KVFERRY_UCX can choose one, and then
 * hands over to the backend, which lies beside it. */
#include "sys/dynlib.h"

#include <kvferry/backend.h>

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <unistd.h>

/* Takes whichever libraries of UCX's usual names are loaded already, or else the build's. */
static const char plain_backend[] = "libkvferry_ucx.so";
/* A release wheel's backend, bound to the private UCX that scripts/release adds. */
static const char bundled_backend[] = "libkvferry_ucx_bundled.so";

/* In order of dependency, so that the loader searches for none of them elsewhere. */
static const char *const ucx_libraries[] = {"libucm.so.0", "libucs.so.0", "libuct.so.0",
                                            "libucp.so.0"};

static bool find_file(const char *directory, const char *name, char path[PATH_MAX])
{
    return snprintf(path, PATH_MAX, "%s/%s", directory, name) < PATH_MAX && access(path, F_OK) == 0;
}

static kvf_status load_from_prefix(const char *prefix)
{
    char directory[PATH_MAX];
    char path[PATH_MAX];
    if (!(find_file(prefix, "lib", directory) && find_file(directory, "libucp.so.0", path)) &&
        !(find_file(prefix, "lib64", directory) && find_file(directory, "libucp.so.0", path)))
        return KVF_FAIL(KVF_ERR_BACKEND, "there is no libucp.so.0 in its lib or lib64");

    /* libucm calls libucs without naming it. Built to bind at once, as conda-forge's is, it loads
     * only as a dependency of that. */
    if (find_file(directory, "libucm.so.0", path) && !dynlib_open(path, RTLD_LAZY) &&
        find_file(directory, "libucs.so.0", path))
        dynlib_open(path, RTLD_LAZY);

    for (size_t i = 0; i < sizeof ucx_libraries / sizeof *ucx_libraries; i++) {
        if (!find_file(directory, ucx_libraries[i], path))
            return KVF_FAIL(KVF_ERR_BACKEND, "%s is missing", path);
        void *library = dynlib_open(path, RTLD_LAZY);
        if (!library)
            return KVF_FAIL(KVF_ERR_BACKEND, "%s", dlerror());
        /* The first library that was loaded under a name is the one that the backend gets. */
        if (dynlib_open(ucx_libraries[i], RTLD_LAZY) != library)
            return KVF_FAIL(KVF_ERR_BACKEND, "this process has already loaded another %s",
                            ucx_libraries[i]);
    }
    return KVF_OK;
}

static kvf_status load_chosen_ucx(const char *choice)
{
    if (choice[0] == '/')
        return load_from_prefix(choice);
    if (strcmp(choice, "system") != 0)
        return KVF_FAIL(KVF_ERR_BACKEND, "it takes 'system', or the absolute path of a prefix");
    return dynlib_open("libucp.so.0", RTLD_LAZY) ? KVF_OK
                                                 : KVF_FAIL(KVF_ERR_BACKEND, "%s", dlerror());
}

static kvf_status find_backend(bool prefer_bundled, char path[PATH_MAX])
{
    Dl_info plugin;
    char directory[PATH_MAX];
    if (!dladdr(plain_backend, &plugin) || !realpath(plugin.dli_fname, directory))
        return KVF_FAIL(KVF_ERR_BACKEND, "the plugin cannot find its own file");
    char *slash = strrchr(directory, '/');
    if (slash)
        *slash = '\0';
    if ((prefer_bundled && find_file(directory, bundled_backend, path)) ||
        find_file(directory, plain_backend, path))
        return KVF_OK;
    return KVF_FAIL(KVF_ERR_BACKEND, "%s is missing", path);
}

static const struct kvf_backend_ops *load_backend(void)
{
    const char *choice = secure_getenv("KVFERRY_UCX");
    bool chosen = choice && *choice;
    if (chosen && load_chosen_ucx(choice) != KVF_OK) {
        kvf_set_error("KVFERRY_UCX is '%.200s': %s", choice, kvf_last_error());
        return NULL;
    }

    char path[PATH_MAX];
    if (find_backend(!chosen, path) != KVF_OK)
        return NULL;
    /* Binding is lazy, so that the backend can say for itself that UCX is too old. */
    const struct kvf_backend_ops *(*describe)(void);
    const char *failure = dynlib_load(
        path, RTLD_LAZY, &(struct dynlib_symbol){"kvf_plugin_v1", (void *)&describe, false}, 1);
    if (failure)
        kvf_set_error("%s", failure);
    return failure ? NULL : describe();
}

/* Merely loading UCX gives it SIGHUP, the error signals and the thread's alternate stack. */
struct signal_state {
    struct sigaction actions[NSIG];
    stack_t stack;
    sigset_t mask;
};

static void signals_save(struct signal_state *state)
{
    memset(state, 0, sizeof *state);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &state->actions[number]);
    sigaltstack(NULL, &state->stack);
    /* A SIGHUP that arrives during the load then waits for the program's own handler. */
    sigset_t hangup;
    sigemptyset(&hangup);
    sigaddset(&hangup, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &hangup, &state->mask);
}

/* Another thread may have installed a handler of its own meanwhile. */
static bool belongs_to_ucx(const struct sigaction *action)
{
    const void *handler;
    memcpy((void *)&handler, (const void *)&action->sa_handler, sizeof handler);
    Dl_info library;
    return dladdr(handler, &library) && strstr(library.dli_fname, "libucs");
}

/* Restores the program's handlers, except those that the user has asked UCX to install. */
static void signals_restore(const struct signal_state *state)
{
    bool keeps_errors = getenv("UCX_HANDLE_ERRORS") || getenv("UCX_ERROR_SIGNALS");
    bool keeps_debug = getenv("UCX_DEBUG_SIGNO");
    for (int number = 1; number < NSIG; number++) {
        const struct sigaction *before = &state->actions[number];
        struct sigaction now;
        if (sigaction(number, NULL, &now) || now.sa_handler == before->sa_handler)
            continue;
        bool is_wanted = now.sa_flags & SA_SIGINFO ? keeps_errors : keeps_debug;
        if (!is_wanted && belongs_to_ucx(&now))
            sigaction(number, before, NULL);
    }
    if (!keeps_errors)
        sigaltstack(&state->stack, NULL);
    pthread_sigmask(SIG_SETMASK, &state->mask, NULL);
}

const struct kvf_backend_ops *kvf_plugin_v1(void)
{
    struct signal_state signals;
    signals_save(&signals);
    const struct kvf_backend_ops *ops = load_backend();
    signals_restore(&signals);
    return ops;
}
