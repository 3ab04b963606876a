/* Dealing an errand out to threads, and keeping account of each descriptor's fate. */
#include "storage/internal.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

void errand_reset(struct errand *errand)
{
    if (errand->failures)
        memset(errand->outcomes, 0, errand->plan->count);
    errand->status = KVF_OK;
    errand->failures = 0;
    errand->operations = 0;
    errand->direct_bytes = 0;
    errand->reason[0] = '\0';
    errand->error[0] = '\0';
    errand->next = (struct cursor){0};
    errand->next_object = 0;
    errand->stop_cause = KVF_ERR_CANCELED;
    atomic_store(&errand->stop, false);
}

static struct object *enter_object(struct errand *errand)
{
    struct object *object = &errand->objects[errand->next_object];
    if (errand->next.index == object->first && !errand->next.offset) {
        object->all_claimed = false;
        object->status = KVF_OK;
        object->work.version = 0;
    }
    object->batches_out++;
    return object;
}

/* UINT64_MAX where they overlap, or lie in different files. */
static uint64_t gap_between(const struct segment *before, const struct segment *segment)
{
    uint64_t end = before->address[REMOTE] + before->length;
    bool is_after =
        before->device[REMOTE] == segment->device[REMOTE] && end <= segment->address[REMOTE];
    return is_after ? segment->address[REMOTE] - end : UINT64_MAX;
}

struct claim errand_claim(struct errand *errand)
{
    struct claim claim = {.errand = errand, .from = errand->next};
    claim.object = errand->objects ? enter_object(errand) : NULL;
    const struct storage_traits *traits = &errand->storage->traits;
    bool is_part = claim.object && errand->op == KVF_WRITE;
    uint64_t most_bytes = is_part ? claim.object->work.part_bytes : errand->batch_bytes;
    size_t end = claim.object ? claim.object->end : errand->order_count;
    size_t most_shares = claim.object ? SIZE_MAX : IOV_MAX;

    struct cursor at = errand->next;
    const struct segment *before = NULL;
    uint64_t gaps = 0;
    for (unsigned extents = 0; at.index < end && claim.bytes < most_bytes; claim.shares++) {
        const struct segment *segment = errand_segment(errand, at.index);
        uint64_t length = min_u64(segment->length - at.offset, most_bytes - claim.bytes);
        bool is_cut = at.offset + length < segment->length;
        uint64_t gap = before ? gap_between(before, segment) : 0;
        extents += !before || gap;
        gaps += gap;
        if (claim.object && (gap > traits->longest_gap || gaps > most_bytes))
            break;
        /* In a file a block is cut only at multiples of a batch, which keeps it aligned. */
        if (before && (extents > traits->batch_extents || claim.shares == most_shares ||
                       (is_cut && !is_part)))
            break;
        claim.bytes += length;
        at = is_cut ? (struct cursor){at.index, at.offset + length}
                    : (struct cursor){at.index + 1, 0};
        before = segment;
    }
    errand->next = at;
    if (claim.object && at.index == end) {
        claim.object->all_claimed = true;
        errand->next_object++;
    }
    return claim;
}

static void mark(struct errand *errand, size_t descriptor, kvf_status status)
{
    if (errand->outcomes[descriptor])
        return;
    errand->outcomes[descriptor] = (int8_t)status;
    errand->failures++;
}

/* The first failure is the one that is told. */
static void note_failure(struct errand *errand, kvf_status status, const char *label,
                         const char *why)
{
    if (errand->status)
        return;
    errand->status = status;
    kvf_set_error("%s %.200s over %s: %s", errand->op == KVF_READ ? "READ from" : "WRITE to", label,
                  errand->storage->config.backend_name, why);
    snprintf(errand->error, sizeof errand->error, "%s", kvf_last_error());
}

