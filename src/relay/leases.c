/* Deregistering a region waits until each initiator has returned its lease or has died.
 *
 * On one host a lease comes with a handle to map. On the network it permits puts and gets where the
 * carrier does the mapping. There a dead initiator looks like one that is cut off, so leases have a
 * term: the initiator posts nothing after it, and we wait as long again for what it has posted. */
#include "relay/gpu.h"
#include "sys/clock.h"
#include "sys/poller.h"

#include <stdlib.h>

#define LONGEST_GRANT 200
#define MAX_TERM_NS (5 * SECOND)

struct lease {
    struct list node;
    struct region *region;
};

static struct lease *find_lease(struct list *leases, uint64_t key)
{
    LIST_FOR_EACH (node, leases) {
        struct lease *lease = CONTAINER_OF(node, struct lease, node);
        if (lease->region->key == key)
            return lease;
    }
    return NULL;
}

static void end_lease(struct lease *lease)
{
    list_remove(&lease->node);
    atomic_fetch_sub(&lease->region->leases, 1);
    free(lease);
}

static kvf_status record_lease(struct target *in, struct region *region)
{
    for (enum lease_state state = LEASE_HELD; state < LEASE_STATES; state++) {
        if (find_lease(&in->leases[state], region->key))
            return KVF_OK;
    }
    struct lease *lease = malloc(sizeof *lease);
    if (!lease)
        return FAIL_NO_MEMORY("a lease");
    lease->region = region;
    atomic_fetch_add(&region->leases, 1);
    list_append(&in->leases[LEASE_HELD], &lease->node);
    return KVF_OK;
}

static bool is_withheld(const kvf_link *link, const struct region *region)
{
    return region->is_recalled || link->relay->withholds_leases;
}

/* Under the read lock of the regions. */
static kvf_status share_region(kvf_link *link, struct gpu_share *share)
{
    const struct header *wish = &link->in.wished_lease;
    const struct descriptor_ops *descriptors = link->port->descriptors;
    struct region *region = region_map_by_key(&link->relay->agent->regions, wish->tag);
    if (link->relay->cuda_ipc_veto)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "at the peer, %s", link->relay->cuda_ipc_veto);
    if (!region || is_withheld(link, region) || !region->gpu ||
        !region_holds(region, region->start.device, wish->value))
        return KVF_FAIL(KVF_ERR_NOT_FOUND, "the peer has deregistered the region, or is about to");
    if (region->read_only)
        return KVF_FAIL(KVF_ERR_UNSUPPORTED, "the region is read-only, and a mapping would not be");
    kvf_status status =
        gpu_export(region->gpu, wish->value, descriptors->is_this_process(link->channel), share);
    if (!status && share->fd >= 0 && !descriptors->send(link->channel, share->fd))
        status = FAIL_ERRNO(KVF_ERR_BACKEND, "cannot pass a descriptor");
    close_fd(&share->fd);
    return status ? status : record_lease(&link->in, region);
}

static bool grant_handle(kvf_link *link)
{
    char *frame = link_frame_begin(link, HEADER_BYTES + LONGEST_GRANT, true);
    if (!frame)
        return false;
    struct gpu_share share = {.fd = -1};
    pthread_rwlock_t *lock = &link->relay->agent->regions.lock;
    pthread_rwlock_rdlock(lock);
    kvf_status status = share_region(link, &share);
    pthread_rwlock_unlock(lock);

    char *body = frame + HEADER_BYTES;
    size_t length = status ? strnlen(kvf_last_error(), LONGEST_GRANT) : 16 + sizeof share.handle;
    if (status) {
        memcpy(body, kvf_last_error(), length);
    } else {
        store_u64(body, share.start);
        store_u64(body + 8, share.length);
        memcpy(body + 16, &share.handle, sizeof share.handle);
    }
    header_store(frame, &(struct header){.kind = MESSAGE_GRANT,
                                         .flags = status == KVF_ERR_NOT_FOUND ? FLAG_NOT_NOW : 0,
                                         .code = status ? SHARE_NONE : share.kind});
    link_frame_send(link, HEADER_BYTES + length);
    link->in.wished_lease.kind = 0;
    return true;
}

