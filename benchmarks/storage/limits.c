/* How fast two threads read a file in the page cache, with no library in the way.
 * Each line of input holds a block size and a count, and is answered with the seconds, as JSON.
 *
 * Usage: storage_limits FILE calls|mapped. The first makes a pread for each block. The
 * second copies from a mapping, with no system call; a file that shrank would kill it. */
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct request {
    int file;
    char *pool, *mapping; /* without a mapping it makes calls */
    size_t block, count, blocks_in_file;
    size_t round;
};

struct half {
    const struct request *request;
    size_t first;
};

static void need(bool condition, const char *what)
{
    if (!condition) {
        perror(what);
        exit(EXIT_FAILURE);
    }
}

/* Distinct and scattered, since the steps are primes. */
static size_t place(const struct request *request, size_t index, size_t step)
{
    return (request->round * request->count + index) * step % request->blocks_in_file *
           request->block;
}

static void *move_half(void *argument)
{
    const struct half *half = argument;
    const struct request *request = half->request;
    size_t block = request->block;
    for (size_t i = half->first; i < request->count; i += 2) {
        char *memory = request->pool + place(request, i, 1000003);
        size_t offset = place(request, i, 7919);
        if (request->mapping)
            memcpy(memory, request->mapping + offset, block);
        else
            need(pread(request->file, memory, block, (off_t)offset) == (ssize_t)block, "pread");
    }
    return NULL;
}

static double now(void)
{
    struct timespec moment;
    clock_gettime(CLOCK_MONOTONIC, &moment);
    return (double)moment.tv_sec + (double)moment.tv_nsec / 1e9;
}

static double seconds_for(const struct request *request)
{
    struct half halves[] = {{request, 0}, {request, 1}};
    pthread_t other;
    double start = now();
    need(pthread_create(&other, NULL, move_half, &halves[1]) == 0, "pthread_create");
    move_half(&halves[0]);
    pthread_join(other, NULL);
    return now() - start;
}

static char *map(size_t bytes, int flags, int file)
{
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags | MAP_POPULATE, file, 0);
    need(memory != MAP_FAILED, "mmap");
    return memory;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: storage_limits FILE calls|mapped\n", stderr);
        return 2;
    }
    struct request request = {.file = open(argv[1], O_RDWR)};
    need(request.file >= 0, argv[1]);
    size_t bytes = (size_t)lseek(request.file, 0, SEEK_END);
    request.pool = map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    request.mapping = strcmp(argv[2], "mapped") == 0 ? map(bytes, MAP_SHARED, request.file) : NULL;
    for (char line[64]; fgets(line, sizeof line, stdin); request.round++) {
        char *numbers;
        request.block = strtoull(line, &numbers, 10);
        request.count = strtoull(numbers, NULL, 10);
        need(request.block && request.block <= bytes, "the block size");
        request.blocks_in_file = bytes / request.block;
        printf("{\"seconds\": %.9f}\n", seconds_for(&request));
        fflush(stdout);
    }
    return 0;
}
