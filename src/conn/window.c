/* The initiator's window of unanswered frames.
 *
 * A frame that has left can no longer be overtaken, so on a slow link a full window would keep an
 * urgent request waiting whatever the scheduler decides. The window therefore shrinks while frames
 * queue, as in TCP Vegas. On a fast link they never queue for that long.
 *
 * On a long path it grows with the bandwidth-delay product, which may be more frames than there
 * are slots. Consecutive frames of one bulk request then share a slot, so that a cancel still names
 * only that request's. */
#include "conn/internal.h"

#include <stdlib.h>

/* Above the delays that a busy CPU causes, which a smaller window would only make worse. */
#define MAX_QUEUEING_NS (16 * MILLISECOND)
#define MIN_CWND 4
/* After a pause, frames queue for so many RTTs in the transport's own slow start. */
#define SLOW_START_RTTS 12
/* In bandwidth-delay products. A sample is an RTT old, so with a lower maximum the window could not
 * double in each RTT, and without the minimum it would shrink long after the queue has gone. */
#define MAX_BDPS 3
#define MIN_BDPS 2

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
    window->frames = window->first_frames;
    window->capacity = KVF_MAX_WINDOW;
    for (unsigned i = 0; i < KVF_MAX_WINDOW; i++)
        window->free[i] = (uint8_t)i;
}

void window_close(struct window *window)
{
    if (window->frames != window->first_frames)
        free(window->frames);
}

static bool may_share_slots(const struct request *request)
{
    return request->conn->out.window.capacity > KVF_MAX_WINDOW && request_is_bulk(request);
}

/* How many more frames fit the slot of the request's latest. */
static unsigned room_in_last_slot(const struct request *request)
{
    const struct slot *last = window_find(&request->conn->out.window, request->last_tag);
    if (last->tag != request->last_tag || last->request != request)
        return 0;
    return FRAMES_PER_SLOT - 1 - request->last_tag % MAX_WINDOW_FRAMES / KVF_MAX_WINDOW;
}

/* Notifications take slots, but none of the transport's window. */
unsigned window_room(const struct request *request)
{
    const struct window *window = &request->conn->out.window;
    unsigned limit = window->cwnd + window->used_by_notifs +
                     (request_is_bulk(request) ? 0 : reserved_slots(window));
    unsigned room = KVF_MAX_WINDOW - window->slots_used;
    if (may_share_slots(request))
        room = room > reserved_slots(window) ? FRAMES_PER_SLOT : room_in_last_slot(request);
    return limit > window->used ? (unsigned)min_u64(limit - window->used, room) : 0;
}

/* Sharing costs a WRITE's notification an RTT, so it begins only when half the slots are taken. */
static unsigned choose_index(struct request *request, bool is_data)
{
    struct window *window = &request->conn->out.window;
    if (is_data && window->slots_used >= KVF_MAX_WINDOW / 2 && may_share_slots(request) &&
        room_in_last_slot(request)) {
        request->shares_slots = true;
        return request->last_tag % MAX_WINDOW_FRAMES + KVF_MAX_WINDOW;
    }
    assert(window->slots_used < KVF_MAX_WINDOW);
    return window->free[window->slots_used++];
}

uint64_t window_take(struct request *request, uint64_t bytes)
{
    struct window *window = &request->conn->out.window;
    unsigned index = choose_index(request, bytes);
    uint64_t tag = ++window->frames_sent * MAX_WINDOW_FRAMES + index;
    window->frames_in_slot[slot_of_tag(tag)]++;
    if (!window->used++)
        window->busy_since_ns = request->conn->worker->now_ns;
    window->frames[index] = (struct slot){
        .tag = tag,
        .request = request,
        .answer = request->op == KVF_READ ? MESSAGE_DATA : MESSAGE_ACK,
        .found_no_queue = window->cwnd == MIN_CWND && window->used <= MIN_CWND,
        .start = request->cursor,
        .bytes = bytes,
        .sent_ns = request->conn->worker->now_ns,
        .delivered_before = window->delivered,
    };
    window->used_by_notifs += !bytes;
    request->frames_out++;
    request->last_tag = bytes ? tag : 0;
    return tag;
}

