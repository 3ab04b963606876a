#include "telemetry/ledger.h"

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

#define MAGIC UINT64_C(0x3230474C4446564B) /* "KVFDLG02" */
#define FILE_PREFIX "kvferry-ledger-"

/* Looking also sweeps out dead agents' files, which nothing else does if nobody scrapes. */
static bool has_live_namesake(const struct telemetry_config *config, const char *agent_name)
{
    struct ledger_views views;
    bool found = false;
    ledgers_read(config, &views);
    for (size_t i = 0; i < views.count; i++)
        found |= views.items[i].alive &&
                 strncmp(views.items[i].page->head.agent, agent_name, NAME_BYTES) == 0;
    ledgers_release(&views);
    return found;
}

static void fill_head(struct ledger_head *head, const struct telemetry_config *config,
                      const char *agent_name)
{
    static atomic_uint instances;
    *head = (struct ledger_head){.magic = MAGIC,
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

static void stamp(struct ledger *ledger)
{
    atomic_store_explicit(&ledger->page->updated_ns, clock_ns(), memory_order_relaxed);
}

kvf_status ledger_open(struct ledger *ledger, int directory, const struct telemetry_config *config,
                       const char *agent_name)
{
    uint64_t id;
    kvf_status status = random_id(&id);
    if (status)
        return status;
    /* Readers pass over the name with the dot, so they never see it half made or unlocked. */
    char *draft = ledger->draft_name;
    snprintf(draft, sizeof ledger->draft_name, "." FILE_PREFIX "%016" PRIx64 "-%016" PRIx64,
             clock_ns(), id);
    ledger->fd = open_uninherited(directory, draft, O_RDWR | O_CREAT | O_EXCL, 0600);
    if (ledger->fd >= 0 && flock(ledger->fd, LOCK_EX | LOCK_NB) == 0)
        ledger->page = file_map(ledger->fd, sizeof *ledger->page);
    if (ledger->page) {
        fill_head(&ledger->page->head, config, agent_name);
        stamp(ledger);
        if (renameat(directory, draft, directory, draft + 1) == 0)
            return KVF_OK;
    }
    status = KVF_FAIL(KVF_ERR_BACKEND, "cannot write telemetry in %s: %s%s", config->directory,
                      errno_text(errno),
                      errno == ENOSPC ? "; make room there, or use the exporter prometheus_mp with "
                                        "another NIXL_TELEMETRY_MULTIPROC_DIR"
                                      : "");
    unlinkat(directory, draft, 0);
    ledger_close(ledger);
    return status;
}

static void add(tally *total, uint64_t value)
{
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + value,
                          memory_order_relaxed);
}

void ledger_add(struct ledger *ledger, enum event event, uint64_t value)
{
    struct ledger_page *page = ledger->page;
    add(&page->totals[event], value);
    atomic_store_explicit(&page->latest[event], value, memory_order_relaxed);
    if (event == EVENT_XFER_TIME || event == EVENT_POST_TIME) {
        size_t bucket = 0;
        while (bucket < page->head.bound_count &&
               (double)value > page->head.bounds[bucket].microseconds)
            bucket++;
        add(&page->buckets[event - EVENT_XFER_TIME][bucket], 1);
    }
    stamp(ledger);
}

static size_t find_peer(struct ledger_page *page, const char *name)
{
    size_t count = atomic_load(&page->peer_count);
    for (size_t i = 0; i < count; i++) {
        if (strcmp(page->peers[i].name, name) == 0)
            return i;
    }
    if (count >= LEDGER_PEERS)
        return LEDGER_PEERS - 1;
    snprintf(page->peers[count].name, NAME_BYTES, "%s",
             count < LEDGER_PEERS - 1 ? name : OTHER_PEERS);
    atomic_store(&page->peer_count, count + 1);
    return count;
}

static struct ledger_peer *peer_named(struct ledger *ledger, const char *name)
{
    if (strcmp(ledger->page->peers[ledger->last_peer].name, name) != 0)
        ledger->last_peer = find_peer(ledger->page, name);
    return &ledger->page->peers[ledger->last_peer];
}

void ledger_add_peer_bytes(struct ledger *ledger, const char *peer, kvf_route route, kvf_op op,
                           uint64_t bytes)
{
    add(&peer_named(ledger, peer)->bytes[route][op], bytes);
}

void ledger_add_path(struct ledger *ledger, const char *peer, unsigned path,
                     const struct path_traffic *traffic)
{
    tally *own = &peer_named(ledger, peer)->path_blocks[path / PATHS_PER_BLOCK];
    if (!*own && ledger->last_peer < LEDGER_PEERS - 1 &&
        BLOCKS_PER_PEER + ledger->path_blocks_taken < PATH_BLOCKS)
        *own = BLOCKS_PER_PEER + ledger->path_blocks_taken++;
    tally *figures =
        ledger->page->paths[*own ? *own : path / PATHS_PER_BLOCK][path % PATHS_PER_BLOCK];
    for (size_t i = 0; i < PATH_FIGURES; i++) {
        if (i < PATH_DELAY_NS)
            add(&figures[i], traffic->figures[i]);
        else
            atomic_store_explicit(&figures[i], traffic->figures[i], memory_order_relaxed);
    }
}

void ledger_add_drops(struct ledger *ledger, const uint64_t drops[DROP_REASONS])
{
    for (size_t i = DROP_NONE + 1; i < DROP_REASONS; i++)
        add(&ledger->page->drops[i], drops[i]);
}

void ledger_remove(const struct ledger *ledger, int directory)
{
    if (ledger->page)
        unlinkat(directory, ledger->draft_name + 1, 0);
}

void ledger_close(struct ledger *ledger)
{
    if (ledger->page) {
        stamp(ledger);
        munmap(ledger->page, sizeof *ledger->page);
    }
    ledger->page = NULL;
    close_fd(&ledger->fd);
}

static const struct ledger_page *map_if_sound(int fd)
{
    struct stat file;
    if (fstat(fd, &file) || !S_ISREG(file.st_mode) || file.st_uid != geteuid() ||
        file.st_size != sizeof(struct ledger_page))
        return NULL;
    struct ledger_page *page = mmap(NULL, sizeof *page, PROT_READ, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return NULL;
    if (page->head.magic == MAGIC && page->head.bound_count <= MOST_BOUNDS)
        return page;
    munmap(page, sizeof *page);
    return NULL;
}

static bool view_ledger(int directory, const char *file, uint64_t stale_ns,
                        struct ledger_view *view)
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

static int is_ledger(const struct dirent *entry)
{
    return strncmp(entry->d_name, FILE_PREFIX, strlen(FILE_PREFIX)) == 0;
}

static kvf_status view_ledgers(int directory, uint64_t stale_ns, struct ledger_views *views)
{
    struct dirent **files;
    int count = scandirat(directory, ".", &files, is_ledger, alphasort);
    if (count < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot list the telemetry files");
    views->items = calloc((size_t)count + 1, sizeof *views->items);
    for (int i = 0; i < count; i++) {
        if (views->items)
            views->count +=
                view_ledger(directory, files[i]->d_name, stale_ns, &views->items[views->count]);
        free(files[i]);
    }
    free((void *)files);
    return views->items ? KVF_OK : FAIL_NO_MEMORY("the telemetry files");
}

kvf_status ledgers_read(const struct telemetry_config *config, struct ledger_views *views)
{
    *views = (struct ledger_views){0};
    /* By its path each time, since launch scripts remove it and make it again. */
    int directory = open(config->directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return FAIL_ERRNO(KVF_ERR_BACKEND, "cannot read telemetry in %s", config->directory);
    kvf_status status = view_ledgers(directory, config->stale_ns, views);
    close(directory);
    return status;
}

void ledgers_release(struct ledger_views *views)
{
    for (size_t i = 0; i < views->count; i++)
        munmap((void *)views->items[i].page, sizeof(struct ledger_page));
    free(views->items);
}
