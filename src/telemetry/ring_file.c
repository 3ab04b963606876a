#include "telemetry/ring_file.h"

#include "base/error.h"
#include "telemetry/files.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define LAYOUT_VERSION 4

struct ring_event {
    uint32_t type, padding;
    uint64_t value;
};

struct ring_layout {
    atomic_uint_least64_t write_position, read_position;
    atomic_uint version;
    uint32_t expected_version;
    uint64_t capacity, mask;
    struct ring_event events[];
};

static size_t file_bytes(const struct ring_file *ring)
{
    return sizeof(struct ring_layout) + ring->capacity * sizeof(struct ring_event);
}

/* An agent's name must not lead out of the directory. */
static void name_file(const char *agent_name, char *file)
{
    bool only_dots = !agent_name[strspn(agent_name, ".")];
    for (const char *at = agent_name; *at; at++) {
        if (*at == '/' || only_dots)
            file += snprintf(file, 4, "%%%02X", (unsigned char)*at);
        else
            *file++ = *at;
    }
    *file = '\0';
}

kvf_status ring_file_open(struct ring_file *ring, const struct telemetry_config *config,
                          const char *agent_name)
{
    int directory;
    uint64_t mode = 0;
    kvf_status status = kvf_setting_number("KVFERRY_FILE_MODE", &mode);
    /* Whoever may read the file may enter its directory. */
    if (!status)
        status = directory_open(config->directory, mode | (mode & 0444) >> 2, &directory);
    if (status)
        return status;
    char file[3 * KVF_MAX_NAME_BYTES + 1];
    name_file(agent_name, file);
    ring->capacity = config->ring_events;
    ring->reports_drops = config->enabled & 1U << EVENT_DROPPED;

    /* An old file is reused and never shrunk, since a reader may have it mapped. */
    int fd = openat(directory, file, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, mode);
    ring->memory = fd < 0 ? NULL : file_map(fd, file_bytes(ring));
    if (!ring->memory)
        status =
            FAIL_ERRNO(KVF_ERR_BACKEND, "cannot write telemetry to %s/%s", config->directory, file);
    if (fd >= 0)
        close(fd);
    close(directory);
    if (!ring->memory)
        return status;

    atomic_store(&ring->memory->write_position, 0);
    atomic_store(&ring->memory->read_position, 0);
    ring->memory->capacity = ring->capacity;
    ring->memory->mask = ring->capacity - 1;
    ring->memory->expected_version = LAYOUT_VERSION;
    atomic_store(&ring->memory->version, LAYOUT_VERSION);
    return KVF_OK;
}

static bool push(struct ring_file *ring, enum event event, uint64_t value)
{
    uint64_t next = (ring->written + 1) & (ring->capacity - 1);
    if (next == atomic_load_explicit(&ring->memory->read_position, memory_order_acquire))
        return false;
    ring->memory->events[ring->written] = (struct ring_event){.type = event, .value = value};
    ring->written = next;
    atomic_store_explicit(&ring->memory->write_position, next, memory_order_release);
    return true;
}

void ring_file_add(struct ring_file *ring, enum event event, uint64_t value)
{
    if (ring->dropped && ring->reports_drops && push(ring, EVENT_DROPPED, ring->dropped))
        ring->dropped = 0;
    ring->dropped += !push(ring, event, value);
}

void ring_file_close(struct ring_file *ring)
{
    if (ring->memory)
        munmap(ring->memory, file_bytes(ring));
    ring->memory = NULL;
}
