/* Starts all of a run's processes on this host, and ties their lives together. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/door.h"

static pid_t children[MAX_RANKS];

static void die_with_parent(pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0)
        fail("cannot tie a process to the first initiator: %s", strerror(errno));
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
}

static void *reap(void *argument)
{
    const struct group *group = argument;
    for (uint64_t left = group->size - 1; left > 0;) {
        int status;
        pid_t child = wait(&status);
        if (child < 0 && errno != EINTR)
            fail("cannot wait for the other processes: %s", strerror(errno));
        for (uint64_t rank = 1; rank < group->size; rank++) {
            if (children[rank] != child)
                continue;
            const char *name = role_name(role_of(group->flags, rank));
            if (WIFSIGNALED(status))
                fail("the %s process died: %s", name, strsignal(WTERMSIG(status)));
            if (WEXITSTATUS(status) != 0)
                fail("the %s process failed", name);
            left--;
        }
    }
    return NULL;
}

static void make_pair(int fds[2])
{
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) != 0)
        fail("cannot create a socket pair: %s", strerror(errno));
}

void group_fork(struct group *group)
{
    const struct flags *flags = group->flags;
    /* If our caller ignored this signal, the children's statuses would be thrown away. */
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    group->size = rank_count(flags);
    for (uint64_t rank = 1; rank < group->size; rank++) {
        int talk[2];
        int pulse[2];
        /* The network's limit is measured on the socket to the first target. */
        bool wants_tcp = rank == process_count(flags, INITIATOR) && flags->output != FORMAT_TABLE;
        if (!wants_tcp || !door_make_loopback_pair(talk))
            make_pair(talk);
        make_pair(pulse);

        /* Both keep both ends open, so that a death is reported once, and with its cause. */
        children[rank] = fork();
        if (children[rank] < 0)
            fail("cannot start a process: %s", strerror(errno));
        if (children[rank] == 0) {
            die_with_parent(parent);
            group->rank = rank;
            group->ties[0] = (struct tie){talk[1], pulse[1]};
            return;
        }
        group->ties[rank] = (struct tie){talk[0], pulse[0]};
    }
    group->has_children = true;
    group->reaper = start_thread(reap, group);
}
