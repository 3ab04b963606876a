#include "support/setup.h"

#include "application.h"

#include <strings.h>

#define ON_HIP "hip_"

#define SELF KVF_ROUTE_SELF, KVF_ROUTE_SELF, "this agent"
#define SHARED KVF_ROUTE_SHARED_MEMORY, KVF_ROUTE_SHARED_MEMORY, "on this host"
#define RELAY(reason) KVF_ROUTE_RELAY, KVF_ROUTE_RELAY, reason
#define STORED(kind, reason) KVF_ROUTE_STORAGE, KVF_ROUTE_STORAGE, reason, .memory[THERE] = kind
#define PAIRS(kind) KVF_ROUTE_RELAY, KVF_ROUTE_DIRECT, "SPRAY over " kind
#define EFA KVF_ROUTE_RELAY, KVF_ROUTE_DIRECT, "LIBFABRIC over efa"
#define RDMA KVF_ROUTE_RELAY, KVF_ROUTE_DIRECT, "UCX over rc_verbs"

static const struct setup setups[] = {
    {"self", "TCP", SELF, .agent_flags = 0},
    {"shared_memory", "UCX", SHARED, .agent_flags = 0},
    {"shared_memory_no_threads", "TCP", SHARED, .agent_flags = KVF_AGENT_NO_THREADS},
    {"shared_memory_many_cpus", "TCP", SHARED, .many_cpus = {true, true}},
    {"cuda_ipc", "UCX", SHARED, .cuda_ipc = true},
    {"cuda_ipc_no_threads", "TCP", SHARED, KVF_AGENT_NO_THREADS, .cuda_ipc = true},
    {"cuda_ipc_tcp", "TCP", RELAY("TCP to"), .cuda_ipc = true},
    {"tcp4", "TCP", RELAY("to 127.0.0.1:"), .params = {{"ip_version", "4"}}},
    {"tcp6", "TCP", RELAY("to [::1]:"), .params = {{"ip_version", "6"}, {"num_threads", "2"}}},
    {"tcp_no_threads", "TCP", RELAY("TCP to"), KVF_AGENT_NO_THREADS, .params = {{"streams", "1"}}},
    {"tcp_many_cpus", "TCP", RELAY("TCP to"), .many_cpus = {true, true}},
    {"tcp_many_cpus_here", "TCP", RELAY("TCP to"), .many_cpus[HERE] = true},
    {"ucx", "UCX", RELAY("UCX over tcp on lo"), .agent_flags = 0},
    {"ucx_workers", "UCX", RELAY("over tcp on lo"), .params = {{"num_threads", "2"}}},
    {"ucx_no_threads", "UCX", RELAY("UCX over tcp on lo"), .agent_flags = KVF_AGENT_NO_THREADS},
    {"ucx_own_tcp", "UCX", RELAY("in place of UCX"), .params = {{"own_tcp", "yes"}}},
    {"rdma", "UCX", RDMA, .agent_flags = 0},
    {"gpudirect", "UCX", RDMA, .gpudirect = true},
    {"spray_same_host", "SPRAY", SHARED, .params = {{"wire", "udp"}}},
    {"spray_swift", "SPRAY", RELAY("UDP to 127.0.0.1:"), .params = {{"wire", "udp"}}},
    {"spray_timely", "SPRAY", RELAY("UDP to [::1]:"),
     .params = {{"wire", "udp"}, {"cc", "timely"}, {"ip_version", "6"}}},
    {"spray_eqds", "SPRAY", RELAY("64 paths, eqds"),
     .params = {{"wire", "udp"}, {"cc", "eqds"}, {"num_threads", "2"}}},
    {"spray_no_threads", "SPRAY", RELAY("SPRAY over UDP"), KVF_AGENT_NO_THREADS,
     .params = {{"wire", "udp"}}},
    {"spray_xdp", "SPRAY", RELAY("AF_XDP in copy mode to 10.0."),
     .params = {{"wire", "xdp"}, {"interfaces", "eth0"}, {"ip_version", "4"}}},
    {"spray_xdp_no_threads", "SPRAY", RELAY("AF_XDP in copy mode to [fd00:"), KVF_AGENT_NO_THREADS,
     .params = {{"wire", "xdp"}, {"interfaces", "eth0"}, {"ip_version", "6"}}},
    {"spray_libfabric", "SPRAY", RELAY("SPRAY over libfabric udp on lo"),
     .params = {{"wire", "libfabric"}, {"provider", "udp"}}},
    {"spray_uc", "SPRAY", PAIRS("UC"), .params = {{"paths", "8"}}},
    {"spray_rc", "SPRAY", PAIRS("RC"), .params = {{"paths", "8"}, {"wire", "rc"}, {"cc", "eqds"}}},
    {"libfabric_tcp", "LIBFABRIC", RELAY("LIBFABRIC over tcp"), .may_use_rma = true,
     .params = {{"provider", "tcp"}, {"direct_threshold", "1024"}}},
    {"libfabric_no_threads", "LIBFABRIC", RELAY("LIBFABRIC over tcp"), KVF_AGENT_NO_THREADS,
     .may_use_rma = true, .params = {{"provider", "tcp"}, {"direct_threshold", "1024"}}},
    {"libfabric_shm", "LIBFABRIC", RELAY("LIBFABRIC over shm"), .params = {{"provider", "shm"}}},
    {"libfabric_rxd", "LIBFABRIC", RELAY("LIBFABRIC over udp;ofi_rxd"),
     .params = {{"provider", "udp;ofi_rxd"}}},
    {"libfabric_verbs", "LIBFABRIC", KVF_ROUTE_RELAY, KVF_ROUTE_DIRECT,
     "LIBFABRIC over verbs;ofi_rxm", .agent_flags = 0},
    {"libfabric_efa", "LIBFABRIC", EFA, .agent_flags = 0},
    {"libfabric_efa_gpudirect", "LIBFABRIC", EFA, .gpudirect = true},
    {"posix", "POSIX", STORED(POOL_FILE, "")},
    {"posix_uring", "POSIX", STORED(POOL_FILE, "io_uring"), .params = {{"engine", "uring"}}},
    {"posix_no_threads", "POSIX", STORED(POOL_FILE, "thread pool"),
     .agent_flags = KVF_AGENT_NO_THREADS, .params = {{"engine", "threads"}}},
    {"gds", "GDS", STORED(POOL_FILE, "cuFile"), .params = {{"max_request_size", "131072"}}},
    {"gds_mt", "GDS_MT", STORED(POOL_FILE, "cuFile")},
    {"gds_staged", "GDS", STORED(POOL_FILE, ""), .params = {{"cufile", "never"}}},
    {"obj", "OBJ", STORED(POOL_OBJECT, "S3 at"), .params = {{"part_size", "5242880"}}},
};

