/* The target's side of a link. Nothing in a frame is trusted, and each field is read once, since
 * the sender may still be able to change it. */
#include "relay/gpu.h"

#include "sys/clock.h"

#include <stdlib.h>

#define LONGEST_REPLY_DELAY (200 * MICROSECOND)

/* One initiator, over all its links to this agent. The lock of the agent's regions guards it, so
 * no older frame is still being written once the epoch has been raised. */
struct origin {
    struct list node;
    uint64_t alias;
    atomic_uint_least64_t epoch;
    size_t links;
    atomic_uint staged_writes; /* that a GPU has yet to finish */
    atomic_uint held_fences;   /* while there are any, no more are staged */
};

struct waiting_message {
    struct list node;
    struct header header;
    uint8_t table[]; /* and then the payload of a WRITE */
};

static struct origin *origin_new(struct relay_agent *agent, uint64_t alias)
{
    struct origin *origin = calloc(1, sizeof *origin);
    if (origin) {
        origin->alias = alias;
        list_append(&agent->origins, &origin->node);
    }
    return origin;
}

static struct origin *join_origin(struct relay_agent *agent, uint64_t alias)
{
    struct origin *origin = NULL;
    pthread_rwlock_wrlock(&agent->regions.lock);
    LIST_FOR_EACH (node, &agent->origins) {
        if (CONTAINER_OF(node, struct origin, node)->alias == alias)
            origin = CONTAINER_OF(node, struct origin, node);
    }
    if (!origin)
        origin = origin_new(agent, alias);
    if (origin)
        origin->links++;
    pthread_rwlock_unlock(&agent->regions.lock);
    return origin;
}

static void leave_origin(struct relay_agent *agent, struct origin *origin)
{
    pthread_rwlock_wrlock(&agent->regions.lock);
    if (--origin->links == 0) {
        list_remove(&origin->node);
        free(origin);
    }
    pthread_rwlock_unlock(&agent->regions.lock);
}

static void raise_epoch(kvf_link *link, uint64_t epoch)
{
    if (epoch <= atomic_load(&link->in.origin->epoch))
        return;
    pthread_rwlock_t *lock = &link->relay->agent->regions.lock;
    pthread_rwlock_wrlock(lock);
    raise_to(&link->in.origin->epoch, epoch);
    pthread_rwlock_unlock(lock);
}

static bool send_replies(kvf_link *link)
{
    struct target *in = &link->in;
    char *frame = link_frame_begin(link, in->reply_count * HEADER_BYTES, false);
    if (!frame)
        return false;
    for (size_t i = 0; i < in->reply_count; i++)
        header_store(frame + i * HEADER_BYTES, &in->replies[i]);
    link_frame_send(link, in->reply_count * HEADER_BYTES);
    in->reply_count = 0;
    return true;
}

static void reply(kvf_link *link, struct header header, bool may_wait)
{
    struct target *in = &link->in;
    if (in->reply_count + (header.kind == MESSAGE_WELCOME) >= COUNT_OF(in->replies)) {
        link_malformed(link, "more frames are in flight than the window allows");
        return;
    }
    may_wait = may_wait && (!in->reply_count || in->replies_due_ns);
    in->replies[in->reply_count++] = header;
    /* In one frame, so that no notification can leave before its link has a ticket. */
    if (header.kind == MESSAGE_WELCOME)
        in->replies[in->reply_count++] = tally_header(&in->tally);
    may_wait = may_wait && in->reply_count < MESSAGES_PER_FRAME;
    in->replies_due_ns = may_wait ? link->relay->now_ns + LONGEST_REPLY_DELAY : 0;
    if (may_wait || !send_replies(link))
        link_activate(link);
}

/* Confirms an epoch, once the older frames that were staged have landed too. */
static void reply_when_landed(kvf_link *link, struct header header)
{
    struct target *in = &link->in;
    if (in->held_fence.kind) {
        link_malformed(link, "a fence came before the last was answered");
    } else if (atomic_load(&in->origin->staged_writes)) {
        atomic_fetch_add(&in->origin->held_fences, 1);
        in->held_fence = header;
        link_activate(link);
    } else {
        reply(link, header, false);
    }
}

static bool release_fence(kvf_link *link)
{
    struct target *in = &link->in;
    if (atomic_load(&in->origin->staged_writes)) {
        link->relay->must_poll = true;
        return false;
    }
    reply(link, in->held_fence, false);
    in->held_fence.kind = 0;
    atomic_fetch_sub(&in->origin->held_fences, 1);
    return true;
}

