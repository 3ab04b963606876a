/* What is particular to HIP. Each test has a process of its own, with no runtime loaded yet.
 * Usage: test_hip FAKE_LIBCUDA FAKE_LIBAMDHIP64 FAKE_LIBHIPRTC */
#include "application.h"
#include "control.h"
#include "device/hip/internal.h"
#include "support/testing.h"

#include <dlfcn.h>
#include <limits.h>
#include <sys/wait.h>
#include <unistd.h>

#define BYTES (2 * MIB)
#define ROCM_6_3 "60342134"
#define ok(call) assert_int_equal(call, 0)

static const char *libcuda, *libamdhip64, *libhiprtc;
static kvf_agent *agent;
static unsigned char host[2][BYTES];

static void load(const char *library)
{
    application_library = library;
    require(!application_load());
}

/* The application's side of the GPU, through the driver under the fake HIP. */
static void enter_gpu(int ordinal)
{
    cuda_context context = NULL;
    require(!app.init(0) && !app.primary_retain(&context, ordinal) && !app.context_set(context));
}

static void start_hip(void)
{
    load(libamdhip64);
    enter_gpu(0);
    expect_ok(hip_start());
}

static struct kvf_desc allocate(int value)
{
    cuda_address address = 0;
    require(!app.alloc(&address, BYTES) && !app.fill(address, (unsigned char)value, BYTES) &&
            !app.context_synchronize());
    return (struct kvf_desc){address, BYTES, 0};
}

static kvf_status register_vram(struct kvf_desc desc)
{
    return kvf_memory_register(agent, KVF_MEM_VRAM, &desc, 1, NULL);
}

static void expect_filled(struct kvf_desc vram, int value)
{
    ok(app.copy_to_host(host[0], vram.address, BYTES));
    assert_int_equal(count_bytes(host[0], BYTES, value), BYTES);
}

static void skip_beside_a_real_cuda_driver(void)
{
    if (dlopen("libcuda.so.1", RTLD_LAZY))
        skip();
}

static void with_neither_runtime_the_error_names_both(void **state)
{
    (void)state;
    skip_beside_a_real_cuda_driver();
    expect_error(register_vram(block_at(host, BYTES)), KVF_ERR_BACKEND, "there is no CUDA driver");
    expect_text(kvf_last_error(), "nor has this process loaded AMD's HIP");
    assert_null(dlopen(FAKE_HIP, RTLD_LAZY | RTLD_NOLOAD));
}

static void with_only_cuda_the_error_is_its_own(void **state)
{
    (void)state;
    load(libcuda);
    expect_error(register_vram(block_at(host, BYTES)), KVF_ERR_BACKEND, "not GPU memory");
    assert_null(strstr(kvf_last_error(), "HIP"));
}

static void with_only_hip_the_error_is_its_own(void **state)
{
    (void)state;
    skip_beside_a_real_cuda_driver();
    load(libamdhip64);
    fake_cuda_set("devices", 0);
    expect_error(register_vram(block_at(host, BYTES)), KVF_ERR_BACKEND, "hipErrorNoDevice");
    assert_null(strstr(kvf_last_error(), "CUDA"));
    fake_cuda_set("devices", 1);
    expect_error(register_vram(block_at(host, BYTES)), KVF_ERR_BACKEND, "not GPU memory");
    assert_null(strstr(kvf_last_error(), "CUDA"));
}

static void wrong_memory_is_refused_and_leaves_hip_no_error(void **state)
{
    (void)state;
    start_hip();
    struct kvf_desc vram = allocate(OURS);
    allocate(THEIRS); /* a neighbour is no excuse */
    expect_error(kvf_memory_register(agent, KVF_MEM_DRAM, &vram, 1, NULL), KVF_ERR_INVALID,
                 "register it as VRAM");
    expect_error(register_vram((struct kvf_desc){vram.address + 1, BYTES, 0}), KVF_ERR_INVALID,
                 "1 bytes past its GPU allocation");
    expect_ok(register_vram(vram));

    kvf_xfer *xfer =
        make_typed_xfer(agent, KVF_WRITE, KVF_MEM_VRAM, (struct kvf_desc){vram.address, KIB, 0},
                        "us", KVF_MEM_VRAM, (struct kvf_desc){vram.address + KIB, KIB, 0}, KIB);
    expect_error(kvf_xfer_post_after_stream(xfer, host), KVF_ERR_BACKEND, "hipErrorInvalidHandle");
    ok(hip.take_last_error());
    expect_ok(kvf_xfer_destroy(xfer));
}

