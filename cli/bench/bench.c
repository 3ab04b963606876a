/* Starts the two processes of `kvferry bench`, and ties their lives together. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/side.h"
#include "commands.h"
#include "fail.h"

static void die_with_parent(pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0)
        fail("cannot tie the target to the initiator: %s", strerror(errno));
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
}

/* On a thread of its own, so that the target's death ends the run whatever that is waiting for. */
static void *watch_target(void *pid)
{
    int status;
    while (waitpid(*(pid_t *)pid, &status, 0) < 0) {
        if (errno != EINTR)
            fail("cannot wait for the target process: %s", strerror(errno));
    }
    if (WIFSIGNALED(status))
        fail("the target process died: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) != 0)
        fail("the target process failed");
    return NULL;
}

static void run_both_sides(const struct flags *flags)
{
    struct channel to_target;
    struct channel to_initiator;
    channel_create(&to_target, &to_initiator);

    /* If our caller ignored this signal, the target's status would be thrown away. */
    signal(SIGCHLD, SIG_DFL);
    pid_t initiator = getpid();
    pid_t target = fork();
    if (target < 0)
        fail("cannot start the target process: %s", strerror(errno));
    if (target == 0) {
        /* to_target stays open, or the target would add its own complaint to the initiator's. */
        die_with_parent(initiator);
        target_run(flags, to_initiator);
        return;
    }
    close(to_initiator.fd);

    pthread_t watcher;
    int error = pthread_create(&watcher, NULL, watch_target, &target);
    if (error != 0)
        fail("cannot start a thread: %s", strerror(error));
    initiator_run(flags, to_target);
    pthread_join(watcher, NULL);
}

void bench_command(int argc, char **argv)
{
    struct flags flags = flags_parse(argc, argv);
    if (flags.help) {
        flags_print_help();
    } else {
        sweep_check(&flags);
        if (flags_name_storage(&flags))
            storage_run(&flags);
        else
            run_both_sides(&flags);
    }
    free(flags.params);
}
