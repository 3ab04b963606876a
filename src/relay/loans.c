/* The initiator asks for the target's GPU allocations as requests come to them, one at a time, and
 * keeps each mapped until the target recalls its region or the link ends. */
#include "relay/gpu.h"
#include "sys/poller.h"

#include <stdio.h>
#include <stdlib.h>

#define REMEMBERED_REFUSALS 256
#define MOST_RECALLS ((size_t)1 << 22)

struct recall {
    struct list node;
    uint64_t key;
};

struct loans {
    struct region_map entries; /* by the owner's addresses; `device` stands for region and GPU */
    struct {
        struct gpu *gpu; /* NULL when nothing is being asked for */
        uint64_t key, address, region_start, region_end;
    } asked;
    struct list recalls;
    size_t recall_count;
    uint64_t refused[REMEMBERED_REFUSALS];
    uint64_t refused_once;
    char refusal[120];
};

static uint64_t label_of(uint64_t key, const struct gpu *gpu)
{
    return mix_u64(key) + gpu->number;
}

static struct loans *loans_of(kvf_link *link)
{
    if (link->out.loans)
        return link->out.loans;
    struct loans *loans = calloc(1, sizeof *loans);
    if (loans) {
        region_map_init(&loans->entries);
        list_init(&loans->recalls);
    }
    link->out.loans = loans;
    return loans;
}

kvf_status loan_find(kvf_link *link, struct gpu *gpu, const struct region *remote, uint64_t address,
                     const struct region **entry_out)
{
    struct loans *loans = loans_of(link);
    if (!loans)
        return FAIL_NO_MEMORY("a peer's GPU memory");
    uint64_t label = label_of(remote->key, gpu);
    *entry_out = region_map_at(&loans->entries, (struct place){KVF_MEM_VRAM, label, address},
                               (struct region_filter){1, UINT64_MAX});
    if (*entry_out)
        return KVF_OK;
    if (loans->refused_once == label) {
        loans->refused_once = 0;
        return LOAN_NOT_NOW;
    }
    if (loans->refused[label % REMEMBERED_REFUSALS] == label)
        return LOAN_REFUSED;

    struct header lease = {.kind = MESSAGE_LEASE, .tag = remote->key, .value = address};
    if (!loans->asked.gpu && link_send_message(link, &lease, NULL, 0)) {
        loans->asked.gpu = gpu;
        loans->asked.key = remote->key;
        loans->asked.address = address;
        loans->asked.region_start = remote->start.address;
        loans->asked.region_end = remote->end;
    }
    return KVF_IN_PROGRESS;
}

const char *loan_refusal(const kvf_link *link)
{
    return link->out.loans->refusal;
}

bool loans_are_recalled(const kvf_link *link)
{
    return link->out.loans && link->out.loans->recall_count;
}

static kvf_status read_share(kvf_link *link, const struct header *grant, struct reader *body,
                             struct gpu_share *share)
{
    if (grant->code == SHARE_NONE)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "%.*s", (int)min_u64(body->left, 200),
                        (const char *)body->data);
    share->kind = (enum share_kind)grant->code;
    share->start = read_u64(body);
    share->length = read_u64(body);
    const uint8_t *handle = read_raw(body, sizeof share->handle);
    const struct descriptor_ops *descriptors = link->port->descriptors;
    uint64_t address = link->out.loans->asked.address;
    if (!handle || grant->code > SHARE_ADDRESS || address < share->start ||
        address - share->start >= share->length || share->length > UINT64_MAX - share->start ||
        (share->kind == SHARE_ADDRESS && !descriptors->is_this_process(link->channel)))
        return KVF_FAIL(KVF_ERR_MISMATCH, "the peer's offer is malformed");
    memcpy(&share->handle, handle, sizeof share->handle);
    if (share->kind != SHARE_DESCRIPTOR)
        return KVF_OK;
    share->fd = descriptors->take(link->channel);
    return share->fd < 0 ? KVF_FAIL(KVF_ERR_BACKEND, "its descriptor did not arrive") : KVF_OK;
}

