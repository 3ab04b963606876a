#include "buffer.h"

#include <sys/mman.h>

static void *pointer_to(const struct buffer *buffer)
{
    return (void *)(uintptr_t)buffer->desc.address;
}

static void leave_context(void)
{
    cuda_context left;
    expect_cuda(app.context_pop(&left));
}

int gpu_count(void)
{
    int count = 0;
    expect_cuda(app.init(0));
    expect_cuda(app.device_count(&count));
    return count;
}

cuda_context primary_context(int gpu)
{
    static cuda_context contexts[8];
    if (contexts[gpu])
        return contexts[gpu];
    if (gpu < gpu_count()) {
        expect_cuda(app.primary_retain(&contexts[gpu], gpu));
    } else {
        expect_cuda(app.context_create(&contexts[gpu], 0, 0));
        leave_context();
    }
    return contexts[gpu];
}

static cuda_address map_chunks(const struct buffer *buffer)
{
    struct cuda_allocation_properties properties = {
        .type = ALLOCATION_PINNED,
        .handle_types = (buffer->memory == VIRTUAL ? HANDLE_FILE_DESCRIPTOR : 0) |
                        (buffer->memory == FABRIC ? HANDLE_FABRIC : 0),
        .location = {LOCATION_DEVICE, buffer->gpu}};
    cuda_address start;
    expect_cuda(app.address_reserve(&start, buffer->desc.length + CHUNK, 0, 0, 0));
    for (size_t at = 0; at < buffer->desc.length; at += CHUNK) {
        cuda_allocation allocation;
        expect_cuda(app.allocation_create(&allocation, CHUNK, &properties, 0));
        expect_cuda(app.map(start + at, CHUNK, 0, allocation, 0));
        expect_cuda(app.allocation_release(allocation));
    }
    struct cuda_access access = {properties.location, ACCESS_READ_WRITE};
    expect_cuda(app.set_access(start, buffer->desc.length, &access, 1));
    return start;
}

static kvf_status allocate_there(kvf_agent *agent, void *argument)
{
    (void)agent;
    struct buffer *buffer = argument;
    size_t length = buffer->desc.length;
    if (buffer->memory == PAGEABLE) {
        void *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        require(pages != MAP_FAILED);
        buffer->desc.address = (uintptr_t)pages;
        return KVF_OK;
    }
    if (!buffer->context)
        buffer->context = primary_context(buffer->gpu);
    expect_cuda(app.context_push(buffer->context));
    cuda_address address = 0;
    void *pinned = NULL;
    if (buffer->memory == PINNED)
        expect_cuda(app.host_alloc(&pinned, length, 0));
    else if (buffer->memory == PLAIN)
        expect_cuda(app.alloc(&address, length));
    else if (buffer->memory == MANAGED)
        expect_cuda(app.alloc_managed(&address, length, ATTACH_GLOBAL));
    else
        address = map_chunks(buffer);
    buffer->desc.address = pinned ? (uintptr_t)pinned : address;
    leave_context();
    return KVF_OK;
}

struct buffer allocate_in(struct process *process, enum memory memory, size_t length, int gpu,
                          cuda_context context)
{
    struct buffer buffer = {process,        memory, memory <= PINNED ? KVF_MEM_DRAM : KVF_MEM_VRAM,
                            {0, length, 0}, gpu,    context};
    process_call(process, allocate_there, &buffer, sizeof buffer);
    return buffer;
}

struct buffer make_buffer(struct process *process, enum memory memory, size_t length, uint64_t seed)
{
    struct buffer buffer = allocate_in(process, memory, length, 0, NULL);
    fill_pattern(buffer, seed);
    expect_done(process, register_buffer(buffer));
    return buffer;
}

static kvf_status release_there(kvf_agent *agent, void *argument)
{
    (void)agent;
    const struct buffer *buffer = argument;
    require(buffer->memory == PLAIN || buffer->memory == VIRTUAL);
    expect_cuda(app.context_push(buffer->context));
    if (buffer->memory == PLAIN) {
        expect_cuda(app.free(buffer->desc.address));
    } else {
        for (size_t at = 0; at < buffer->desc.length; at += CHUNK)
            expect_cuda(app.unmap(buffer->desc.address + at, CHUNK));
        expect_cuda(app.address_free(buffer->desc.address, buffer->desc.length + CHUNK));
    }
    leave_context();
    return KVF_OK;
}