static void acknowledge(kvf_link *link, struct header ack)
{
    uint64_t *landed = &link->in.landed_tags[slot_of_tag(ack.tag)];
    *landed = max_u64(*landed, ack.tag);
    reply(link, ack, ack.flags & FLAG_MORE);
    if (link->in.held_note_count)
        delivery_release(link);
}

void target_staged_write_ended(kvf_link *link, struct header ack)
{
    atomic_fetch_sub(&link->in.origin->staged_writes, 1);
    if (link->state != LINK_BROKEN)
        acknowledge(link, ack);
}

void target_reply(kvf_link *link, struct header header)
{
    reply(link, header, false);
}

kvf_status target_begin(kvf_link *link, struct header welcome)
{
    struct target *in = &link->in;
    in->origin = join_origin(link->relay->agent, in->hello.tag);
    in->sender = inbox_hold_sender(&link->relay->agent->inbox, in->name);
    if (!in->origin || !in->sender)
        return FAIL_NO_MEMORY("a connection");
    kvf_status status = tally_begin(link);
    if (status)
        return status;
    raise_epoch(link, in->hello.epoch);
    link->state = LINK_READY;
    welcome.flags = allowance_begin(link) ? FLAG_ALLOWANCE : 0;
    reply_when_landed(link, welcome);
    return KVF_OK;
}

struct blocks {
    size_t count;    /* of the relay's spans */
    uint64_t key;    /* the last one named */
    struct gpu *gpu; /* that of all of them; NULL for host memory */
};

/* Turns a table into spans, if every block lies in a region whose key it names. */
static enum rejection check_table(kvf_link *link, const struct header *header, const uint8_t *table,
                                  struct blocks *blocks)
{
    const struct region *region = NULL;
    uint64_t bytes = 0;
    for (size_t i = (header->flags & FLAG_CANCELS) != 0; i < header->count; i++) {
        uint64_t offset = load_u64(table + i * ENTRY_BYTES);
        uint64_t length = load_u64(table + i * ENTRY_BYTES + 8);
        atomic_signal_fence(memory_order_seq_cst); /* the compiler must not read them again */
        if (!length) {
            blocks->key = offset;
            region = region_map_by_key(&link->relay->agent->regions, offset);
            if (!region)
                return REJECT_UNKNOWN_KEY;
            if (region->read_only && header->kind == MESSAGE_WRITE)
                return REJECT_READ_ONLY;
            if (region->home == HOME_FOREIGN || (blocks->count && region->gpu != blocks->gpu))
                return REJECT_MALFORMED;
            blocks->gpu = region->gpu;
            continue;
        }
        if (!region || length > header->value - bytes)
            return REJECT_MALFORMED;
        uint64_t size = region->end - region->start.address;
        if (offset > size || length > size - offset)
            return REJECT_OUT_OF_RANGE;
        link->relay->spans[blocks->count++] =
            (struct span){(char *)(uintptr_t)(region->start.address + offset), length};
        bytes += length;
    }
    return bytes == header->value ? REJECT_NONE : REJECT_MALFORMED;
}

void target_reject(kvf_link *link, uint64_t tag, enum rejection why, uint64_t key)
{
    struct target *in = &link->in;
    if (why == REJECT_MALFORMED) {
        link_malformed(link, "a table of blocks does not match its payload");
        return;
    }
    uint64_t *lowest = &in->lowest_tags[slot_of_tag(tag)];
    *lowest = max_u64(*lowest, tag + 1);
    reply(link,
          (struct header){.kind = MESSAGE_REJECT,
                          .code = why,
                          .tag = tag,
                          .epoch = atomic_load(&in->origin->epoch),
                          .value = why == REJECT_FENCED ? in->generation : key},
          false);
}

static void reject_blocks(kvf_link *link, uint64_t tag, enum rejection why, uint64_t key)
{
    target_reject(link, tag, why, key);
    delivery_release(link);
}

/* The frames that held those slots when `tag` was given out. */
static void cancel_slots(struct target *in, uint64_t slots, uint64_t tag)
{
    for (; slots; slots &= slots - 1) {
        uint64_t *lowest = &in->lowest_tags[__builtin_ctzll(slots)];
        *lowest = max_u64(*lowest, tag - slot_of_tag(tag));
    }
}

