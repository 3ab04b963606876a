#include "doctor/station.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "fail.h"
#include "gpu.h"

/* All under 2 GiB, which every kind of Linux process has, and hardly uses. */
#define ARENA_SPACING ((uint64_t)256 << 20)
#define ARENA_PLACES 7

static struct arena *map_arena(void)
{
    for (uint64_t place = 1; place <= ARENA_PLACES; place++) {
        void *wanted = (void *)(uintptr_t)(place * ARENA_SPACING);
        void *got = mmap(wanted, sizeof(struct arena), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (got == wanted)
            return got;
        if (got != MAP_FAILED)
            munmap(got, sizeof(struct arena));
    }
    fail("cannot map %zu bytes for the trials", sizeof(struct arena));
}

static kvf_status register_on(const struct station *station, const char *backends,
                              kvf_mem_type type, uint64_t address, uint64_t length)
{
    struct kvf_register_opts opts = {.size = sizeof opts, .backends = backends};
    return kvf_memory_register(station->agent, type, &(struct kvf_desc){address, length, 0}, 1,
                               &opts);
}

/* Memory is registered on each backend apart, so that one's refusal leaves the others. */
static void add_backend(struct station *station, const char *backend)
{
    if (kvf_agent_add_backend(station->agent, backend, NULL, 0) != KVF_OK) {
        report(FAILURE, "%s cannot start: %s", backend, kvf_last_error());
        advise("Correct or unset the variable that chose this; `kvferry info` lists the devices");
        return;
    }
    if (register_on(station, backend, KVF_MEM_DRAM, (uintptr_t)station->arena,
                    offsetof(struct arena, digest)) != KVF_OK) {
        report(FAILURE, "%s cannot register host memory: %s", backend, kvf_last_error());
        advise("With RDMA, set `ulimit -l unlimited`");
        return;
    }
    size_t used = strlen(station->backends);
    snprintf(station->backends + used, sizeof station->backends - used, "%s%s", used ? "," : "",
             backend);
}

static void add_gpu_memory(struct station *station)
{
    gpu_enter(0);
    uint64_t address = gpu_allocate(2 * TRIAL_BYTES);
    if (register_on(station, station->backends, KVF_MEM_VRAM, address, 2 * TRIAL_BYTES) != KVF_OK) {
        report(FAILURE, "GPU memory cannot be registered: %s", kvf_last_error());
        advise("Choose another GPU with CUDA_VISIBLE_DEVICES, or update the driver");
        return;
    }
    station->gpu_inbox = address;
    station->gpu_own = address + TRIAL_BYTES;
    card_add(station->arena->card, "gpu_inbox", "%" PRIu64, address);
}

bool station_open(struct station *station, const char *name, const char *backends, bool with_gpu,
                  int timeout_s)
{
    *station = (struct station){.timeout_s = timeout_s, .arena = map_arena()};
    struct kvf_agent_opts opts = {.size = sizeof opts,
                                  .flags = KVF_AGENT_NO_BACKENDS,
                                  .stall_timeout_ms = timeout_s * INT64_C(1000)};
    require(kvf_agent_create(name, &opts, &station->agent), "create an agent");

    char names[sizeof station->backends];
    snprintf(names, sizeof names, "%s", backends);
    char *rest;
    for (char *one = strtok_r(names, ",", &rest); one; one = strtok_r(NULL, ",", &rest))
        add_backend(station, one);
    if (*station->backends && with_gpu && !gpu_start())
        add_gpu_memory(station);
    return *station->backends;
}

void station_publish_digest(const struct station *station)
{
    memcpy(station->arena->digest, findings_digest(), DIGEST_BYTES);
    require(register_on(station, station->backends, KVF_MEM_DRAM, (uintptr_t)station->arena->digest,
                        DIGEST_BYTES),
            "register the findings");
}

void card_add(char *card, const char *key, const char *format, ...)
{
    char value[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    size_t used = strlen(card);
    if (used + strlen(key) + sizeof value + 2 < CARD_BYTES)
        snprintf(card + used, CARD_BYTES - used, "%s %.*s\n", key, (int)strcspn(value, "\n"),
                 value);
}

bool card_find(const char *card, const char *key, size_t index, char *value, size_t capacity)
{
    size_t length = strlen(key);
    for (const char *end; (end = strchr(card, '\n')); card = end + 1) {
        if (strncmp(card, key, length) == 0 && card[length] == ' ' && index-- == 0) {
            card += length + 1;
            snprintf(value, capacity, "%.*s", (int)(end - card), card);
            return true;
        }
    }
    return false;
}

static bool peer_has(const struct station *station, const char *peer, uint64_t address,
                     uint64_t length)
{
    /* A broken connection says nothing about the metadata, so kvf_peer_check() will not do. */
    kvf_list *list = NULL;
    kvf_list_prepare(station->agent, peer, KVF_MEM_DRAM, &(struct kvf_desc){address, length, 0}, 1,
                     &list);
    bool covered = list;
    kvf_list_destroy(list);
    return covered;
}

uint64_t station_find_arena(const struct station *station, const char *peer)
{
    for (uint64_t place = 1; place <= ARENA_PLACES; place++) {
        if (peer_has(station, peer, place * ARENA_SPACING, offsetof(struct arena, digest)))
            return place * ARENA_SPACING;
    }
    return 0;
}

bool station_sees_digest(const struct station *station, const char *peer)
{
    uint64_t arena = station_find_arena(station, peer);
    return arena && peer_has(station, peer, arena + offsetof(struct arena, digest), DIGEST_BYTES);
}