void free_buffer(struct buffer buffer)
{
    process_call(buffer.process, release_there, &buffer, sizeof buffer);
}

struct buffer slice(struct buffer buffer, size_t offset, size_t length)
{
    buffer.desc.address += offset;
    buffer.desc.length = length;
    return buffer;
}

static kvf_status register_there(kvf_agent *agent, void *argument)
{
    const struct buffer *buffer = argument;
    return kvf_memory_register(agent, buffer->type, &buffer->desc, 1, NULL);
}

kvf_status register_buffer(struct buffer buffer)
{
    return process_call(buffer.process, register_there, &buffer, sizeof buffer);
}

static kvf_status deregister_there(kvf_agent *agent, void *argument)
{
    const struct buffer *buffer = argument;
    return kvf_memory_deregister(agent, buffer->type, &buffer->desc, 1);
}

kvf_status deregister_buffer(struct buffer buffer)
{
    return process_call(buffer.process, deregister_there, &buffer, sizeof buffer);
}

void deregister_with_retries(struct buffer buffer)
{
    kvf_status status;
    eventually((status = deregister_buffer(buffer)) != KVF_ERR_BUSY);
    expect_done(buffer.process, status);
}

struct pattern {
    struct buffer buffer;
    uint64_t seed;
};

static kvf_status fill_there(kvf_agent *agent, void *argument)
{
    (void)agent;
    const struct pattern *pattern = argument;
    const struct buffer *buffer = &pattern->buffer;
    if (buffer->memory <= PINNED) {
        fill_random(pointer_to(buffer), buffer->desc.length, pattern->seed);
        return KVF_OK;
    }
    char *bytes = malloc(buffer->desc.length);
    require(bytes);
    fill_random(bytes, buffer->desc.length, pattern->seed);
    expect_cuda(app.context_push(buffer->context));
    expect_cuda(app.copy_to_device(buffer->desc.address, bytes, buffer->desc.length));
    expect_cuda(app.stream_synchronize(LEGACY_STREAM));
    leave_context();
    free(bytes);
    return KVF_OK;
}

void fill_pattern(struct buffer buffer, uint64_t seed)
{
    process_call(buffer.process, fill_there, &(struct pattern){buffer, seed},
                 sizeof(struct pattern));
}

static kvf_status compare_there(kvf_agent *agent, void *argument)
{
    (void)agent;
    const struct pattern *pattern = argument;
    const struct buffer *buffer = &pattern->buffer;
    size_t length = buffer->desc.length;
    char *bytes = malloc(2 * length);
    require(bytes);
    if (buffer->memory <= PINNED) {
        memcpy(bytes, pointer_to(buffer), length);
    } else {
        expect_cuda(app.context_push(buffer->context));
        expect_cuda(app.copy_to_host(bytes, buffer->desc.address, length));
        leave_context();
    }
    fill_random(bytes + length, length, pattern->seed);
    bool same = memcmp(bytes, bytes + length, length) == 0;
    free(bytes);
    return same ? KVF_OK : KVF_ERR_MISMATCH;
}

bool has_pattern(struct buffer buffer, uint64_t seed)
{
    struct pattern pattern = {buffer, seed};
    return process_call(buffer.process, compare_there, &pattern, sizeof pattern) == KVF_OK;
}

struct remote_xfer {
    kvf_op op;
    struct buffer local, remote;
    char peer[32];
    struct kvf_xfer_info info;
};

static struct remote_xfer remote_xfer_for(kvf_op op, struct buffer local, struct buffer remote)
{
    struct remote_xfer remote_xfer = {.op = op, .local = local, .remote = remote};
    snprintf(remote_xfer.peer, sizeof remote_xfer.peer, "%s", remote.process->name);
    return remote_xfer;
}

