/* A member's requests. Blocks go in reverse order, so that none merge. */
#include "member.h"

#define MOST_BLOCKS 1000
#define MOST_ATTEMPTS 3
#define BULK_BYTES (AREA_BYTES / 4)
#define FENCE_PATIENCE_MS 200
/* After trouble, requests may still meet connections that broke unnoticed, but not for ever. */
#define MOST_FAILURES_AFTER_TROUBLE (3 * SLOTS)

static struct slot *slot_of(const struct neighbour *other, const struct errand *errand)
{
    return &board->seats[other->index].slots[me.index][errand - other->errands];
}

static bool is_write(const struct errand *errand)
{
    return errand->kind == WRITE_SLOT || errand->kind == WRITE_ANNEX;
}

static size_t mirrored(const struct errand *errand, size_t offset)
{
    return errand->length - errand->block - offset;
}

static void rest(struct errand *errand)
{
    area_poison(errand->buffer, errand->length, POISON_AT_INITIATOR);
    errand->due_ms = after_pauses(1);
}

void initiator_open(struct neighbour *other)
{
    struct trouble *hazard = &my_seat()->hazards[other->index];
    atomic_store(&hazard->ended, atomic_load(&hazard->begun));
    for (size_t i = 0; i < SLOTS; i++) {
        other->errands[i] = (struct errand){.buffer = {&other->pool, (SLOTS + i) * AREA_BYTES},
                                            .length = AREA_BYTES};
        rest(&other->errands[i]);
    }
}

void initiator_close(struct neighbour *other)
{
    for (struct errand *errand = other->errands; errand < other->errands + SLOTS; errand++) {
        if (errand->xfer && kvf_xfer_test(errand->xfer) == KVF_IN_PROGRESS)
            report_fault(other, "a hang: a request outlived the closing of its agent");
        expect_ok(kvf_xfer_destroy(errand->xfer));
    }
}

static void meet(struct neighbour *other)
{
    expect_ok(kvf_peer_add(me.agent, other->card.blob, other->card.blob_length, NULL));
}

/* Returns whether our copy is the latest. */
static bool read_card(struct neighbour *other)
{
    static struct card card;
    struct seat *seat = &board->seats[other->index];
    unsigned version = atomic_load(&seat->card_version);
    if (version == other->card_version || version % 2)
        return version == other->card_version;
    card = seat->card;
    atomic_thread_fence(memory_order_acquire);
    if (atomic_load(&seat->card_version) != version)
        return false;
    other->card = card;
    other->card_version = version;
    meet(other);
    return true;
}

void forget_and_meet_again(struct neighbour *other)
{
    expect_ok(kvf_peer_remove(me.agent, other->name));
    for (size_t i = 0; i < SLOTS; i++)
        other->errands[i].is_doomed = true;
    meet(other);
    tally(TALLY_REMOVED);
}

static uint64_t remote_address(const struct neighbour *other, const struct errand *errand)
{
    if (errand->kind == WRITE_SLOT)
        return other->card.slots[me.index] + (size_t)(errand - other->errands) * AREA_BYTES;
    if (errand->kind == READ_LIBRARY)
        return other->card.library;
    return other->card.annex + (errand->kind == WRITE_ANNEX ? ANNEX_BYTES / 2 : 0);
}

/* Fills the buffer, and makes the request unless it is to be posted again. */
static kvf_status create(struct neighbour *other, struct errand *errand)
{
    static struct kvf_desc local[MOST_BLOCKS];
    static struct kvf_desc remote[MOST_BLOCKS];
    unsigned char *view = area_look(errand->buffer, 0);
    size_t count = 0;
    for (size_t at = 0; at < errand->length; at += errand->block, count++) {
        size_t there = mirrored(errand, at);
        local[count] = (struct kvf_desc){area_address(errand->buffer) + at, errand->block, 0};
        remote[count] = (struct kvf_desc){remote_address(other, errand) + there, errand->block, 0};
        if (is_write(errand))
            memcpy(view + at, errand->data + there, errand->block);
    }
    if (is_write(errand))
        area_write(errand->buffer, view, errand->length);
    if (errand->xfer)
        return KVF_OK;
    return kvf_xfer_create(me.agent, is_write(errand) ? KVF_WRITE : KVF_READ, me.type, local,
                           other->name, me.type, remote, count, NULL, &errand->xfer);
}

static void announce(struct neighbour *other, struct errand *errand)
{
    struct slot *slot = slot_of(other, errand);
    struct notice notice = {me.incarnation,  ++other->notices_sent,    errand->claim.ticket,
                            errand->attempt, (uint32_t)errand->length, 0};
    atomic_store(&slot->length, notice.length);
    atomic_store(&slot->attempt, errand->attempt);
    expect_ok(kvf_xfer_set_notification(errand->xfer, &notice, sizeof notice));
}

