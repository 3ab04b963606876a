#include "scripted.h"

struct pool pools[2];
cuda_context contexts[2];
cuda_context current_at_registration;
uint64_t unreachable;

static unsigned char host_bytes[2][POOL_BYTES];

int start_gpus(void **state)
{
    (void)state;
    require(!application_load() && fake_cuda_is_loaded() && !app.init(0));
    for (int i = 0; i < 2; i++)
        require(!app.primary_retain(&contexts[i], i));
    return 0;
}

/* Streams may be held meanwhile. */
static void nic_copy(void *to, const void *from, size_t length)
{
    cuda_context left;
    require(!app.context_push(contexts[0]));
    require(!app.copy_now((uintptr_t)to, (uintptr_t)from, length));
    require(!app.stream_synchronize(LEGACY_STREAM) && !app.context_pop(&left));
}

static bool gives_key(const struct kvf_memory *memory)
{
    int gpu = 0;
    char bus_id[32];
    if (memory->type == KVF_MEM_VRAM && !app.context_device(&gpu)) {
        int bus = 0;
        require(!app.device_attribute(&bus, DEVICE_PCI_BUS, gpu));
        snprintf(bus_id, sizeof bus_id, ":%02x:00.0", (unsigned)bus);
        expect_text(memory->pci_bus_id, bus_id);
    }
    if (memory->desc.length == POOL_BYTES)
        require(!app.context_current(&current_at_registration));
    return memory->desc.address != unreachable;
}

static cuda_address map_shareable(int gpu)
{
    struct cuda_allocation_properties properties = {.type = ALLOCATION_PINNED,
                                                    .handle_types = HANDLE_FILE_DESCRIPTOR,
                                                    .location = {LOCATION_DEVICE, gpu}};
    struct cuda_access access = {properties.location, ACCESS_READ_WRITE};
    cuda_address start;
    cuda_allocation allocation;
    require(!app.address_reserve(&start, 2 * MIB, 0, 0, 0) &&
            !app.allocation_create(&allocation, 2 * MIB, &properties, 0) &&
            !app.map(start, 2 * MIB, 0, allocation, 0) && !app.allocation_release(allocation) &&
            !app.set_access(start, 2 * MIB, &access, 1));
    return start;
}

static kvf_mem_type type_of(struct pool pool)
{
    return pool.kind == HOST ? KVF_MEM_DRAM : KVF_MEM_VRAM;
}

void allocate(size_t side, enum kind kind)
{
    cuda_address address =
        kind == SHAREABLE ? map_shareable((int)side) : (uintptr_t)host_bytes[side];
    cuda_context left;
    if (kind == CUDA)
        require(!app.context_push(contexts[side]) && !app.alloc(&address, POOL_BYTES) &&
                !app.context_pop(&left));
    pools[side] = (struct pool){kind, address};
}

kvf_status register_pool(size_t side)
{
    struct kvf_desc whole = {pools[side].address, POOL_BYTES, 0};
    return kvf_memory_register(side ? stage.target : stage.initiator, type_of(pools[side]), &whole,
                               1, NULL);
}

void connect_pools(void)
{
    expect_ok(register_pool(0));
    expect_ok(register_pool(1));
    introduce(stage.target, stage.initiator);
}

void use_pools(enum kind local, enum kind remote)
{
    allocate(0, local);
    allocate(1, remote);
    connect_pools();
}

int open_agents(void **state)
{
    (void)state;
    static struct kvf_backend_ops with_gpus;
    with_gpus = script_backend;
    with_gpus.mem_types |= 1U << KVF_MEM_VRAM;
    offered_backend = &with_gpus;
    script = (struct script){.traits = {.size = sizeof script.traits,
                                        .payload_bytes = KVF_MIN_PAYLOAD,
                                        .direct_threshold = LARGE,
                                        .description = "by script"},
                             .gives_key = gives_key,
                             .copy = nic_copy};
    unreachable = 0;
    stage = neighbours_open(stage_agent("initiator", "SCRIPT"), stage_agent("target", "SCRIPT"));
    return 0;
}

int open_agents_on_one_host(void **state)
{
    setenv("KVFERRY_SAME_HOST", "1", 1);
    setenv("KVFERRY_CUDA_IPC", "1", 1);
    return open_agents(state);
}

int close_agents(void **state)
{
    setenv("KVFERRY_SAME_HOST", "0", 1);
    setenv("KVFERRY_CUDA_IPC", "0", 1);
    unsetenv("KVFERRY_GPU_PACK_MIB");
    fake_cuda_set("needs_flush", 0);
    fake_cuda_set("hold", 0);
    return stage_close(state);
}

kvf_xfer *post(kvf_op op, size_t block, const char *message)
{
    struct kvf_desc descs[2][POOL_BYTES / TINY];
    size_t count = POOL_BYTES / block;
    for (size_t side = 0; side < 2; side++) {
        for (size_t i = 0; i < count; i++)
            descs[side][i] = (struct kvf_desc){pools[side].address + i * block, block, 0};
    }
    kvf_xfer *xfer = NULL;
    struct kvf_xfer_opts opts = {.size = sizeof opts, .flags = KVF_XFER_NO_MERGE};
    expect_ok(kvf_xfer_create(stage.initiator, op, type_of(pools[0]), descs[0], "target",
                              type_of(pools[1]), descs[1], count, &opts, &xfer));
    if (message)
        expect_ok(kvf_xfer_set_notification(xfer, message, strlen(message)));
    kvf_xfer_post(xfer); /* kvf_xfer_test() tells the same */
    return xfer;
}

void await(kvf_xfer *xfer)
{
    for (int waited = 0; kvf_xfer_test(xfer) == KVF_IN_PROGRESS; waited++) {
        require(waited < TEST_TIMEOUT_MS);
        stage_settle();
        sleep_ms(1);
    }
}

void fill_pool(size_t side, uint64_t seed)
{
    unsigned char bytes[POOL_BYTES];
    fill_random(bytes, sizeof bytes, seed);
    nic_copy((void *)(uintptr_t)pools[side].address, bytes, sizeof bytes);
}

bool pool_holds(size_t side, uint64_t seed)
{
    unsigned char expected[POOL_BYTES];
    unsigned char bytes[POOL_BYTES] = {0};
    fill_random(expected, sizeof expected, seed);
    nic_copy(bytes, (void *)(uintptr_t)pools[side].address, sizeof bytes);
    return memcmp(expected, bytes, sizeof bytes) == 0;
}

struct kvf_xfer_info move(kvf_op op, size_t block)
{
    static uint64_t seed = 1000;
    fill_pool(op == KVF_READ, ++seed);
    kvf_xfer *xfer = post(op, block, NULL);
    await(xfer);
    struct kvf_xfer_info info = describe_xfer(xfer);
    expect_ok(stage_finish(xfer));
    assert_true(pool_holds(op != KVF_READ, seed));
    return info;
}

void expect_direct(size_t block)
{
    for (kvf_op op = KVF_READ; op <= KVF_WRITE; op++) {
        struct kvf_xfer_info info = move(op, block);
        assert_int_equal(info.route, KVF_ROUTE_DIRECT);
        assert_int_equal(info.direct_bytes, POOL_BYTES);
    }
}

void reopen_agents(void)
{
    close_agents(NULL);
    open_agents(NULL);
}
