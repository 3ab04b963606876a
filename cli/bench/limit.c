/* Each method of moving the blocks runs a few rounds. The limit is the best of their medians. */
#include "bench/limit.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/channel.h"
#include "bench/workload.h"

#define ROUNDS 5
#define ROUND_US 50000 /* at the row's own speed */
#define LARGEST_ROUND (128 * MIB)
#define CHUNK_BYTES ((size_t)256 << 10)
#define MAX_SPANS 1024

struct baseline {
    struct workload workload;
    uint64_t repeats; /* of the list, in a round */
    int method;

    /* For the copy. */
    atomic_int arrived;
    uint64_t start_ns[2];
    uint64_t end_ns[2];

    /* For the socket. */
    uint64_t other_rank;
    int fd;
    unsigned char *chunk;
};

static int compare(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

/* The methods take turns, so that a slow spell of the machine falls on all alike. */
static double best_median(struct baseline *baseline, int methods,
                          uint64_t (*time_round)(struct baseline *))
{
    double rates[COPY_METHOD_COUNT][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        for (baseline->method = 0; baseline->method < methods; baseline->method++) {
            workload_advance(&baseline->workload);
            double bytes = (double)(baseline->workload.bytes * baseline->repeats);
            rates[baseline->method][round] = bytes / (double)larger(time_round(baseline), 1);
        }
    }
    double best = 0;
    for (int method = 0; method < methods; method++) {
        qsort(rates[method], ROUNDS, sizeof(double), compare);
        if (rates[method][ROUNDS / 2] > best)
            best = rates[method][ROUNDS / 2];
    }
    workload_destroy(&baseline->workload);
    return best;
}

/* ---- One copy, by two threads ---- */

static void copy_half(struct baseline *baseline, size_t half)
{
    size_t first = half * baseline->workload.count / 2;
    size_t end = (half + 1) * baseline->workload.count / 2;
    atomic_fetch_add(&baseline->arrived, 1);
    while (atomic_load(&baseline->arrived) < 2) {
    }
    baseline->start_ns[half] = now_ns();
    for (uint64_t i = 0; i < baseline->repeats; i++)
        copy_pieces(baseline->workload.pieces + first, end - first,
                    (enum copy_method)baseline->method);
    baseline->end_ns[half] = now_ns();
}

static void *copy_second_half(void *baseline)
{
    copy_half(baseline, 1);
    return NULL;
}

static uint64_t time_copy(struct baseline *baseline)
{
    atomic_store(&baseline->arrived, 0);
    pthread_t thread = start_thread(copy_second_half, baseline);
    copy_half(baseline, 0);
    pthread_join(thread, NULL);
    return larger(baseline->end_ns[0], baseline->end_ns[1]) -
           smaller(baseline->start_ns[0], baseline->start_ns[1]);
}

static struct limit measure_copy(const struct side *side, uint64_t bytes)
{
    /* The copy needs a third buffer, which is not worth running out of memory for. */
    uint64_t affordable = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / 4;
    if (workload_cycle_bytes(side) > affordable)
        return (struct limit){0};
    struct baseline baseline = {
        .workload = workload_create(side, smaller(bytes, workload_cycle_bytes(side)), true)};
    bool is_cycle = baseline.workload.bytes == workload_cycle_bytes(side);
    baseline.repeats = is_cycle ? smaller(bytes / baseline.workload.bytes, 1 << 16) : 1;
    return (struct limit){"copy", best_median(&baseline, COPY_METHOD_COUNT, time_copy)};
}

/* ---- One TCP connection, with a thread at each end ---- */

enum socket_method {
    PACKED_STREAMING, /* copied through a chunk at each end, and from there past the cache */
    PACKED_CACHED,
    VECTORED, /* the kernel is handed the blocks */
    SOCKET_METHOD_COUNT
};

/* Points each piece at its place in a chunk, in the direction of this end's copy. */
static void aim_at_chunk(const struct baseline *baseline, bool sends)
{
    size_t used = 0;
    for (size_t i = 0; i < baseline->workload.count; i++) {
        struct piece *piece = &baseline->workload.pieces[i];
        if (used + piece->length > CHUNK_BYTES)
            used = 0;
        piece->to = sends ? baseline->chunk + used : piece->from;
        piece->from = sends ? piece->from : baseline->chunk + used;
        used += piece->length;
    }
}

static bool move_packed(const struct baseline *baseline, bool sends)
{
    const struct workload *workload = &baseline->workload;
    for (size_t first = 0, end = 0; first < workload->count; first = end) {
        size_t bytes = 0;
        while (end < workload->count && bytes + workload->pieces[end].length <= CHUNK_BYTES)
            bytes += workload->pieces[end++].length;
        if (!sends && !channel_receive(baseline->fd, baseline->chunk, bytes, -1))
            return false;
        bool streams = !sends && baseline->method == PACKED_STREAMING;
        copy_pieces(workload->pieces + first, end - first, streams ? COPY_STREAMING : COPY_CACHED);
        if (sends && !channel_send(baseline->fd, baseline->chunk, bytes))
            return false;
    }
    return true;
}

static bool move_spans(int fd, struct iovec *spans, size_t count, bool sends)
{
    while (count > 0) {
        struct msghdr header = {.msg_iov = spans, .msg_iovlen = count};
        ssize_t moved =
            sends ? sendmsg(fd, &header, MSG_NOSIGNAL) : recvmsg(fd, &header, MSG_WAITALL);
        if (moved == 0)
            errno = ECONNRESET;
        if (moved <= 0 && errno != EINTR)
            return false;
        size_t done = moved > 0 ? (size_t)moved : 0;
        for (; count > 0 && done >= spans->iov_len; count--)
            done -= spans++->iov_len;
        if (count > 0)
            *spans = (struct iovec){(char *)spans->iov_base + done, spans->iov_len - done};
    }
    return true;
}

static bool move_vectored(const struct baseline *baseline, bool sends)
{
    const struct piece *piece = baseline->workload.pieces;
    const struct piece *end = piece + baseline->workload.count;
    while (piece < end) {
        struct iovec spans[MAX_SPANS];
        size_t count = 0;
        for (size_t bytes = 0; piece < end && count < MAX_SPANS && bytes < 4 * CHUNK_BYTES;
             bytes += piece++->length) {
            if (count > 0 && piece[-1].from + piece[-1].length == piece->from)
                spans[count - 1].iov_len += piece->length;
            else
                spans[count++] = (struct iovec){piece->from, piece->length};
        }
        if (!move_spans(baseline->fd, spans, count, sends))
            return false;
    }
    return true;
}

/* Rank 0 times from its start message until the other end's done message. */
static uint64_t time_socket(struct baseline *baseline)
{
    const struct side *side = baseline->workload.side;
    bool sends = side_is_source(side);
    bool leads = side->role == INITIATOR;
    if (baseline->method != VECTORED)
        aim_at_chunk(baseline, sends);
    char word = 0;
    int fd = baseline->fd;
    bool is_well = leads ? channel_receive(fd, &word, 1, -1) : channel_send(fd, &word, 1);
    uint64_t start_ns = now_ns();
    is_well = is_well && (leads ? channel_send(fd, &word, 1) : channel_receive(fd, &word, 1, -1)) &&
              (baseline->method == VECTORED ? move_vectored : move_packed)(baseline, sends) &&
              (leads ? channel_receive(fd, &word, 1, -1) : channel_send(fd, &word, 1));
    if (!is_well)
        group_lose(side->group, baseline->other_rank);
    return now_ns() - start_ns;
}

static struct limit measure_socket(const struct side *side, uint64_t bytes)
{
    uint64_t other_rank = side->role == INITIATOR ? process_count(side->flags, INITIATOR) : 0;
    int fd = side->group->sockets[other_rank].control;
    int domain = AF_UNIX;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    if (domain == AF_UNIX)
        return (struct limit){0};

    _Alignas(MAX_PIECE_BYTES) static unsigned char chunk[CHUNK_BYTES];
    struct baseline baseline = {.workload = workload_create(side, bytes, false),
                                .repeats = 1,
                                .other_rank = other_rank,
                                .fd = fd,
                                .chunk = chunk};
    return (struct limit){"socket", best_median(&baseline, SOCKET_METHOD_COUNT, time_socket)};
}

struct limit limit_measure(const struct side *side, const struct measurement *first)
{
    struct limit limit = {0};
    if (!first->wants_limit || flags_name_vram(side->flags))
        return limit;
    uint64_t rank = side->group->rank;
    uint64_t bytes = smaller((uint64_t)(first->bytes / first->wall_us * ROUND_US), LARGEST_ROUND);
    if (first->route == KVF_ROUTE_SHARED_MEMORY && rank == 0)
        limit = measure_copy(side, larger(bytes, 32 * MIB));
    if (first->route == KVF_ROUTE_RELAY &&
        (rank == 0 || rank == process_count(side->flags, INITIATOR)))
        limit = measure_socket(side, larger(bytes, 4 * MIB));
    /* Keeps the others from filling their buffers meanwhile. */
    group_barrier(side->group, "measure the limit");
    return limit;
}
