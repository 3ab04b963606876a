/* Regions, and the puts and gets that reach them with no help from their process.
 *
 * A key's record has a page of its own, which is inaccessible once the key is closed. A copy is one
 * system call that begins with a byte of that page. So an initiator that is frozen between its
 * check and its copy neither lands late nor holds the target up. */
#include "internal.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/uio.h>

#define PAGE ((size_t)sysconf(_SC_PAGESIZE))
#define RECORDS 65536
#define FIRST_EMULATED_KEY (UINT64_C(1) << 32)
/* From a device address to its bytes; see fake_cuda/driver/space.c. */
#define VRAM_DISTANCE ((size_t)128 << 30)

void records_open(struct domain *domain)
{
    domain->records =
        mmap(NULL, RECORDS * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    DEMAND(domain->records != MAP_FAILED);
    domain->last_key = domain->bus << 20;
}

void records_close(struct domain *domain)
{
    munmap(domain->records, RECORDS * PAGE);
}

static char *record_of(uint64_t records, uint64_t key)
{
    return (char *)(uintptr_t)(records + key % RECORDS * PAGE);
}

static bool peek(pid_t pid, const void *from, void *to, size_t length)
{
    return process_vm_readv(pid, &(struct iovec){to, length}, 1,
                            &(struct iovec){(void *)from, length}, 1, 0) == (ssize_t)length;
}

static bool is_mapped(const char *bytes, size_t length)
{
    char byte;
    return peek(getpid(), bytes, &byte, 1) && peek(getpid(), bytes + length - 1, &byte, 1);
}

/* As in /proc, or X if it is gone. */
static char state_of(pid_t thread)
{
    char text[256] = "";
    snprintf(text, sizeof text, "/proc/%d/stat", thread);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : pread(fd, text, sizeof text - 1, 0);
    if (fd >= 0)
        close(fd);
    const char *name_end = length > 0 ? strrchr(text, ')') : NULL;
    return *(name_end ? name_end + 2 : "X");
}

static void await_copiers(struct efa_host *host)
{
    for (size_t i = 0; i < COUNT_OF(host->copiers); i++) {
        for (pid_t thread; (thread = host->copiers[i]); sched_yield()) {
            char state = state_of(thread);
            if (state == 'T')
                break;
            if (state == 'X' || state == 'Z')
                atomic_compare_exchange_strong(&host->copiers[i], &thread, 0);
        }
    }
}

static int close_region(struct fid *fid)
{
    struct region *region = (struct region *)fid;
    struct domain *domain = region->domain;
    LOCK(domain);
    if (--region->opens)
        return 0;
    DEMAND(!region->operations);
    if (region->record.access & FI_REMOTE_READ) {
        char *page = record_of((uintptr_t)domain->records, region->record.key);
        DEMAND(mprotect(page, PAGE, PROT_NONE) == 0 && madvise(page, PAGE, MADV_DONTNEED) == 0);
        await_copiers(domain->host);
    }
    if (region->mapping.iov_base)
        munmap(region->mapping.iov_base, region->mapping.iov_len);
    list_remove(&region->node);
    free(region);
    return 0;
}

static int pin_dmabuf(struct region *region, const struct fi_mr_dmabuf *dmabuf)
{
    /* The fake driver leaves the descriptor's position at the start of the range. */
    off_t start = lseek(dmabuf->fd, 0, SEEK_CUR);
    DEMAND(start >= 0 && (uintptr_t)dmabuf->base_addr % PAGE == 0);
    if (!region->domain->has_dmabuf)
        return -FI_EOPNOTSUPP;
    size_t length = dmabuf->offset + dmabuf->len;
    char *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, dmabuf->fd, start);
    DEMAND(bytes != MAP_FAILED && is_mapped(bytes, length));
    region->mapping = (struct iovec){bytes, length};
    region->record.bytes = bytes + dmabuf->offset;
    region->domain->host->dmabuf_regions++;
    return 0;
}

static int pin(struct region *region, const struct fi_mr_attr *attr, uint64_t flags)
{
    const struct domain *domain = region->domain;
    struct record *record = &region->record;
    record->bytes = (char *)(uintptr_t)record->start;
    if (attr->iface == FI_HMEM_SYSTEM)
        return is_mapped(record->bytes, record->length) ? 0 : -FI_EFAULT;
    if (attr->iface != FI_HMEM_CUDA)
        return -FI_ENOSYS;
    DEMAND(domain->has_hmem);
    region->record.is_emulated = !domain->has_dmabuf && !domain->has_peermem;
    if (region->record.is_emulated)
        return 0;
    if (flags & FI_MR_DMABUF)
        return pin_dmabuf(region, (const void *)attr->mr_iov);
    record->bytes += VRAM_DISTANCE;
    if (!domain->has_peermem || !is_mapped(record->bytes, record->length))
        return -FI_EFAULT;
    domain->host->peermem_regions++;
    return 0;
}

