/* A member as a decoder: it offers slots, checks what arrives, and poisons what it has taken back.
 */
#include "member.h"

/* Of a slot, so much is checked beyond what the WRITE should touch. */
#define MARGIN_BYTES (4 * KIB)
#define SETTLING_MS 30

static struct slot *slot_of(const struct neighbour *other, const struct own_slot *own)
{
    return &my_seat()->slots[other->index][own - other->own_slots];
}

static void take_back(struct own_slot *own, size_t touched, const char *since)
{
    own->closed_since = since;
    area_poison(own->area, touched, POISON_AT_TARGET);
    own->touched = min_u64(touched + MARGIN_BYTES, AREA_BYTES);
    own->phase = OWN_SLOT_RESTING;
    own->due_ms = after_pauses(1);
}

void target_open(struct neighbour *other)
{
    struct trouble *revocation = &my_seat()->revocations[other->index];
    atomic_store(&revocation->ended, atomic_load(&revocation->begun));
    for (struct own_slot *own = other->own_slots; own < other->own_slots + SLOTS; own++) {
        own->area = (struct area){&other->pool, (size_t)(own - other->own_slots) * AREA_BYTES};
        atomic_store(&slot_of(other, own)->status, (struct slot_status){0});
        take_back(own, AREA_BYTES, "it was registered");
    }
}

static void expect_untouched(const struct neighbour *other, const struct own_slot *own)
{
    size_t intact = count_bytes(area_look(own->area, own->touched), own->touched, POISON_AT_TARGET);
    if (intact != own->touched)
        report_fault(other, "a late write: %zu of the %zu bytes of offer %u changed after %s",
                     own->touched - intact, own->touched, own->offer_id, own->closed_since);
}

static bool holds(const struct own_slot *own, unsigned attempt, size_t length)
{
    return memcmp(area_look(own->area, length), slot_pattern(own->offer_id, attempt), length) == 0;
}

void target_hear(struct neighbour *other, const struct notice *notice)
{
    for (struct own_slot *own = other->own_slots; own < other->own_slots + SLOTS; own++) {
        if (own->phase == OWN_SLOT_RESTING || own->offer_id != notice->offer_id)
            continue;
        bool is_there = holds(own, notice->attempt, notice->length);
        if (notice->attempt != atomic_load(&slot_of(other, own)->attempt))
            continue;
        if (!is_there)
            report_fault(other, "an early notification: offer %u lacks data", own->offer_id);
        own->was_announced = true;
    }
}

static void offer(struct neighbour *other, struct own_slot *own)
{
    expect_untouched(other, own);
    own->offer_id = atomic_fetch_add(&board->last_offer_id, 1) + 1;
    own->phase = OWN_SLOT_OPEN;
    own->was_announced = false;
    atomic_store(&slot_of(other, own)->status,
                 ((struct slot_status){.offer_id = own->offer_id, .state = SLOT_OFFERED}));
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

static void watch_open_slot(struct neighbour *other, struct own_slot *own)
{
    struct slot *slot = slot_of(other, own);
    struct slot_status status = atomic_load(&slot->status);
    size_t length = atomic_load(&slot->length);
    if (status.state == SLOT_WRITTEN) {
        if (!holds(own, atomic_load(&slot->attempt), length))
            report_fault(other, "a wrong byte: offer %u was DONE without its data", own->offer_id);
        messages_receive();
        if (!own->was_announced)
            report_fault(other, "a lost notification: offer %u was DONE without it", own->offer_id);
        own->phase = OWN_SLOT_WRITTEN;
        own->due_ms = after_pauses(1);
    } else if (status.state == SLOT_FENCED) {
        if (area_has_poison(own->area, length, POISON_AT_INITIATOR))
            report_fault(other, "a wrong byte: a source was read after its request had ended");
        take_back(own, length, "its WRITE was fenced");
    } else if (status.state == SLOT_WRITING && !is_being_written(other, status) &&
               other->record_version && draw(4)) {
        forget_and_meet_again(other);
        take_back(own, AREA_BYTES, "its writer had died and was removed");
    } else if (status.state != SLOT_OFFERED && (!is_being_written(other, status) || !draw(400))) {
        begin_revoking(other);
    }
}

static void close_written_slot(struct neighbour *other, struct own_slot *own)
{
    struct slot *slot = slot_of(other, own);
    size_t length = atomic_load(&slot->length);
    if (!holds(own, atomic_load(&slot->attempt), length))
        report_fault(other, "a late write overwrote a later one, on offer %u", own->offer_id);
    take_back(own, length, "its WRITE was DONE");
}

static void revoke_access(struct neighbour *other)
{
    kvf_status status = kvf_peer_revoke(me.agent, other->name, 0);
    if (status == KVF_ERR_BUSY)
        return;
    expect_ok(status);
    for (struct own_slot *own = other->own_slots; own < other->own_slots + SLOTS; own++) {
        struct slot_status offered = {.offer_id = own->offer_id, .state = SLOT_OFFERED};
        atomic_compare_exchange_strong(&slot_of(other, own)->status, &offered,
                                       (struct slot_status){0});
        take_back(own, AREA_BYTES, "its writer was revoked");
    }
    other->access = ACCESS_REVOKED;
    other->access_due_ms = awake_ms() + SETTLING_MS;
}

static void restore_access(struct neighbour *other)
{
    for (struct own_slot *own = other->own_slots; own < other->own_slots + SLOTS; own++) {
        if (is_being_written(other, atomic_load(&slot_of(other, own)->status)))
            return;
    }
    for (struct own_slot *own = other->own_slots; own < other->own_slots + SLOTS; own++)
        expect_untouched(other, own);
    expect_ok(kvf_peer_admit(me.agent, other->name));
    other->access = ACCESS_GRANTED;
    atomic_fetch_add(&my_seat()->revocations[other->index].ended, 1);
    count_event(COUNTER_REVOKED);
}

void target_step(struct neighbour *other)
{
    for (struct own_slot *own = other->own_slots;
         other->access == ACCESS_GRANTED && own < other->own_slots + SLOTS; own++) {
        bool is_due = awake_ms() >= own->due_ms;
        if (own->phase == OWN_SLOT_OPEN)
            watch_open_slot(other, own);
        else if (is_due && own->phase == OWN_SLOT_WRITTEN)
            close_written_slot(other, own);
        else if (is_due)
            offer(other, own);
    }
    if (other->access == ACCESS_ENDING)
        revoke_access(other);
    else if (other->access == ACCESS_REVOKED && awake_ms() >= other->access_due_ms)
        restore_access(other);
}
