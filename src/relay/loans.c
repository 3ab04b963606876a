/* The initiator asks for the target's GPU allocations as requests come to them, one at a time, and
 * keeps each mapped until the target recalls its region or the link ends. Where the carrier does
 * the mapping, it asks in the same way for leases on whole regions, and renews them while in use.
 */
#include "relay/gpu.h"
#include "sys/clock.h"
#include "sys/poller.h"

#include <stdio.h>
#include <stdlib.h>

#define REMEMBERED_REFUSALS 256
#define REFUSAL_BACKOFF_NS (10 * MILLISECOND)
#define MOST_RECALLS ((size_t)1 << 22)

struct recall {
    struct list node;
    uint64_t key;
};

struct loans {
    struct region_map entries; /* by the owner's addresses; `device` stands for region and GPU */
    struct {
        bool is_pending;
        struct gpu *gpu;
        uint64_t key, address, region_start, region_end, at_ns;
    } asked;
    uint64_t renew_ns, expire_ns, forget_refusals_ns; /* where the carrier does the mapping */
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

/* Returns false when it must be tried again. */
static bool ask(kvf_link *link, uint64_t key, uint64_t address)
{
    struct loans *loans = link->out.loans;
    struct header lease = {.kind = MESSAGE_LEASE, .tag = key, .value = address};
    if (loans->asked.is_pending || !link_send_message(link, &lease, NULL, 0))
        return false;
    loans->asked.is_pending = true;
    loans->asked.key = key;
    loans->asked.address = address;
    return true;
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

    if (ask(link, remote->key, address)) {
        loans->asked.gpu = gpu;
        loans->asked.region_start = remote->start.address;
        loans->asked.region_end = remote->end;
    }
    return KVF_IN_PROGRESS;
}

bool loan_permits(kvf_link *link, uint64_t key)
{
    struct loans *loans = loans_of(link);
    if (!loans) {
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for a lease");
        return false;
    }
    uint64_t now_ns = clock_ns();
    if (loans->forget_refusals_ns && now_ns >= loans->forget_refusals_ns) {
        memset(loans->refused, 0, sizeof loans->refused);
        loans->forget_refusals_ns = 0;
    }
    if (loans->recall_count || loans->refused[key % REMEMBERED_REFUSALS] == key)
        return false;
    bool is_held = region_map_by_key(&loans->entries, key) != NULL;
    if ((!is_held || now_ns >= loans->renew_ns) && ask(link, key, 0))
        loans->asked.at_ns = now_ns;
    return is_held && now_ns < loans->expire_ns;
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

static void receive_handle(kvf_link *link, const struct header *grant, struct reader *body)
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
    link->advanced = true;
}

static void enter_key(kvf_link *link, uint64_t key)
{
    struct region_map *entries = &link->out.loans->entries;
    struct region *entry = region_new(0, 0);
    if (!entry || region_map_reserve(entries, 1) != KVF_OK) {
        free(entry);
        kvf_link_break(link, KVF_ERR_NO_MEMORY, "out of memory for a lease");
        return;
    }
    entry->key = entry->start.device = key;
    region_map_insert(entries, entry);
    link->advanced = true;
}

/* The term counts from our asking, since the answer may have been long on its way. */
static void receive_access(kvf_link *link, const struct header *grant)
{
    struct loans *loans = link->out.loans;
    uint64_t key = loans->asked.key;
    loans->renew_ns = loans->asked.at_ns + grant->value / 2;
    loans->expire_ns = loans->asked.at_ns + grant->value;
    if (grant->flags & FLAG_NOT_NOW) {
        loans->refused[key % REMEMBERED_REFUSALS] = key;
        loans->forget_refusals_ns = clock_ns() + REFUSAL_BACKOFF_NS;
    } else if (!grant->code) {
        link->advanced |= forget_region(link->out.peer->regions, key);
    } else if (!region_map_by_key(&loans->entries, key)) {
        enter_key(link, key);
    }
}

void loans_receive(kvf_link *link, const struct header *header, struct reader *body)
{
    struct loans *loans = link->out.loans;
    if (!loans || loans->recall_count == MOST_RECALLS ||
        (header->kind == MESSAGE_GRANT && !loans->asked.is_pending)) {
        link_malformed(link, "a message about GPU memory answers nothing that was sent");
        return;
    }
    if (header->kind == MESSAGE_GRANT) {
        if (link->port->descriptors)
            receive_handle(link, header, body);
        else
            receive_access(link, header);
        loans->asked.is_pending = false;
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

static void unmap(kvf_link *link, struct region *entry)
{
    if (link->port->descriptors)
        gpu_unmap(&loan_of(entry)->mapping);
    region_map_remove(&link->out.loans->entries, entry);
    free(entry);
}

static bool loans_are_in_use(const kvf_link *link)
{
    return link->batch_counts[QUEUE_COPY] || link->out.leased_batches;
}

bool loans_progress(kvf_link *link)
{
    struct loans *loans = link->out.loans;
    /* A grant that is still on its way may be for the very region. */
    if (!loans_are_recalled(link) || loans->asked.is_pending || loans_are_in_use(link))
        return false;
    struct recall *recall = CONTAINER_OF(loans->recalls.next, struct recall, node);
    for (struct region *entry; (entry = region_map_by_key(&loans->entries, recall->key));)
        unmap(link, entry);
    if (!link_send_message(link, &(struct header){.kind = MESSAGE_RETURNED, .tag = recall->key},
                           NULL, 0))
        return false;
    free(CONTAINER_OF(list_pop(&loans->recalls), struct recall, node));
    loans->recall_count--;
    link->advanced = true;
    return true;
}

bool loans_close(kvf_link *link)
{
    struct loans *loans = link->out.loans;
    if (!loans)
        return true;
    bool is_in_use = loans_are_in_use(link);
    /* Once the worker has stopped, only closing the port ends the carrier's operations. */
    if (is_in_use && !link->relay->is_closing)
        return false;
    /* If this is lost, the target waits for the leases to expire. */
    if (!is_in_use && !link->port->descriptors)
        link_send_message(link, &(struct header){.kind = MESSAGE_RETURNED, .flags = FLAG_FINAL},
                          NULL, 0);
    for (struct region *entry = region_map_next(&loans->entries, NULL), *next; entry;
         entry = next) {
        next = region_map_next(&loans->entries, entry);
        unmap(link, entry);
    }
    for (struct list *node; (node = list_pop(&loans->recalls));)
        free(CONTAINER_OF(node, struct recall, node));
    region_map_destroy(&loans->entries);
    free(loans);
    link->out.loans = NULL;
    return true;
}
