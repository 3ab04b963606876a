/* A link from an agent to itself: one copy, with no frames. */
#include "relay/gpu.h"
#include "relay/walk.h"

#define SHORTEST_STREAMED_BLOCK (4 * KIB) /* each one ends with a fence */

static bool deliver_note(kvf_link *link)
{
    if (list_is_empty(&link->out.notes))
        return false;
    struct note *note = CONTAINER_OF(link->out.notes.next, struct note, node);
    struct relay_agent *agent = link->relay->agent;
    if (!inbox_admit(&agent->inbox, &agent->inbox.own, note->length, NULL)) {
        notes_refused(link);
        link->relay->tick_wanted = true;
        return false;
    }
    notes_resume(link);
    struct letter *letter;
    kvf_status status = letter_new(agent->name, link->relay->backend_name, note->length, &letter);
    if (status) {
        kvf_link_break(link, status, "%s", kvf_last_error());
        return true;
    }
    memcpy(letter->message, note->message, note->length);
    inbox_put(&agent->inbox, &agent->inbox.own, letter);
    note_done(link, note);
    return true;
}

static bool copy_some(kvf_link *link, struct list *queue)
{
    if (list_is_empty(queue))
        return false;
    struct job *job = CONTAINER_OF(queue->next, struct job, packed_node);
    struct region_map *regions = &link->relay->agent->regions;
    struct walk walk = {.job = job, .at = job->packed, .longest = UINT64_MAX};
    enum side to = job->op == KVF_READ ? LOCAL : REMOTE;
    enum side from = job->op == KVF_READ ? REMOTE : LOCAL;

    pthread_rwlock_rdlock(&regions->lock);
    for (uint64_t room = KVF_MAX_PAYLOAD; room;) {
        uint64_t length = walk_peek(&walk, room, true, true);
        if (!length)
            break;
        room -= length;
        copy_block((void *)(uintptr_t)walk.address[to], (void *)(uintptr_t)walk.address[from],
                   length, job->plan.bytes > BULK_BYTES && length >= SHORTEST_STREAMED_BLOCK);
        walk_advance(&walk, length);
    }
    pthread_rwlock_unlock(&regions->lock);

    job->packed = walk.at;
    job->operations++;
    if (walk.status) {
        job_fail(job, walk.status);
    } else if (walk.at.index == job->plan.count) {
        list_remove(&job->packed_node);
        job_settle(job);
    }
    return true;
}

bool self_progress(kvf_link *link)
{
    bool worked = copy_some(link, &link->out.short_jobs);
    worked |= copy_some(link, &link->out.bulk_jobs);
    worked |= copies_progress(link);
    worked |= deliver_note(link);
    return worked;
}