bool target_has_fenced(const kvf_link *link, const struct header *header)
{
    const struct target *in = &link->in;
    return header->epoch < atomic_load(&in->origin->epoch) ||
           header->code != (uint16_t)in->generation ||
           header->tag < in->lowest_tags[slot_of_tag(header->tag)];
}

static bool stage_write(kvf_link *link, const struct blocks *blocks, const struct header *ack,
                        const uint8_t *payload)
{
    struct origin *origin = link->in.origin;
    if (atomic_load(&origin->held_fences)) {
        link->relay->must_poll = true;
        return false;
    }
    if (!stage_in(link, blocks->gpu, NULL, payload, blocks->count, ack))
        return false;
    atomic_fetch_add(&origin->staged_writes, 1);
    return true;
}

/* This and serve_read() return false when they find no room. */
static bool serve_write(kvf_link *link, const struct header *header, const uint8_t *table,
                        const uint8_t *payload)
{
    pthread_rwlock_t *lock = &link->relay->agent->regions.lock;
    raise_epoch(link, header->epoch);
    if ((header->flags & FLAG_CANCELS) && header->count)
        cancel_slots(&link->in, load_u64(table), header->tag);
    pthread_rwlock_rdlock(lock);
    struct blocks blocks = {0};
    enum rejection why =
        target_has_fenced(link, header) ? REJECT_FENCED : check_table(link, header, table, &blocks);
    struct header ack = {
        .kind = MESSAGE_ACK, .flags = header->flags & FLAG_MORE, .tag = header->tag};
    bool served = true;
    if (!why && blocks.gpu)
        served = stage_write(link, &blocks, &ack, payload);
    else if (!why)
        scatter(payload, link->relay->spans, blocks.count, header->flags & FLAG_BYPASS_CACHE);
    pthread_rwlock_unlock(lock);

    if (why)
        reject_blocks(link, header->tag, why, blocks.key);
    else if (!blocks.gpu)
        acknowledge(link, ack);
    return served;
}

static void begin_data(char *frame, const struct header *read)
{
    header_store(frame,
                 &(struct header){.kind = MESSAGE_DATA, .tag = read->tag, .value = read->value});
    memset(frame + HEADER_BYTES, 0, payload_offset(0) - HEADER_BYTES);
}

static bool stage_read(kvf_link *link, const struct blocks *blocks, const struct header *header)
{
    struct gpu_batch *batch = stage_take(link, blocks->gpu, QUEUE_STAGE_OUT, true);
    if (!batch)
        return false;
    begin_data(batch->frame, header);
    return stage_out(link, batch, NULL, payload_offset(0), blocks->count);
}

static bool serve_read(kvf_link *link, const struct header *header, const uint8_t *table)
{
    struct relay_agent *agent = link->relay->agent;
    size_t length = payload_offset(0) + header->value;
    char *frame = link_frame_begin(link, length, false);
    /* A GPU can gather while the channel is full. */
    if (!frame && !atomic_load(&agent->gpus.first))
        return false;

    pthread_rwlock_rdlock(&agent->regions.lock);
    struct blocks blocks = {0};
    enum rejection why = check_table(link, header, table, &blocks);
    bool staged = !why && blocks.gpu && stage_read(link, &blocks, header);
    bool gathered = !why && !blocks.gpu && frame;
    if (gathered)
        link_gather(link, frame + payload_offset(0), blocks.count, header->value);
    pthread_rwlock_unlock(&agent->regions.lock);

    if (why)
        reject_blocks(link, header->tag, why, blocks.key);
    if (gathered) {
        begin_data(frame, header);
        link_frame_send(link, length);
    }
    return why || staged || gathered;
}

static void defer(kvf_link *link, const struct header *header, const uint8_t *table,
                  const uint8_t *payload)
{
    struct target *in = &link->in;
    if (in->waiting_count == KVF_MAX_WINDOW) {
        link_malformed(link, "more frames are in flight than the window allows");
        return;
    }
    size_t table_bytes = header->count * ENTRY_BYTES;
    struct waiting_message *message =
        malloc(sizeof *message + table_bytes + (payload ? header->value : 0));
    if (!message) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for a frame");
        return;
    }
    message->header = *header;
    memcpy(message->table, table, table_bytes);
    if (payload)
        memcpy(message->table + table_bytes, payload, header->value);
    list_append(&in->waiting, &message->node);
    in->waiting_count++;
    link_activate(link);
}

