/* Maps the allocations that an initiator offers, and serves its COPY messages. See one_copy.c. */
#include "conn/conn.h"
#include "sys/memfd.h"

#include <sys/mman.h>

_Static_assert(MAX_COPY_ENTRIES <= MAX_LISTED_BLOCKS, "a COPY fits a list");

struct shared_states {
    atomic_uint_least64_t *words; /* NULL until they are mapped */
};

extern const struct proto_ops one_copy_target_proto; /* for core/protocols.c */

static void take_offer(struct conn *conn, const struct header *offer, struct reader *body)
{
    struct shared_states *states = conn_proto_state(conn, &one_copy_target_proto);
    if (offer->flags & FLAG_SHARES_STATES) {
        int fd = conn->port->transport.take_fd(conn->channel);
        if (!states->words)
            memfd_map(fd, COPY_STATES_BYTES, (void **)&states->words);
        close_fd(&fd);
    }
    /* An initiator could not cancel a READ while we are frozen in the middle of a copy. */
    const char *refusal = why_no_guard();
    lease_take_offer(conn, offer, body,
                     refusal || states->words ? refusal : "a descriptor did not arrive");
}

static bool fits(const struct region *region, uint64_t offset, uint64_t length)
{
    uint64_t size = region->end - region->start.address;
    return offset <= size && length <= size - offset;
}

/* Nothing in the table is trusted, and each field is read once. *key_out is our last key in it. */
static enum rejection check_table(const struct conn *conn, const struct header *copy,
                                  const uint8_t *table, struct block_list *blocks,
                                  uint64_t *key_out)
{
    const bool writes = copy->flags & FLAG_TO_TARGET;
    const struct region *ours = NULL;
    const struct region *theirs = NULL;
    uint64_t room = copy->value;
    if (writes && target_has_fenced(conn, copy))
        return REJECT_FENCED;
    for (size_t i = 0; i < copy->count; i++, table += COPY_ENTRY_BYTES) {
        uint64_t here = load_u64(table);
        uint64_t there = load_u64(table + 8);
        uint64_t length = load_u64(table + 16);
        atomic_signal_fence(memory_order_seq_cst); /* the compiler must not read them again */
        if (!length) {
            *key_out = here;
            ours = region_map_by_key(&conn->agent->regions, here);
            theirs = lease_find(conn, there);
            if (!ours)
                return REJECT_UNKNOWN_KEY;
            if (!theirs || ours->start.type != KVF_MEM_DRAM)
                return REJECT_MALFORMED;
            if (writes && ours->read_only)
                return REJECT_READ_ONLY;
            continue;
        }
        if (!ours || length > room || !fits(theirs, there, length))
            return REJECT_MALFORMED;
        if (!fits(ours, here, length))
            return REJECT_OUT_OF_RANGE;
        here += ours->start.address;
        there += mapping_of(theirs)->mapping.start;
        block_list_add(blocks, writes ? here : there, writes ? there : here, length);
        room -= length;
    }
    return room ? REJECT_MALFORMED : REJECT_NONE;
}

/* One that the initiator has taken back or stopped is rejected as a cancelled WRITE is. */
static enum rejection run(atomic_uint_least64_t *word, const struct header *copy,
                          const struct block_list *blocks)
{
    uint64_t running = copy_word(copy->tag, COPY_RUNNING);
    if (!atomic_compare_exchange_strong(word, &(uint_least64_t){copy_word(copy->tag, COPY_POSTED)},
                                        running))
        return REJECT_FENCED;
    copy_blocks_guarded(blocks, copy->flags & FLAG_BYPASS_CACHE,
                        (struct copy_guard){word, running});
    return atomic_exchange(word, copy_word(copy->tag, COPY_ENDED)) == running ? REJECT_NONE
                                                                              : REJECT_FENCED;
}

static void take_copy(struct conn *conn, const struct header *copy, struct reader *body)
{
    const struct shared_states *states = conn_proto_state(conn, &one_copy_target_proto);
    const uint8_t *table = copy->count <= MAX_COPY_ENTRIES && copy->value <= MAX_COPY_BYTES
                               ? read_raw(body, copy->count * COPY_ENTRY_BYTES)
                               : NULL;
    if (!table || !states->words || why_no_guard()) {
        conn_malformed(conn, "a COPY is cut short, too long or out of turn");
        return;
    }
    struct block_list blocks;
    blocks.count = 0;
    uint64_t key = 0;
    target_take_fence(conn, copy, 0);
    pthread_rwlock_rdlock(&conn->agent->regions.lock);
    enum rejection why = check_table(conn, copy, table, &blocks, &key);
    if (!why)
        why = run(&states->words[slot_of_tag(copy->tag)], copy, &blocks);
    pthread_rwlock_unlock(&conn->agent->regions.lock);
    conn->worker->last_block = blocks.count ? *blocks.to : NULL;
    conn_count_copy(conn, copy->value);
    if (why)
        target_reject(conn, copy->tag, why, key);
    else
        target_acknowledge(conn, (struct header){.kind = MESSAGE_ACK, .tag = copy->tag});
}

static bool suits(const struct conn *conn)
{
    return conn->inbound && conn_passes_fds(conn);
}

static void close_conn(void *state)
{
    atomic_uint_least64_t *words = ((struct shared_states *)state)->words;
    if (words)
        munmap(words, COPY_STATES_BYTES);
}

static const struct handler handlers[] = {
    {MESSAGE_OFFER, take_offer}, {MESSAGE_COPY, take_copy}, {0, NULL}};

const struct proto_ops one_copy_target_proto = {
    .handlers = handlers,
    .conn_state_bytes = sizeof(struct shared_states),
    .suits = suits,
    .close = close_conn,
};