static bool annex_has_gone(const struct neighbour *other, const struct errand *errand)
{
    return (errand->kind == READ_ANNEX || errand->kind == WRITE_ANNEX) &&
           errand->annex_serial != atomic_load(&board->seats[other->index].annex_serial);
}

static bool is_beside_bulk_write(const struct neighbour *other, const struct errand *errand)
{
    for (const struct errand *one = other->errands; one < other->errands + SLOTS; one++) {
        if (one != errand && one->xfer && is_write(one) && one->length >= BULK_BYTES &&
            !describe_xfer(one->xfer).transfer_ns)
            return true;
    }
    return false;
}

static void post(struct neighbour *other, struct errand *errand, unsigned stamp)
{
    if (errand->kind == WRITE_SLOT)
        errand->data = slot_pattern(errand->claim.ticket, errand->attempt);
    errand->is_doomed &= errand->xfer != NULL;
    kvf_status status = create(other, errand);
    if (status == KVF_ERR_NOT_FOUND && annex_has_gone(other, errand)) {
        rest(errand);
        return;
    }
    expect_ok(status);
    if (me.setup.large_route == KVF_ROUTE_DIRECT &&
        (errand->kind == READ_ANNEX || errand->kind == WRITE_ANNEX)) {
        errand->hazard = &my_seat()->hazards[other->index];
        atomic_fetch_add(&errand->hazard->begun, 1);
    }
    errand->worker = describe_xfer(errand->xfer).worker;
    require(errand->worker < MOST_WORKERS);
    errand->stamp = stamp;
    errand->must_succeed = stamp && other->proven_stamps[errand->worker] == stamp;
    errand->has_ended = false;
    if (errand->kind == WRITE_SLOT)
        announce(other, errand);
    errand->posted_ms = awake_ms();
    errand->due_ms = draw(6) ? NEVER : errand->posted_ms + (draw(2) ? 0 : draw(40));
    errand->is_beside_bulk = is_write(errand) && is_beside_bulk_write(other, errand) && draw(2);
    if (errand->is_beside_bulk)
        errand->due_ms = errand->posted_ms;
    errand->has_deadline = !draw(8);
    expect_ok(kvf_xfer_set_deadline(errand->xfer, errand->has_deadline ? (int64_t)draw(100) : -1));
    kvf_xfer_post(errand->xfer);
    for (uint64_t polls = errand->due_ms == errand->posted_ms ? draw(20) : 0; polls--;)
        kvf_xfer_test(errand->xfer);
}

static bool claim_slot(struct neighbour *other, struct errand *errand)
{
    struct slot *slot = slot_of(other, errand);
    struct slot_status offer = atomic_load(&slot->status);
    errand->claim = (struct slot_status){offer.ticket, (uint16_t)me.incarnation, SLOT_WRITING};
    /* The offer was read first, so it is not from a later incarnation than the card. */
    return offer.state == SLOT_OFFERED &&
           other->card.incarnation == atomic_load(&board->seats[other->index].incarnation) &&
           atomic_compare_exchange_strong(&slot->status, &offer, errand->claim);
}

static void start(struct neighbour *other, struct errand *errand, unsigned stamp)
{
    if (!area_is_poisoned(errand->buffer, errand->length, POISON_AT_INITIATOR))
        report_fault(other, "a late write landed in a local buffer that had been handed back");
    uint64_t choice = draw(8);
    size_t most = AREA_BYTES;
    errand->annex_serial = other->card.annex_serial;
    if (choice < 2 && other->card.annex) {
        errand->kind = choice ? READ_ANNEX : WRITE_ANNEX;
        errand->data = annex_pattern(other->index, errand->annex_serial);
        most = ANNEX_BYTES / 2;
    } else if (choice > 2 && claim_slot(other, errand)) {
        errand->kind = WRITE_SLOT;
    } else {
        errand->kind = READ_LIBRARY;
        errand->data = library_pattern(other->index, other->card.incarnation);
    }
    most >>= draw(3) ? draw(10) : 0;
    errand->block = 1 + draw(most >> draw(9));
    errand->length = errand->block * (1 + draw(min_u64(most / errand->block, MOST_BLOCKS)));
    errand->attempt = 0;
    errand->left_frames = false;
    post(other, errand, stamp);
}

static void judge_success(struct neighbour *other, const struct errand *errand)
{
    const unsigned char *view = area_look(errand->buffer, is_write(errand) ? 0 : errand->length);
    for (size_t at = 0; !is_write(errand) && at < errand->length; at += errand->block) {
        if (memcmp(view + at, errand->data + mirrored(errand, at), errand->block) != 0)
            report_fault(other, "a wrong byte: a READ was DONE without the block at %zu", at);
    }
    if (describe_xfer(errand->xfer).route ==
        (me.setup.cuda_ipc ? KVF_ROUTE_CUDA_IPC : me.setup.large_route))
        tally(TALLY_ON_ROUTE);
    other->proven_stamps[errand->worker] = errand->stamp;
    atomic_fetch_add(&board->bytes, errand->length);
    tally(TALLY_DONE);
}

