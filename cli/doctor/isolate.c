#include "doctor/isolate.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "doctor/findings.h"
#include "fail.h"

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void sleep_ms(unsigned milliseconds)
{
    poll(NULL, 0, (int)milliseconds);
}

void *allocate_shared(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        fail("cannot map %zu bytes: %s", size, strerror(errno));
    return memory;
}

pid_t fork_dependent(void)
{
    /* If the caller left it ignored, no child's status could be learnt. */
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        fail("cannot start a process: %s", strerror(errno));
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent))
        _exit(EXIT_FAILURE);
    return child;
}

static bool ends_within(pid_t child, double limit_s, int *status_out)
{
    for (double deadline = seconds_now() + limit_s; seconds_now() < deadline; sleep_ms(5)) {
        if (waitpid(child, status_out, WNOHANG) == child)
            return true;
    }
    return false;
}

void isolate(const char *what, double limit_s, void (*check)(const void *), const void *argument)
{
    pid_t child = fork_dependent();
    if (child == 0) {
        findings_capture_log();
        check(argument);
        fflush(stdout);
        _exit(EXIT_SUCCESS);
    }

    int status = 0;
    bool ended = ends_within(child, limit_s, &status);
    if (!ended) {
        kill(child, SIGKILL);
        /* One that is stuck in a driver cannot even die. */
        ends_within(child, 1, &status);
    }
    unsigned failures = findings_count(FAILURE);
    findings_take_log();
    if (!ended) {
        report(FAILURE, "%s did not end within %.0f s", what, limit_s);
        advise("Look in `dmesg` for a driver that hangs. On a slow machine, raise --timeout");
    } else if (WIFSIGNALED(status)) {
        report(FAILURE, "%s died: %s", what, strsignal(WTERMSIG(status)));
        advise("Look in `dmesg` for a lack of memory, or try another UCX with KVFERRY_UCX");
    } else if (WEXITSTATUS(status) != 0 && findings_count(FAILURE) == failures) {
        report(FAILURE, "%s ended with status %d", what, WEXITSTATUS(status));
    }
}
