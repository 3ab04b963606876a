#include "telemetry/counters.h"

#include "base/error.h"
#include "base/util.h"
#include "sys/clock.h"
#include "sys/fork.h"
#include "sys/identity.h"
#include "sys/poller.h"
#include "telemetry/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC UINT64_C(0x3330474C4446564B) /* "KVFDLG03" */
#define FILE_PREFIX "kvferry-counters-"

/* Reading the files also deletes those of dead agents, which nothing else does if nobody scrapes.
 */
static bool has_live_namesake(const struct telemetry_config *config, const char *agent_name)
{
    struct counter_views views;
    bool found = false;
    counter_views_read(config, &views);
    for (size_t i = 0; i < views.count; i++)
        found |= views.items[i].alive &&
                 strncmp(views.items[i].page->head.agent, agent_name, NAME_BYTES) == 0;
    counter_views_release(&views);
    return found;
}

static void fill_head(struct counters_header *head, const struct telemetry_config *config,
                      const char *agent_name)
{
    static atomic_uint instances;
    *head = (struct counters_header){.magic = MAGIC,
                                     .pid = (uint64_t)getpid(),
                                     .instance = atomic_fetch_add(&instances, 1),
                                     .enabled = config->enabled,
                                     .labels_process = has_live_namesake(config, agent_name) ||
                                                       config->exporter == EXPORTER_PROMETHEUS_MP,
                                     .bound_count = config->bound_count};
    gethostname(head->host, sizeof head->host - 1);
    snprintf(head->agent, sizeof head->agent, "%s", agent_name);
    memcpy(head->rank, config->rank, sizeof head->rank);
    memcpy(head->bounds, config->bounds, sizeof head->bounds);
}

static void stamp(struct counters *counters)
{
    atomic_store_explicit(&counters->page->updated_ns, clock_ns(), memory_order_relaxed);
}

kvf_status counters_open(struct counters *counters, int directory,
                         const struct telemetry_config *config, const char *agent_name)
{
    uint64_t id;
    kvf_status status = random_id(&id);
    if (status)
        return status;
    /* Readers pass over the name with the dot, so they never see it half made or unlocked. */
    char *temp = counters->temp_name;
    snprintf(temp, sizeof counters->temp_name, "." FILE_PREFIX "%016" PRIx64 "-%016" PRIx64,
             clock_ns(), id);
    counters->fd = open_uninherited(directory, temp, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (counters->fd >= 0 && flock(counters->fd, LOCK_EX | LOCK_NB) == 0)
        counters->page = file_map(counters->fd, sizeof *counters->page);
    if (counters->page) {
        counters->peers.table = &counters->page->peers;
        fill_head(&counters->page->head, config, agent_name);
        stamp(counters);
        if (renameat(directory, temp, directory, temp + 1) == 0)
            return KVF_OK;
    }
    status = KVF_FAIL(KVF_ERR_BACKEND, "cannot write telemetry in %s: %s%s", config->directory,
                      errno_text(errno),
                      errno == ENOSPC ? "; make room there, or use the exporter prometheus_mp with "
                                        "another NIXL_TELEMETRY_MULTIPROC_DIR"
                                      : "");
    unlinkat(directory, temp, 0);
    counters_close(counters);
    return status;
}

size_t counters_bucket_of(const struct counters *counters, uint64_t microseconds)
{
    const struct counters_header *head = &counters->page->head;
    size_t bucket = 0;
    while (bucket < head->bound_count && (double)microseconds > head->bounds[bucket].microseconds)
        bucket++;
    return bucket;
}

void counters_add(struct counters *counters, enum event event, uint64_t value)
{
    struct counters_page *page = counters->page;
    counter_add(&page->totals[event], value);
    atomic_store_explicit(&page->latest[event], value, memory_order_relaxed);
    if (event == EVENT_XFER_TIME || event == EVENT_POST_TIME)
        counter_add(&page->buckets[event - EVENT_XFER_TIME][counters_bucket_of(counters, value)],
                    1);
    stamp(counters);
}

void counters_add_served(struct counters *counters, enum direction direction,
                         struct request_totals totals)
{
    counter_add(&counters->page->served_bytes[direction], totals.bytes);
    counter_add(&counters->page->served_requests[direction], totals.requests);
    stamp(counters);
}

void counters_add_drops(struct counters *counters, const uint64_t drops[KVF_DROP_REASONS])
{
    for (size_t i = KVF_DROP_NONE + 1; i < KVF_DROP_REASONS; i++)
        counter_add(&counters->page->drops[i], drops[i]);
}

void counters_remove(const struct counters *counters, int directory)
{
    if (counters->page)
        unlinkat(directory, counters->temp_name + 1, 0);
}

void counters_close(struct counters *counters)
{
    if (counters->page) {
        stamp(counters);
        munmap(counters->page, sizeof *counters->page);
    }
    counters->page = NULL;
    close_fd(&counters->fd);
}

static const struct counters_page *map_if_sound(int fd)
{
    struct stat file;
    if (fstat(fd, &file) || !S_ISREG(file.st_mode) || file.st_uid != geteuid() ||
        file.st_size != sizeof(struct counters_page))
        return NULL;
    struct counters_page *page = mmap(NULL, sizeof *page, PROT_READ, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return NULL;
    if (page->head.magic == MAGIC && page->head.bound_count <= MAX_BOUNDS)
        return page;
    munmap(page, sizeof *page);
    return NULL;
}

static bool map_counter_file(int directory, const char *file, uint64_t stale_ns,
                             struct counter_view *view)
{
    int fd = open_uninherited(directory, file, O_RDONLY | O_NOFOLLOW | O_NONBLOCK, 0);
    if (fd < 0)
        return false;
    view->page = map_if_sound(fd);
    view->alive = flock(fd, LOCK_SH | LOCK_NB) != 0;
    close(fd);
    if (!view->page)
        return false;
    /* A time from before the last boot may lie ahead, which makes it very old too. */
    if (view->alive || clock_ns() - atomic_load(&view->page->updated_ns) < stale_ns)
        return true;
    unlinkat(directory, file, 0);
    munmap((void *)view->page, sizeof *view->page);
    return false;
}

static int is_counter_file(const struct dirent *entry)
{
    return strncmp(entry->d_name, FILE_PREFIX, strlen(FILE_PREFIX)) == 0;
}

static kvf_status map_counter_files(int directory, uint64_t stale_ns, struct counter_views *views)
{
    struct dirent **files;
    int count = scandirat(directory, ".", &files, is_counter_file, alphasort);
    if (count < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot list the telemetry files");
    views->items = calloc((size_t)count + 1, sizeof *views->items);
    for (int i = 0; i < count; i++) {
        if (views->items)
            views->count += map_counter_file(directory, files[i]->d_name, stale_ns,
                                             &views->items[views->count]);
        free(files[i]);
    }
    free((void *)files);
    return views->items ? KVF_OK : FAIL_NO_MEMORY("the telemetry files");
}

kvf_status counter_views_read(const struct telemetry_config *config, struct counter_views *views)
{
    *views = (struct counter_views){0};
    /* By its path each time, since launch scripts remove it and make it again. */
    int directory = open(config->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot read telemetry in %s", config->directory);
    kvf_status status = map_counter_files(directory, config->stale_ns, views);
    close(directory);
    return status;
}

void counter_views_release(struct counter_views *views)
{
    for (size_t i = 0; i < views->count; i++)
        munmap((void *)views->items[i].page, sizeof(struct counters_page));
    free(views->items);
}
