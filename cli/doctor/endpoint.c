#include "doctor/endpoint.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "fail.h"
#include "gpu.h"

/* All under 2 GiB, which every kind of Linux process has, and hardly uses. */
#define ARENA_SPACING ((uint64_t)256 << 20)
#define ARENA_SLOTS 7

static struct arena *map_arena(void)
{
    for (uint64_t slot = 1; slot <= ARENA_SLOTS; slot++) {
        void *wanted = (void *)(uintptr_t)(slot * ARENA_SPACING);
        void *got = mmap(wanted, sizeof(struct arena), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (got == wanted)
            return got;
        if (got != MAP_FAILED)
            munmap(got, sizeof(struct arena));
    }
    fail("cannot map %zu bytes for the tests", sizeof(struct arena));
}

static kvf_status register_on(const struct test_endpoint *endpoint, const char *backends,
                              kvf_mem_type type, uint64_t address, uint64_t length)
{
    struct kvf_register_opts opts = {.size = sizeof opts, .backends = backends};
    return kvf_memory_register(endpoint->agent, type, &(struct kvf_desc){address, length, 0}, 1,
                               &opts);
}

/* Memory is registered on each backend apart, so that one's refusal leaves the others. */
static void add_backend(struct test_endpoint *endpoint, const char *backend)
{
    if (kvf_agent_add_backend(endpoint->agent, backend, NULL, 0) != KVF_OK) {
        report(FAILURE, "%s cannot start: %s", backend, kvf_last_error());
        advise("Correct or unset the variable that chose this; `kvferry info` lists the devices");
        return;
    }
    if (register_on(endpoint, backend, KVF_MEM_DRAM, (uintptr_t)endpoint->arena,
                    offsetof(struct arena, digest)) != KVF_OK) {
        report(FAILURE, "%s cannot register host memory: %s", backend, kvf_last_error());
        advise("With RDMA, set `ulimit -l unlimited`");
        return;
    }
    size_t used = strlen(endpoint->backends);
    snprintf(endpoint->backends + used, sizeof endpoint->backends - used, "%s%s", used ? "," : "",
             backend);
}

static void add_gpu_memory(struct test_endpoint *endpoint)
{
    gpu_enter(0);
    uint64_t address = gpu_allocate(2 * TEST_BYTES);
    if (register_on(endpoint, endpoint->backends, KVF_MEM_VRAM, address, 2 * TEST_BYTES) !=
        KVF_OK) {
        report(FAILURE, "GPU memory cannot be registered: %s", kvf_last_error());
        advise("Choose another GPU with CUDA_VISIBLE_DEVICES, or update the driver");
        return;
    }
    endpoint->gpu_inbox = address;
    endpoint->gpu_own = address + TEST_BYTES;
    host_info_add(endpoint->arena->host_info, "gpu_inbox", "%" PRIu64, address);
}

bool endpoint_open(struct test_endpoint *endpoint, const char *name, const char *backends,
                   bool with_gpu, int timeout_s)
{
    *endpoint = (struct test_endpoint){.timeout_s = timeout_s, .arena = map_arena()};
    struct kvf_agent_opts opts = {.size = sizeof opts,
                                  .flags = KVF_AGENT_NO_BACKENDS,
                                  .stall_timeout_ms = timeout_s * INT64_C(1000)};
    require(kvf_agent_create(name, &opts, &endpoint->agent), "create an agent");

    char names[sizeof endpoint->backends];
    snprintf(names, sizeof names, "%s", backends);
    char *rest;
    for (char *one = strtok_r(names, ",", &rest); one; one = strtok_r(NULL, ",", &rest))
        add_backend(endpoint, one);
    if (*endpoint->backends && with_gpu && !gpu_start())
        add_gpu_memory(endpoint);
    return *endpoint->backends;
}

void endpoint_publish_digest(const struct test_endpoint *endpoint)
{
    memcpy(endpoint->arena->digest, findings_digest(), DIGEST_BYTES);
    require(register_on(endpoint, endpoint->backends, KVF_MEM_DRAM,
                        (uintptr_t)endpoint->arena->digest, DIGEST_BYTES),
            "register the findings");
}

void host_info_add(char *host_info, const char *key, const char *format, ...)
{
    char value[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    size_t used = strlen(host_info);
    if (used + strlen(key) + sizeof value + 2 < HOST_INFO_BYTES)
        snprintf(host_info + used, HOST_INFO_BYTES - used, "%s %.*s\n", key,
                 (int)strcspn(value, "\n"), value);
}

bool host_info_find(const char *host_info, const char *key, size_t index, char *value,
                    size_t capacity)
{
    size_t length = strlen(key);
    for (const char *end; (end = strchr(host_info, '\n')); host_info = end + 1) {
        if (strncmp(host_info, key, length) == 0 && host_info[length] == ' ' && index-- == 0) {
            host_info += length + 1;
            snprintf(value, capacity, "%.*s", (int)(end - host_info), host_info);
            return true;
        }
    }
    return false;
}

static bool peer_has(const struct test_endpoint *endpoint, const char *peer, uint64_t address,
                     uint64_t length)
{
    /* A broken connection says nothing about the metadata, so kvf_peer_check() will not do. */
    kvf_list *list = NULL;
    kvf_list_prepare(endpoint->agent, peer, KVF_MEM_DRAM, &(struct kvf_desc){address, length, 0}, 1,
                     &list);
    bool covered = list;
    kvf_list_destroy(list);
    return covered;
}

uint64_t endpoint_find_arena(const struct test_endpoint *endpoint, const char *peer)
{
    for (uint64_t slot = 1; slot <= ARENA_SLOTS; slot++) {
        if (peer_has(endpoint, peer, slot * ARENA_SPACING, offsetof(struct arena, digest)))
            return slot * ARENA_SPACING;
    }
    return 0;
}

bool endpoint_sees_digest(const struct test_endpoint *endpoint, const char *peer)
{
    uint64_t arena = endpoint_find_arena(endpoint, peer);
    return arena && peer_has(endpoint, peer, arena + offsetof(struct arena, digest), DIGEST_BYTES);
}
