#include "limit_methods.h"

#include "base/util.h"
#include "device/host/copy.h"
#include "support.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define CHUNK_BYTES (240 * KIB)
#define MAX_SPANS (CHUNK_BYTES / MIN_BLOCK_BYTES + 1)
#define BLOCKS_AHEAD 8
#define BYTES_AHEAD (4 * KIB)

static _Alignas(4096) char buffers[2][CHUNK_BYTES];

struct chunk {
    size_t bytes, count;
    struct span spans[MAX_SPANS];
};

/* The chunk that begins `at` bytes into the request. False past its end. */
static bool cut(const struct request *request, char *const *blocks, size_t at, struct chunk *chunk)
{
    size_t end = min_u64(at + CHUNK_BYTES, request->count * request->block);
    if (at >= end)
        return false;
    chunk->bytes = end - at;
    chunk->count = 0;
    for (size_t i = at / request->block, offset = at % request->block; at < end; i++, offset = 0) {
        size_t length = min_u64(request->block - offset, end - at);
        chunk->spans[chunk->count++] = (struct span){blocks[i] + offset, length};
        at += length;
    }
    return true;
}

/* Whichever thread is free takes the next chunk. */
static bool claim(struct request *request, struct chunk *from, struct chunk *to)
{
    size_t at = atomic_fetch_add(&request->claimed_bytes, CHUNK_BYTES);
    return cut(request, request->from, at, from) && cut(request, request->to, at, to);
}

/* The line to prefetch while at `offset` of the i-th span. */
static const char *line_ahead(const struct chunk *chunk, size_t i, size_t offset)
{
    size_t length = chunk->spans[i].length;
    if (offset + BYTES_AHEAD < length)
        return chunk->spans[i].data + offset + BYTES_AHEAD;
    bool is_long = length > BYTES_AHEAD;
    const struct span *next =
        &chunk->spans[min_u64(i + (is_long ? 1 : BLOCKS_AHEAD), chunk->count - 1)];
    return next->data + min_u64(is_long ? offset + BYTES_AHEAD - length : offset, next->length);
}

static void copy_each_block(struct request *request, unsigned thread)
{
    (void)thread;
    for (struct chunk from, to; claim(request, &from, &to);) {
        struct block_list blocks;
        for (size_t i = 0; i < from.count; copy_blocks(&blocks, true)) {
            for (blocks.count = 0; i < from.count && blocks.count < MAX_LISTED_BLOCKS; i++)
                block_list_add(&blocks, (uintptr_t)to.spans[i].data, (uintptr_t)from.spans[i].data,
                               from.spans[i].length);
        }
    }
}

static void copy_through_buffer(struct request *request, unsigned thread)
{
    for (struct chunk from, to; claim(request, &from, &to);) {
        gather(buffers[thread], from.spans, from.count, false);
        scatter(buffers[thread], to.spans, to.count, true);
    }
}

static void stream_line(char *to, const char *from)
{
#ifdef __SSE2__
    for (size_t i = 0; i < CACHE_LINE / sizeof(__m128i); i++)
        _mm_stream_si128((__m128i *)to + i, _mm_load_si128((const __m128i *)from + i));
#else
    memcpy(to, from, CACHE_LINE);
#endif
}

/* Shares no code with the library's copy loops, and has one fence for the whole request. */
static void copy_streaming(struct request *request, unsigned thread)
{
    (void)thread;
    for (struct chunk from, to; claim(request, &from, &to);) {
        for (size_t i = 0; i < from.count; i++) {
            __builtin_prefetch(line_ahead(&to, i, 0));
            for (size_t at = 0; at < from.spans[i].length; at += CACHE_LINE) {
                __builtin_prefetch(line_ahead(&from, i, at));
                stream_line(to.spans[i].data + at, from.spans[i].data + at);
            }
        }
    }
    atomic_thread_fence(memory_order_seq_cst);
}

static void read_into_buffer(struct request *request, unsigned thread)
{
    struct chunk chunk;
    for (size_t at = 0; cut(request, request->from, at, &chunk); at += CHUNK_BYTES)
        gather(buffers[thread], chunk.spans, chunk.count, false);
}

static void read_each_line(struct request *request, unsigned thread)
{
    (void)thread;
    struct chunk chunk;
    for (size_t at = 0; cut(request, request->from, at, &chunk); at += CHUNK_BYTES) {
        for (size_t i = 0; i < chunk.count; i++) {
            for (size_t offset = 0; offset < chunk.spans[i].length; offset += CACHE_LINE) {
                __builtin_prefetch(line_ahead(&chunk, i, offset));
                (void)((volatile const char *)chunk.spans[i].data)[offset];
            }
        }
    }
}

static void pass_all(int fd, bool receiving, const struct span *spans, size_t count, int flags)
{
    struct iovec pieces[MAX_SPANS];
    for (size_t i = 0; i < count; i++)
        pieces[i] = (struct iovec){spans[i].data, spans[i].length};
    for (size_t first = 0; first < count;) {
        struct msghdr message = {.msg_iov = pieces + first, .msg_iovlen = count - first};
        ssize_t passed = receiving ? recvmsg(fd, &message, flags) : sendmsg(fd, &message, flags);
        require(passed > 0 || (passed < 0 && errno == EAGAIN), "use the socket");
        size_t left = passed < 0 ? 0 : (size_t)passed;
        for (; first < count && left >= pieces[first].iov_len; first++)
            left -= pieces[first].iov_len;
        if (first < count)
            pieces[first] =
                (struct iovec){(char *)pieces[first].iov_base + left, pieces[first].iov_len - left};
    }
}

/* Thread 0 sends, and thread 1 receives. */
static void use_socket(const struct request *request, unsigned thread, bool packed, int flags)
{
    const bool receiving = thread == 1;
    struct chunk chunk;
    for (size_t at = 0; cut(request, receiving ? request->to : request->from, at, &chunk);
         at += CHUNK_BYTES) {
        struct span whole = {buffers[thread], chunk.bytes};
        if (packed && !receiving)
            gather(whole.data, chunk.spans, chunk.count, false);
        pass_all(request->sockets[thread], receiving, packed ? &whole : chunk.spans,
                 packed ? 1 : chunk.count, flags);
        if (packed && receiving)
            scatter(whole.data, chunk.spans, chunk.count, true);
    }
}

static void socket_packed(struct request *request, unsigned thread)
{
    use_socket(request, thread, true, 0);
}

static void socket_packed_spinning(struct request *request, unsigned thread)
{
    use_socket(request, thread, true, MSG_DONTWAIT);
}

static void socket_in_place(struct request *request, unsigned thread)
{
    use_socket(request, thread, false, 0);
}

static void socket_sent_in_place(struct request *request, unsigned thread)
{
    use_socket(request, thread, thread == 1, MSG_DONTWAIT);
}

const struct method methods[] = {
    {"copy", "block by block", copy_each_block, true},
    {"copy", "through a buffer", copy_through_buffer, true},
    {"copy", "streaming", copy_streaming, true},
    {"read", "into a buffer", read_into_buffer, false},
    {"read", "a byte of each line", read_each_line, false},
    {"socket", "packed", socket_packed, true},
    {"socket", "packed, spinning", socket_packed_spinning, true},
    {"socket", "in place", socket_in_place, true},
    {"socket", "sent in place, spinning", socket_sent_in_place, true},
    {NULL, NULL, NULL, false},
};
