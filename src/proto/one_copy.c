/* Host memory that the CPU copies straight from buffer to buffer: within the agent, or where either
 * side is an allocation that the other maps. We copy where we have the target's memory mapped, and
 * post COPY messages where it has ours. With both, the two share the work. See one_copy_target.c.
 */
#include "conn/table.h"
#include "sys/memfd.h"

#include <sys/mman.h>

/* Half a COPY, since a round takes one answer, and the target may be twice as fast as we are. */
#define STEP_BYTES (MAX_COPY_BYTES / 2)
#define STEP_BLOCKS (MAX_COPY_ENTRIES / 2)
/* Smaller requests gain nothing from waking the target, or from waiting for it to map. */
#define MIN_SHARED_BYTES (512 * KIB)
#define MIN_POSTED_BYTES (64 * KIB)
/* Below this a copy is bound by TLB misses, of which frames leave each side only its own. */
#define MIN_ONE_SIDED_BLOCK_BYTES KIB
#define POSTED_AHEAD 2 /* COPYs that wait for the target, so that it never runs dry */
/* A target that is on a CPU notices a cancel within a microsecond. One that has left its CPU stores
 * nothing more; see host/guard.h. The rest of this time is for a hypervisor's pauses. */
#define STOP_TIMEOUT_NS (500 * MILLISECOND)
/* In a longer gap, the whole machine may have paused. */
#define MAX_POLL_GAP_NS (10 * MILLISECOND)

struct copier_state {
    atomic_uint_least64_t *words;  /* shared with the target; NULL until the first OFFER */
    int words_fd;                  /* until that has left */
    uint64_t tags[KVF_MAX_WINDOW]; /* of each slot's latest COPY, or 0 once that is stopped */
    uint64_t mapped_slots;         /* whose blocks we could copy ourselves */
    uint64_t latest_tags[POSTED_AHEAD];
    unsigned posted;

    struct list stopping; /* READs that wait for the target to stop storing */
    uint64_t stopping_slots, waited_ns, polled_ns;
};

extern const struct proto_ops one_copy_proto; /* for core/protocols.c */

static struct copier_state *state_of(const struct conn *conn)
{
    return conn_proto_state(conn, &one_copy_proto);
}

static bool may_post(const struct request *request)
{
    return request->plan.bytes >= MIN_POSTED_BYTES &&
           atomic_load(&request->regions[LOCAL]->had_mappable);
}

static enum fit probe(struct request *request, struct proto_choice *choice)
{
    bool may_map = !choice->conn->port || atomic_load(&request->regions[REMOTE]->had_mappable);
    return !request_uses_gpu(request) && (may_map || may_post(request)) ? FIT_TAKES : FIT_DECLINED;
}

/* *shift_out leads from the owner's addresses to ours. */
static enum lease_answer map_remote(struct conn *conn, const struct region *remote,
                                    uint64_t *shift_out)
{
    *shift_out = 0;
    if (!conn->port)
        return LEASE_MAPPED;
    if (!remote->is_mappable)
        return LEASE_NOT_NOW;
    const struct region *entry;
    enum lease_answer answer = lease_map(conn, NULL, remote, remote->start.address, &entry);
    if (answer != LEASE_MAPPED)
        return answer;
    *shift_out = mapping_of(entry)->shift;
    return entry->end >= remote->end ? LEASE_MAPPED : LEASE_NOT_NOW;
}

static enum lease_answer offer_local(struct conn *conn, struct region *local)
{
    struct copier_state *state = state_of(conn);
    if (!local->is_mappable)
        return LEASE_NOT_NOW;
    if (!state->words && (memfd_open(COPY_STATES_BYTES, &state->words_fd) ||
                          memfd_map(state->words_fd, COPY_STATES_BYTES, (void **)&state->words))) {
        close_fd(&state->words_fd);
        return LEASE_NOT_NOW;
    }
    return lease_offer(conn, local, &state->words_fd);
}

