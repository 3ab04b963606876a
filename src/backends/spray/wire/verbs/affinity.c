/* Keeps traffic to the NICs nearest its memory on PCIe.
 *
 * All memory is registered with all NICs, so any path can carry any write. A channel takes the NICs
 * nearest the GPUs in use, and a write prefers those of its paths that are nearest its two ends. */
#include "backends/spray/wire/verbs/verbs.h"

#include <limits.h>

void affinity_add_memory(struct nics *nics, const struct kvf_memory *memory,
                         struct registration *registration)
{
    if (!nics->uses_affinity)
        return;
    const struct pci_location location = pci_locate_memory(memory);
    for (size_t i = 0; i < nics->count; i++)
        registration->key[8 + NIC_KEY_BYTES * i + 4] =
            (uint8_t)pci_distance(&location, &nics->locations[i]);
    if (memory->type != KVF_MEM_VRAM)
        return;
    registration->gpu_nics = (uint32_t)pci_nearest(&location, nics->locations, nics->count);
    pthread_mutex_lock(&nics->lock);
    nics->near_gpus_in_use |= registration->gpu_nics;
    pthread_mutex_unlock(&nics->lock);
}

static void add_nic(const struct nics *nics, struct nic_set *set, unsigned index)
{
    set->indices[set->count] = (uint8_t)index;
    set->addresses[set->count++] = nics->entries[index].address;
}

/* So that a channel outlives its only NIC. Another GPU's NIC is the likeliest to be on the same
 * fabric, since the rest are often for storage. Each rank starts looking at its own neighbour. */
static void add_standby(const struct nics *nics, struct nic_set *set)
{
    unsigned primary = set->indices[0];
    unsigned best = primary;
    unsigned least = UINT_MAX;
    for (unsigned step = 1; step < nics->count; step++) {
        unsigned i = (primary + step) % nics->count;
        unsigned cost = pci_distance(&nics->locations[primary], &nics->locations[i]) +
                        (nics->beside_gpus >> i & 1 ? 0 : PCI_SYSTEM + 1);
        if (cost < least && nics->entries[i].is_roce == nics->entries[primary].is_roce &&
            nics->entries[i].address.mtu >= nics->entries[primary].address.mtu) {
            least = cost;
            best = i;
        }
    }
    set->has_standby = best != primary;
    if (set->has_standby)
        add_nic(nics, set, best);
}

void affinity_choose_nics(struct nics *nics, struct nic_set *set)
{
    pthread_mutex_lock(&nics->lock);
    uint32_t wanted = nics->near_gpus_in_use;
    pthread_mutex_unlock(&nics->lock);
    unsigned candidates[MAX_NICS];
    unsigned count = 0;
    for (unsigned i = 0; i < nics->count; i++) {
        if (!wanted || (wanted >> i & 1))
            candidates[count++] = i;
    }
    *set = (struct nic_set){.host_count = nics->count};
    /* Too many are thinned evenly, so that every GPU and node keeps some. */
    unsigned taken = (unsigned)min_u64(count, MAX_CHANNEL_NICS);
    for (unsigned i = 0; i < taken; i++)
        add_nic(nics, set, candidates[i * count / taken]);
    if (count == 1)
        add_standby(nics, set);
}

static void warn_if_distant(struct nics *nics, const struct nic_set *set, uint32_t gpu_nics)
{
    bool is_near = !gpu_nics;
    for (unsigned i = 0; i < set->count; i++)
        is_near |= gpu_nics >> set->indices[i] & 1;
    if (!is_near && !atomic_exchange(&nics->warned_of_distance, true))
        kvf_log(KVF_LOG_WARN,
                "SPRAY reaches a GPU by a NIC that is farther from it than %s. A connection keeps "
                "its NICs, so register memory on every GPU before connecting",
                nics->entries[__builtin_ctz(gpu_nics)].name);
}

void affinity_choose_paths(const struct spray_channel *channel, const struct registration *local,
                           const uint8_t *remote_nic_keys, uint64_t paths[SPRAY_MAX_PATHS / 64])
{
    const struct verbs_channel *verbs = verbs_of(channel);
    unsigned least = UINT_MAX;
    for (const struct path_qp *qp = verbs->qps; qp < verbs->qps + channel->paths; qp++) {
        unsigned distance = key_distance(local->key + 8, verbs->ours.indices[qp->nic]) +
                            key_distance(remote_nic_keys, verbs->theirs.indices[qp->peer_nic]);
        if (distance < least) {
            least = distance;
            memset(paths, 0, SPRAY_MAX_PATHS / CHAR_BIT);
        }
        paths[qp->path / 64] |= (uint64_t)(distance == least) << qp->path % 64;
    }
    warn_if_distant(nics_of(channel->port), &verbs->ours, local->gpu_nics);
}
