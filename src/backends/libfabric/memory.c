/* Registration on the NICs nearest the memory, and keys. */
#include "backends/libfabric/backend.h"
#include "sys/identity.h"

#include <search.h>
#include <unistd.h>

#define GIGABIT 1000000000

/* Later releases read fields past the end of the struct that 1.17 declares. */
union region_attr {
    struct fi_mr_attr attr;
    char room[256];
};

static int register_on(struct fid_domain *domain, struct fi_mr_attr attr, uint64_t flags,
                       struct fid_mr **region_out)
{
    union region_attr padded = {.room = {0}};
    attr.iov_count = 1;
    /* Without FI_MR_PROV_KEY. It is all that keeps strangers out. */
    if (random_id(&attr.requested_key))
        return -FI_EIO;
    memcpy(padded.room, &attr, sizeof attr);
    int result = fi_mr_regattr(domain, &padded.attr, flags, region_out);
    if (result)
        *region_out = NULL;
    return result;
}

kvf_status register_for_messages(const struct nic *nic, struct fid_domain *domain,
                                 struct iovec memory, struct fid_mr **region_out)
{
    if (!(nic->info->domain_attr->mr_mode & FI_MR_LOCAL))
        return KVF_OK;
    const struct fi_mr_attr attr = {.mr_iov = &memory, .access = FI_SEND | FI_RECV};
    int result = register_on(domain, attr, 0, region_out);
    return result ? FAIL_FABRIC(result, "register a buffer on %s (check `ulimit -l`)", nic->name)
                  : KVF_OK;
}

/* A cache answers a second registration with the first. */
bool keys_are_cached(struct backend *backend)
{
    struct fid_mr *regions[2] = {0};
    uint64_t word = 0;
    const struct iovec memory = {&word, sizeof word};
    const struct fi_mr_attr attr = {.mr_iov = &memory, .access = FI_REMOTE_READ};
    for (size_t i = 0; i < COUNT_OF(regions); i++)
        register_on(backend->nics->shared.domain, attr, 0, &regions[i]);
    bool are_same = regions[0] && regions[1] && fi_mr_key(regions[0]) == fi_mr_key(regions[1]);
    for (size_t i = 0; i < COUNT_OF(regions); i++) {
        if (regions[i])
            fi_close(&regions[i]->fid);
    }
    return are_same;
}

