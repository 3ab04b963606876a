/* Carries requests over from a connection whose path has died to its successor.
 *
 * Each is rewound to its oldest unanswered frame, and the frames of a WRITE are fenced as if it had
 * been cancelled. It then waits for the answer to RESUME, which ends the old connection on the
 * target, and tells whether our access was revoked and whose notifications arrived. A WRITE whose
 * notification did must not be sent again, since the target may be using its blocks by now. */
#include "conn/internal.h"

#include <inttypes.h>

/* A path may let handshakes through and no data, and each new connection has new stall timers. */
static void check_progress(struct request *request, uint64_t now_ns)
{
    uint64_t stall_ns = request->conn->agent->stall_ns;
    if (!request->rerouted.since_ns || cursor_is_before(request->rerouted.at, request->cursor)) {
        request->rerouted.since_ns = now_ns;
        request->rerouted.at = request->cursor;
    } else if (stall_ns && now_ns - request->rerouted.since_ns >= stall_ns) {
        request_set_error(request, KVF_ERR_STALLED,
                          "no progress for %" PRIu64 " ms (KVFERRY_STALL_TIMEOUT_MS) on any path",
                          stall_ns / MILLISECOND);
    }
}

static void take_back_frames(struct request *request)
{
    const struct window *window = &request->conn->out.window;
    for (size_t i = 0; i < window->capacity; i++) {
        const struct slot *slot = &window->frames[i];
        if (slot->request != request)
            continue;
        if (!slot->bytes)
            request->rerouted.notif_slot = UINT64_C(1) << slot_of_tag(slot->tag);
        else if (cursor_is_before(slot->start, request->cursor))
            request->cursor = slot->start;
    }
    request_withdraw(request);
}

void reroute_requests(struct conn *conn, struct conn *successor)
{
    bool has_session = conn->out.notifs.buffer.session_id || notifs_are_resuming(conn);
    LIST_FOR_EACH (node, &conn->out.requests) {
        struct request *request = CONTAINER_OF(node, struct request, node);
        if (request->max_block != UINT64_MAX)
            continue; /* it has a child, whose cursor is its own */
        take_back_frames(request);
        check_progress(request, conn->worker->now_ns);
        if (request->status)
            continue;
        request->proto = NULL;
        request->proto_index = 0;
        request->was_declined = request->notif_is_sent = false;
        request->rerouted.awaits_resume = has_session;
        request_move(request, successor);
    }
}

void reroute_resume(struct conn *conn, bool is_final, uint64_t notified_slots)
{
    LIST_FOR_EACH (node, &conn->out.requests) {
        struct request *request = CONTAINER_OF(node, struct request, node);
        if (!request->rerouted.awaits_resume)
            continue;
        request->rerouted.awaits_resume = false;
        request->notif_is_sent = request->rerouted.notif_slot & notified_slots;
        request->rerouted.notif_slot = 0;
        if (is_final)
            request_fail(request, KVF_ERR_DISCONNECTED,
                         "the peer has revoked or forgotten the connection that it began on");
        else if (request->notif_is_sent)
            request_update(request);
        else
            request_select(request);
    }
}
