/* Registers memory with every NIC. No rkey allows RDMA READ, since the owner serves READs
 * itself. */
#include "backends/spray/wire/verbs/verbs.h"

#include "sys/identity.h"

#include <stdlib.h>
#include <unistd.h>

/* This call drops the request for relaxed ordering where the kernel does not know it. */
struct ibv_mr *nic_register(const struct nic *nic, void *address, size_t length, unsigned access)
{
    return ibv.reg_mr_iova2(nic->pd, address, length, (uintptr_t)address, access | nic->ordering);
}

/* Registering by dma-buf needs no nvidia-peermem module. */
static struct ibv_mr *register_by_dmabuf(const struct nic *nic, const struct kvf_memory *memory,
                                         unsigned access)
{
    uint64_t offset;
    int fd;
    if (!ibv.reg_dmabuf_mr || kvf_memory_export_dmabuf(memory, &fd, &offset) != KVF_OK)
        return NULL;
    struct ibv_mr *mr = ibv.reg_dmabuf_mr(nic->pd, offset, memory->desc.length,
                                          memory->desc.address, fd, (int)(access | nic->ordering));
    close(fd);
    return mr;
}

static kvf_status register_with(const struct nic *nic, const struct kvf_memory *memory,
                                struct ibv_mr **mr_out)
{
    unsigned access = memory->read_only ? 0 : IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    bool on_gpu = memory->type == KVF_MEM_VRAM;
    *mr_out = on_gpu ? register_by_dmabuf(nic, memory, access) : NULL;
    if (!*mr_out)
        *mr_out =
            nic_register(nic, (void *)(uintptr_t)memory->desc.address, memory->desc.length, access);
    if (!*mr_out)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "%s cannot register it (%s)", nic->name,
                          on_gpu ? "it needs dma-buf, or the module nvidia-peermem"
                                 : "raise `ulimit -l`, or set wire=udp");
    return KVF_OK;
}

static void revoke_keys(struct registration *registration)
{
    atomic_store(&registration->revoked, true);
    for (size_t i = 0; i < MAX_NICS && registration->mrs[i]; i++) {
        int error = ibv.dereg_mr(registration->mrs[i]);
        if (error)
            kvf_log(KVF_LOG_ERROR, "a NIC cannot deregister memory: %s", errno_text(error));
    }
}

static kvf_status register_with_all(struct nics *nics, const struct kvf_memory *memory,
                                    struct registration *registration)
{
    registration->start = memory->desc.address;
    registration->end = memory->desc.address + memory->desc.length;
    registration->references = 1;
    for (size_t i = 0; i < nics->count; i++) {
        kvf_status status = register_with(&nics->entries[i], memory, &registration->mrs[i]);
        if (status)
            return status;
        registration->lkeys[i] = registration->mrs[i]->lkey;
        store_u32(registration->key + 8 + NIC_KEY_BYTES * i, registration->mrs[i]->rkey);
    }
    uint64_t random;
    kvf_status status = random_id(&random);
    pthread_mutex_lock(&nics->lock);
    if (!status)
        status = id_table_add(&nics->registrations, registration, random, &registration->id);
    pthread_mutex_unlock(&nics->lock);
    store_u64(registration->key, registration->id);
    return status;
}

kvf_status nics_register(struct spray_backend *backend, const struct kvf_memory *memory,
                         void **handle_out, struct kvf_bytes *key_out)
{
    struct nics *nics = backend->wire_state;
    struct registration *registration = calloc(1, sizeof *registration);
    if (!registration)
        return FAIL_NO_MEMORY("a registration");
    affinity_add_memory(nics, memory, registration);
    kvf_status status = register_with_all(nics, memory, registration);
    if (!status) {
        *handle_out = registration;
        *key_out = (struct kvf_bytes){registration->key, 8 + NIC_KEY_BYTES * nics->count};
        return KVF_OK;
    }
    revoke_keys(registration);
    free(registration);
    if (memory->type != KVF_MEM_VRAM)
        return status;
    kvf_log(nics->warned_of_staging ? KVF_LOG_INFO : KVF_LOG_WARN,
            "between hosts, SPRAY stages this GPU memory: %s", kvf_last_error());
    nics->warned_of_staging = true;
    return KVF_OK;
}

void nics_deregister(struct spray_backend *backend, void *handle)
{
    struct nics *nics = backend->wire_state;
    struct registration *registration = handle;
    pthread_mutex_lock(&nics->lock);
    id_table_remove(&nics->registrations, registration->id);
    pthread_mutex_unlock(&nics->lock);
    revoke_keys(registration);
    registration_drop(registration);
}

struct registration *registration_hold(struct nics *nics, uint64_t id)
{
    pthread_mutex_lock(&nics->lock);
    struct registration *registration = id_table_find(&nics->registrations, id);
    if (registration)
        atomic_fetch_add(&registration->references, 1);
    pthread_mutex_unlock(&nics->lock);
    return registration;
}

void registration_drop(struct registration *registration)
{
    if (registration && atomic_fetch_sub(&registration->references, 1) == 1)
        free(registration);
}