/* Stops at the first region that is not mapped. Returns the bytes. */
static uint64_t copy_here(struct request *request, struct walk *walk, uint64_t max_bytes,
                          size_t max_blocks)
{
    const bool is_read = request->op == KVF_READ;
    const struct region *remote = NULL;
    uint64_t shift = 0;
    uint64_t room = max_bytes;
    struct block_list blocks;
    blocks.count = 0;
    while (room && blocks.count < max_blocks) {
        uint64_t length = walk_peek(walk, room, true, true);
        if (!length || (walk->region[REMOTE] != remote &&
                        map_remote(request->conn, walk->region[REMOTE], &shift) != LEASE_MAPPED))
            break;
        remote = walk->region[REMOTE];
        uint64_t here = walk->address[LOCAL];
        uint64_t there = walk->address[REMOTE] + shift;
        block_list_add(&blocks, is_read ? here : there, is_read ? there : here, length);
        room -= length;
        walk_advance(walk, length);
    }
    copy_blocks(&blocks, request_is_bulk(request));
    request->conn->worker->last_block = blocks.count ? *blocks.to : NULL;
    conn_count_copy(request->conn, max_bytes - room);
    request_count_done(request, max_bytes - room);
    return max_bytes - room;
}

static char *put_entry(char *entry, uint64_t theirs, uint64_t ours, uint64_t length)
{
    store_u64(entry, theirs);
    store_u64(entry + 8, ours);
    store_u64(entry + 16, length);
    return entry + COPY_ENTRY_BYTES;
}

static size_t table_bytes(const struct conn *conn)
{
    return min_u64(MAX_COPY_ENTRIES * COPY_ENTRY_BYTES, conn->payload_bytes);
}

/* Stops at the first region that the target has not mapped. Returns whether we have all of its. */
static bool list_copy(struct walk *walk, uint64_t max_bytes, struct header *header, char *table)
{
    struct conn *conn = walk->request->conn;
    const struct region *local = NULL;
    const struct region *remote = NULL;
    const char *last = table + table_bytes(conn) - 2 * COPY_ENTRY_BYTES;
    char *entry = table;
    uint64_t room = max_bytes;
    bool is_mapped = true;
    while (room && entry <= last) {
        uint64_t length = walk_peek(walk, room, true, true);
        if (!length ||
            (walk->region[LOCAL] != local && !lease_is_mapped(conn, walk->region[LOCAL])))
            break;
        assert(walk->region[LOCAL] && walk->region[REMOTE]);
        if (walk->region[LOCAL] != local || walk->region[REMOTE] != remote) {
            local = walk->region[LOCAL];
            remote = walk->region[REMOTE];
            is_mapped = is_mapped && lease_find(conn, remote->key);
            entry = put_entry(entry, remote->key, local->key, 0);
        }
        entry = put_entry(entry, walk->address[REMOTE] - remote->start.address,
                          walk->address[LOCAL] - local->start.address, length);
        room -= length;
        walk_advance(walk, length);
    }
    header->count = (uint32_t)((size_t)(entry - table) / COPY_ENTRY_BYTES);
    header->value = max_bytes - room;
    return is_mapped;
}

static uint64_t bytes_for_target(const struct request *request)
{
    return min_u64(max_u64(request->plan.bytes / 8, MIN_POSTED_BYTES), MAX_COPY_BYTES);
}

/* Returns the bytes, or 0 when the window or the transport has no room. */
static uint64_t post_copy(struct request *request, struct walk *walk)
{
    struct conn *conn = request->conn;
    struct copier_state *state = state_of(conn);
    /* Ordered, so that no RECALL overtakes it. */
    char *frame = window_room(request)
                      ? conn_frame_begin(conn, HEADER_BYTES + table_bytes(conn), true)
                      : NULL;
    if (!frame)
        return 0;
    struct header header = table_header(request, MESSAGE_COPY);
    header.flags = (request->op == KVF_WRITE ? FLAG_TO_TARGET : 0) |
                   (request_is_bulk(request) ? FLAG_BYPASS_CACHE : 0);
    bool is_mapped = list_copy(walk, bytes_for_target(request), &header, frame + HEADER_BYTES);
    if (walk->status)
        return 0;
    header.tag = window_take(request, header.value);
    unsigned slot = slot_of_tag(header.tag);
    conn->out.window.frames[slot].answer = MESSAGE_ACK;
    state->tags[slot] = state->latest_tags[state->posted++ % POSTED_AHEAD] = header.tag;
    state->mapped_slots = (state->mapped_slots & ~(UINT64_C(1) << slot)) | (uint64_t)is_mapped
                                                                               << slot;
    atomic_store_explicit(&state->words[slot], copy_word(header.tag, COPY_POSTED),
                          memory_order_release);
    header_store(frame, &header);
    conn_frame_send(conn, HEADER_BYTES + header.count * COPY_ENTRY_BYTES);
    return header.value;
}

