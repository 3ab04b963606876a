/* The initiator's window of unanswered frames.
 *
 * A frame that has left can no longer be overtaken, so on a slow link a full window would keep an
 * urgent request waiting whatever the scheduler decides. The window therefore shrinks while frames
 * queue, as in TCP Vegas. On a fast link they never queue for that long. */
#include "conn/internal.h"

/* Above the delays that a busy CPU causes, which a smaller window would only make worse. */
#define MAX_QUEUEING_NS (16 * MILLISECOND)
#define MIN_CWND 4

/* The last slots, which bulk requests never take. */
static unsigned reserved_slots(const struct window *window)
{
    return (window->size + 8) / 16;
}

void window_init(struct window *window, unsigned size)
{
    assert(!window->used && size && size <= KVF_MAX_WINDOW);
    window->size = size;
    window->cwnd = size - reserved_slots(window);
    for (unsigned i = 0; i < KVF_MAX_WINDOW; i++)
        window->free[i] = (uint8_t)i;
}

/* Notifications take slots, but none of the transport's window. */
unsigned window_room(const struct request *request)
{
    const struct window *window = &request->conn->out.window;
    unsigned limit = window->cwnd + (request_is_bulk(request) ? 0 : reserved_slots(window));
    limit = (unsigned)min_u64(limit + window->used_by_notifs, KVF_MAX_WINDOW);
    return limit > window->used ? limit - window->used : 0;
}

uint64_t window_take(struct request *request, uint64_t bytes)
{
    struct window *window = &request->conn->out.window;
    assert(window->used < KVF_MAX_WINDOW);
    unsigned index = window->free[window->used++];
    uint64_t tag = ++window->frames_sent * KVF_MAX_WINDOW + index;
    window->slots[index] = (struct slot){tag,
                                         request,
                                         request->op == KVF_READ ? MESSAGE_DATA : MESSAGE_ACK,
                                         request->cursor,
                                         bytes,
                                         request->conn->worker->now_ns,
                                         window->cwnd == MIN_CWND && window->used <= MIN_CWND};
    window->used_by_notifs += !bytes;
    request->frames_out++;
    return tag;
}

uint64_t window_detach(struct request *request)
{
    uint64_t slots = 0;
    for (size_t i = 0; request->frames_out; i++) {
        struct slot *slot = &request->conn->out.window.slots[i];
        assert(i < KVF_MAX_WINDOW);
        if (slot->request == request) {
            slot->request = NULL;
            slots |= UINT64_C(1) << i;
            request->frames_out--;
        }
    }
    return slots;
}

static void update_cwnd(struct window *window, const struct slot *slot, uint64_t now_ns)
{
    uint64_t rtt_ns = now_ns - slot->sent_ns;
    window->min_rtt_ns = min_u64(window->min_rtt_ns, rtt_ns);
    if (rtt_ns <= 2 * window->min_rtt_ns + MAX_QUEUEING_NS)
        window->cwnd += window->cwnd < window->size - reserved_slots(window);
    else if (slot->found_no_queue)
        window->min_rtt_ns = rtt_ns / 2; /* the path has changed, or the queue is not ours */
    else
        window->cwnd -= window->cwnd > MIN_CWND;
}

bool window_release(struct conn *conn, const struct header *answer, struct slot *slot_out)
{
    struct window *window = &conn->out.window;
    unsigned index = slot_of_tag(answer->tag);
    struct slot slot = window->slots[index];
    bool is_rejection = answer->kind == MESSAGE_REJECT;
    if (!answer->tag || slot.tag != answer->tag || (!is_rejection && answer->kind != slot.answer)) {
        conn_malformed(conn, "a message answers nothing that was sent");
        return false;
    }
    window->slots[index] = (struct slot){0};
    window->free[--window->used] = (uint8_t)index;
    window->used_by_notifs -= !slot.bytes;
    conn->out.fence.slots &= ~(UINT64_C(1) << index);
    conn->stall.advanced |= !is_rejection;
    update_cwnd(window, &slot, conn->worker->now_ns);
    if (slot.request)
        slot.request->frames_out--;
    *slot_out = slot;
    return true;
}
