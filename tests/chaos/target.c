/* A member as a decoder: it lends slots, checks what arrives, and poisons what it has taken back.
 */
#include "member.h"

/* Of a slot, so much is checked beyond what the WRITE should touch. */
#define MARGIN_BYTES (4 * KIB)
#define SETTLING_MS 30

static struct slot *slot_of(const struct neighbour *other, const struct loan *loan)
{
    return &my_seat()->slots[other->index][loan - other->loans];
}

static void take_back(struct loan *loan, size_t touched, const char *since)
{
    loan->closed_since = since;
    area_poison(loan->area, touched, POISON_AT_TARGET);
    loan->touched = min_u64(touched + MARGIN_BYTES, AREA_BYTES);
    loan->phase = LOAN_RESTING;
    loan->due_ms = after_pauses(1);
}

void target_open(struct neighbour *other)
{
    struct trouble *revocation = &my_seat()->revocations[other->index];
    atomic_store(&revocation->ended, atomic_load(&revocation->begun));
    for (struct loan *loan = other->loans; loan < other->loans + SLOTS; loan++) {
        loan->area = (struct area){&other->pool, (size_t)(loan - other->loans) * AREA_BYTES};
        atomic_store(&slot_of(other, loan)->status, (struct slot_status){0});
        take_back(loan, AREA_BYTES, "it was registered");
    }
}

static void expect_untouched(const struct neighbour *other, const struct loan *loan)
{
    size_t intact =
        count_bytes(area_look(loan->area, loan->touched), loan->touched, POISON_AT_TARGET);
    if (intact != loan->touched)
        report_fault(other, "a late write: %zu of the %zu bytes of ticket %u changed after %s",
                     loan->touched - intact, loan->touched, loan->ticket, loan->closed_since);
}

static bool holds(const struct loan *loan, unsigned attempt, size_t length)
{
    return memcmp(area_look(loan->area, length), slot_pattern(loan->ticket, attempt), length) == 0;
}

void target_hear(struct neighbour *other, const struct notice *notice)
{
    for (struct loan *loan = other->loans; loan < other->loans + SLOTS; loan++) {
        if (loan->phase == LOAN_RESTING || loan->ticket != notice->ticket)
            continue;
        bool is_there = holds(loan, notice->attempt, notice->length);
        if (notice->attempt != atomic_load(&slot_of(other, loan)->attempt))
            continue;
        if (!is_there)
            report_fault(other, "an early notification: ticket %u lacks data", loan->ticket);
        loan->was_announced = true;
    }
}

static void offer(struct neighbour *other, struct loan *loan)
{
    expect_untouched(other, loan);
    loan->ticket = atomic_fetch_add(&board->last_ticket, 1) + 1;
    loan->phase = LOAN_OPEN;
    loan->was_announced = false;
    atomic_store(&slot_of(other, loan)->status,
                 ((struct slot_status){.ticket = loan->ticket, .state = SLOT_OFFERED}));
}

static bool is_being_written(const struct neighbour *other, struct slot_status status)
{
    return status.state == SLOT_WRITING &&
           status.writer == (uint16_t)atomic_load(&board->seats[other->index].incarnation);
}

static void begin_revoking(struct neighbour *other)
{
    atomic_fetch_add(&my_seat()->revocations[other->index].begun, 1);
    other->access = ACCESS_ENDING;
}

static void watch_open_loan(struct neighbour *other, struct loan *loan)
{
    struct slot *slot = slot_of(other, loan);
    struct slot_status status = atomic_load(&slot->status);
    size_t length = atomic_load(&slot->length);
    if (status.state == SLOT_WRITTEN) {
        if (!holds(loan, atomic_load(&slot->attempt), length))
            report_fault(other, "a wrong byte: ticket %u was DONE without its data", loan->ticket);
        messages_receive();
        if (!loan->was_announced)
            report_fault(other, "a lost notification: ticket %u was DONE without it", loan->ticket);
        loan->phase = LOAN_WRITTEN;
        loan->due_ms = after_pauses(1);
    } else if (status.state == SLOT_FENCED) {
        if (area_has_poison(loan->area, length, POISON_AT_INITIATOR))
            report_fault(other, "a wrong byte: a source was read after its request had ended");
        take_back(loan, length, "its WRITE was fenced");
    } else if (status.state == SLOT_WRITING && !is_being_written(other, status) &&
               other->card_version && draw(4)) {
        forget_and_meet_again(other);
        take_back(loan, AREA_BYTES, "its writer had died and was removed");
    } else if (status.state != SLOT_OFFERED && (!is_being_written(other, status) || !draw(400))) {
        begin_revoking(other);
    }
}

static void close_written_loan(struct neighbour *other, struct loan *loan)
{
    struct slot *slot = slot_of(other, loan);
    size_t length = atomic_load(&slot->length);
    if (!holds(loan, atomic_load(&slot->attempt), length))
        report_fault(other, "a late write overwrote a later one, on ticket %u", loan->ticket);
    take_back(loan, length, "its WRITE was DONE");
}

static void revoke_access(struct neighbour *other)
{
    kvf_status status = kvf_peer_revoke(me.agent, other->name, 0);
    if (status == KVF_ERR_BUSY)
        return;
    expect_ok(status);
    for (struct loan *loan = other->loans; loan < other->loans + SLOTS; loan++) {
        struct slot_status offered = {.ticket = loan->ticket, .state = SLOT_OFFERED};
        atomic_compare_exchange_strong(&slot_of(other, loan)->status, &offered,
                                       (struct slot_status){0});
        take_back(loan, AREA_BYTES, "its writer was revoked");
    }
    other->access = ACCESS_REVOKED;
    other->access_due_ms = awake_ms() + SETTLING_MS;
}

static void restore_access(struct neighbour *other)
{
    for (struct loan *loan = other->loans; loan < other->loans + SLOTS; loan++) {
        if (is_being_written(other, atomic_load(&slot_of(other, loan)->status)))
            return;
    }
    for (struct loan *loan = other->loans; loan < other->loans + SLOTS; loan++)
        expect_untouched(other, loan);
    expect_ok(kvf_peer_admit(me.agent, other->name));
    other->access = ACCESS_GRANTED;
    atomic_fetch_add(&my_seat()->revocations[other->index].ended, 1);
    tally(TALLY_REVOKED);
}

void target_step(struct neighbour *other)
{
    for (struct loan *loan = other->loans;
         other->access == ACCESS_GRANTED && loan < other->loans + SLOTS; loan++) {
        bool is_due = awake_ms() >= loan->due_ms;
        if (loan->phase == LOAN_OPEN)
            watch_open_loan(other, loan);
        else if (is_due && loan->phase == LOAN_WRITTEN)
            close_written_loan(other, loan);
        else if (is_due)
            offer(other, loan);
    }
    if (other->access == ACCESS_ENDING)
        revoke_access(other);
    else if (other->access == ACCESS_REVOKED && awake_ms() >= other->access_due_ms)
        restore_access(other);
}