void errand_halt(struct errand *errand, kvf_status status)
{
    note_failure(errand, status, "storage", kvf_last_error());
    if (atomic_exchange(&errand->stop, true))
        return;
    errand->stop_cause = status;
    for (size_t i = errand->next.index; i < errand->order_count; i++)
        mark(errand, errand->order[i], status);

    struct object *object =
        errand->next_object < errand->object_count ? &errand->objects[errand->next_object] : NULL;
    if (object && errand->op == KVF_WRITE &&
        (errand->next.index != object->first || errand->next.offset)) {
        object->all_claimed = true;
        errand_fail_object(errand, object, status);
        errand->unsealed = object->batches_out ? NULL : object;
    }
    errand->next = (struct cursor){errand->order_count, 0};
}

void errand_fail_object(struct errand *errand, struct object *object, kvf_status status)
{
    note_failure(errand, KVF_ERR_BACKEND, "storage", kvf_last_error());
    if (object->status)
        return;
    object->status = status;
    for (size_t i = object->first; i < object->end; i++)
        mark(errand, errand->order[i], status);
}

void errand_book_refusal(struct errand *errand, const struct claim *claim, kvf_status status)
{
    errand_halt(errand, status);
    for (size_t i = 0; i < claim->shares; i++)
        mark(errand, errand->order[claim->from.index + i], status);
    if (claim->object && errand->op == KVF_WRITE)
        errand_fail_object(errand, claim->object, status);
}

static void add_reason(struct errand *errand, const char *text)
{
    size_t used = strlen(errand->reason);
    if (text && !strstr(errand->reason, text))
        snprintf(errand->reason + used, sizeof errand->reason - used, "%s%s", used ? "; " : "",
                 text);
}

static void tell_how(struct errand *errand, const struct hand *hand)
{
    const struct batch *batch = &hand->batch;
    errand->operations += batch->operations;
    add_reason(errand, batch->how);
    if (hand->is_staged) {
        add_reason(errand, "staged through host memory");
        add_reason(errand, batch->extents->file->why_staged);
    }
}

static void tell_failure(struct errand *errand, const struct hand *hand, const struct share *share)
{
    const struct segment *segment = &errand->plan->segments[share->descriptor];
    kvf_set_error("descriptor %zu (offset %" PRIu64 ", length %" PRIu64 "): %s", share->descriptor,
                  segment->address[REMOTE], segment->length, hand->batch.error);
    /* As with NIXL, whatever a store reports is a backend's error. The outcomes tell more. */
    note_failure(errand, KVF_ERR_BACKEND, hand->extents[share->extent].file->label,
                 kvf_last_error());
}

void errand_book(struct errand *errand, const struct hand *hand)
{
    const struct claim *claim = &hand->claim;
    kvf_status out_of_reach = KVF_OK;
    tell_how(errand, hand);
    for (const struct share *share = hand->shares; share < hand->shares + claim->shares; share++) {
        if (share_is_done(hand, share)) {
            errand->direct_bytes += hand->batch.in_vram ? share->length : 0;
            continue;
        }
        const struct extent *extent = &hand->extents[share->extent];
        if (extent == hand->batch.first_failure && !errand->status)
            tell_failure(errand, hand, share);
        bool was_stopped = !extent->status || extent->status == KVF_ERR_CANCELED;
        kvf_status status = was_stopped ? errand->stop_cause : extent->status;
        mark(errand, share->descriptor, status);
        if (claim->object && errand->op == KVF_WRITE)
            errand_fail_object(errand, claim->object, status);
        if (status == KVF_ERR_DISCONNECTED || status == KVF_ERR_STALLED)
            out_of_reach = status;
    }
    if (out_of_reach)
        errand_halt(errand, out_of_reach);
}

void errand_conclude(struct errand *errand)
{
    size_t used = strlen(errand->error);
    if (errand->status && errand->plan->count > 1)
        snprintf(errand->error + used, sizeof errand->error - used,
                 "; %zu of %zu descriptors failed", errand->failures, errand->plan->count);
}