static int compare_keys(const void *left, const void *right)
{
    const uint64_t *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

static kvf_status allow_leases(struct backend *backend, struct registration *registration)
{
    pthread_mutex_lock(&backend->lock);
    bool is_added = tsearch(&registration->first_key, &backend->leasable, compare_keys);
    pthread_mutex_unlock(&backend->lock);
    return is_added ? KVF_OK : FAIL_NO_MEMORY("a registration");
}

static void forbid_leases(struct backend *backend, struct registration *registration)
{
    pthread_mutex_lock(&backend->lock);
    tdelete(&registration->first_key, &backend->leasable, compare_keys);
    pthread_mutex_unlock(&backend->lock);
}

bool key_is_leasable(struct backend *backend, uint64_t key)
{
    pthread_mutex_lock(&backend->lock);
    bool is_found = tfind(&key, &backend->leasable, compare_keys);
    pthread_mutex_unlock(&backend->lock);
    return is_found;
}

static void close_regions(struct registration *registration)
{
    for (size_t i = 0; i < registration->count; i++) {
        int result = registration->regions[i] ? fi_close(&registration->regions[i]->fid) : 0;
        if (result)
            kvf_log(KVF_LOG_ERROR, "libfabric cannot deregister memory: %s",
                    libfabric.strerror(-result));
        registration->regions[i] = NULL;
    }
}

void registration_revoke(struct backend *backend, struct registration *registration)
{
    forbid_leases(backend, registration);
    close_regions(registration);
}

void memory_deregister(void *state, void *handle)
{
    struct registration *registration = handle;
    registration_revoke(state, registration);
    writer_reset(&registration->key);
    free(registration);
}

/* All of them or none. */
static kvf_status register_on_all(struct backend *backend, struct registration *registration,
                                  struct fi_mr_attr attr, uint64_t flags)
{
    for (size_t i = 0; i < registration->count; i++) {
        const struct nic *nic = &backend->nics[registration->nics[i]];
        int result = register_on(nic->shared.domain, attr, flags, &registration->regions[i]);
        if (result) {
            close_regions(registration);
            return FAIL_FABRIC(result, "register it on %s (check %s)", nic->name,
                               attr.iface == FI_HMEM_SYSTEM ? "`ulimit -l`"
                                                            : "for dma-buf or efa_nv_peermem");
        }
    }
    return KVF_OK;
}

/* Tries dma-buf, and then the GPU driver's peer memory. */
static kvf_status register_by_runtime(struct backend *backend, struct registration *registration,
                                      const struct kvf_memory *memory, struct fi_mr_attr attr)
{
    struct fi_mr_dmabuf dmabuf = {.len = memory->desc.length};
    kvf_status status = libfabric.api_version >= FI_VERSION(1, 20)
                            ? kvf_memory_export_dmabuf(memory, &dmabuf.fd, &dmabuf.offset)
                            : KVF_ERR_UNSUPPORTED;
    if (!status) {
        struct fi_mr_attr by_dmabuf = attr;
        dmabuf.base_addr = (void *)(uintptr_t)(memory->desc.address - dmabuf.offset);
        by_dmabuf.mr_iov = (const void *)&dmabuf; /* a union, from 1.20 */
        status = register_on_all(backend, registration, by_dmabuf, FI_MR_DMABUF);
        close(dmabuf.fd);
    }
    return status ? register_on_all(backend, registration, attr, 0) : KVF_OK;
}

static bool has_long_provider_key(const struct backend *backend,
                                  const struct registration *registration)
{
    return (backend->nics->info->domain_attr->mr_mode & FI_MR_PROV_KEY) &&
           fi_mr_key(registration->regions[0]) > UINT32_MAX;
}

static kvf_status register_gpu_memory(struct backend *backend, struct registration *registration,
                                      const struct kvf_memory *memory, struct fi_mr_attr attr)
{
    if (!(backend->nics->info->caps & FI_HMEM))
        return KVF_FAIL(KVF_ERR_BACKEND,
                        "libfabric's provider %s reaches no GPU. Use a libfabric that was built "
                        "with CUDA or ROCm, as that of Amazon's EFA installer is",
                        backend->provider);
    /* ROCm's driver has this file. A provider refuses a runtime that it has not started. */
    attr.iface = FI_HMEM_ROCR;
    attr.device.cuda = (int)memory->desc.device;
    kvf_status status = access("/dev/kfd", F_OK) == 0
                            ? register_by_runtime(backend, registration, memory, attr)
                            : KVF_ERR_UNSUPPORTED;
    attr.iface = FI_HMEM_CUDA;
    status = status ? register_by_runtime(backend, registration, memory, attr) : KVF_OK;
    /* Where the NIC cannot reach the GPU, EFA makes up a key that is longer than the NIC's, and
     * would copy in software. */
    if (status || !provider_is(backend, "efa") || !has_long_provider_key(backend, registration))
        return status;
    close_regions(registration);
    return KVF_FAIL(KVF_ERR_BACKEND, "EFA cannot reach the GPU. It needs dma-buf, which NVIDIA's "
                                     "open driver has from Linux 5.12, or efa_nv_peermem");
}

static size_t most_nics(const struct backend *backend, kvf_mem_type type)
{
    const struct fid_nic *nic = backend->nics->info->nic;
    uint64_t gbit = nic && nic->link_attr ? nic->link_attr->speed / GIGABIT : 0;
    if (type != KVF_MEM_DRAM || !backend->max_dram_gbit || !gbit)
        return MAX_REGION_RAILS;
    return min_u64(max_u64(backend->max_dram_gbit / gbit, 1), MAX_REGION_RAILS);
}

static void write_key(const struct backend *backend, struct registration *registration,
                      uint64_t address)
{
    bool is_virtual = backend->nics->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    registration->first_key = fi_mr_key(registration->regions[0]);
    write_u64(&registration->key, is_virtual ? 0 : address);
    for (size_t i = 0; i < registration->count; i++) {
        write_u32(&registration->key, registration->nics[i]);
        write_u64(&registration->key, fi_mr_key(registration->regions[i]));
    }
}

bool remote_key_parse(struct kvf_bytes bytes, struct remote_key *key)
{
    struct reader reader = {.data = bytes.data, .left = bytes.length};
    key->base = read_u64(&reader);
    for (key->count = 0; reader.left && !reader.failed && key->count < MAX_REGION_RAILS;
         key->count++) {
        uint32_t nic = read_u32(&reader);
        reader.failed |= nic >= MAX_NICS;
        key->nics[key->count] = (uint8_t)nic;
        key->keys[key->count] = read_u64(&reader);
    }
    return key->count && !reader.left && !reader.failed;
}

static kvf_status register_for_rma(struct backend *backend, const struct kvf_memory *memory,
                                   struct registration *registration)
{
    struct pci_location location = pci_locate_memory(memory);
    registration->count =
        nics_nearest(backend, &location, most_nics(backend, memory->type), registration->nics);
    const struct iovec range = {(void *)(uintptr_t)memory->desc.address, memory->desc.length};
    uint64_t writes = FI_READ | (backend->rma & RMA_PUTS ? FI_REMOTE_WRITE : 0);
    const struct fi_mr_attr attr = {
        .mr_iov = &range, .access = FI_WRITE | FI_REMOTE_READ | (memory->read_only ? 0 : writes)};
    kvf_status status = memory->type == KVF_MEM_VRAM
                            ? register_gpu_memory(backend, registration, memory, attr)
                            : register_on_all(backend, registration, attr, 0);
    if (!status) {
        write_key(backend, registration, memory->desc.address);
        if (registration->key.failed)
            return FAIL_NO_MEMORY("a key");
        return backend->needs_leases ? allow_leases(backend, registration) : KVF_OK;
    }
    /* Providers pin for writing whatever they are asked, which read-only pages refuse. */
    if (memory->type != KVF_MEM_VRAM && !memory->read_only)
        return status;
    kvf_log(backend->warned_of_staging ? KVF_LOG_INFO : KVF_LOG_WARN,
            "LIBFABRIC will not put or get this %s memory, so between hosts it is copied: %s",
            memory->type == KVF_MEM_VRAM ? "GPU" : "read-only", kvf_last_error());
    backend->warned_of_staging = true;
    registration->count = 0;
    return KVF_OK;
}

kvf_status memory_register(void *state, const struct kvf_memory *memory, void **handle_out,
                           struct kvf_bytes *key_out)
{
    struct backend *backend = state;
    struct registration *registration = calloc(1, sizeof *registration);
    if (!registration)
        return FAIL_NO_MEMORY("a registration");
    bool is_reached = backend->rma && (backend->has_hardware || memory->type == KVF_MEM_DRAM);
    kvf_status status = is_reached ? register_for_rma(backend, memory, registration) : KVF_OK;
    if (status) {
        memory_deregister(backend, registration);
        return status;
    }
    *handle_out = registration;
    *key_out = (struct kvf_bytes){registration->key.data, registration->key.length};
    return KVF_OK;
}
