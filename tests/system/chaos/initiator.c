/* A member's requests. Blocks go in reverse order, so that none merge. */
#include "member.h"

#define MAX_BLOCKS 1000
#define MAX_ATTEMPTS 3
#define BULK_BYTES (AREA_BYTES / 4)
#define FENCE_TIMEOUT_MS 200
/* After trouble, requests may still meet connections that broke unnoticed, but not for ever. */
#define MAX_FAILURES_AFTER_TROUBLE (3 * SLOTS)

static struct slot *slot_of(const struct neighbour *other, const struct request *request)
{
    return &board->seats[other->index].slots[me.index][request - other->requests];
}

static bool is_write(const struct request *request)
{
    return request->kind == WRITE_SLOT || request->kind == WRITE_TRANSIENT;
}

static size_t mirrored(const struct request *request, size_t offset)
{
    return request->length - request->block - offset;
}

static void rest(struct request *request)
{
    area_poison(request->buffer, request->length, POISON_AT_INITIATOR);
    request->due_ms = after_pauses(1);
}

void initiator_open(struct neighbour *other)
{
    struct trouble *hazard = &my_seat()->hazards[other->index];
    atomic_store(&hazard->ended, atomic_load(&hazard->begun));
    for (size_t i = 0; i < SLOTS; i++) {
        other->requests[i] = (struct request){.buffer = {&other->pool, (SLOTS + i) * AREA_BYTES},
                                              .length = AREA_BYTES};
        rest(&other->requests[i]);
    }
}

void initiator_close(struct neighbour *other)
{
    for (struct request *request = other->requests; request < other->requests + SLOTS; request++) {
        if (request->xfer && kvf_xfer_test(request->xfer) == KVF_IN_PROGRESS)
            report_fault(other, "a hang: a request outlived the closing of its agent");
        expect_ok(kvf_xfer_destroy(request->xfer));
    }
}

static void meet(struct neighbour *other)
{
    expect_ok(kvf_peer_add(me.agent, other->record.blob, other->record.blob_length, NULL));
}

/* Returns whether our copy is the latest. */
static bool read_record(struct neighbour *other)
{
    static struct record record;
    struct seat *seat = &board->seats[other->index];
    unsigned version = atomic_load(&seat->record_version);
    if (version == other->record_version || version % 2)
        return version == other->record_version;
    record = seat->record;
    atomic_thread_fence(memory_order_acquire);
    if (atomic_load(&seat->record_version) != version)
        return false;
    other->record = record;
    other->record_version = version;
    meet(other);
    return true;
}

void forget_and_meet_again(struct neighbour *other)
{
    expect_ok(kvf_peer_remove(me.agent, other->name));
    for (size_t i = 0; i < SLOTS; i++)
        other->requests[i].is_doomed = true;
    meet(other);
    count_event(COUNTER_REMOVED);
}

static uint64_t remote_address(const struct neighbour *other, const struct request *request)
{
    if (request->kind == WRITE_SLOT)
        return other->record.slots[me.index] + (size_t)(request - other->requests) * AREA_BYTES;
    if (request->kind == READ_STATIC)
        return other->record.static_region;
    return other->record.transient + (request->kind == WRITE_TRANSIENT ? TRANSIENT_BYTES / 2 : 0);
}

/* Fills the buffer, and makes the request unless it is to be posted again. */
static kvf_status create(struct neighbour *other, struct request *request)
{
    static struct kvf_desc local[MAX_BLOCKS];
    static struct kvf_desc remote[MAX_BLOCKS];
    unsigned char *view = area_look(request->buffer, 0);
    size_t count = 0;
    for (size_t at = 0; at < request->length; at += request->block, count++) {
        size_t there = mirrored(request, at);
        local[count] = (struct kvf_desc){area_address(request->buffer) + at, request->block, 0};
        remote[count] =
            (struct kvf_desc){remote_address(other, request) + there, request->block, 0};
        if (is_write(request))
            memcpy(view + at, request->data + there, request->block);
    }
    if (is_write(request))
        area_write(request->buffer, view, request->length);
    if (request->xfer)
        return KVF_OK;
    return kvf_xfer_create(me.agent, is_write(request) ? KVF_WRITE : KVF_READ, me.type, local,
                           other->name, me.type, remote, count, NULL, &request->xfer);
}

static void announce(struct neighbour *other, struct request *request)
{
    struct slot *slot = slot_of(other, request);
    struct notice notice = {me.incarnation,   ++other->notices_sent,     request->claim.offer_id,
                            request->attempt, (uint32_t)request->length, 0};
    atomic_store(&slot->length, notice.length);
    atomic_store(&slot->attempt, request->attempt);
    expect_ok(kvf_xfer_set_notification(request->xfer, &notice, sizeof notice));
}

