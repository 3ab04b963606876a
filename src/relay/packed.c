/* The initiator's data frames: packing blocks into them, and taking the target's answers. */
#include "relay/gpu.h"
#include "relay/walk.h"

static struct walk walk_packed(const struct job *job, struct cursor from)
{
    return (struct walk){.job = job, .at = from, .longest = job->direct_threshold - 1};
}

uint64_t flight_start(struct job *job, uint64_t bytes)
{
    struct initiator *out = &job->link->out;
    unsigned index = out->free_flights[out->flights_out++];
    uint64_t tag = ++out->frames_sent * KVF_MAX_WINDOW + index;
    out->flights[index] = (struct flight){tag, job, job->op, job->packed, bytes};
    out->note_flights_out += !bytes;
    job->frames_out++;
    return tag;
}

uint64_t flights_detach(struct job *job)
{
    uint64_t slots = 0;
    for (size_t i = 0; i < KVF_MAX_WINDOW; i++) {
        struct flight *flight = &job->link->out.flights[i];
        if (flight->job == job) {
            flight->job = NULL;
            slots |= UINT64_C(1) << i;
        }
    }
    job->frames_out = 0;
    return slots;
}

/* For data frames. Notifications take slots, but none of the carrier's window. */
static unsigned room_in_window(const kvf_link *link)
{
    const struct initiator *out = &link->out;
    return (unsigned)min_u64(link->window + out->note_flights_out, KVF_MAX_WINDOW) -
           out->flights_out;
}

/* The two sides work at the same time only on a request of several frames. */
static uint64_t payload_for(const kvf_link *link, const struct job *job)
{
    uint64_t bytes = link->payload_bytes;
    while (bytes > 64 * KIB && 8 * bytes > job->plan.bytes)
        bytes /= 2;
    return bytes;
}

/* Fills the table, and for a WRITE the relay's spans. Returns how many spans there are. On each
 * side, a frame keeps to one home. */
static inline size_t list_pieces(kvf_link *link, struct walk *walk, bool writing, char *table,
                                 struct header *header)
{
    struct span *spans = link->relay->spans;
    const size_t most_entries = entries_for(link->payload_bytes);
    const struct region *current = NULL;
    const struct gpu *gpu = NULL;
    const bool local = writing || walk->job->plan.type[LOCAL] == KVF_MEM_VRAM;
    const uint64_t most_bytes = payload_for(link, walk->job);
    uint64_t room = most_bytes;
    size_t entries = 0;
    size_t pieces = 0;
    /* This frame may overtake the cancelled ones, and their FENCE. */
    if (writing && link->out.fence.slots) {
        header->flags |= FLAG_CANCELS;
        entry_store(table, entries++, link->out.fence.slots, 0);
    }
    while (room && entries + 2 <= most_entries) {
        uint64_t length = walk_peek(walk, room, local, true);
        if (!length)
            break;
        if (local && current && walk->region[LOCAL]->gpu != gpu)
            break;
        gpu = local ? walk->region[LOCAL]->gpu : NULL;
        if (!current || walk->region[REMOTE] != current) {
            if (current && current->home != walk->region[REMOTE]->home)
                break;
            current = walk->region[REMOTE];
            entry_store(table, entries++, current->key, 0);
        }
        entry_store(table, entries++, walk->address[REMOTE] - current->start.address, length);
        if (writing)
            spans[pieces++] = (struct span){(char *)(uintptr_t)walk->address[LOCAL], length};
        room -= length;
        walk_advance(walk, length);
    }
    header->count = (uint32_t)entries;
    header->value = most_bytes - room;
    return pieces;
}

static struct header begin_message(const kvf_link *link, const struct job *job)
{
    return (struct header){.kind = job->op == KVF_WRITE ? MESSAGE_WRITE : MESSAGE_READ,
                           .code = (uint16_t)link->out.generation,
                           .epoch = atomic_load(&link->out.peer->epoch)};
}

/* Returns false where there is nothing to send. */
static bool end_message(kvf_link *link, struct job *job, const struct walk *walk,
                        struct header *header, char *message)
{
    bool is_last = walk->at.index == job->plan.count;
    if (is_last)
        list_remove(&job->packed_node);
    if (link->window >= 2 * MESSAGES_PER_FRAME && (!is_last || note_may_precede_acks(job)))
        header->flags |= FLAG_MORE;
    if (walk->status || !header->value)
        return false;
    if (job->plan.bytes > BULK_BYTES)
        header->flags |= FLAG_BYPASS_CACHE;
    header->tag = flight_start(job, header->value);
    job->operations++;
    job->packed = walk->at;
    header_store(message, header);
    return true;
}