static bool change_state(struct copier_state *state, uint64_t tag, enum copy_state from,
                         enum copy_state to)
{
    return atomic_compare_exchange_strong(&state->words[slot_of_tag(tag)],
                                          &(uint_least64_t){copy_word(tag, from)},
                                          copy_word(tag, to));
}

/* The last bytes are left to us, so that both sides end together. */
static bool target_wants_more(const struct request *request)
{
    const struct copier_state *state = state_of(request->conn);
    uint64_t oldest = state->latest_tags[state->posted % POSTED_AHEAD];
    return request->plan.bytes - request->direct_bytes > 2 * bytes_for_target(request) &&
           (!oldest ||
            atomic_load(&state->words[slot_of_tag(oldest)]) != copy_word(oldest, COPY_POSTED));
}

/* At the plan's end we copy what the target has not started, since it may be busy or frozen. The
 * walk moves back if a region has been unmapped meanwhile. */
static void take_back(struct request *request, struct walk *end)
{
    struct copier_state *state = state_of(request->conn);
    for (unsigned age = 1; age <= POSTED_AHEAD && !end->status; age++) {
        uint64_t tag = state->latest_tags[(state->posted - age) % POSTED_AHEAD];
        struct slot *slot = &request->conn->out.window.frames[slot_of_tag(tag)];
        if (slot->tag != tag || slot->request != request ||
            !(state->mapped_slots >> slot_of_tag(tag) & 1) ||
            !change_state(state, tag, COPY_POSTED, COPY_ENDED))
            continue;
        slot->request = NULL;
        request->frames_out--;
        struct walk walk = walk_from(request, slot->start);
        if (copy_here(request, &walk, slot->bytes, MAX_COPY_ENTRIES) < slot->bytes &&
            (walk.status || cursor_is_before(walk.at, end->at)))
            *end = walk;
    }
}

static enum step decline(struct request *request, enum lease_answer theirs, enum lease_answer ours)
{
    struct conn *conn = request->conn;
    if (theirs == LEASE_REFUSED && !atomic_exchange(&conn->agent->warned_of_copies, true))
        kvf_log(KVF_LOG_WARN, "allocated memory of peer '%s' is copied twice: %s",
                conn->out.peer->name, lease_refusal(conn));
    if (theirs == LEASE_POPULATING || ours == LEASE_POPULATING)
        request_add_reason(request, "two copies", "allocated memory is still being mapped");
    else if (theirs == LEASE_REFUSED)
        request_add_reason(request, "two copies", lease_refusal(conn));
    else if (ours == LEASE_REFUSED)
        request_add_reason(request, "two copies", "the peer cannot map our memory");
    else if (request->direct_bytes)
        request_add_reason(request, "two copies", "from the first block that is not mapped");
    return STEP_DECLINED;
}

static enum step move(struct request *request, struct walk *walk, uint64_t *bytes)
{
    struct conn *conn = request->conn;
    if (conn->port && walk->region[LOCAL]->is_mappable != walk->region[REMOTE]->is_mappable &&
        request_is_bulk(request) &&
        request->plan.bytes < request->plan.count * MIN_ONE_SIDED_BLOCK_BYTES) {
        request_add_reason(request, "two copies",
                           "faster for tiny blocks unless both sides are allocated");
        return STEP_DECLINED;
    }
    enum lease_answer theirs = map_remote(conn, walk->region[REMOTE], &(uint64_t){0});
    bool is_ours_to_copy = theirs == LEASE_MAPPED || theirs == LEASE_PENDING;
    bool wants_target = conn->port && may_post(request) &&
                        (!is_ours_to_copy || request->plan.bytes >= MIN_SHARED_BYTES);
    enum lease_answer ours = wants_target ? offer_local(conn, walk->region[LOCAL]) : LEASE_NOT_NOW;
    if (ours == LEASE_MAPPED && (theirs != LEASE_MAPPED || target_wants_more(request)))
        *bytes = post_copy(request, walk);
    if (!*bytes && !walk->status && theirs == LEASE_MAPPED) {
        *bytes = copy_here(request, walk, STEP_BYTES, STEP_BLOCKS);
        /* Only the oldest request counts, so that later ones hide no wait for a lease. */
        conn->stall.advanced |= conn->out.requests.next == &request->node;
        if (request->frames_out && walk->at.index == request->plan.count)
            take_back(request, walk);
    }
    if (*bytes || walk->status)
        return STEP_MOVED;
    if (ours == LEASE_MAPPED)
        return STEP_FULL;
    return theirs == LEASE_PENDING || ours == LEASE_PENDING ? STEP_BLOCKED
                                                            : decline(request, theirs, ours);
}

