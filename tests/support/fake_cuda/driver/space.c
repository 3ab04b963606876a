/* The unified address space. Device addresses lie in an arena that the CPU cannot touch, and their
 * bytes at the same offset in a second one. Addresses are reused at once, as a real driver may. */
#include "internal.h"

#include <sys/mman.h>

#define ARENA_BYTES ((size_t)128 << 30)
#define EMPTY (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

struct range *ranges;
pthread_rwlock_t space_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static cuda_address arena;

bool space_create(void)
{
    void *start = mmap(NULL, 2 * ARENA_BYTES, PROT_NONE, EMPTY, -1, 0);
    if (start == MAP_FAILED)
        return false;
    madvise(start, 2 * ARENA_BYTES, MADV_DONTDUMP);
    arena = (uintptr_t)start;
    return true;
}

bool is_device_address(cuda_address address)
{
    return address - arena < ARENA_BYTES;
}

void *backing(cuda_address address)
{
    return (void *)(is_device_address(address) ? address + ARENA_BYTES : address);
}

static cuda_address find_room(size_t size, size_t alignment)
{
    cuda_address start = round_up(arena, alignment);
    for (struct range *range = ranges; range; range = range->next)
        if (range->start < start + size && start < range->start + range->size)
            start = round_up(range->start + range->size, alignment);
    return is_device_address(start) && size <= arena + ARENA_BYTES - start ? start : 0;
}

static void count(const struct range *range, long sign)
{
    if (range->kind == PINNED || range->kind == REGISTERED)
        counters.pinned_bytes += sign * (long)range->size;
    if (range->physical && range->physical->imported)
        counters.ipc_mappings += sign;
}

static bool place(struct range *range, size_t alignment)
{
    const int usable = PROT_READ | PROT_WRITE;
    if (range->kind == MANAGED || range->kind == PINNED) {
        void *memory = mmap(NULL, range->size, usable, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        range->start = (uintptr_t)memory;
        return memory != MAP_FAILED;
    }
    if (!range->start)
        range->start = find_room(range->size, alignment);
    if (!range->start || !range->physical)
        return range->start != 0;
    void *bytes = backing(range->start);
    return mmap(bytes, range->size, usable, MAP_SHARED | MAP_FIXED, range->physical->fd, 0) ==
               bytes &&
           madvise(bytes, range->size, MADV_DONTFORK) == 0;
}

cuda_result range_add(struct range wanted, size_t alignment, cuda_address *start)
{
    static uint64_t last_id;
    if (wanted.size > ARENA_BYTES || !place(&wanted, alignment)) {
        if (wanted.physical)
            physical_release(wanted.physical);
        return CUDA_OUT_OF_MEMORY;
    }
    struct range **link = &ranges, *range = allocate(sizeof *range);
    while (*link && (*link)->start <= wanted.start)
        link = &(*link)->next;
    *range = wanted;
    range->id = ++last_id;
    range->next = *link;
    pthread_rwlock_wrlock(&space_lock);
    *link = range;
    pthread_rwlock_unlock(&space_lock);
    count(range, 1);
    if (start)
        *start = range->start;
    return CUDA_OK;
}

/* Does not wait for queued work, which CUDA does not promise either. */
void range_remove(struct range *range)
{
    struct range **link = &ranges;
    while (*link != range)
        link = &(*link)->next;
    pthread_rwlock_wrlock(&space_lock);
    *link = range->next;
    pthread_rwlock_unlock(&space_lock);
    count(range, -1);
    if (range->physical) {
        if (mmap(backing(range->start), range->size, PROT_NONE, EMPTY | MAP_FIXED, -1, 0) ==
            MAP_FAILED)
            abort();
        physical_release(range->physical);
    } else if (range->kind == MANAGED || range->kind == PINNED) {
        munmap((void *)range->start, range->size);
    }
    free(range);
}

void ranges_destroy(cuda_context context)
{
    for (struct range *range = ranges, *next; range; range = next) {
        next = range->next;
        if (range->context == context)
            range_remove(range);
    }
}

static struct range *find(cuda_address address, bool reservation)
{
    for (struct range *range = ranges; range && range->start <= address; range = range->next)
        if (address - range->start < range->size && (range->kind == RESERVED) == reservation)
            return range;
    return NULL;
}

struct range *range_at(cuda_address address)
{
    return find(address, false);
}

struct range *reservation_at(cuda_address address)
{
    return find(address, true);
}

bool range_overlaps(cuda_address start, size_t size)
{
    for (struct range *range = ranges; range; range = range->next)
        if (range->kind != RESERVED && range->start < start + size &&
            start < range->start + range->size)
            return true;
    return false;
}

static bool kernel_reaches(cuda_context context, const struct range *range, unsigned access)
{
    switch (range->kind) {
    case ALLOCATED:
        return range->context == context || (context->peers & context_bit(range->context));
    case OPENED:
        return range->context == context;
    case MAPPED:
        return (range->access[context->device] & access) == access;
    default:
        return true;
    }
}

bool kernel_may_use(cuda_context context, cuda_address start, size_t size, unsigned access)
{
    for (cuda_address at = start; at - start < size;) {
        const struct range *range = range_at(at);
        if (!range || !kernel_reaches(context, range, access))
            return false;
        at = range->start + range->size;
    }
    return true;
}

static bool any_device_reaches(const struct range *range, unsigned access)
{
    for (int device = 0; device < MAX_DEVICES; device++)
        if ((range->access[device] & access) == access)
            return true;
    return false;
}

/* The driver copies between any devices, but within one allocation or reservation at each end. */
bool engine_may_use(cuda_address start, size_t size, unsigned access)
{
    const struct range *whole = reservation_at(start);
    if (!whole)
        whole = range_at(start);
    if (!whole || size > whole->start + whole->size - start)
        return false;
    for (cuda_address at = start; whole->kind == RESERVED && at - start < size;) {
        const struct range *range = range_at(at);
        if (!range || !any_device_reaches(range, access))
            return false;
        at = range->start + range->size;
    }
    return true;
}