/* Returns where the payload starts. */
static size_t pad_table(char *message, size_t entries)
{
    size_t table_end = HEADER_BYTES + entries * ENTRY_BYTES;
    memset(message + table_end, 0, payload_offset(entries) - table_end);
    return payload_offset(entries);
}

/* Encodes the job's next WRITE or READ. Returns its length: zero when nothing is left. */
static size_t encode_message(kvf_link *link, struct job *job, char *message, kvf_status *status_out)
{
    struct region_map *local = &link->relay->agent->regions;
    struct region_map *remote = link->out.peer->regions;
    struct header header = begin_message(link, job);
    struct walk walk = walk_packed(job, job->packed);
    size_t length;

    if (job->op == KVF_WRITE) {
        pthread_rwlock_rdlock(&local->lock);
        pthread_rwlock_rdlock(&remote->lock);
        size_t pieces = list_pieces(link, &walk, true, message + HEADER_BYTES, &header);
        pthread_rwlock_unlock(&remote->lock);
        length = pad_table(message, header.count);
        link_gather(link, message + length, pieces, header.value);
        pthread_rwlock_unlock(&local->lock);
        length += header.value;
    } else {
        pthread_rwlock_rdlock(&local->lock);
        pthread_rwlock_rdlock(&remote->lock);
        list_pieces(link, &walk, false, message + HEADER_BYTES, &header);
        pthread_rwlock_unlock(&remote->lock);
        pthread_rwlock_unlock(&local->lock);
        length = HEADER_BYTES + header.count * ENTRY_BYTES;
    }
    *status_out = walk.status;
    return end_message(link, job, &walk, &header, message) ? length : 0;
}

/* A WRITE from GPU memory, whose frame leaves once the GPU has gathered it. */
static bool stage_write(kvf_link *link, struct job *job)
{
    struct region_map *local = &link->relay->agent->regions;
    struct region_map *remote = link->out.peer->regions;
    struct header header = begin_message(link, job);
    struct walk walk = walk_packed(job, job->packed);
    struct gpu_batch *batch = NULL;
    size_t pieces = 0;

    pthread_rwlock_rdlock(&local->lock);
    pthread_rwlock_rdlock(&remote->lock);
    bool any = walk_peek(&walk, 1, true, true);
    if (any)
        batch = stage_take(link, walk.region[LOCAL]->gpu, QUEUE_STAGE_OUT, true);
    if (batch)
        pieces = list_pieces(link, &walk, true, batch->frame + HEADER_BYTES, &header);
    pthread_rwlock_unlock(&remote->lock);
    if (!any)
        list_remove(&job->packed_node);
    else if (batch && end_message(link, job, &walk, &header, batch->frame))
        stage_out(link, batch, job, pad_table(batch->frame, header.count), pieces);
    else if (batch)
        gpu_batch_give_back(batch);
    pthread_rwlock_unlock(&local->lock);

    if (walk.status)
        job_fail(job, walk.status);
    else
        job_settle(job);
    return batch || !any;
}

/* While a short READ's answer is on its way. */
static void fetch_destination(const struct plan *plan)
{
    if (plan->bytes > LARGE_FRAME_BYTES || plan->type[LOCAL] != KVF_MEM_DRAM)
        return;
    for (const struct segment *block = plan->segments; block < plan->segments + plan->count;
         block++)
        for (uint64_t at = 0; at < block->length; at += CACHE_LINE)
            __builtin_prefetch((const void *)(uintptr_t)(block->address[LOCAL] + at), 1);
}

static bool send_frame(kvf_link *link, struct job *job)
{
    if (job->plan.type[LOCAL] == KVF_MEM_VRAM) {
        if (job->op == KVF_WRITE)
            return stage_write(link, job);
        if (link->out.staging_is_full || link->batch_counts[QUEUE_STAGE_IN] >= link->window)
            return false;
    }
    unsigned room = room_in_window(link);
    unsigned messages = 1;
    size_t capacity = payload_offset(entries_for(link->payload_bytes)) +
                      min_u64(payload_for(link, job), job->plan.bytes);
    if (job->op == KVF_READ) {
        /* A frame costs a system call on most carriers, so let READs that can wait share one. */
        if (job->frames_out >= MESSAGES_PER_FRAME && room < MESSAGES_PER_FRAME)
            return false;
        if (job->plan.bytes > payload_for(link, job))
            messages = (unsigned)min_u64(room, MESSAGES_PER_FRAME);
        capacity = messages * (HEADER_BYTES + entries_for(link->payload_bytes) * ENTRY_BYTES);
    }
    char *frame = link_frame_begin(link, capacity, false);
    if (!frame)
        return false;

    kvf_status status = KVF_OK;
    size_t length = 0;
    while (messages-- && !status && list_is_linked(&job->packed_node))
        length += encode_message(link, job, frame + length, &status);
    if (status)
        job_fail(job, status);
    else
        job_settle(job);
    if (length)
        link_frame_send(link, length);
    if (length && !status && job->op == KVF_READ)
        fetch_destination(&job->plan);
    return true;
}

