/* Starts all of a run's processes on this host, so that they all end if one dies. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/listener.h"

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
    /* If our caller ignored SIGCHLD, the children's statuses would be thrown away. */
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    group->size = rank_count(flags);
    for (uint64_t rank = 1; rank < group->size; rank++) {
        int control[2];
        int heartbeat[2];
        /* The network's limit is measured on the socket to the first target. */
        bool wants_tcp = rank == process_count(flags, INITIATOR) && flags->output != FORMAT_TABLE;
        if (!wants_tcp || !listener_make_loopback_pair(control))
            make_pair(control);
        make_pair(heartbeat);

        /* Parent and child keep both ends open, so that a death is reported once, and with its
         * cause. */
        children[rank] = fork();
        if (children[rank] < 0)
            fail("cannot start a process: %s", strerror(errno));
        if (children[rank] == 0) {
            die_with_parent(parent);
            group->rank = rank;
            group->sockets[0] = (struct rank_sockets){control[1], heartbeat[1]};
            return;
        }
        group->sockets[rank] = (struct rank_sockets){control[0], heartbeat[0]};
    }
    group->has_children = true;
    group->reaper = start_thread(reap, group);
}
