#include "buffer.h"

#include <sys/mman.h>

static void *pointer_to(const struct buffer *buffer)
{
    return (void *)(uintptr_t)buffer->desc.address;
}

cuda_context primary_context(int gpu)
{
    static cuda_context contexts[2];
    if (!contexts[gpu]) {
        expect_cuda(app.init(0));
        expect_cuda(app.primary_retain(&contexts[gpu], gpu));
    }
    return contexts[gpu];
}

static void leave_context(void)
{
    cuda_context left;
    expect_cuda(app.context_pop(&left));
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

struct buffer allocate_in(struct party *party, enum memory memory, size_t length, int gpu,
                          cuda_context context)
{
    struct buffer buffer = {party,          memory, memory <= PINNED ? KVF_MEM_DRAM : KVF_MEM_VRAM,
                            {0, length, 0}, gpu,    context};
    party_call(party, allocate_there, &buffer, sizeof buffer);
    return buffer;
}

struct buffer offer(struct party *party, enum memory memory, size_t length, uint64_t seed)
{
    struct buffer buffer = allocate_in(party, memory, length, 0, NULL);
    paint(buffer, seed);
    expect_done(party, enrol(buffer));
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

void release(struct buffer buffer)
{
    party_call(buffer.party, release_there, &buffer, sizeof buffer);
}

struct buffer slice(struct buffer buffer, size_t offset, size_t length)
{
    buffer.desc.address += offset;
    buffer.desc.length = length;
    return buffer;
}

static kvf_status enrol_there(kvf_agent *agent, void *argument)
{
    const struct buffer *buffer = argument;
    return kvf_memory_register(agent, buffer->type, &buffer->desc, 1, NULL);
}

kvf_status enrol(struct buffer buffer)
{
    return party_call(buffer.party, enrol_there, &buffer, sizeof buffer);
}

static kvf_status withdraw_there(kvf_agent *agent, void *argument)
{
    const struct buffer *buffer = argument;
    return kvf_memory_deregister(agent, buffer->type, &buffer->desc, 1);
}

kvf_status withdraw(struct buffer buffer)
{
    return party_call(buffer.party, withdraw_there, &buffer, sizeof buffer);
}

void withdraw_in_the_end(struct buffer buffer)
{
    kvf_status status;
    eventually((status = withdraw(buffer)) != KVF_ERR_BUSY);
    expect_done(buffer.party, status);
}

struct pattern {
    struct buffer buffer;
    uint64_t seed;
};

static kvf_status paint_there(kvf_agent *agent, void *argument)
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

void paint(struct buffer buffer, uint64_t seed)
{
    party_call(buffer.party, paint_there, &(struct pattern){buffer, seed}, sizeof(struct pattern));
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

bool shows(struct buffer buffer, uint64_t seed)
{
    struct pattern pattern = {buffer, seed};
    return party_call(buffer.party, compare_there, &pattern, sizeof pattern) == KVF_OK;
}

struct errand {
    kvf_op op;
    struct buffer local, remote;
    char peer[32];
    struct kvf_xfer_info info;
};

static struct errand errand_for(kvf_op op, struct buffer local, struct buffer remote)
{
    struct errand errand = {.op = op, .local = local, .remote = remote};
    snprintf(errand.peer, sizeof errand.peer, "%s", remote.party->name);
    return errand;
}

static kvf_status create(kvf_agent *agent, const struct errand *errand, size_t block,
                         kvf_xfer **xfer_out)
{
    size_t length = errand->local.desc.length;
    size_t count = (length + block - 1) / block;
    struct kvf_desc *descs = calloc(2 * count, sizeof *descs);
    require(descs);
    for (size_t i = 0; i < count; i++) {
        descs[i] = slice(errand->local, i * block, min_u64(block, length - i * block)).desc;
        descs[count + i] = slice(errand->remote, i * block, descs[i].length).desc;
    }
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    kvf_status status = kvf_xfer_create(agent, errand->op, errand->local.type, descs, errand->peer,
                                        errand->remote.type, descs + count, count, &opts, xfer_out);
    free(descs);
    return status;
}

kvf_xfer *request(kvf_op op, struct buffer local, struct buffer remote, size_t block)
{
    struct errand errand = errand_for(op, local, remote);
    kvf_xfer *xfer = NULL;
    expect_ok(create(local.party->agent, &errand, block, &xfer));
    return xfer;
}

static kvf_status transfer_there(kvf_agent *agent, void *argument)
{
    struct errand *errand = argument;
    kvf_xfer *xfer = NULL;
    /* Blocks of this size straddle chunks, and have every alignment. */
    kvf_status status = create(agent, errand, 10007, &xfer);
    if (status)
        return status;
    status = run_xfer(xfer);
    errand->info = describe_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

kvf_status transfer(kvf_op op, struct buffer local, struct buffer remote,
                    struct kvf_xfer_info *info_out)
{
    struct errand errand = errand_for(op, local, remote);
    kvf_status status = party_call(local.party, transfer_there, &errand, sizeof errand);
    if (info_out)
        *info_out = errand.info;
    return status;
}

struct kvf_xfer_info check_round_trip(struct buffer local, struct buffer remote, kvf_route route,
                                      const char *file, int line)
{
    static uint64_t seed = 1000;
    struct kvf_xfer_info info;
    for (int turn = 0; turn < 2; turn++) {
        paint(turn ? remote : local, ++seed);
        check_party(local.party, transfer(turn ? KVF_READ : KVF_WRITE, local, remote, &info),
                    KVF_OK, "", file, line);
        if (!shows(turn ? local : remote, seed))
            give_up(turn ? "the READ brought wrong data" : "the WRITE left wrong data", file, line);
        if (info.route != route) {
            print_error("%s (%s), not %s\n", kvf_route_name(info.route), info.route_reason,
                        kvf_route_name(route));
            give_up("wrong route", file, line);
        }
    }
    return info;
}

void scene_open(struct scene *scene, const char *way, enum memory ours, enum memory theirs,
                size_t length)
{
    *scene = (struct scene){.route = KVF_ROUTE_SELF};
    while (strcmp(kvf_route_name(scene->route), way) != 0)
        require(++scene->route <= KVF_ROUTE_CUDA_IPC);
    if (scene->route == KVF_ROUTE_SHARED_MEMORY)
        setenv("KVFERRY_CUDA_IPC", "0", 1);
    if (scene->route == KVF_ROUTE_RELAY)
        setenv("KVFERRY_SAME_HOST", "0", 1);

    bool alone = scene->route == KVF_ROUTE_SELF;
    if (!alone)
        scene->them = party_spawn("them", NULL);
    scene->us = party_here("us");
    scene->ours = offer(&scene->us, ours, length, OURS);
    scene->theirs = offer(alone ? &scene->us : &scene->them, theirs, length, THEIRS);
    if (!alone)
        party_introduce(&scene->them, &scene->us);
}

void scene_close(struct scene *scene)
{
    party_end(&scene->us);
    party_end(&scene->them);
}