const struct setup *setup_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        if (strcmp(setups[i].name, name) == 0)
            return &setups[i];
    }
    return NULL;
}

const struct setup *setup_for_backend(const char *name)
{
    static struct setup setup;
    struct kvf_backend_info info = {.size = sizeof info};
    for (size_t i = 0; kvf_backend_describe(i, &info) == KVF_OK; i++) {
        if (strcasecmp(info.name, name) != 0)
            continue;
        if (info.unavailable) {
            fprintf(stderr, "%s is unavailable: %s\n", info.name, info.unavailable);
            return NULL;
        }
        if (info.mem_types & 1U << KVF_MEM_FILE)
            setup = (struct setup){info.name, info.name, STORED(POOL_FILE, "")};
        else if (info.mem_types & 1U << KVF_MEM_OBJECT)
            setup = (struct setup){info.name, info.name, STORED(POOL_OBJECT, "")};
        else
            setup = (struct setup){info.name, info.name, RELAY(""), .may_use_rma = true};
        return &setup;
    }
    fprintf(stderr, "no backend is named %s; KVFERRY_PLUGIN_DIR names a plugin's folder\n", name);
    return NULL;
}

kvf_agent *setup_agent(const struct setup *setup, const char *name, int64_t stall_timeout_ms)
{
    setenv("KVFERRY_SAME_HOST", setup->small_route == KVF_ROUTE_RELAY ? "0" : "1", 1);
    enum end end = strcmp(name, "initiator") == 0 ? HERE : THERE;
    setenv("KVFERRY_CPUS", setup->many_cpus[end] ? "16" : "2", 1);
    /* The NICs of tests/support/guest/rails.sh. Those at one end would not cross its router. */
    if (setup->large_route == KVF_ROUTE_DIRECT)
        setenv("KVFERRY_SPRAY_DEVICES", end == THERE ? "rxe3,rxe4" : "rxe1,rxe2", 1);
    if (setup_has_vram(setup))
        setenv("KVFERRY_CUDA_IPC", setup->cuda_ipc ? "1" : "0", 1);
    struct kvf_agent_opts opts = {.flags = setup->agent_flags,
                                  .stall_timeout_ms = stall_timeout_ms};
    return make_agent(name, &opts, setup->backend, setup->params);
}

