/* The target's side of fences: which WRITE frames come too late. See fence.c for the initiator. */
#include "conn/internal.h"

#include <stdlib.h>

/* One initiator, over all its connections to this agent. The lock of the agent's regions guards it,
 * so no older frame is still being written once the epoch has been raised. */
struct initiator_state {
    struct list node;
    uint64_t alias;
    atomic_uint_least64_t epoch;
    size_t conns;
    atomic_bool may_put;       /* it has had a connection with RMA */
    atomic_uint staged_writes; /* that a GPU has yet to finish */
    atomic_uint held_fences;   /* while there are any, no more writes are staged */
};

static struct initiator_state *find_or_add(struct agent_state *agent, uint64_t alias)
{
    LIST_FOR_EACH (node, &agent->initiators) {
        struct initiator_state *initiator = CONTAINER_OF(node, struct initiator_state, node);
        if (initiator->alias == alias)
            return initiator;
    }
    struct initiator_state *initiator = calloc(1, sizeof *initiator);
    if (initiator) {
        initiator->alias = alias;
        list_append(&agent->initiators, &initiator->node);
    }
    return initiator;
}

kvf_status epoch_join(struct conn *conn)
{
    pthread_rwlock_wrlock(&conn->agent->regions.lock);
    struct initiator_state *initiator = find_or_add(conn->agent, conn->in.hello.tag);
    if (initiator) {
        initiator->conns++;
        if (conn_has_rma(conn))
            atomic_store(&initiator->may_put, true);
        raise_to(&initiator->epoch, conn->in.hello.epoch);
    }
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    conn->in.initiator = initiator;
    return initiator ? KVF_OK : FAIL_NO_MEMORY("a connection");
}

void epoch_leave(struct conn *conn)
{
    struct initiator_state *initiator = conn->in.initiator;
    if (!initiator)
        return;
    if (conn->in.held_fence.kind)
        atomic_fetch_sub(&initiator->held_fences, 1);
    pthread_rwlock_wrlock(&conn->agent->regions.lock);
    if (--initiator->conns == 0) {
        list_remove(&initiator->node);
        free(initiator);
    }
    pthread_rwlock_unlock(&conn->agent->regions.lock);
}

kvf_status flush_initiators_puts(const struct conn *conn)
{
    return atomic_load(&conn->in.initiator->may_put) ? device_set_flush_rdma(&conn->agent->devices)
                                                     : KVF_OK;
}

void target_take_fence(struct conn *conn, const struct header *header, uint64_t cancelled_slots)
{
    struct target *in = &conn->in;
    if (header->epoch > atomic_load(&in->initiator->epoch)) {
        pthread_rwlock_wrlock(&conn->agent->regions.lock);
        raise_to(&in->initiator->epoch, header->epoch);
        pthread_rwlock_unlock(&conn->agent->regions.lock);
    }
    /* The frames meant are those that held the slots when this message's tag was given out. */
    for (; cancelled_slots; cancelled_slots &= cancelled_slots - 1) {
        uint64_t *lowest = &in->lowest_tags[__builtin_ctzll(cancelled_slots)];
        *lowest = max_u64(*lowest, header->tag - slot_of_tag(header->tag));
    }
}

bool target_has_fenced(const struct conn *conn, const struct header *header)
{
    const struct target *in = &conn->in;
    return header->epoch < atomic_load(&in->initiator->epoch) ||
           header->code != (uint16_t)in->generation ||
           header->tag < in->lowest_tags[slot_of_tag(header->tag)];
}

void reply_rejection(struct conn *conn, uint64_t tag, enum rejection why, uint64_t key)
{
    struct target *in = &conn->in;
    uint64_t *lowest = &in->lowest_tags[slot_of_tag(tag)];
    *lowest = max_u64(*lowest, tag + 1);
    reply_queue(conn,
                (struct header){.kind = MESSAGE_REJECT,
                                .code = why,
                                .tag = tag,
                                .epoch = atomic_load(&in->initiator->epoch),
                                .value = why == REJECT_FENCED ? in->generation : key},
                false);
}

bool target_begin_staged_write(struct conn *conn)
{
    if (atomic_load(&conn->in.initiator->held_fences)) {
        conn->worker->must_poll = true;
        return false;
    }
    atomic_fetch_add(&conn->in.initiator->staged_writes, 1);
    return true;
}

void target_end_staged_write(struct conn *conn)
{
    atomic_fetch_sub(&conn->in.initiator->staged_writes, 1);
}

void reply_when_landed(struct conn *conn, struct header header)
{
    struct target *in = &conn->in;
    if (in->held_fence.kind) {
        conn_malformed(conn, "a fence came before the last was answered");
    } else if (atomic_load(&in->initiator->staged_writes)) {
        atomic_fetch_add(&in->initiator->held_fences, 1);
        in->held_fence = header;
        conn_activate(conn);
    } else {
        reply_queue(conn, header, false);
    }
}

bool reply_held_fence(struct conn *conn)
{
    struct target *in = &conn->in;
    if (atomic_load(&in->initiator->staged_writes)) {
        conn->worker->must_poll = true;
        return false;
    }
    reply_queue(conn, in->held_fence, false);
    in->held_fence.kind = 0;
    atomic_fetch_sub(&in->initiator->held_fences, 1);
    return true;
}