static enum step progress(struct request *request, uint64_t *bytes)
{
    bool has_peer = request->conn->port;
    if (has_peer && request->earlier_cancel && request_needs_fence(request))
        return STEP_BLOCKED;
    struct walk walk = walk_from(request, request->cursor);
    request_lock_regions(request);
    enum step step = walk_peek(&walk, 1, true, true) ? move(request, &walk, bytes) : STEP_MOVED;
    request_unlock_regions(request);
    walk_commit(&walk, request);
    request->operations += *bytes != 0;
    if (*bytes && has_peer) {
        /* What the target rejects is moved twice. */
        request->direct_bytes = min_u64(request->direct_bytes + *bytes, request->plan.bytes);
        request->route = KVF_ROUTE_MAPPED;
    }
    return step;
}

/* The request's slots have been detached. A WRITE need not wait: the target stores nothing that it
 * reads from now on, and the fence covers the rest. */
static void stop_copies(struct request *request)
{
    struct conn *conn = request->conn;
    struct copier_state *state = state_of(conn);
    for (unsigned i = 0; state->words && i < KVF_MAX_WINDOW; i++) {
        uint64_t tag = state->tags[i];
        if (!tag || conn->out.window.frames[i].tag != tag || conn->out.window.frames[i].request)
            continue;
        state->tags[i] = 0;
        if (change_state(state, tag, COPY_POSTED, COPY_ENDED) ||
            !change_state(state, tag, COPY_RUNNING, COPY_STOPPING) || request->op == KVF_WRITE)
            continue;
        state->stopping_slots |= UINT64_C(1) << i;
        state->waited_ns = 0;
        if (!list_is_linked(&request->proto_node)) {
            list_append(&state->stopping, &request->proto_node);
            request->batches_out++;
        }
    }
}

static bool await_stops(struct conn *conn, void *argument)
{
    struct copier_state *state = argument;
    if (!state->stopping_slots)
        return false;
    uint64_t now_ns = clock_ns();
    state->waited_ns += min_u64(now_ns - state->polled_ns, MAX_POLL_GAP_NS);
    state->polled_ns = now_ns;
    bool has_stopped = true;
    for (uint64_t slots = state->stopping_slots; slots; slots &= slots - 1)
        has_stopped &= atomic_load(&state->words[__builtin_ctzll(slots)]) % 4 != COPY_STOPPING;
    bool is_gone = conn->failure.status == KVF_ERR_DISCONNECTED;
    if (!has_stopped && !is_gone && state->waited_ns < STOP_TIMEOUT_NS) {
        conn->worker->must_poll = true;
        return false;
    }
    state->stopping_slots = 0;
    for (struct list *node; (node = list_pop(&state->stopping));) {
        struct request *request = CONTAINER_OF(node, struct request, proto_node);
        request->batches_out--;
        request_update(request);
    }
    return true;
}

static bool is_stopping(const void *state)
{
    return ((const struct copier_state *)state)->stopping_slots;
}

static bool suits(const struct conn *conn)
{
    return !conn->inbound && (!conn->port || conn_passes_fds(conn));
}

static kvf_status open_conn(struct conn *conn, void *argument)
{
    (void)conn;
    struct copier_state *state = argument;
    state->words_fd = -1;
    list_init(&state->stopping);
    return KVF_OK;
}

static void close_conn(void *argument)
{
    struct copier_state *state = argument;
    close_fd(&state->words_fd);
    if (state->words)
        munmap(state->words, COPY_STATES_BYTES);
}

const struct proto_ops one_copy_proto = {
    .probe = probe,
    .progress = progress,
    .abort = stop_copies,
    .conn_state_bytes = sizeof(struct copier_state),
    .suits = suits,
    .open = open_conn,
    .poll = await_stops,
    .is_busy = is_stopping,
    .close = close_conn,
};