void setup_name_memory(const struct setup *setup, enum end first, char *names, size_t capacity)
{
    enum end second = first == HERE ? THERE : HERE;
    snprintf(names, capacity, "%s%s-%s%s", setup->on_hip[first] ? ON_HIP : "",
             pool_kind_names[setup->memory[first]], setup->on_hip[second] ? ON_HIP : "",
             pool_kind_names[setup->memory[second]]);
}

bool setup_choose_memory(struct setup *setup, const char *names)
{
    setup->on_hip[HERE] = strncmp(names, ON_HIP, strlen(ON_HIP)) == 0;
    setup->on_hip[THERE] = strstr(names, "-" ON_HIP);
    if (setup->on_hip[HERE])
        application_library = FAKE_HIP;
    for (enum pool_kind here = POOL_DRAM; here < POOL_KINDS; here++) {
        for (enum pool_kind there = POOL_DRAM; there < POOL_KINDS; there++) {
            char both[32];
            setup->memory[HERE] = here;
            setup->memory[THERE] = there;
            setup_name_memory(setup, HERE, both, sizeof both);
            if (strcmp(both, names) == 0)
                return true;
        }
    }
    return false;
}

static const char *why_no_cuda_ipc(const struct setup *setup)
{
    if (!setup->cuda_ipc)
        return "KVFERRY_CUDA_IPC";
    if (setup_type(setup, THERE) == KVF_MEM_DRAM)
        return "the peer's side is host memory";
    if (setup->memory[HERE] == POOL_DRAM)
        return "the local memory is not pinned";
    return setup->on_hip[HERE] != setup->on_hip[THERE] ? "no CUDA IPC" : NULL;
}

bool setup_maps_target(const struct setup *setup)
{
    return why_no_cuda_ipc(setup) == NULL ||
           (setup_has_allocation(setup) && setup->memory[THERE] == POOL_ALLOCATED);
}

void setup_expect_route(const struct setup *setup, kvf_xfer *xfer, size_t longest_block)
{
    struct kvf_xfer_info info = describe_xfer(xfer);
    kvf_route route = longest_block >= 16 * KIB ? setup->large_route : setup->small_route;
    if (setup->may_use_rma && info.route == KVF_ROUTE_DIRECT) {
        route = KVF_ROUTE_DIRECT;
    } else if (setup_has_allocation(setup) && info.route == KVF_ROUTE_MAPPED) {
        route = KVF_ROUTE_MAPPED; /* conformance/allocated.c tests when it must be */
    } else if (setup_maps_target(setup) && setup->cuda_ipc) {
        route = KVF_ROUTE_CUDA_IPC;
        assert_int_equal(info.direct_bytes, info.bytes);
    } else if (setup->gpudirect) {
        route = KVF_ROUTE_DIRECT;
        if (longest_block < 16 * KIB && info.descriptors > 64)
            expect_text(info.route_reason, "packed");
    } else if (setup_has_vram(setup) && route == KVF_ROUTE_SHARED_MEMORY) {
        expect_text(info.route_reason, why_no_cuda_ipc(setup));
    } else if (setup_has_vram(setup) && route == KVF_ROUTE_DIRECT) {
        route = KVF_ROUTE_RELAY; /* Soft-RoCE reaches no GPU */
        expect_text(info.route_reason, "staged");
    }
    assert_string_equal(kvf_route_name(info.route), kvf_route_name(route));
    assert_string_equal(info.backend, setup->backend);
    expect_text(info.route_reason, setup->reason);
    if (setup_is_storage(setup) && setup_has_vram(setup) && info.direct_bytes < info.bytes)
        expect_text(info.route_reason, "staged");
}
