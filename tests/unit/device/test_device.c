/* A new kind of device, alone and beside CUDA, through real agents. */
#include "application.h"
#include "control.h"
#include "core/devices.h"
#include "support/testing.h"
#include "toy.h"

#include <unistd.h>

#define LENGTH (3 * MIB)

enum memory {
    HOST,
    TOY,
    CUDA
};

struct buffer {
    enum memory memory;
    kvf_mem_type type;
    struct kvf_desc desc;
};

static unsigned char host[2][LENGTH], pattern[LENGTH], seen[LENGTH];
static cuda_address gpu[2];
static kvf_agent *initiator, *target;

static void open_agents(kvf_route route)
{
    setenv("KVFERRY_SAME_HOST", route == KVF_ROUTE_RELAY ? "no" : "yes", 1);
    initiator = make_agent("initiator", NULL, "TCP", NULL);
    target = route == KVF_ROUTE_SELF ? initiator : make_agent("target", NULL, "TCP", NULL);
}

static int close_agents(void **state)
{
    (void)state;
    if (target != initiator)
        kvf_agent_destroy(target);
    kvf_agent_destroy(initiator);
    initiator = target = NULL;
    return 0;
}

static struct buffer registered(enum memory memory, bool is_remote)
{
    const uint64_t addresses[] = {(uintptr_t)host[is_remote], toy_memory() + is_remote * LENGTH,
                                  gpu[is_remote]};
    struct buffer buffer = {
        memory, memory == HOST ? KVF_MEM_DRAM : KVF_MEM_VRAM, {addresses[memory], LENGTH, 0}};
    expect_ok(
        kvf_memory_register(is_remote ? target : initiator, buffer.type, &buffer.desc, 1, NULL));
    if (is_remote && target != initiator)
        introduce(target, initiator);
    return buffer;
}

static void fill(struct buffer buffer, uint64_t seed)
{
    fill_random(pattern, LENGTH, seed);
    if (buffer.memory == CUDA)
        require(!app.copy_to_device(buffer.desc.address, pattern, LENGTH));
    else
        memcpy(toy_bytes(buffer.desc.address), pattern, LENGTH);
}

static void expect_pattern(struct buffer buffer)
{
    if (buffer.memory == CUDA)
        require(!app.copy_to_host(seen, buffer.desc.address, LENGTH));
    else
        memcpy(seen, toy_bytes(buffer.desc.address), LENGTH);
    require(memcmp(seen, pattern, LENGTH) == 0);
}

static kvf_xfer *request(kvf_op op, struct buffer local, struct buffer remote, size_t block)
{
    return make_typed_xfer(initiator, op, local.type, local.desc,
                           target == initiator ? "initiator" : "target", remote.type, remote.desc,
                           block);
}

/* Reads and writes, in blocks for the kernel and in one for the copy engines. */
static void expect_transfers(enum memory ours, enum memory theirs, kvf_route route,
                             const char *reason)
{
    static uint64_t seed;
    open_agents(route);
    struct buffer local = registered(ours, false);
    struct buffer remote = registered(theirs, true);
    for (unsigned round = 0; round < 4; round++) {
        kvf_op op = round % 2 ? KVF_READ : KVF_WRITE;
        fill(op == KVF_READ ? remote : local, ++seed);
        kvf_xfer *xfer = request(op, local, remote, round < 2 ? 3 * KIB : LENGTH);
        expect_ok(run_xfer(xfer));
        expect_pattern(op == KVF_READ ? local : remote);
        struct kvf_xfer_info info = describe_xfer(xfer);
        assert_int_equal(info.route, route);
        expect_text(info.route_reason, reason);
        expect_ok(kvf_xfer_destroy(xfer));
    }
    expect_ok(kvf_memory_deregister(initiator, local.type, &local.desc, 1));
    expect_ok(kvf_memory_deregister(target, remote.type, &remote.desc, 1));
    close_agents(NULL);
}

static void its_memory_moves_on_every_route(void **state)
{
    (void)state;
    const kvf_route routes[] = {KVF_ROUTE_SELF, KVF_ROUTE_SHARED_MEMORY, KVF_ROUTE_RELAY};
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        expect_transfers(TOY, HOST, routes[i], "");
        expect_transfers(HOST, TOY, routes[i], "");
        expect_transfers(TOY, TOY, routes[i], "");
    }
}

static void two_kinds_on_one_host_are_staged_with_a_reason(void **state)
{
    (void)state;
    expect_transfers(CUDA, TOY, KVF_ROUTE_SHARED_MEMORY, "toy memory cannot be exported");
    expect_transfers(TOY, CUDA, KVF_ROUTE_SHARED_MEMORY, "toy cannot map");
}

static void one_agent_cannot_copy_between_two_kinds(void **state)
{
    (void)state;
    open_agents(KVF_ROUTE_SELF);
    kvf_xfer *xfer = request(KVF_WRITE, registered(TOY, false), registered(CUDA, true), LENGTH);
    expect_error(run_xfer(xfer), KVF_ERR_UNSUPPORTED, "toy cannot reach");
    expect_ok(kvf_xfer_destroy(xfer));
}