static void host_memory_never_initialises_hip(void **state)
{
    (void)state;
    load(libamdhip64);
    register_block(agent, host, sizeof host);
    int count;
    assert_int_equal(app.device_count(&count), CUDA_NOT_INITIALIZED);
}

static void hiprtc_is_found_beside_hip_or_its_absence_is_named(void **state)
{
    (void)state;
    char folder[] = "/tmp/kvferry-XXXXXX";
    char runtime[64];
    char compiler[64];
    require(mkdtemp(folder));
    snprintf(runtime, sizeof runtime, "%s/libamdhip64.so", folder); /* as in torch's wheel */
    snprintf(compiler, sizeof compiler, "%s/libhiprtc.so", folder);
    require(symlink(libamdhip64, runtime) == 0);
    setenv("FAKE_HIP_VERSION", "990000000", 1);
    load(runtime);
    enter_gpu(0);
    struct kvf_desc vram = allocate(OURS);
    expect_error(register_vram(vram), KVF_ERR_BACKEND, "no hipRTC for the copy kernel");
    expect_text(kvf_last_error(), "libhiprtc.so.99");

    require(symlink(libhiprtc, compiler) == 0);
    setenv("FAKE_HIPRTC_ERROR", "kernel.cu:1: bad", 1);
    expect_error(register_vram(vram), KVF_ERR_BACKEND, "xnack- (error 6): kernel.cu:1: bad");
    unsetenv("FAKE_HIPRTC_ERROR");
    expect_ok(register_vram(vram));
    require(unlink(runtime) == 0 && unlink(compiler) == 0 && rmdir(folder) == 0);
}

/* The fake's two GPUs have different targets. */
static void two_gpus_copy_and_the_current_one_stays(void **state)
{
    (void)state;
    start_hip();
    struct kvf_desc first = allocate(OURS);
    enter_gpu(1);
    struct kvf_desc second = allocate(THEIRS);
    ok(hip.set_device(1));
    expect_ok(register_vram(second));
    expect_ok(register_vram(first));
    kvf_xfer *xfer = make_typed_xfer(agent, KVF_WRITE, KVF_MEM_VRAM, first, "us", KVF_MEM_VRAM,
                                     second, 64 * KIB);
    expect_ok(run_xfer(xfer));
    expect_filled(second, OURS);
    int current = 0;
    ok(hip.get_device(&current));
    assert_int_equal(current, 1);
    expect_ok(kvf_xfer_destroy(xfer));

    kvf_agent_destroy(agent);
    agent = NULL;
    ok(fake_cuda_count("streams") + fake_cuda_count("events") + fake_cuda_count("modules") +
       fake_cuda_count("pinned_bytes"));
}

/* It copies host[0], which the GPU will fill, to host[1]. */
static kvf_xfer *make_host_xfer(void)
{
    register_block(agent, host, sizeof host);
    ok(app.host_register(host[0], BYTES, 0));
    return make_xfer(agent, KVF_WRITE, block_at(host[0], BYTES), "us", block_at(host[1], BYTES));
}

static void fill_later(cuda_stream stream, int value)
{
    fake_cuda_set("hold", 1);
    ok(app.fill_async((uintptr_t)host[0], (unsigned char)value, BYTES, stream));
}

static void expect_wait_for_fill(kvf_xfer *xfer, int value)
{
    assert_int_equal(kvf_xfer_wait(xfer, 50), KVF_IN_PROGRESS);
    fake_cuda_set("hold", 0);
    expect_ok(kvf_xfer_wait(xfer, TEST_TIMEOUT_MS));
    assert_int_equal(count_bytes(host[1], BYTES, value), BYTES);
}