static kvf_status create(kvf_agent *agent, const struct remote_xfer *remote_xfer, size_t block,
                         kvf_xfer **xfer_out)
{
    size_t length = remote_xfer->local.desc.length;
    size_t count = (length + block - 1) / block;
    struct kvf_desc *descs = calloc(2 * count, sizeof *descs);
    require(descs);
    for (size_t i = 0; i < count; i++) {
        descs[i] = slice(remote_xfer->local, i * block, min_u64(block, length - i * block)).desc;
        descs[count + i] = slice(remote_xfer->remote, i * block, descs[i].length).desc;
    }
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    kvf_status status =
        kvf_xfer_create(agent, remote_xfer->op, remote_xfer->local.type, descs, remote_xfer->peer,
                        remote_xfer->remote.type, descs + count, count, &opts, xfer_out);
    free(descs);
    return status;
}

kvf_xfer *request(kvf_op op, struct buffer local, struct buffer remote, size_t block)
{
    struct remote_xfer remote_xfer = remote_xfer_for(op, local, remote);
    kvf_xfer *xfer = NULL;
    expect_ok(create(local.process->agent, &remote_xfer, block, &xfer));
    return xfer;
}

static kvf_status transfer_there(kvf_agent *agent, void *argument)
{
    struct remote_xfer *remote_xfer = argument;
    kvf_xfer *xfer = NULL;
    /* Blocks of this size straddle chunks, and have every alignment. */
    kvf_status status = create(agent, remote_xfer, 10007, &xfer);
    if (status)
        return status;
    status = run_xfer(xfer);
    remote_xfer->info = describe_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

kvf_status transfer(kvf_op op, struct buffer local, struct buffer remote,
                    struct kvf_xfer_info *info_out)
{
    struct remote_xfer remote_xfer = remote_xfer_for(op, local, remote);
    kvf_status status =
        process_call(local.process, transfer_there, &remote_xfer, sizeof remote_xfer);
    if (info_out)
        *info_out = remote_xfer.info;
    return status;
}

struct kvf_xfer_info check_round_trip(struct buffer local, struct buffer remote, kvf_route route,
                                      const char *file, int line)
{
    static uint64_t seed = 1000;
    struct kvf_xfer_info info;
    for (int turn = 0; turn < 2; turn++) {
        fill_pattern(turn ? remote : local, ++seed);
        check_process(local.process, transfer(turn ? KVF_READ : KVF_WRITE, local, remote, &info),
                      KVF_OK, "", file, line);
        if (!has_pattern(turn ? local : remote, seed))
            give_up(turn ? "the READ brought wrong data" : "the WRITE left wrong data", file, line);
        if (info.route != route) {
            print_error("%s (%s), not %s\n", kvf_route_name(info.route), info.route_reason,
                        kvf_route_name(route));
            give_up("wrong route", file, line);
        }
    }
    return info;
}

void fixture_open(struct fixture *fixture, const char *route_name, enum memory ours,
                  enum memory theirs, size_t length)
{
    *fixture = (struct fixture){.route = KVF_ROUTE_SELF};
    while (strcmp(kvf_route_name(fixture->route), route_name) != 0)
        require(++fixture->route <= KVF_ROUTE_CUDA_IPC);
    if (fixture->route == KVF_ROUTE_SHARED_MEMORY || fixture->route == KVF_ROUTE_RELAY)
        setenv("KVFERRY_CUDA_IPC", "0", 1);
    if (fixture->route == KVF_ROUTE_RELAY)
        setenv("KVFERRY_SAME_HOST", "0", 1);

    bool alone = fixture->route == KVF_ROUTE_SELF;
    if (!alone)
        fixture->them = process_spawn("them", NULL);
    fixture->us = process_here("us");
    fixture->ours = make_buffer(&fixture->us, ours, length, OURS);
    fixture->theirs = make_buffer(alone ? &fixture->us : &fixture->them, theirs, length, THEIRS);
    if (!alone)
        process_introduce(&fixture->them, &fixture->us);
}

void fixture_close(struct fixture *fixture)
{
    process_end(&fixture->us);
    process_end(&fixture->them);
}
