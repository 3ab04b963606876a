/* What the machine allows for scattered blocks: a copy by two threads, what one thread can read,
 * or a bare loopback socket.
 *
 * Usage: limits copy|read|socket POOL_BYTES. Each line of input holds a block size and a count,
 * and is answered with the GB/s of each method, as JSON. */
#include "base/util.h"
#include "limit_methods.h"
#include "support.h"
#include "sys/clock.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_POOL_BYTES (512 * MIB)
#define TIMED_REQUESTS 3

static struct request request;
static size_t pool_bytes;
static uint64_t draws;
static atomic_uint arrivals;
static uint64_t second_start;

static char *new_pool(void)
{
    uint64_t *pool =
        mmap(NULL, pool_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pool != MAP_FAILED, "map a pool");
    madvise(pool, pool_bytes, MADV_NOHUGEPAGE);
    for (size_t i = 0; i < pool_bytes / sizeof *pool; i++)
        pool[i] = ++draws;
    return (char *)pool;
}

static void pick_blocks(char *pool, char **blocks)
{
    static uint32_t order[MAX_POOL_BYTES / MIN_BLOCK_BYTES];
    size_t total = pool_bytes / request.block;
    for (size_t i = 0; i < total; i++)
        order[i] = (uint32_t)i;
    for (size_t i = 0; i < request.count && i < total; i++) {
        size_t other = i + mix_u64(++draws) % (total - i);
        blocks[i] = pool + order[other] * request.block;
        order[other] = order[i];
    }
}

static void *run_second_thread(void *argument)
{
    const struct method *method = argument;
    barrier_wait(&arrivals);
    second_start = clock_ns();
    method->run(&request, 1);
    barrier_wait(&arrivals);
    return NULL;
}

static uint64_t time_request(const struct method *method, char *pools[2])
{
    pick_blocks(pools[0], request.from);
    pick_blocks(pools[1], request.to);
    request.claimed_bytes = 0;
    const bool has_second = method->has_destination;
    pthread_t second;
    if (has_second) {
        require(!pthread_create(&second, NULL, run_second_thread, (void *)method),
                "start a thread");
        barrier_wait(&arrivals);
    }
    uint64_t start = clock_ns();
    method->run(&request, 0);
    if (has_second) {
        barrier_wait(&arrivals);
        start = min_u64(start, second_start);
    }
    uint64_t elapsed = clock_ns() - start;
    if (has_second)
        pthread_join(second, NULL);
    return elapsed;
}

static double gigabytes_per_second(const struct method *method, char *pools[2])
{
    uint64_t times[TIMED_REQUESTS];
    for (size_t i = 0; i < TIMED_REQUESTS; i++)
        times[i] = time_request(method, pools);
    for (size_t i = 0; method->has_destination && i < request.count; i++)
        require(!memcmp(request.to[i], request.from[i], request.block), "find the bytes moved");
    return (double)(request.count * request.block) / (double)median_of(times, TIMED_REQUESTS);
}

static int new_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)),
            "make a socket");
    return fd;
}

static void connect_over_loopback(int sockets[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int listener = new_socket();
    sockets[0] = new_socket();
    require(!bind(listener, any, length) && !listen(listener, 1) &&
                !getsockname(listener, any, &length) && !connect(sockets[0], any, length),
            "connect over loopback");
    sockets[1] = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    require(sockets[1] >= 0, "accept");
    close(listener);
}

static void answer(const char *limit, const char *question, char *pools[2])
{
    char *rest;
    request.block = strtoull(question, &rest, 10);
    request.count = strtoull(rest, NULL, 10);
    require(request.block && request.block % MIN_BLOCK_BYTES == 0 && request.count &&
                request.count <= min_u64(MAX_BLOCKS, pool_bytes / request.block),
            "take that request: it needs blocks of a multiple of 512 bytes that fit the pool");
    const char *separator = "";
    for (const struct method *method = methods; method->limit; method++) {
        if (strcmp(method->limit, limit) != 0)
            continue;
        printf("%s\"GB/s %s\": %g", separator, method->name, gigabytes_per_second(method, pools));
        separator = ", ";
    }
    require(*separator, "measure a limit of that name");
}

int main(int argc, char **argv)
{
    pool_bytes = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    require(pool_bytes && pool_bytes <= MAX_POOL_BYTES,
            "start without the name of a limit, and a pool's bytes up to 512 MiB");
    char *pools[2] = {new_pool(), new_pool()};
    connect_over_loopback(request.sockets);
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        alarm(TIMEOUT_S);
        printf("{");
        if (*line != '\n')
            answer(argv[1], line, pools);
        alarm(0);
        puts("}");
        fflush(stdout);
    }
    return 0;
}
