/* Host memory within one agent: one copy, with no frames. */
#include "conn/conn.h"
#include "worker/walk.h"

#define MIN_STREAMED_BYTES (4 * KIB) /* each streamed block ends with a memory fence */

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    return choice->conn->port || request_uses_gpu(request) ? FIT_DECLINED : FIT_TAKES;
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    struct walk walk = walk_from(request, request->cursor);
    enum side to = request_destination(request);
    request_lock_regions(request);
    while (*bytes < KVF_MAX_PAYLOAD) {
        uint64_t length = walk_peek(&walk, KVF_MAX_PAYLOAD - *bytes, true, true);
        if (!length)
            break;
        copy_block((void *)(uintptr_t)walk.address[to], (void *)(uintptr_t)walk.address[!to],
                   length, request_is_bulk(request) && length >= MIN_STREAMED_BYTES);
        walk_advance(&walk, length);
        *bytes += length;
    }
    request_unlock_regions(request);
    request->operations++;
    walk_commit(&walk, request);
    return STEP_MOVED;
}

extern const struct proto_ops self_proto; /* for core/protocols.c */
const struct proto_ops self_proto = {.probe = probe, .progress = progress};