static struct region *find_cached(struct domain *domain, const struct record *wanted)
{
    LIST_FOR_EACH (node, &domain->regions) {
        struct region *region = CONTAINER_OF(node, struct region, node);
        if (region->record.start == wanted->start && region->record.length == wanted->length)
            return region;
    }
    return NULL;
}

static void publish(struct region *region, uint64_t requested_key)
{
    struct domain *domain = region->domain;
    struct record *record = &region->record;
    char *page;
    do {
        record->key = domain->has_offsets ? requested_key : ++domain->last_key;
        page = record_of((uintptr_t)domain->records, record->key);
    } while (!domain->has_offsets && is_mapped(page, 1));
    record->key += region->record.is_emulated ? FIRST_EMULATED_KEY : 0;
    if (!(record->access & FI_REMOTE_READ))
        return;
    DEMAND(!is_mapped(page, 1) && mprotect(page, PAGE, PROT_READ | PROT_WRITE) == 0);
    memcpy(page, record, sizeof *record);
}

static int register_region(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags,
                           struct fid_mr **out)
{
    static struct fi_ops base = {.size = sizeof base, .close = close_region};
    struct domain *domain = (struct domain *)fid;
    LOCK(domain);
    DEMAND(attr->iov_count == 1 && !attr->offset && !(flags & ~FI_MR_DMABUF));
    struct record record = {.access = attr->access};
    if (flags) {
        const struct fi_mr_dmabuf *dmabuf = (const void *)attr->mr_iov;
        record.start = (uintptr_t)dmabuf->base_addr + dmabuf->offset;
        record.length = dmabuf->len;
    } else {
        record.start = (uintptr_t)attr->mr_iov->iov_base;
        record.length = attr->mr_iov->iov_len;
    }
    struct region *region = domain->has_cache ? find_cached(domain, &record) : NULL;
    if (!region) {
        region = allocate(sizeof *region);
        *region = (struct region){.domain = domain, .record = record};
        int result = record.length ? pin(region, attr, flags) : -FI_EINVAL;
        if (result) {
            free(region);
            return result;
        }
        publish(region, attr->requested_key);
        region->fid = (struct fid_mr){{FI_CLASS_MR, NULL, &base}, region, region->record.key};
        list_append(&domain->regions, &region->node);
    }
    region->opens++;
    *out = &region->fid;
    return 0;
}

struct fi_ops_mr region_calls = {.size = sizeof region_calls, .regattr = register_region};

static bool allows(const struct record *record, uint64_t access, uint64_t offset, size_t length)
{
    return (record->access & access) && offset <= record->length &&
           length <= record->length - offset;
}

struct operation operation_on(struct domain *domain, uint64_t kind, const void *address,
                              size_t length, void *descriptor, void *context)
{
    struct region *region = descriptor;
    DEMAND(region && region->domain == domain && !region->record.is_emulated);
    uint64_t offset = (uintptr_t)address - region->record.start;
    DEMAND(allows(&region->record, kind, offset, length));
    region->operations++;
    return (struct operation){.kind = kind,
                              .context = context,
                              .region = region,
                              .local = {region->record.bytes + offset, length}};
}

static _Atomic pid_t *join_copiers(struct efa_host *host)
{
    for (size_t i = 0;; i++) {
        _Atomic pid_t *place = &host->copiers[i % COUNT_OF(host->copiers)];
        if (atomic_compare_exchange_strong(place, &(pid_t){0}, gettid()))
            return place;
        if (i >= COUNT_OF(host->copiers))
            await_copiers(host);
    }
}

int copy_remotely(const struct domain *domain, const struct peer *peer,
                  const struct operation *operation)
{
    bool is_put = operation->kind == FI_WRITE;
    size_t length = operation->local.iov_len;
    char *page = record_of(peer->name.records, operation->key);
    struct record record;
    if (!peek(peer->name.pid, page, &record, sizeof record) || record.key != operation->key)
        return FI_EINVAL;
    DEMAND(!record.is_emulated);
    uint64_t offset = operation->remote - (domain->has_offsets ? 0 : record.start);
    if (!allows(&record, is_put ? FI_REMOTE_WRITE : FI_REMOTE_READ, offset, length))
        return FI_EINVAL;

    const struct iovec local[] = {{&(char){0}, 1}, operation->local};
    const struct iovec remote[] = {{page + sizeof record, 1}, {record.bytes + offset, length}};
    _Atomic pid_t *place = join_copiers(peer->host);
    ssize_t copied =
        (is_put ? process_vm_writev : process_vm_readv)(peer->name.pid, local, 2, remote, 2, 0);
    *place = 0;
    return copied == (ssize_t)length + 1 ? 0 : FI_EINVAL;
}