/* Only the region's part of the allocation is entered, since the lease is for that alone. */
static kvf_status enter(struct loans *loans, const struct gpu_share *share)
{
    struct region *entry = region_new(0, sizeof(struct loan));
    kvf_status status =
        entry ? region_map_reserve(&loans->entries, 1) : FAIL_NO_MEMORY("a mapping");
    struct loan *loan = entry ? (void *)entry->hardware : NULL;
    if (!status)
        status = gpu_import(loans->asked.gpu, share, &loan->mapping);
    if (status) {
        free(entry);
        return status;
    }
    loan->shift = loan->mapping.start - share->start;
    entry->key = loans->asked.key;
    entry->start = (struct place){KVF_MEM_VRAM, label_of(entry->key, loans->asked.gpu),
                                  max_u64(share->start, loans->asked.region_start)};
    entry->end = min_u64(share->start + share->length, loans->asked.region_end);
    entry->backends = 1;
    region_map_insert(&loans->entries, entry);
    return KVF_OK;
}

static void receive_grant(kvf_link *link, const struct header *grant, struct reader *body)
{
    struct loans *loans = link->out.loans;
    struct gpu_share share = {.fd = -1};
    if (read_share(link, grant, body, &share) != KVF_OK || enter(loans, &share) != KVF_OK) {
        uint64_t label = label_of(loans->asked.key, loans->asked.gpu);
        if (grant->flags & FLAG_NOT_NOW) {
            loans->refused_once = label;
        } else {
            loans->refused[label % REMEMBERED_REFUSALS] = label;
            snprintf(loans->refusal, sizeof loans->refusal, "%.119s", kvf_last_error());
        }
    }
    close_fd(&share.fd);
    read_raw(body, body->left);
    loans->asked.gpu = NULL;
    link->advanced = true;
}

void loans_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct loans *loans = link->out.loans;
    if (!loans || loans->recall_count == MOST_RECALLS ||
        (header->kind == MESSAGE_GRANT && !loans->asked.gpu)) {
        link_malformed(link, "a message about GPU memory answers nothing that was sent");
        return;
    }
    if (header->kind == MESSAGE_GRANT) {
        receive_grant(link, header, body);
        return;
    }
    struct recall *recall = malloc(sizeof *recall);
    if (!recall) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for a message");
        return;
    }
    recall->key = header->tag;
    list_append(&loans->recalls, &recall->node);
    loans->recall_count++;
}

static void unmap(struct loans *loans, struct region *entry)
{
    gpu_unmap(&loan_of(entry)->mapping);
    region_map_remove(&loans->entries, entry);
    free(entry);
}

bool loans_progress(kvf_link *link)
{
    struct loans *loans = link->out.loans;
    /* A grant that is still on its way may be for the very region. */
    if (!loans_are_recalled(link) || loans->asked.gpu || link->batch_counts[QUEUE_COPY])
        return false;
    struct recall *recall = CONTAINER_OF(loans->recalls.next, struct recall, node);
    for (struct region *entry; (entry = region_map_by_key(&loans->entries, recall->key));)
        unmap(loans, entry);
    if (!link_send_message(link, &(struct header){.kind = MESSAGE_RETURNED, .tag = recall->key},
                           NULL, 0))
        return false;
    free(CONTAINER_OF(list_pop(&loans->recalls), struct recall, node));
    loans->recall_count--;
    link->advanced = true;
    return true;
}

void loans_close(kvf_link *link)
{
    struct loans *loans = link->out.loans;
    if (!loans)
        return;
    for (struct region *entry = region_map_next(&loans->entries, NULL), *next; entry;
         entry = next) {
        next = region_map_next(&loans->entries, entry);
        unmap(loans, entry);
    }
    for (struct list *node; (node = list_pop(&loans->recalls));)
        free(CONTAINER_OF(node, struct recall, node));
    region_map_destroy(&loans->entries);
    free(loans);
    link->out.loans = NULL;
}
