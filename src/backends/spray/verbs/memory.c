/* Registers memory with every card. No key allows remote reading: the owner answers a READ itself.
 */
#include "backends/spray/verbs/hardware.h"

#include "memory/cuda/driver.h"

#include <stdlib.h>
#include <unistd.h>

/* The way that needs no nvidia-peermem module. It takes whole pages. */
static struct ibv_mr *register_by_dmabuf(const struct card *card, struct kvf_desc desc, int access)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t lead = desc.address % page;
    int fd = -1;
    if (!ibv.reg_dmabuf_mr || !cuda_is_loaded() || !cuda.range_handle ||
        cuda.range_handle(&fd, desc.address - lead, (lead + desc.length + page - 1) / page * page,
                          RANGE_HANDLE_DMABUF, 0))
        return NULL;
    struct ibv_mr *region =
        ibv.reg_dmabuf_mr(card->domain, lead, desc.length, desc.address, fd, access);
    close(fd);
    return region;
}

static kvf_status register_with(const struct card *card, const struct kvf_memory *memory,
                                struct ibv_mr **region_out)
{
    int access = memory->read_only ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    bool on_gpu = memory->type == KVF_MEM_VRAM;
    *region_out = on_gpu ? register_by_dmabuf(card, memory->desc, access) : NULL;
    if (!*region_out)
        *region_out = ibv.reg_mr(card->domain, (void *)(uintptr_t)memory->desc.address,
                                 memory->desc.length, access);
    if (!*region_out)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "%s cannot register it (%s)", card->name,
                          on_gpu ? "it needs dma-buf, or the module nvidia-peermem"
                                 : "raise `ulimit -l`, or set wire=udp");
    return KVF_OK;
}

static void revoke_keys(struct registration *registration)
{
    atomic_store(&registration->revoked, true);
    for (size_t i = 0; i < MOST_CARDS && registration->regions[i]; i++) {
        int error = ibv.dereg_mr(registration->regions[i]);
        if (error)
            kvf_log(KVF_LOG_ERROR, "a card cannot deregister memory: %s", errno_text(error));
    }
}

static kvf_status fill(struct cards *cards, const struct kvf_memory *memory,
                       struct registration *registration)
{
    registration->start = memory->desc.address;
    registration->end = memory->desc.address + memory->desc.length;
    registration->references = 1;
    for (size_t i = 0; i < cards->count; i++) {
        kvf_status status = register_with(&cards->entries[i], memory, &registration->regions[i]);
        if (status)
            return status;
        registration->local_keys[i] = registration->regions[i]->lkey;
        store_u32(registration->key + 8 + 4 * i, registration->regions[i]->rkey);
    }
    pthread_mutex_lock(&cards->lock);
    kvf_status status = id_table_add(&cards->registrations, registration, &registration->id);
    pthread_mutex_unlock(&cards->lock);
    store_u64(registration->key, registration->id);
    return status;
}

kvf_status cards_register(struct cards *cards, const struct kvf_memory *memory, void **handle_out,
                          struct kvf_bytes *key_out)
{
    struct registration *registration = calloc(1, sizeof *registration);
    if (!registration)
        return FAIL_NO_MEMORY("a registration");
    kvf_status status = fill(cards, memory, registration);
    if (!status) {
        *handle_out = registration;
        *key_out = (struct kvf_bytes){registration->key, 8 + 4 * cards->count};
        return KVF_OK;
    }
    revoke_keys(registration);
    free(registration);
    if (memory->type != KVF_MEM_VRAM)
        return status;
    kvf_log(cards->warned_of_staging ? KVF_LOG_INFO : KVF_LOG_WARN,
            "between hosts, SPRAY stages this GPU memory: %s", kvf_last_error());
    cards->warned_of_staging = true;
    return KVF_OK;
}

void cards_deregister(struct cards *cards, void *handle)
{
    struct registration *registration = handle;
    pthread_mutex_lock(&cards->lock);
    id_table_remove(&cards->registrations, registration->id);
    pthread_mutex_unlock(&cards->lock);
    revoke_keys(registration);
    registration_drop(registration);
}

struct registration *registration_hold(struct cards *cards, uint64_t id)
{
    pthread_mutex_lock(&cards->lock);
    struct registration *registration = id_table_find(&cards->registrations, id);
    if (registration)
        atomic_fetch_add(&registration->references, 1);
    pthread_mutex_unlock(&cards->lock);
    return registration;
}

void registration_drop(struct registration *registration)
{
    if (registration && atomic_fetch_sub(&registration->references, 1) == 1)
        free(registration);
}