/* Moves a block of each buffer, in one request. */
static kvf_status move_with_file(kvf_op op, const struct buffer buffers[2], int fd)
{
    const struct kvf_desc local[] = {{buffers[0].desc.address, 4 * KIB, 0},
                                     {buffers[1].desc.address + 8 * KIB, 4 * KIB, 0}};
    const struct kvf_desc remote[] = {{0, 4 * KIB, (uint64_t)fd}, {8 * KIB, 4 * KIB, (uint64_t)fd}};
    kvf_xfer *xfer;
    expect_ok(kvf_xfer_create(initiator, op, KVF_MEM_VRAM, local, "initiator", KVF_MEM_FILE, remote,
                              2, NULL, &xfer));
    kvf_status status = run_xfer(xfer);
    expect_ok(kvf_xfer_destroy(xfer));
    return status;
}

static void storage_takes_one_kind_at_a_time(void **state)
{
    (void)state;
    initiator = target = make_agent("initiator", NULL, "POSIX", NULL);
    FILE *file = tmpfile();
    require(file);
    int fd = fileno(file);
    struct buffer toy = registered(TOY, false);
    expect_ok(kvf_memory_register(initiator, KVF_MEM_FILE, &(struct kvf_desc){0, 0, (uint64_t)fd},
                                  1, NULL));
    fill(toy, THEIRS);
    expect_ok(move_with_file(KVF_WRITE, (struct buffer[]){toy, toy}, fd));
    memset(toy_bytes(toy.desc.address), 0, 4 * KIB);
    expect_ok(move_with_file(KVF_READ, (struct buffer[]){toy, toy}, fd));
    expect_pattern(toy);
    expect_error(move_with_file(KVF_WRITE, (struct buffer[]){toy, registered(CUDA, false)}, fd),
                 KVF_ERR_UNSUPPORTED, "two kinds");
    fclose(file);
}

static void a_device_without_streams_refuses_to_wait_for_one(void **state)
{
    (void)state;
    open_agents(KVF_ROUTE_SELF);
    kvf_xfer *xfer = request(KVF_WRITE, registered(TOY, false), registered(HOST, true), LENGTH);
    expect_error(kvf_xfer_post_after_stream(xfer, NULL), KVF_ERR_UNSUPPORTED, "no streams");
    expect_ok(kvf_xfer_destroy(xfer));
}

static void cuda_refuses_the_handle_of_another_kind(void **state)
{
    (void)state;
    struct device_set set = DEVICE_SET(device_kinds);
    struct device *device;
    struct ipc_handle handle;
    struct ipc_mapping mapping;
    expect_ok(device_identify(&set, (struct kvf_desc){gpu[0], LENGTH, 0}, &device));
    expect_ok(ipc_export(device, gpu[0], IPC_SAME_PROCESS, &handle));
    expect_ok(ipc_import(device, &handle, &mapping));
    memcpy(handle.opaque.device_kind, toy_device_ops.name, sizeof toy_device_ops.name);
    expect_error(ipc_import(device, &handle, &mapping), KVF_ERR_UNSUPPORTED, "CUDA cannot map");
    device_set_close(&set);
}

/* Exports as a backend does while it registers the memory. */
static kvf_status export_dmabuf(struct kvf_desc desc, int *fd_out, uint64_t *offset_out)
{
    struct device_set set = DEVICE_SET(device_kinds);
    struct device *device = NULL;
    device_identify(&set, desc, &device); /* host memory has none */
    struct kvf_memory memory = {device ? KVF_MEM_VRAM : KVF_MEM_DRAM, false, desc, device, NULL};
    kvf_status status = kvf_memory_export_dmabuf(&memory, fd_out, offset_out);
    device_set_close(&set);
    return status;
}

static void a_dmabuf_covers_whole_pages_where_the_device_has_any(void **state)
{
    (void)state;
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    const struct kvf_desc unaligned = {gpu[0] + page + 100, page, 0};
    int fd = -1;
    uint64_t offset = 0;
    expect_error(export_dmabuf(block_at(host, page), &fd, &offset), KVF_ERR_UNSUPPORTED, "dma-buf");
    expect_error(export_dmabuf((struct kvf_desc){toy_memory(), page, 0}, &fd, &offset),
                 KVF_ERR_UNSUPPORTED, "dma-buf");
    fake_cuda_set("dma_buf", 0);
    expect_error(export_dmabuf(unaligned, &fd, &offset), KVF_ERR_BACKEND, "NOT_SUPPORTED");

    fake_cuda_set("dma_buf", 1);
    fill((struct buffer){CUDA, KVF_MEM_VRAM, {gpu[0], LENGTH, 0}}, OURS);
    require(!app.context_synchronize());
    expect_ok(export_dmabuf(unaligned, &fd, &offset));
    /* The fake's descriptor is a file, positioned at the start of the exported range. */
    assert_int_equal(read(fd, seen, 2 * page), 2 * page);
    assert_memory_equal(seen + offset, pattern + page + 100, page);
    close(fd);
}

#define TEST(test) cmocka_unit_test_teardown(test, close_agents)

int main(void)
{
    cuda_context context;
    require(!application_load() && fake_cuda_is_loaded() && !app.init(0));
    require(!app.primary_retain(&context, 0) && !app.context_set(context));
    require(!app.alloc(&gpu[0], LENGTH) && !app.alloc(&gpu[1], LENGTH));
    toy_memory();
    const struct CMUnitTest tests[] = {
        TEST(its_memory_moves_on_every_route),
        TEST(two_kinds_on_one_host_are_staged_with_a_reason),
        TEST(one_agent_cannot_copy_between_two_kinds),
        TEST(storage_takes_one_kind_at_a_time),
        TEST(a_device_without_streams_refuses_to_wait_for_one),
        TEST(cuda_refuses_the_handle_of_another_kind),
        TEST(a_dmabuf_covers_whole_pages_where_the_device_has_any),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