static void judge_failure(struct neighbour *other, const struct errand *errand, kvf_status status)
{
    const char *error = kvf_last_error();
    if (!strstr(error, other->name))
        report_fault(other, "an error that names no peer: %s", error);
    if (status == KVF_ERR_CANCELED && awake_ms() >= errand->due_ms) {
        tally(errand->is_beside_bulk ? TALLY_CANCELLED_BESIDE_BULK : TALLY_CANCELLED);
        return;
    }
    if (status == KVF_ERR_STALLED && errand->has_deadline && strstr(error, "deadline")) {
        tally(TALLY_EXPIRED);
        return;
    }
    tally(TALLY_FAILED);
    member_beat();
    if ((status == KVF_ERR_NOT_FOUND && (errand->is_doomed || annex_has_gone(other, errand))) ||
        !errand->stamp || errand->stamp != calm_stamp(me.index, other->index))
        return;
    other->failures = other->failing_stamp == errand->stamp ? other->failures + 1 : 1;
    other->failing_stamp = errand->stamp;
    if (errand->must_succeed || other->failures > MOST_FAILURES_AFTER_TROUBLE)
        report_fault(other, "an error on a healthy pair%s: %s: %s",
                     errand->must_succeed ? "" : ", which never recovered", kvf_status_name(status),
                     error);
}

static void release(struct errand *errand)
{
    expect_ok(kvf_xfer_destroy(errand->xfer));
    errand->xfer = NULL;
    if (errand->hazard)
        atomic_fetch_add(&errand->hazard->ended, 1);
    errand->hazard = NULL;
}

static void hand_back_slot(struct neighbour *other, struct errand *errand, enum slot_state state)
{
    struct slot_status outcome = {errand->claim.ticket, errand->claim.writer, (uint16_t)state};
    atomic_compare_exchange_strong(&slot_of(other, errand)->status, &errand->claim, outcome);
    release(errand);
}

/* At once, while the frames of the failed attempt may still be on their way. */
static bool write_again(struct neighbour *other, struct errand *errand, unsigned stamp)
{
    if (errand->attempt + 1 == MOST_ATTEMPTS || draw(2) ||
        other->card.incarnation != atomic_load(&board->seats[other->index].incarnation) ||
        atomic_load(&slot_of(other, errand)->status).ticket != errand->claim.ticket)
        return false;
    bool reposts = draw(2);
    if (!reposts) {
        errand->left_frames |= !describe_xfer(errand->xfer).fenced;
        release(errand);
    }
    errand->attempt++;
    post(other, errand, stamp);
    tally(reposts ? TALLY_REPOSTED : TALLY_REWRITTEN);
    return true;
}

static void await_fence(struct neighbour *other, struct errand *errand)
{
    if (describe_xfer(errand->xfer).fenced && !errand->left_frames)
        hand_back_slot(other, errand, SLOT_FENCED);
    else if (errand->left_frames || awake_ms() >= errand->due_ms + FENCE_PATIENCE_MS)
        hand_back_slot(other, errand, SLOT_ABANDONED);
}

static void watch(struct neighbour *other, struct errand *errand, unsigned stamp)
{
    if (awake_ms() >= errand->due_ms)
        kvf_xfer_cancel(errand->xfer);
    kvf_status status = kvf_xfer_test(errand->xfer);
    if (status == KVF_IN_PROGRESS) {
        if (awake_ms() > errand->posted_ms + board->patience_ms)
            report_fault(other, "a hang: a request of %zu bytes has not ended", errand->length);
        return;
    }
    if (status == KVF_OK)
        judge_success(other, errand);
    else
        judge_failure(other, errand, status);
    if (errand->kind == WRITE_SLOT && status && write_again(other, errand, stamp))
        return;
    rest(errand);
    errand->has_ended = true;
    if (errand->kind != WRITE_SLOT)
        release(errand);
    else if (status == KVF_OK)
        hand_back_slot(other, errand, SLOT_WRITTEN);
    else
        await_fence(other, errand);
}

void initiator_step(struct neighbour *other)
{
    /* In this order, a calm pair has the card of the living incarnation. */
    unsigned stamp = calm_stamp(me.index, other->index);
    if (!read_card(other))
        stamp = 0;
    for (struct errand *errand = other->errands; errand < other->errands + SLOTS; errand++) {
        if (!errand->xfer && other->card_version && awake_ms() >= errand->due_ms)
            start(other, errand, stamp);
        if (errand->xfer && errand->has_ended)
            await_fence(other, errand);
        else if (errand->xfer)
            watch(other, errand, stamp);
    }
}