static bool transient_has_gone(const struct neighbour *other, const struct request *request)
{
    return (request->kind == READ_TRANSIENT || request->kind == WRITE_TRANSIENT) &&
           request->transient_serial != atomic_load(&board->seats[other->index].transient_serial);
}

static bool is_beside_bulk_write(const struct neighbour *other, const struct request *request)
{
    for (const struct request *one = other->requests; one < other->requests + SLOTS; one++) {
        if (one != request && one->xfer && is_write(one) && one->length >= BULK_BYTES &&
            !describe_xfer(one->xfer).transfer_ns)
            return true;
    }
    return false;
}

static void post(struct neighbour *other, struct request *request, unsigned stamp)
{
    if (request->kind == WRITE_SLOT)
        request->data = slot_pattern(request->claim.offer_id, request->attempt);
    request->is_doomed &= request->xfer != NULL;
    kvf_status status = create(other, request);
    if (status == KVF_ERR_NOT_FOUND && transient_has_gone(other, request)) {
        rest(request);
        return;
    }
    expect_ok(status);
    if (me.setup.large_route == KVF_ROUTE_DIRECT &&
        (request->kind == READ_TRANSIENT || request->kind == WRITE_TRANSIENT)) {
        request->hazard = &my_seat()->hazards[other->index];
        atomic_fetch_add(&request->hazard->begun, 1);
    }
    request->worker = describe_xfer(request->xfer).worker;
    require(request->worker < MAX_WORKERS);
    request->stamp = stamp;
    request->must_succeed = stamp && other->proven_stamps[request->worker] == stamp;
    request->has_ended = false;
    if (request->kind == WRITE_SLOT)
        announce(other, request);
    request->posted_ms = awake_ms();
    request->due_ms = draw(6) ? NEVER : request->posted_ms + (draw(2) ? 0 : draw(40));
    request->is_beside_bulk = is_write(request) && is_beside_bulk_write(other, request) && draw(2);
    if (request->is_beside_bulk)
        request->due_ms = request->posted_ms;
    request->has_deadline = !draw(8);
    expect_ok(
        kvf_xfer_set_deadline(request->xfer, request->has_deadline ? (int64_t)draw(100) : -1));
    kvf_xfer_post(request->xfer);
    for (uint64_t polls = request->due_ms == request->posted_ms ? draw(20) : 0; polls--;)
        kvf_xfer_test(request->xfer);
}

static bool claim_slot(struct neighbour *other, struct request *request)
{
    struct slot *slot = slot_of(other, request);
    struct slot_status offer = atomic_load(&slot->status);
    request->claim = (struct slot_status){offer.offer_id, (uint16_t)me.incarnation, SLOT_WRITING};
    /* The offer was read first, so it is not from a later incarnation than the record. */
    return offer.state == SLOT_OFFERED &&
           other->record.incarnation == atomic_load(&board->seats[other->index].incarnation) &&
           atomic_compare_exchange_strong(&slot->status, &offer, request->claim);
}

static void start(struct neighbour *other, struct request *request, unsigned stamp)
{
    if (!area_is_poisoned(request->buffer, request->length, POISON_AT_INITIATOR))
        report_fault(other, "a late write landed in a local buffer that had been handed back");
    uint64_t choice = draw(8);
    size_t most = AREA_BYTES;
    request->transient_serial = other->record.transient_serial;
    if (choice < 2 && other->record.transient) {
        request->kind = choice ? READ_TRANSIENT : WRITE_TRANSIENT;
        request->data = transient_pattern(other->index, request->transient_serial);
        most = TRANSIENT_BYTES / 2;
    } else if (choice > 2 && claim_slot(other, request)) {
        request->kind = WRITE_SLOT;
    } else {
        request->kind = READ_STATIC;
        request->data = static_pattern(other->index, other->record.incarnation);
    }
    most >>= draw(3) ? draw(10) : 0;
    request->block = 1 + draw(most >> draw(9));
    request->length = request->block * (1 + draw(min_u64(most / request->block, MAX_BLOCKS)));
    request->attempt = 0;
    request->left_frames = false;
    post(other, request, stamp);
}

static bool took_the_route_under_test(const struct request *request)
{
    struct kvf_xfer_info info = describe_xfer(request->xfer);
    if (me.setup.gpudirect && !strstr(info.route_reason, "packed"))
        return false;
    if (setup_has_allocation(&me.setup))
        return info.route == KVF_ROUTE_MAPPED;
    return info.route == (me.setup.cuda_ipc ? KVF_ROUTE_CUDA_IPC : me.setup.large_route);
}