/* A job that waits for a fence holds up no other. */
static struct job *first_ready_job(const struct list *queue)
{
    LIST_FOR_EACH (node, queue) {
        struct job *job = CONTAINER_OF(node, struct job, packed_node);
        if (!job->earlier_cancel || !frames_await_fence(job))
            return job;
    }
    return NULL;
}

/* Short and bulk jobs take turns, so that neither waits for the other to end. */
bool packed_progress(kvf_link *link)
{
    struct initiator *out = &link->out;
    if (!room_in_window(link))
        return false;
    for (int turn = 0; turn < 2; turn++) {
        struct list *queue = out->bulk_goes_next ? &out->bulk_jobs : &out->short_jobs;
        out->bulk_goes_next = !out->bulk_goes_next;
        struct job *job = first_ready_job(queue);
        if (job && send_frame(link, job))
            return true;
    }
    return false;
}

/* Returns whether we knew it. Another region may still cover the same memory. */
bool forget_region(struct region_map *map, uint64_t key)
{
    pthread_rwlock_wrlock(&map->lock);
    bool known = region_map_hide(map, key);
    pthread_rwlock_unlock(&map->lock);
    return known;
}

static void send_again(const struct flight *flight)
{
    struct job *job = flight->job;
    if (!flight->bytes) {
        job->note_is_sent = false;
        return;
    }
    if (cursor_is_before(flight->start, job->packed))
        job->packed = flight->start;
    list_remove(&job->note.node);
    job_queue_frames(job);
}

/* The epoch may have come from a link of the same peer before it was removed and added again. */
static void catch_up(kvf_link *link, const struct header *reject)
{
    raise_to(&link->out.peer->epoch,
             min_u64(reject->epoch, atomic_load(&link->relay->agent->last_epoch)));
    link->out.generation = max_u64(link->out.generation, reject->value);
}

/* A frame that a fence has overtaken, or that named a stale key, is sent again, with whatever
 * followed it. That counts as no progress. */
static kvf_status take_rejection(kvf_link *link, const struct flight *flight,
                                 const struct header *reject)
{
    if (reject->code == REJECT_UNKNOWN_KEY)
        link->advanced |= forget_region(link->out.peer->regions, reject->value);
    else if (reject->code == REJECT_FENCED)
        catch_up(link, reject);
    else
        return KVF_FAIL(KVF_ERR_INVALID, "the peer refused a block that %s",
                        reject->code == REJECT_READ_ONLY ? "is read-only" : "is out of range");
    send_again(flight);
    return KVF_OK;
}

/* Where the bytes go is decided by our own plan. The target has no say in it. */
static kvf_status take_data(const struct flight *flight, const char *payload)
{
    kvf_status status = job_scatter(flight->job, LOCAL, flight->start, payload, flight->bytes);
    if (status != KVF_IN_PROGRESS)
        return status;
    flight->job->link->out.staging_is_full = true;
    send_again(flight);
    return KVF_OK;
}

static bool answers(const struct flight *flight, const struct header *header)
{
    if (!header->tag || flight->tag != header->tag)
        return false;
    return header->kind == MESSAGE_REJECT ||
           header->kind == (flight->op == KVF_READ ? MESSAGE_DATA : MESSAGE_ACK);
}

void packed_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct initiator *out = &link->out;
    unsigned index = slot_of_tag(header->tag);
    struct flight flight = out->flights[index];
    if (!answers(&flight, header)) {
        link_malformed(link, "a message answers nothing that was sent");
        return;
    }
    const uint8_t *payload = NULL;
    if (header->kind == MESSAGE_DATA) {
        read_raw(body, payload_offset(0) - HEADER_BYTES);
        payload = read_raw(body, flight.bytes);
        if (!payload || body->left) {
            link_malformed(link, "a READ was answered with the wrong number of bytes");
            return;
        }
    }

    out->flights[index] = (struct flight){0};
    out->free_flights[--out->flights_out] = (uint8_t)index;
    out->note_flights_out -= !flight.bytes;
    out->fence.slots &= ~(UINT64_C(1) << index);
    link->advanced |= header->kind != MESSAGE_REJECT;
    if (!flight.job)
        return;

    flight.job->frames_out--;
    kvf_status status = KVF_OK;
    if (payload)
        status = take_data(&flight, (const char *)payload);
    else if (header->kind == MESSAGE_REJECT)
        status = take_rejection(link, &flight, header);
    else if (!flight.bytes && flight.job->frames_out)
        flights_detach(flight.job); /* they have landed, and the target may be gone before long */
    if (status)
        job_fail(flight.job, status);
    else
        job_settle(flight.job);
}
