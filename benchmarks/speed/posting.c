/* Whether threads that post to different peers contend. Python's lock would hide that.
 *
 * Usage: posting BACKEND. Prints, as JSON, the nanoseconds for each post in the median burst of
 * 4 KiB READs: from one thread, from two of one agent with a peer each, and from two that share no
 * agent. */
#include "support.h"
#include "sys/clock.h"

#include <kvferry/kvferry.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK_BYTES 4096
#define BURST 64
#define BURSTS_PER_TURN 20
#define WANTED_BURSTS 500
#define MIN_CROSSINGS 3
#define MAX_RUN_NS (2 * SECOND)
#define MAX_METADATA_BYTES 65536

/* The peers are forked, so theirs is at the same address. */
static char pool[2][BURST][BLOCK_BYTES];
static const char *const peer_names[2] = {"first", "second"};
static const char *backend;
static atomic_uint arrivals;

struct poster {
    kvf_xfer *xfers[BURST];
    uint64_t stamps[BURSTS_PER_TURN][BURST + 1];
    bool has_company;
};

struct arrangement {
    const char *name;
    struct poster *posters[2];
    uint64_t times[WANTED_BURSTS];
    size_t count;
};

static void check(kvf_status status)
{
    if (status != KVF_OK)
        fprintf(stderr, "%s\n", kvf_last_error());
    require(status == KVF_OK, "go on");
}

static kvf_agent *start_agent(const char *name)
{
    kvf_agent *agent;
    struct kvf_agent_opts options = {.size = sizeof options, .flags = KVF_AGENT_NO_BACKENDS};
    struct kvf_desc region = {.address = (uintptr_t)pool, .length = sizeof pool};
    check(kvf_agent_create(name, &options, &agent));
    check(kvf_agent_add_backend(agent, backend, NULL, 0));
    check(kvf_memory_register(agent, KVF_MEM_DRAM, &region, 1, NULL));
    return agent;
}

/* The peer sends its metadata through the socket that is returned, and lives until that closes. */
static int fork_peer(const char *name)
{
    int sockets[2];
    require(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), "make a socket pair");
    pid_t child = fork();
    require(child >= 0, "fork");
    close(sockets[child ? 1 : 0]);
    if (child)
        return sockets[0];
    kvf_agent *agent = start_agent(name);
    void *metadata;
    size_t length;
    check(kvf_metadata_export(agent, NULL, &metadata, &length));
    require(send(sockets[1], metadata, length, 0) == (ssize_t)length, "send the metadata");
    recv(sockets[1], metadata, 1, 0);
    kvf_agent_destroy(agent);
    _Exit(EXIT_SUCCESS);
}

static void add_peer(int socket, kvf_agent *agents[2])
{
    static char metadata[MAX_METADATA_BYTES];
    ssize_t length = recv(socket, metadata, sizeof metadata, 0);
    require(length > 0, "receive a peer's metadata");
    for (size_t i = 0; i < 2; i++)
        check(kvf_peer_add(agents[i], metadata, (size_t)length, NULL));
}

static void make_requests(struct poster *poster, kvf_agent *agent, size_t peer)
{
    for (size_t i = 0; i < BURST; i++) {
        struct kvf_desc block = {.address = (uintptr_t)pool[peer][i], .length = BLOCK_BYTES};
        check(kvf_xfer_create(agent, KVF_READ, KVF_MEM_DRAM, &block, peer_names[peer], KVF_MEM_DRAM,
                              &block, 1, NULL, &poster->xfers[i]));
    }
}

static void *post_bursts(void *argument)
{
    struct poster *poster = argument;
    for (size_t burst = 0; burst < BURSTS_PER_TURN; burst++) {
        if (poster->has_company)
            barrier_wait(&arrivals);
        poster->stamps[burst][0] = clock_ns();
        for (size_t i = 0; i < BURST; i++) {
            kvf_status status = kvf_xfer_post(poster->xfers[i]);
            poster->stamps[burst][i + 1] = clock_ns();
            check(status == KVF_IN_PROGRESS ? KVF_OK : status);
        }
        for (size_t i = 0; i < BURST; i++)
            check(kvf_xfer_wait(poster->xfers[i], -1));
    }
    return NULL;
}

/* With few cores the threads often run one after the other, which would show no contention. So a
 * burst counts only if the other thread got on during several of its posts. */
static bool are_interleaved(const uint64_t *ours, const uint64_t *theirs)
{
    size_t crossings = 0;
    for (size_t i = 0, other = 0; i < BURST; i++) {
        while (other < BURST && theirs[other] < ours[i])
            other++;
        crossings += theirs[other] >= ours[i] && theirs[other] < ours[i + 1];
    }
    return crossings >= MIN_CROSSINGS;
}

static void take_turn(struct arrangement *arrangement)
{
    struct poster *first = arrangement->posters[0], *second = arrangement->posters[1];
    pthread_t thread;
    first->has_company = second != NULL;
    if (second) {
        second->has_company = true;
        require(!pthread_create(&thread, NULL, post_bursts, second), "start a thread");
    }
    post_bursts(first);
    if (second)
        pthread_join(thread, NULL);
    for (size_t burst = 0; burst < BURSTS_PER_TURN && arrangement->count < WANTED_BURSTS; burst++) {
        const uint64_t *stamps = first->stamps[burst];
        if (!second || are_interleaved(stamps, second->stamps[burst]))
            arrangement->times[arrangement->count++] = (stamps[BURST] - stamps[0]) / BURST;
    }
}

int main(int argc, char **argv)
{
    require(argc == 2, "start without the name of a backend");
    backend = argv[1];
    int sockets[2];
    for (size_t peer = 0; peer < 2; peer++)
        sockets[peer] = fork_peer(peer_names[peer]);
    alarm(TIMEOUT_S);
    kvf_agent *agents[2] = {start_agent("poster"), start_agent("apart")};
    for (size_t peer = 0; peer < 2; peer++)
        add_peer(sockets[peer], agents);

    static struct poster first, second, apart;
    make_requests(&first, agents[0], 0);
    make_requests(&second, agents[0], 1);
    make_requests(&apart, agents[1], 1);
    static struct arrangement arrangements[3] = {
        {.name = "one thread", .posters = {&first}},
        {.name = "two threads", .posters = {&first, &second}},
        {.name = "two agents", .posters = {&first, &apart}},
    };
    bool wants_more = true;
    for (uint64_t end = clock_ns() + MAX_RUN_NS; wants_more && clock_ns() < end;) {
        wants_more = false;
        for (struct arrangement *each = arrangements; each < arrangements + 3; each++) {
            take_turn(each);
            wants_more |= each->count < WANTED_BURSTS;
        }
    }
    for (size_t i = 0; i < 3; i++) {
        struct arrangement *each = &arrangements[i];
        require(each->count > 0, "get two threads to post at once; that needs two idle cores");
        printf("%s\"%s\": %g, \"%s, bursts\": %zu", i ? ", " : "{", each->name,
               (double)median_of(each->times, each->count), each->name, each->count);
    }
    puts("}");

    for (size_t i = 0; i < 2; i++) {
        kvf_agent_destroy(agents[i]);
        close(sockets[i]);
    }
    while (wait(NULL) > 0) {
    }
    return 0;
}