static void judge_success(struct neighbour *other, const struct request *request)
{
    const unsigned char *view = area_look(request->buffer, is_write(request) ? 0 : request->length);
    for (size_t at = 0; !is_write(request) && at < request->length; at += request->block) {
        if (memcmp(view + at, request->data + mirrored(request, at), request->block) != 0)
            report_fault(other, "a wrong byte: a READ was DONE without the block at %zu", at);
    }
    if (took_the_route_under_test(request))
        count_event(COUNTER_ON_ROUTE);
    other->proven_stamps[request->worker] = request->stamp;
    atomic_fetch_add(&board->bytes, request->length);
    count_event(COUNTER_DONE);
}

static void judge_failure(struct neighbour *other, const struct request *request, kvf_status status)
{
    const char *error = kvf_last_error();
    if (!strstr(error, other->name))
        report_fault(other, "an error that names no peer: %s", error);
    if (status == KVF_ERR_CANCELED && awake_ms() >= request->due_ms) {
        count_event(request->is_beside_bulk ? COUNTER_CANCELLED_BESIDE_BULK : COUNTER_CANCELLED);
        return;
    }
    if (status == KVF_ERR_STALLED && request->has_deadline && strstr(error, "deadline")) {
        count_event(COUNTER_EXPIRED);
        return;
    }
    count_event(COUNTER_FAILED);
    member_beat();
    if ((status == KVF_ERR_NOT_FOUND &&
         (request->is_doomed || transient_has_gone(other, request))) ||
        !request->stamp || request->stamp != calm_stamp(me.index, other->index))
        return;
    other->failures = other->failing_stamp == request->stamp ? other->failures + 1 : 1;
    other->failing_stamp = request->stamp;
    if (request->must_succeed || other->failures > MAX_FAILURES_AFTER_TROUBLE)
        report_fault(other, "an error on a healthy pair%s: %s: %s",
                     request->must_succeed ? "" : ", which never recovered",
                     kvf_status_name(status), error);
}

static void release(struct request *request)
{
    expect_ok(kvf_xfer_destroy(request->xfer));
    request->xfer = NULL;
    if (request->hazard)
        atomic_fetch_add(&request->hazard->ended, 1);
    request->hazard = NULL;
}

static void hand_back_slot(struct neighbour *other, struct request *request, enum slot_state state)
{
    struct slot_status outcome = {request->claim.offer_id, request->claim.writer, (uint16_t)state};
    atomic_compare_exchange_strong(&slot_of(other, request)->status, &request->claim, outcome);
    release(request);
}

/* Repeats a failed WRITE at once, while the frames of the failed attempt may still be on their way.
 */
static bool write_again(struct neighbour *other, struct request *request, unsigned stamp)
{
    if (request->attempt + 1 == MAX_ATTEMPTS || draw(2) ||
        other->record.incarnation != atomic_load(&board->seats[other->index].incarnation) ||
        atomic_load(&slot_of(other, request)->status).offer_id != request->claim.offer_id)
        return false;
    bool reposts = draw(2);
    if (!reposts) {
        request->left_frames |= !describe_xfer(request->xfer).fenced;
        release(request);
    }
    request->attempt++;
    post(other, request, stamp);
    count_event(reposts ? COUNTER_REPOSTED : COUNTER_REWRITTEN);
    return true;
}

static void await_fence(struct neighbour *other, struct request *request)
{
    if (describe_xfer(request->xfer).fenced && !request->left_frames)
        hand_back_slot(other, request, SLOT_FENCED);
    else if (request->left_frames || awake_ms() >= request->due_ms + FENCE_TIMEOUT_MS)
        hand_back_slot(other, request, SLOT_ABANDONED);
}

static void watch(struct neighbour *other, struct request *request, unsigned stamp)
{
    if (awake_ms() >= request->due_ms)
        kvf_xfer_cancel(request->xfer);
    kvf_status status = kvf_xfer_test(request->xfer);
    if (status == KVF_IN_PROGRESS) {
        if (awake_ms() > request->posted_ms + board->timeout_ms)
            report_fault(other, "a hang: a request of %zu bytes has not ended", request->length);
        return;
    }
    if (status == KVF_OK)
        judge_success(other, request);
    else
        judge_failure(other, request, status);
    if (request->kind == WRITE_SLOT && status && write_again(other, request, stamp))
        return;
    rest(request);
    request->has_ended = true;
    if (request->kind != WRITE_SLOT)
        release(request);
    else if (status == KVF_OK)
        hand_back_slot(other, request, SLOT_WRITTEN);
    else
        await_fence(other, request);
}

void initiator_step(struct neighbour *other)
{
    /* In this order, a calm pair has the record of the living incarnation. */
    unsigned stamp = calm_stamp(me.index, other->index);
    if (!read_record(other))
        stamp = 0;
    for (struct request *request = other->requests; request < other->requests + SLOTS; request++) {
        if (!request->xfer && other->record_version && awake_ms() >= request->due_ms)
            start(other, request, stamp);
        if (request->xfer && request->has_ended)
            await_fence(other, request);
        else if (request->xfer)
            watch(other, request, stamp);
    }
}