static void host_memory_waits_for_hips_streams_and_cuda_is_not_started(void **state)
{
    (void)state;
    setenv("FAKE_HIP_VERSION", ROCM_6_3, 1);
    load(libcuda);
    cuda_result (*count_nvidia_gpus)(int *) = app.device_count;
    start_hip();
    kvf_xfer *xfer = make_host_xfer();
    cuda_stream streams[] = {NULL, LEGACY_STREAM, PER_THREAD_STREAM, NULL};
    enter_gpu(1);
    ok(app.stream_create_plain(&streams[3], STREAM_NON_BLOCKING));
    for (int i = 0; i < (int)COUNT_OF(streams); i++) {
        enter_gpu(i == 3);
        fill_later(streams[i], i + 1);
        assert_int_equal(kvf_xfer_post_after_stream(xfer, streams[i]), KVF_IN_PROGRESS);
        expect_wait_for_fill(xfer, i + 1);
    }
    int count;
    assert_int_equal(count_nvidia_gpus(&count), CUDA_NOT_INITIALIZED);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_stream_of_cuda_goes_to_cuda_beside_hip(void **state)
{
    (void)state;
    start_hip();
    load(libcuda);
    enter_gpu(0);
    kvf_xfer *xfer = make_host_xfer();
    cuda_stream stream = NULL;
    ok(app.stream_create_plain(&stream, STREAM_NON_BLOCKING));
    fill_later(stream, 5);
    assert_int_equal(kvf_xfer_post_after_stream(xfer, stream), KVF_IN_PROGRESS);
    expect_wait_for_fill(xfer, 5);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void an_event_blocks_no_call_and_takes_one_stream(void **state)
{
    (void)state;
    start_hip();
    kvf_xfer *xfer = make_host_xfer();
    cuda_stream stream = NULL;
    ok(app.stream_create_plain(&stream, STREAM_NON_BLOCKING));
    for (int round = 1; round <= 3; round++) {
        cuda_event event = NULL;
        fill_later(stream, round);
        require(!app.event_create(&event, 0) && !app.event_record(event, stream));
        assert_int_equal(kvf_xfer_post_after_event(xfer, event), KVF_IN_PROGRESS);
        ok(app.event_destroy(event));
        expect_wait_for_fill(xfer, round);
    }
    assert_int_equal(fake_cuda_count("streams"), 2);
    expect_ok(kvf_xfer_destroy(xfer));
}

static void a_capture_is_refused_and_not_spoilt(void **state)
{
    (void)state;
    start_hip();
    kvf_xfer *xfer = make_host_xfer();
    struct kvf_desc vram = allocate(OURS);
    cuda_stream stream = NULL;
    cuda_graph graph = NULL;
    ok(app.stream_create_plain(&stream, STREAM_NON_BLOCKING));
    ok(app.begin_capture(stream, CAPTURE_GLOBAL));
    expect_error(kvf_xfer_post_after_stream(xfer, stream), KVF_ERR_INVALID, "captured");
    expect_ok(register_vram(vram));
    ok(app.end_capture(stream, &graph));
    expect_ok(kvf_xfer_destroy(xfer));
}

static struct device *identify(struct device_set *set, struct kvf_desc desc)
{
    struct device *device = NULL;
    expect_ok(hip_device_ops.identify(set, desc, &device));
    return device;
}

static void virtual_memory_is_mapped_on_every_release_and_only_whole(void **state)
{
    (void)state;
    start_hip();
    const struct cuda_access access = {{LOCATION_DEVICE, 0}, ACCESS_READ_WRITE};
    const struct cuda_allocation_properties properties = {.type = ALLOCATION_PINNED,
                                                          .handle_types = HANDLE_FILE_DESCRIPTOR,
                                                          .location = access.location};
    cuda_address start = 0;
    cuda_allocation allocation = 0;
    require(!app.address_reserve(&start, BYTES, 0, 0, 0) &&
            !app.allocation_create(&allocation, BYTES, &properties, 0) &&
            !app.map(start, BYTES, 0, allocation, 0) && !app.set_access(start, BYTES, &access, 1) &&
            !app.fill(start, THEIRS, BYTES) && !app.context_synchronize());
    struct device_set set = DEVICE_SET(NULL);
    struct device *device = identify(&set, (struct kvf_desc){start, BYTES, 0});
    struct ipc_handle handle;
    struct ipc_mapping mapping;
    expect_error(ipc_export(device, start, IPC_OTHER_HOST, &handle), KVF_ERR_UNSUPPORTED,
                 "another host");
    expect_ok(ipc_export(device, start + 1, IPC_SAME_SOCKET, &handle));
    const char *versions[] = {ROCM_6_3, "70051831", "70125424"};
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        setenv("FAKE_HIP_VERSION", versions[i], 1);
        expect_ok(ipc_import(device, &handle, &mapping));
        expect_filled((struct kvf_desc){mapping.start, BYTES, 0}, THEIRS);
        ipc_unmap(&mapping);
    }
    handle.length *= 2;
    expect_error(ipc_import(device, &handle, &mapping), KVF_ERR_BACKEND, "cannot map the peer's");
    handle.kind = IPC_FABRIC;
    expect_error(ipc_import(device, &handle, &mapping), KVF_ERR_UNSUPPORTED, "kind of handle");
    ok(fake_cuda_count("ipc_mappings"));
    close(handle.fd);
    device_set_close(&set);
}

static void our_own_gpu_memory_has_a_dma_buf_from_its_start(void **state)
{
    (void)state;
    start_hip();
    struct device_set set = DEVICE_SET(NULL);
    struct device *device = identify(&set, allocate(OURS));
    assert_string_equal(device->pci_bus_id, "0000:01:00.0");
    uint64_t address = 0;
    expect_ok(device_alloc(device, BYTES, &address));
    require(!app.fill(address + 100, THEIRS, 1) && !app.context_synchronize());
    require(!app.fill(address + 64 * KIB + 100, THEIRS, 1) && !app.context_synchronize());

    for (uint64_t at = 100; at < 128 * KIB; at += 64 * KIB) {
        struct kvf_memory memory = {.desc = {address + at, MIB, 0}, .owner = device};
        int fd = -1;
        uint64_t offset = 0;
        unsigned char byte = 0;
        expect_ok(kvf_memory_export_dmabuf(&memory, &fd, &offset));
        require(pread(fd, &byte, 1, (off_t)offset) == 1 && close(fd) == 0);
        assert_int_equal(offset, at);
        assert_int_equal(byte, THEIRS);
    }

    device_free(device, address);
    assert_int_equal(fake_cuda_count("device_bytes"), BYTES);
    device_set_close(&set);
}

static int open_agent(void **state)
{
    (void)state;
    agent = make_agent("us", NULL, "TCP", NULL);
    return 0;
}

static int close_agent(void **state)
{
    (void)state;
    if (fake_cuda_is_loaded())
        fake_cuda_set("hold", 0);
    kvf_agent_destroy(agent);
    return 0;
}

int main(int argc, char **argv)
{
    static char paths[3][PATH_MAX];
    require(argc == 4);
    libcuda = realpath(argv[1], paths[0]);
    libamdhip64 = realpath(argv[2], paths[1]);
    libhiprtc = realpath(argv[3], paths[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_neither_runtime_the_error_names_both),
        cmocka_unit_test(with_only_cuda_the_error_is_its_own),
        cmocka_unit_test(with_only_hip_the_error_is_its_own),
        cmocka_unit_test(wrong_memory_is_refused_and_leaves_hip_no_error),
        cmocka_unit_test(host_memory_never_initialises_hip),
        cmocka_unit_test(hiprtc_is_found_beside_hip_or_its_absence_is_named),
        cmocka_unit_test(two_gpus_copy_and_the_current_one_stays),
        cmocka_unit_test(host_memory_waits_for_hips_streams_and_cuda_is_not_started),
        cmocka_unit_test(a_stream_of_cuda_goes_to_cuda_beside_hip),
        cmocka_unit_test(an_event_blocks_no_call_and_takes_one_stream),
        cmocka_unit_test(a_capture_is_refused_and_not_spoilt),
        cmocka_unit_test(virtual_memory_is_mapped_on_every_release_and_only_whole),
        cmocka_unit_test(our_own_gpu_memory_has_a_dma_buf_from_its_start),
    };
    int failed = 0;
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        int ending = 0;
        pid_t child = fork();
        if (child == 0) {
            const struct CMUnitTest one[] = {tests[i]};
            return cmocka_run_group_tests(one, open_agent, close_agent);
        }
        require(child > 0 && waitpid(child, &ending, 0) == child);
        failed += ending != 0;
    }
    return failed != 0;
}
