/* Running the program that fetches credentials, without waiting for it. */
#include "backends/obj/obj.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* The program keeps its own time. This is for one that is frozen. */
#define TIMEOUT_NS ((FETCHER_TIMEOUT_S + 5) * SECOND)
#define EXIT_WAIT_MS 500

const char *fetcher_locate(struct settings *settings)
{
    Dl_info plugin;
    char path[PATH_MAX];
    static const char in_plugin = 0;
    if (!dladdr(&in_plugin, &plugin) || !realpath(plugin.dli_fname, path)) {
        settings_fail(settings, "OBJ cannot find its folder, which holds " FETCHER_NAME);
        return NULL;
    }
    return settings_format(settings, "%.*s/" FETCHER_NAME, (int)(strrchr(path, '/') - path), path);
}

/* The source's keys go first, where they hide the application's. */
static char **environment_for(struct settings *settings, const struct source *source)
{
    static const char *const names[CREDENTIAL_PARTS] = {
        "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"};
    size_t count = 0;
    while (settings->environment[count])
        count++;
    char **entries =
        (char **)settings_reserve(settings, (CREDENTIAL_PARTS + count + 1) * sizeof *entries);
    size_t used = 0;
    for (; entries && source->keys[ACCESS_KEY] && used < CREDENTIAL_PARTS; used++)
        entries[used] = settings_format(settings, "%s=%s", names[used],
                                        source->keys[used] ? source->keys[used] : "");
    if (entries)
        memcpy((void *)(entries + used), (const void *)settings->environment,
               count * sizeof *entries);
    return entries;
}

/* Returns an errno. The application's signal mask and ignored signals stay behind. */
static int spawn(char *const *arguments, char *const *environment, int output, pid_t *pid_out)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigset_t all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    int error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn(pid_out, arguments[0], &actions, &attributes, arguments, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

struct fetch *fetch_start(struct settings *settings, const struct account *account,
                          const struct source *source)
{
    const char *arguments[ARG_STEPS + MAX_STEPS * STEP_ARGUMENTS + 1] = {
        account->renewal.fetcher, account->region, source->sts_url, account->ca_bundle};
    size_t count = ARG_STEPS + source->step_count * STEP_ARGUMENTS;
    memcpy((void *)&arguments[ARG_STEPS], (const void *)source->steps,
           source->step_count * sizeof *source->steps);
    for (size_t i = 0; i < count; i++)
        arguments[i] = arguments[i] ? arguments[i] : "";
    char **environment = environment_for(settings, source);
    if (settings->status)
        return NULL;

    struct fetch *fetch = calloc(1, sizeof *fetch);
    int ends[2];
    int error = ENOMEM;
    if (fetch)
        error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 ? 0 : errno;
    if (fetch && !error) {
        error = spawn((char *const *)arguments, environment, ends[1], &fetch->pid);
        close(ends[1]);
        fetch->fd = ends[0];
        fetch->started_ns = clock_ns();
        if (!error)
            return fetch;
        close(ends[0]);
    }
    free(fetch);
    settings_fail(settings, "%s: cannot run %.300s: %s", source->description, arguments[0],
                  errno_text(error));
    return NULL;
}

bool fetch_has_ended(struct fetch *fetch)
{
    ssize_t got;
    do {
        got = recv(fetch->fd, fetch->answer + fetch->length,
                   sizeof fetch->answer - 1 - fetch->length, MSG_DONTWAIT);
        fetch->length += got > 0 ? (size_t)got : 0;
    } while (got > 0 && fetch->length < sizeof fetch->answer - 1);
    return got >= 0 || errno != EAGAIN || clock_ns() - fetch->started_ns > TIMEOUT_NS;
}

/* No signal is sent, since an application that reaps every child lets the id go to another. */
void fetch_free(struct fetch *fetch)
{
    if (!fetch)
        return;
    shutdown(fetch->fd, SHUT_RDWR); /* a forked child may hold it too */
    close(fetch->fd);
    for (int ms = 0; ms < EXIT_WAIT_MS && waitpid(fetch->pid, NULL, WNOHANG) == 0; ms++)
        usleep(1000);
    explicit_bzero(fetch->answer, fetch->length);
    free(fetch);
}
