/* What the machine allows for scattered blocks, with no protocol in the way: one copy by two
 * threads, and a bare loopback socket. The work has the shape that docs/performance.md gives. */
#include "base/util.h"
#include "memory/copy.h"
#include "sys/clock.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define POOL_BYTES (512 * MIB)
#define REQUEST_BYTES (128 * MIB)
#define MOST_BLOCKS 65536
#define CHUNK_BYTES (240 * KIB)
#define PAGE_BYTES 4096
#define ROUNDS 9

struct request {
    size_t block, count;
    char *from[MOST_BLOCKS], *to[MOST_BLOCKS];
    int sockets[2];
};

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    perror(what);
    _Exit(1);
}

static char *new_pool(void)
{
    char *pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pool != MAP_FAILED, "mmap");
    madvise(pool, POOL_BYTES, MADV_NOHUGEPAGE);
    return memset(pool, 1, POOL_BYTES);
}

static void pick_blocks(char *pool, const struct request *request, uint64_t seed, char **blocks)
{
    static uint32_t order[POOL_BYTES / 512];
    size_t total = POOL_BYTES / request->block;
    for (size_t i = 0; i < total; i++)
        order[i] = (uint32_t)i;
    for (size_t i = 0; i < request->count && i < total; i++) {
        size_t other = i + mix_u64((seed << 32) + i) % (total - i);
        blocks[i] = pool + order[other] * request->block;
        order[other] = order[i];
    }
}

static void copy_half(const struct request *request, size_t half)
{
    const size_t ahead = 8;
    for (size_t i = half * request->count / 2; i < (half + 1) * request->count / 2; i++) {
        if (i + ahead < request->count) {
            __builtin_prefetch(request->from[i + ahead]);
            __builtin_prefetch(request->to[i + ahead]);
        }
        /* Below a page, the fence after a streaming copy costs more than it saves. */
        copy_block(request->to[i], request->from[i], request->block, request->block > PAGE_BYTES);
    }
}

static void stream_half(const struct request *request, size_t receiving)
{
    static _Alignas(PAGE_BYTES) char buffers[2][CHUNK_BYTES];
    char *buffer = buffers[receiving];
    char *const *blocks = receiving ? request->to : request->from;
    const size_t total = request->count * request->block;
    for (size_t at = 0; at < total;) {
        struct span spans[CHUNK_BYTES / 512];
        size_t count = 0;
        size_t bytes = min_u64(CHUNK_BYTES, total - at);
        for (size_t end = at + bytes; at < end; at += spans[count++].length) {
            size_t offset = at % request->block;
            spans[count] = (struct span){blocks[at / request->block] + offset,
                                         min_u64(request->block - offset, end - at)};
        }
        if (receiving) {
            require(recv(request->sockets[1], buffer, bytes, MSG_WAITALL) == (ssize_t)bytes,
                    "recv");
            scatter(buffer, spans, count, true);
        } else {
            gather(buffer, spans, count, false);
            require(send(request->sockets[0], buffer, bytes, 0) == (ssize_t)bytes, "send");
        }
    }
}

struct half {
    void (*run)(const struct request *request, size_t half);
    const struct request *request;
};

static void *run_second_half(void *argument)
{
    const struct half *half = argument;
    half->run(half->request, 1);
    return NULL;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_gbps(struct request *request, char *pools[2],
                          void (*run)(const struct request *, size_t))
{
    double rates[ROUNDS];
    for (uint64_t round = 0; round < ROUNDS; round++) {
        pick_blocks(pools[0], request, 2 * round, request->from);
        pick_blocks(pools[1], request, 2 * round + 1, request->to);
        struct half half = {run, request};
        pthread_t thread;
        uint64_t start = clock_ns();
        require(pthread_create(&thread, NULL, run_second_half, &half) == 0, "pthread_create");
        run(request, 0);
        pthread_join(thread, NULL);
        rates[round] = (double)(request->count * request->block) / (double)(clock_ns() - start);
    }
    qsort(rates, ROUNDS, sizeof *rates, compare);
    return rates[ROUNDS / 2];
}

static int new_socket(void)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(fd >= 0, "socket");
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
            "loopback");
    sockets[1] = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    require(sockets[1] >= 0, "accept");
}

int main(void)
{
    static struct request request;
    char *pools[2] = {new_pool(), new_pool()};
    connect_over_loopback(request.sockets);
    printf("%9s %20s %12s   (GB/s)\n", "block", "copy by two threads", "bare socket");
    for (request.block = 512; request.block <= 2 * MIB; request.block *= 8) {
        request.count = min_u64(REQUEST_BYTES / request.block, MOST_BLOCKS);
        double copy = median_gbps(&request, pools, copy_half);
        printf("%9zu %20.2f %12.2f\n", request.block, copy,
               median_gbps(&request, pools, stream_half));
    }
    return 0;
}
