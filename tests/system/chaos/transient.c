/* A region that comes and goes while others use it. Once it is freed, touching it is a crash. */
#include "member.h"

/* Peers map only a whole allocation. */
static struct kvf_desc transient_region(void)
{
    return pool_block(&me.transient, 0,
                      setup_has_allocation(&me.setup) ? POOL_BYTES : TRANSIENT_BYTES);
}

static void open_transient(void)
{
    me.transient = pool_open(me.setup.memory[HERE], -1);
    struct kvf_desc region = transient_region();
    unsigned serial = atomic_fetch_add(&my_seat()->transient_serial, 1) + 1;
    area_write((struct area){&me.transient, 0}, transient_pattern(me.index, serial),
               TRANSIENT_BYTES);
    expect_ok(kvf_memory_register(me.agent, me.type, &region, 1, NULL));
    me.transient_phase = TRANSIENT_OPEN;
    member_publish();
}

static void deregister_transient(void)
{
    struct kvf_desc region = transient_region();
    atomic_fetch_add(&my_seat()->transient_serial, 1);
    kvf_status status = kvf_memory_deregister(me.agent, me.type, &region, 1);
    if (status == KVF_ERR_BUSY && (me.setup.cuda_ipc || setup_has_allocation(&me.setup)))
        return;
    expect_ok(status);
    area_poison((struct area){&me.transient, 0}, TRANSIENT_BYTES, POISON_AT_TARGET);
    me.transient_phase = TRANSIENT_POISONED;
    count_event(COUNTER_DEREGISTERED);
}

static void free_transient(void)
{
    if (!area_is_poisoned((struct area){&me.transient, 0}, TRANSIENT_BYTES, POISON_AT_TARGET))
        report_fault(NULL, "a late write landed in memory that had been deregistered");
    pool_close(&me.transient);
    me.transient_phase = TRANSIENT_ABSENT;
}

void transient_step(void)
{
    if (awake_ms() < me.transient_due_ms)
        return;
    if (me.transient_phase == TRANSIENT_ABSENT)
        open_transient();
    else if (me.transient_phase == TRANSIENT_OPEN)
        deregister_transient();
    else
        free_transient();
    me.transient_due_ms = after_pauses(me.transient_phase == TRANSIENT_OPEN ? 10 : 2);
}
