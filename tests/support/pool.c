#include "support/pool.h"

#include "application.h"
#include "support/stored.h"

#include <sys/mman.h>

/* The margin on each side of a GPU pool puts the seams between chunks in the middle of blocks. */
#define MARGIN (MIB + 256)
#define CHUNK_BYTES (2 * MIB)
#define CHUNKS ((POOL_BYTES + 2 * MARGIN + CHUNK_BYTES - 1) / CHUNK_BYTES)

#define expect_cuda(call) assert_int_equal(call, CUDA_OK)

const char *const pool_kind_names[POOL_KINDS] = {"dram",   "allocated", "pinned", "vram",
                                                 "chunks", "file",      "object"};

static cuda_context context;
static int device;

unsigned char *view_map(int fd)
{
    void *view = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                      fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    require(view != MAP_FAILED);
    return view;
}

void view_unmap(unsigned char *view)
{
    munmap(view, POOL_BYTES);
}

const char *pool_find_gpu(void)
{
    if (context)
        return NULL;
    const char *why_not = application_load();
    if (why_not)
        return why_not;
    cuda_result result = app.init(0);
    if (!result)
        result = app.device_get(&device, 0);
    if (!result)
        result = app.primary_retain(&context, device);
    if (result && app.error_text(result, &why_not) != CUDA_OK)
        return "an unknown CUDA error";
    return why_not;
}

static void enter_context(void)
{
    require(pool_find_gpu() == NULL);
    expect_cuda(app.context_push(context));
}

static void leave_context(void)
{
    cuda_context left = NULL;
    expect_cuda(app.context_pop(&left));
}

static cuda_address map_chunks(void)
{
    const struct cuda_access access = {{LOCATION_DEVICE, device}, ACCESS_READ_WRITE};
    const struct cuda_allocation_properties properties = {.type = ALLOCATION_PINNED,
                                                          .handle_types = HANDLE_FILE_DESCRIPTOR,
                                                          .location = access.location};
    cuda_address start = 0;
    expect_cuda(app.address_reserve(&start, CHUNKS * CHUNK_BYTES, 0, 0, 0));
    for (size_t i = 0; i < CHUNKS; i++) {
        cuda_allocation chunk = 0;
        expect_cuda(app.allocation_create(&chunk, CHUNK_BYTES, &properties, 0));
        expect_cuda(app.map(start + i * CHUNK_BYTES, CHUNK_BYTES, 0, chunk, 0));
        expect_cuda(app.allocation_release(chunk));
    }
    expect_cuda(app.set_access(start, CHUNKS * CHUNK_BYTES, &access, 1));
    return start;
}

static void unmap_chunks(cuda_address start)
{
    for (size_t i = 0; i < CHUNKS; i++)
        expect_cuda(app.unmap(start + i * CHUNK_BYTES, CHUNK_BYTES));
    expect_cuda(app.address_free(start, CHUNKS * CHUNK_BYTES));
}

struct pool pool_open(enum pool_kind kind, int view_fd)
{
    if (pool_is_stored(kind))
        return stored_open(kind);
    void *view = NULL;
    if (kind == POOL_ALLOCATED)
        expect_ok(kvf_memory_allocate(POOL_BYTES, &view));
    else
        view = view_map(view_fd);
    struct pool pool = {.kind = kind, .address = (uintptr_t)view, .view = view};
    if (!pool_needs_gpu(kind))
        return pool;
    enter_context();
    cuda_address start = 0;
    if (kind == POOL_PINNED)
        expect_cuda(app.host_register(view, POOL_BYTES, HOST_PORTABLE | HOST_DEVICE_MAP));
    else if (kind == POOL_VRAM)
        expect_cuda(app.alloc(&start, POOL_BYTES + 2 * MARGIN));
    else
        start = map_chunks();
    leave_context();
    if (start)
        pool.address = start + MARGIN;
    return pool;
}

void pool_close(const struct pool *pool)
{
    if (pool_is_stored(pool->kind)) {
        stored_close(pool);
        return;
    }
    if (pool->kind == POOL_ALLOCATED) {
        expect_ok(kvf_memory_free(pool->view));
        return;
    }
    if (pool_needs_gpu(pool->kind)) {
        enter_context();
        if (pool->kind == POOL_PINNED)
            expect_cuda(app.host_unregister(pool->view));
        else if (pool->kind == POOL_VRAM)
            expect_cuda(app.free(pool->address - MARGIN));
        else
            unmap_chunks(pool->address - MARGIN);
        leave_context();
    }
    view_unmap(pool->view);
}

kvf_status pool_register(const struct pool *pool, kvf_agent *agent, struct kvf_desc region)
{
    const char *name = pool->name;
    struct kvf_register_opts opts = {.size = sizeof opts, .names = &name};
    return kvf_memory_register(agent, pool_type(pool->kind), &region, 1, &opts);
}

void pool_fetch(const struct pool *pool, size_t offset, size_t length)
{
    if (pool_is_stored(pool->kind))
        stored_fetch(pool, offset, length);
    if (pool_type(pool->kind) != KVF_MEM_VRAM)
        return;
    enter_context();
    expect_cuda(app.copy_to_host(pool->view + offset, pool->address + offset, length));
    leave_context();
}

void pool_store(const struct pool *pool, size_t offset, size_t length)
{
    if (pool_is_stored(pool->kind))
        stored_store(pool);
    if (pool_type(pool->kind) != KVF_MEM_VRAM)
        return;
    enter_context();
    expect_cuda(app.copy_to_device(pool->address + offset, pool->view + offset, length));
    /* A copy from pageable memory may return before it has landed. */
    expect_cuda(app.stream_synchronize(LEGACY_STREAM));
    leave_context();
}
