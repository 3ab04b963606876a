/* A region that comes and goes while others use it. Once it is freed, touching it is a crash. */
#include "member.h"

static void open_annex(void)
{
    me.annex = pool_open(me.setup.memory[HERE], -1);
    struct kvf_desc region = pool_block(&me.annex, 0, ANNEX_BYTES);
    unsigned serial = atomic_fetch_add(&my_seat()->annex_serial, 1) + 1;
    area_write((struct area){&me.annex, 0}, annex_pattern(me.index, serial), ANNEX_BYTES);
    expect_ok(kvf_memory_register(me.agent, me.type, &region, 1, NULL));
    me.annex_phase = ANNEX_OPEN;
    member_publish();
}

static void deregister_annex(void)
{
    struct kvf_desc region = pool_block(&me.annex, 0, ANNEX_BYTES);
    atomic_fetch_add(&my_seat()->annex_serial, 1);
    kvf_status status = kvf_memory_deregister(me.agent, me.type, &region, 1);
    if (status == KVF_ERR_BUSY && me.setup.cuda_ipc)
        return;
    expect_ok(status);
    area_poison((struct area){&me.annex, 0}, ANNEX_BYTES, POISON_AT_TARGET);
    me.annex_phase = ANNEX_POISONED;
    tally(TALLY_DEREGISTERED);
}

static void free_annex(void)
{
    if (!area_is_poisoned((struct area){&me.annex, 0}, ANNEX_BYTES, POISON_AT_TARGET))
        report_fault(NULL, "a late write landed in memory that had been deregistered");
    pool_close(&me.annex);
    me.annex_phase = ANNEX_ABSENT;
}

void annex_step(void)
{
    if (awake_ms() < me.annex_due_ms)
        return;
    if (me.annex_phase == ANNEX_ABSENT)
        open_annex();
    else if (me.annex_phase == ANNEX_OPEN)
        deregister_annex();
    else
        free_annex();
    me.annex_due_ms = after_pauses(me.annex_phase == ANNEX_OPEN ? 10 : 2);
}
