#include "backends/obj/fetcher/answer.h"

#include "backends/obj/fetcher/protocol.h"

#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

/* Under the lock of stdout, which whoever answers keeps for good. */
static const char *subject = FETCHER_NAME, *subject_server;

void answer_set_subject(const char *description, const char *server)
{
    flockfile(stdout);
    subject = description;
    subject_server = server;
    funlockfile(stdout);
}

static void print_subject(void)
{
    flockfile(stdout);
    printf("%s%s%s: ", subject, subject_server ? ", at " : "",
           subject_server ? subject_server : "");
}

/* Leaves alone what a credential_process has started for later, such as an agent. */
static _Noreturn void finish(void)
{
    fflush(stdout);
    shutdown(STDOUT_FILENO, SHUT_WR);
    _exit(0);
}

void fail(const char *format, ...)
{
    print_subject();
    va_list values;
    va_start(values, format);
    vprintf(format, values);
    va_end(values);
    finish();
}

static void print_field(struct aws_byte_cursor text)
{
    printf("%.*s%c", (int)text.len, text.len ? (const char *)text.ptr : "", '\0');
}

void succeed(const struct aws_credentials *credentials, uint64_t expiry_s)
{
    flockfile(stdout);
    print_field(aws_credentials_get_access_key_id(credentials));
    print_field(aws_credentials_get_secret_access_key(credentials));
    print_field(aws_credentials_get_session_token(credentials));
    printf("%" PRIu64 "%c", expiry_s, '\0');
    finish();
}

static void *watch(void *unused)
{
    (void)unused;
    struct pollfd output = {.fd = STDOUT_FILENO, .events = POLLRDHUP};
    int ready = poll(&output, 1, FETCHER_TIMEOUT_S * 1000);
    flockfile(stdout);
    if (!ready) {
        print_subject();
        printf("no answer came in %d s", FETCHER_TIMEOUT_S);
        fflush(stdout);
    }
    kill(-getpid(), SIGKILL);
    _exit(1);
}

void answer_watch(void)
{
    pthread_t watcher;
    /* With a terminal, a credential_process that prompts would stop the group, watcher and all. */
    if (setsid() < 0 || pthread_create(&watcher, NULL, watch, NULL) != 0)
        fail("cannot start a thread in a session of its own");
}