uint64_t window_detach(struct request *request)
{
    uint64_t slots = 0;
    for (size_t i = 0; request->frames_out; i++) {
        assert(i < request->conn->out.window.capacity);
        struct slot *slot = &request->conn->out.window.frames[i];
        if (slot->request == request) {
            slot->request = NULL;
            slots |= UINT64_C(1) << slot_of_tag(slot->tag);
            request->frames_out--;
        }
    }
    return slots;
}

/* Without memory the window stays as it is. */
static bool make_room_to_share(struct window *window)
{
    struct slot *frames = calloc(MAX_WINDOW_FRAMES, sizeof *frames);
    if (!frames)
        return false;
    window->frames = memcpy(frames, window->first_frames, sizeof window->first_frames);
    window->capacity = MAX_WINDOW_FRAMES;
    return true;
}

/* Whether the window is below that multiple of the bandwidth-delay product. The bandwidth is what
 * was delivered during this frame's RTT. */
static bool is_below_bdp(const struct conn *conn, const struct slot *slot, double multiple)
{
    const struct window *window = &conn->out.window;
    double rtt_ns = (double)(conn->worker->now_ns - slot->sent_ns);
    double bytes = (double)(window->delivered - slot->delivered_before);
    return rtt_ns * window->cwnd * conn->payload_bytes <
           multiple * bytes * (double)window->min_rtt_ns;
}

static bool may_grow(struct conn *conn, const struct slot *slot)
{
    struct window *window = &conn->out.window;
    unsigned frames = window->cwnd + reserved_slots(window);
    if (frames < window->size)
        return true;
    return conn->max_frames > KVF_MAX_WINDOW && frames < conn->max_frames &&
           is_below_bdp(conn, slot, MAX_BDPS) &&
           (frames < window->capacity || make_room_to_share(window));
}

static bool may_shrink(const struct conn *conn, const struct slot *slot)
{
    const struct window *window = &conn->out.window;
    return window->cwnd > MIN_CWND && !is_below_bdp(conn, slot, MIN_BDPS) &&
           conn->worker->now_ns - window->busy_since_ns >= SLOW_START_RTTS * window->min_rtt_ns;
}

static void update_cwnd(struct conn *conn, const struct slot *slot)
{
    struct window *window = &conn->out.window;
    uint64_t rtt_ns = conn->worker->now_ns - slot->sent_ns;
    window->min_rtt_ns = min_u64(window->min_rtt_ns, rtt_ns);
    if (rtt_ns <= 2 * window->min_rtt_ns + MAX_QUEUEING_NS)
        window->cwnd += may_grow(conn, slot);
    else if (slot->found_no_queue)
        window->min_rtt_ns = rtt_ns / 2; /* the path has changed, or the queue is not ours */
    else
        window->cwnd -= may_shrink(conn, slot);
}

bool window_release(struct conn *conn, const struct header *answer, struct slot *slot_out)
{
    struct window *window = &conn->out.window;
    unsigned index = slot_of_tag(answer->tag);
    struct slot slot = *window_find(window, answer->tag);
    bool is_rejection = answer->kind == MESSAGE_REJECT;
    if (!answer->tag || slot.tag != answer->tag || (!is_rejection && answer->kind != slot.answer)) {
        conn_malformed(conn, "a message answers nothing that was sent");
        return false;
    }
    memset(window_find(window, answer->tag), 0, sizeof slot);
    window->used--;
    window->used_by_notifs -= !slot.bytes;
    window->delivered += slot.bytes;
    if (!--window->frames_in_slot[index]) {
        window->free[--window->slots_used] = (uint8_t)index;
        conn->out.fence.slots &= ~(UINT64_C(1) << index);
    }
    conn->stall.advanced |= !is_rejection;
    update_cwnd(conn, &slot);
    conn_take_service(conn, answer);
    if (slot.request) {
        slot.request->frames_out--;
        request_count_done(slot.request, is_rejection ? 0 : slot.bytes);
        request_take_service(slot.request, slot.sent_ns);
    }
    *slot_out = slot;
    return true;
}
