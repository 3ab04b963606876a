/* The plugin that the library opens. It links no UCX, so that KVFERRY_UCX can choose one, and then
 * hands over to the backend, which lies beside it. */
#include <kvferry/backend.h>

#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Takes whichever libraries of UCX's usual names are loaded already, or else the build's. */
static const char plain_backend[] = "libkvferry_ucx.so";
/* In a release wheel: the same, bound to the private UCX that scripts/release adds. */
static const char bundled_backend[] = "libkvferry_ucx_bundled.so";

/* Each after those that it needs, so that none is searched for elsewhere. */
static const char *const ucx_libraries[] = {"libucm.so.0", "libucs.so.0", "libuct.so.0",
                                            "libucp.so.0"};

static void *open_library(const char *path)
{
    /* Lazily, so that the backend can say for itself that UCX is too old. */
    return dlopen(path, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
}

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
    if (find_file(directory, "libucm.so.0", path) && !open_library(path) &&
        find_file(directory, "libucs.so.0", path))
        open_library(path);

    for (size_t i = 0; i < sizeof ucx_libraries / sizeof *ucx_libraries; i++) {
        if (!find_file(directory, ucx_libraries[i], path))
            return KVF_FAIL(KVF_ERR_BACKEND, "%s is missing", path);
        void *library = open_library(path);
        if (!library)
            return KVF_FAIL(KVF_ERR_BACKEND, "%s", dlerror());
        /* The first library that was loaded under a name is the one that the backend gets. */
        if (open_library(ucx_libraries[i]) != library)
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
    return open_library("libucp.so.0") ? KVF_OK : KVF_FAIL(KVF_ERR_BACKEND, "%s", dlerror());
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
    void *backend = open_library(path);
    void *symbol = backend ? dlsym(backend, "kvf_plugin_v1") : NULL;
    if (!symbol) {
        kvf_set_error("%s", dlerror());
        return NULL;
    }
    const struct kvf_backend_ops *(*describe)(void);
    memcpy((void *)&describe, (const void *)&symbol, sizeof describe);
    return describe();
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
    /* One that comes meanwhile then waits for the program's own handling. */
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

/* What the user has asked of UCX stays. */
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