/* Each answer, even a refusal, renews all of the link's leases. */
static bool grant_access(kvf_link *link)
{
    struct target *in = &link->in;
    struct relay_agent *agent = link->relay->agent;
    char *frame = link_frame_begin(link, HEADER_BYTES, true);
    if (!frame)
        return false;
    struct header grant = {.kind = MESSAGE_GRANT,
                           .value = min_u64(agent->greeting_ns / 2, MAX_TERM_NS)};
    pthread_rwlock_rdlock(&agent->regions.lock);
    struct region *region = region_map_by_key(&agent->regions, in->wished_lease.tag);
    grant.code = region && !is_withheld(link, region) && record_lease(in, region) == KVF_OK;
    grant.flags = region && !grant.code ? FLAG_NOT_NOW : 0;
    pthread_rwlock_unlock(&agent->regions.lock);

    in->leases_expire_ns = clock_ns() + 2 * grant.value;
    header_store(frame, &grant);
    link_frame_send(link, HEADER_BYTES);
    in->wished_lease.kind = 0;
    return true;
}

static void end_leases(struct target *in)
{
    for (enum lease_state state = LEASE_HELD; state < LEASE_STATES; state++) {
        for (struct list *node; (node = list_pop(&in->leases[state]));)
            end_lease(CONTAINER_OF(node, struct lease, node));
    }
}

static bool returns_all(const struct header *header)
{
    return header->kind == MESSAGE_RETURNED && (header->flags & FLAG_FINAL);
}

void leases_receive_while_broken(kvf_link *link, const void *frame, size_t length)
{
    if (length != HEADER_BYTES || !link_has_lent(link))
        return;
    struct header header = header_load(frame);
    if (returns_all(&header))
        end_leases(&link->in);
}

void leases_receive(kvf_link *link, const struct header *header)
{
    struct target *in = &link->in;
    bool may_ask = (link->port->descriptors || link_has_hardware(link)) && !in->wished_lease.kind;
    struct lease *returned = header->kind == MESSAGE_RETURNED
                                 ? find_lease(&in->leases[LEASE_RECALLED], header->tag)
                                 : NULL;
    if (returns_all(header)) {
        end_leases(in);
    } else if (returned) {
        end_lease(returned);
    } else if (header->kind == MESSAGE_LEASE && may_ask) {
        in->wished_lease = *header;
        link_activate(link);
    } else {
        link_malformed(link, "a message about GPU memory is out of turn");
    }
}

bool leases_progress(kvf_link *link)
{
    struct target *in = &link->in;
    if (in->wished_lease.kind)
        return link->port->descriptors ? grant_handle(link) : grant_access(link);
    if (list_is_empty(&in->leases[LEASE_WANTED]))
        return false;
    struct lease *lease = CONTAINER_OF(in->leases[LEASE_WANTED].next, struct lease, node);
    if (!link_send_message(
            link, &(struct header){.kind = MESSAGE_RECALL, .tag = lease->region->key}, NULL, 0))
        return false;
    list_remove(&lease->node);
    list_append(&in->leases[LEASE_RECALLED], &lease->node);
    return true;
}

bool leases_are_idle(const kvf_link *link)
{
    return !link->in.wished_lease.kind && list_is_empty(&link->in.leases[LEASE_WANTED]);
}

bool link_has_lent(const kvf_link *link)
{
    bool any = false;
    for (enum lease_state state = LEASE_HELD; link->inbound && state < LEASE_STATES; state++)
        any |= !list_is_empty(&link->in.leases[state]);
    return any;
}

static bool leases_are_in_term(const kvf_link *link)
{
    return link_has_lent(link) && clock_ns() < link->in.leases_expire_ns;
}

bool leases_outlast_connection(kvf_link *link)
{
    bool outlast = !link->relay->is_closing && leases_are_in_term(link);
    link->relay->tick_wanted |= outlast;
    return outlast;
}

void leases_close(kvf_link *link)
{
    if ((link->failure == KVF_ERR_CLOSED && link_has_lent(link)) || leases_are_in_term(link))
        kvf_log(KVF_LOG_WARN,
                "closing while peer '%s' does not answer, and may still have our GPU memory mapped",
                link->in.name);
    end_leases(&link->in);
}

void relay_recall_leases(struct relay *relay, bool all)
{
    relay->withholds_leases |= all;
    LIST_FOR_EACH (link_node, &relay->links) {
        kvf_link *link = CONTAINER_OF(link_node, kvf_link, node);
        if (!link->inbound)
            continue;
        LIST_FOR_EACH (node, &link->in.leases[LEASE_HELD]) {
            if (!all && !CONTAINER_OF(node, struct lease, node)->region->is_recalled)
                continue;
            list_remove(node);
            list_append(&link->in.leases[LEASE_WANTED], node);
            link_activate(link);
        }
    }
}
