/* The answers of a TCPStore and of a listener. No connection is made: the calls on a socket are
 * replaced, and each read takes the next answer. */
#include "fuzz.h"

#include "metadata/exchange/client.h"
#include "metadata/exchange/driver.h"
#include "metadata/exchange/frame.h"

#include <poll.h>
#include <sys/socket.h>

#define ANSWER(text) {text, sizeof(text) - 1}
#define PONG ANSWER("RFVK")
#define PRESENT ANSWER("\0")
#define NUMBER(low_byte) ANSWER(low_byte "\0\0\0\0\0\0\0")
#define HEAD(low_byte, command) ANSWER(low_byte "\0\0\0\0\0\0\0" FRAME_MAGIC command)

static struct tamperer tamperer;
static const struct kvf_bytes *next_answer;
static struct writer answer;
static size_t answered;
static char *secret;
static kvf_agent *agent;

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length);
int __wrap_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *left, const void *mask);
ssize_t __wrap_send(int fd, const void *data, size_t length, int flags);
ssize_t __wrap_recv(int fd, void *to, size_t room, int flags);

int __wrap_connect(int fd, const struct sockaddr *address, socklen_t length)
{
    (void)fd, (void)address, (void)length;
    return 0;
}

/* Nothing comes unasked, and whatever is waited for comes at once. */
int __wrap_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *left, const void *mask)
{
    (void)mask;
    if (!count || (left && !left->tv_sec && !left->tv_nsec))
        return 0;
    fds[0].revents = fds[0].events;
    return 1;
}

ssize_t __wrap_send(int fd, const void *data, size_t length, int flags)
{
    (void)fd, (void)data, (void)flags;
    return (ssize_t)length;
}

ssize_t __wrap_recv(int fd, void *to, size_t room, int flags)
{
    (void)fd, (void)flags;
    if (answered == answer.length && next_answer->data) {
        free(answer.data);
        answer = tamper(&tamperer, *next_answer++);
        answered = 0;
    }
    size_t length = min_u64(room, answer.length - answered);
    if (length)
        memcpy(to, answer.data + answered, length);
    answered += length;
    return (ssize_t)length;
}

static void answer_with(const struct kvf_bytes *answers)
{
    next_answer = answers;
    answered = answer.length;
}

#define ANSWER_WITH(...) answer_with((const struct kvf_bytes[]){__VA_ARGS__, {NULL, 0}})

static bool ask_tcpstore(void)
{
    const struct store_driver *driver = &tcpstore_driver;
    const struct store_config config = {.endpoints = (char[]){"127.0.0.1:1"},
                                        .timeout_ns = 60 * SECOND};
    void *store = NULL;
    require(driver->open(&config, -1, &store) == KVF_OK);

    uint64_t token = 0;
    ANSWER_WITH(PONG, PRESENT, NUMBER("\2"), ANSWER("42"));
    bool succeeded = went_well(driver->read_marker(store, "peer", &token)) && token == 42;

    struct writer blob = {0};
    ANSWER_WITH(PRESENT, NUMBER("\4"), ANSWER("blob"));
    succeeded &= went_well(driver->read(store, "peer", "metadata", &blob)) && blob.length == 4;
    free(blob.data);

    ANSWER_WITH(NUMBER("\1"), NUMBER("\1"), PONG);
    succeeded &= went_well(driver->erase_marker(store, "peer", 42));

    struct key_part erased = {""};
    ANSWER_WITH(PONG, NUMBER("\1"), PRESENT, PRESENT, NUMBER("\4"), ANSWER("peer"));
    succeeded &= went_well(driver->watch(store)) &&
                 went_well(driver->next_erased(store, -1, NEVER, &erased)) &&
                 strcmp(erased.text, "peer") == 0;
    driver->close(store);
    return succeeded;
}

static bool ask_listener(void)
{
    const struct host_port listener = {"127.0.0.1", 1};
    struct writer blob = {0};
    ANSWER_WITH(HEAD("\21", "LOAD"), ANSWER("blob"));
    bool succeeded =
        went_well(client_fetch(&listener, NULL, -1, IO_TIMEOUT_NS, &blob)) && blob.length == 4;

    ANSWER_WITH(HEAD("\16", "DONE"), PRESENT);
    succeeded &= went_well(client_invalidate(&listener, NULL, agent));

    const struct token zeros = {0};
    const struct frame_head dare = frame_head("DARE", sizeof zeros);
    const struct frame_head proof = frame_head("AUTH", sizeof zeros);
    ANSWER_WITH({&dare, sizeof dare}, {&zeros, sizeof zeros}, {&proof, sizeof proof},
                {&zeros, sizeof zeros}, HEAD("\21", "LOAD"), ANSWER("blob"));
    require(!went_well(client_fetch(&listener, secret, -1, IO_TIMEOUT_NS, &blob)));
    free(blob.data);
    return succeeded;
}

void fuzz_prepare(void)
{
    agent = make_agent("client", "TCP", NULL, 0);
    setenv("KVFERRY_SECRET", "a secret that the listener lacks", 1);
    require(secret_load(&secret) == KVF_OK);
}

bool fuzz_succeeds(struct kvf_bytes input)
{
    tamperer = tamperer_from(input);
    bool succeeded = ask_listener();
    return ask_tcpstore() && succeeded;
}