static void receive_blocks(kvf_link *link, const struct header *header, struct reader *body)
{
    size_t table_bytes = header->count * ENTRY_BYTES;
    const uint8_t *table = read_raw(body, table_bytes);
    const uint8_t *payload = NULL;
    if (header->kind == MESSAGE_WRITE) {
        read_raw(body, payload_offset(header->count) - HEADER_BYTES - table_bytes);
        payload = read_raw(body, header->value);
    }
    if (body->failed || header->count > entries_for(link->payload_bytes) ||
        header->value > link->payload_bytes)
        link_malformed(link, "a frame is cut short or too long");
    else if (payload ? !serve_write(link, header, table, payload)
                     : body->left || link->in.waiting_count || !serve_read(link, header, table))
        defer(link, header, table, payload);
}

void target_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    if (link->state != LINK_READY) {
        greeting_take_request(link, header, body);
    } else if (header->kind == MESSAGE_WRITE || header->kind == MESSAGE_READ) {
        receive_blocks(link, header, body);
    } else if (header->kind == MESSAGE_NOTE) {
        delivery_receive(link, header, body);
    } else if (header->kind == MESSAGE_ASK) {
        allowance_take_request(link, header);
    } else if (header->kind == MESSAGE_RESUME) {
        tally_take_request(link, header);
    } else if (header->kind == MESSAGE_FENCE) {
        raise_epoch(link, header->epoch);
        cancel_slots(&link->in, header->value, header->tag);
        reply_when_landed(link,
                          (struct header){.kind = MESSAGE_FENCED, .value = link->in.tally.count});
    } else if (header->kind == MESSAGE_ALIVE) {
        link->in.alive_generation = header->value;
    } else if (header->kind == MESSAGE_LEASE || header->kind == MESSAGE_RETURNED) {
        leases_receive(link, header);
    } else {
        link_malformed(link, "a message is of no known kind");
    }
}

bool target_progress(kvf_link *link)
{
    struct target *in = &link->in;
    /* Waiting counts as work, so that the worker does not go to sleep on a reply. */
    bool worked =
        in->reply_count && (link->relay->now_ns < in->replies_due_ns || send_replies(link));
    if (in->held_fence.kind)
        worked |= release_fence(link);
    if (in->asked_bytes)
        worked |= allowance_answer(link);
    worked |= probe_send(link);
    worked |= leases_progress(link);
    if (!in->waiting_count)
        return worked;

    struct waiting_message *message = CONTAINER_OF(in->waiting.next, struct waiting_message, node);
    const struct header *header = &message->header;
    if (header->kind == MESSAGE_READ ? !serve_read(link, header, message->table)
                                     : !serve_write(link, header, message->table,
                                                    message->table + header->count * ENTRY_BYTES))
        return worked;
    list_remove(&message->node);
    in->waiting_count--;
    free(message);
    return true;
}

bool target_is_idle(const kvf_link *link)
{
    const struct target *in = &link->in;
    return !in->reply_count && !in->waiting_count && !in->held_fence.kind && !in->asked_bytes &&
           in->probed_generation == in->generation && leases_are_idle(link);
}

bool target_say_goodbye(kvf_link *link)
{
    if (link->in.reply_count && !send_replies(link))
        return false;
    struct header goodbye = tally_header(&link->in.tally);
    goodbye.kind = MESSAGE_GOODBYE;
    if (link->in.hello.kind == MESSAGE_HELLO && !link->in.is_admitted && !link->relay->is_closing)
        goodbye.flags |= FLAG_ALIVE;
    goodbye.flags |= link->relay->is_closing ? FLAG_FINAL : 0;
    if (link_has_hardware(link))
        goodbye.flags |= FLAG_HARDWARE;
    else if (!link->batch_counts[QUEUE_STAGE_IN])
        goodbye.flags |= FLAG_CANCELS;
    goodbye.code = (uint16_t)-link->failure;
    return !link->payload_bytes ||
           link_send_message(link, &goodbye, link->error, strlen(link->error));
}

void target_close(kvf_link *link)
{
    struct target *in = &link->in;
    leases_close(link);
    tally_keep(link);
    if (in->held_fence.kind)
        atomic_fetch_sub(&in->origin->held_fences, 1);
    for (struct list *node; (node = list_pop(&in->waiting));)
        free(CONTAINER_OF(node, struct waiting_message, node));
    delivery_close(link);
    inbox_unreserve(&link->relay->agent->inbox, &in->reserved_bytes);
    if (in->sender)
        inbox_drop_sender(&link->relay->agent->inbox, in->sender);
    link_depart(link);
    if (in->origin)
        leave_origin(link->relay->agent, in->origin);
}
