#include "bench/store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/topology.h"
#include "fail.h"

/* Makes a file and unlinks it at once, so that it is deleted however the run ends. */
static int make_file(const struct flags *flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kvferry-bench-XXXXXX", flags->filepath);
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0 || unlink(path) != 0)
        refuse("cannot make a file in --filepath %s: %s", flags->filepath, strerror(errno));
    return file;
}

/* Opens the first of *names, and steps past it. */
static int open_named_file(const char **names)
{
    char path[PATH_MAX];
    size_t length = strcspn(*names, ",");
    if (length >= sizeof path)
        refuse("--filenames has a name of over %zu bytes", sizeof path - 1);
    snprintf(path, sizeof path, "%.*s", (int)length, *names);
    *names += length + ((*names)[length] == ',');
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0)
        refuse("cannot open '%s' of --filenames: %s", path, strerror(errno));
    return file;
}

static uint64_t block_count(const struct flags *flags, uint64_t batch_size)
{
    return flow_count(flags) * flags->num_threads * flags->pipeline_depth * batch_size;
}

static void register_objects(const struct flags *flags, kvf_agent *agent)
{
    for (uint64_t id = 0; id < block_count(flags, sweep_largest_batch(flags)); id++) {
        char key[48];
        snprintf(key, sizeof key, "kvferry-bench/%" PRIu64, id);
        const char *name = key;
        struct kvf_register_opts opts = {.size = sizeof opts, .names = &name};
        require(kvf_memory_register(agent, KVF_MEM_OBJECT, &(struct kvf_desc){0, 0, id}, 1, &opts),
                "register an object");
    }
}

struct store store_open(const struct flags *flags, kvf_agent *agent)
{
    struct store store = {.flags = flags};
    if (flags->types[TARGET] == KVF_MEM_OBJECT) {
        register_objects(flags, agent);
        return store;
    }
    store.files = allocate(flags->num_files, sizeof *store.files);
    const char *names = flags->filenames;
    for (uint64_t i = 0; i < flags->num_files; i++) {
        store.files[i] = *flags->filenames ? open_named_file(&names) : make_file(flags);
        if (flags->storage_enable_direct && fcntl(store.files[i], F_SETFL, O_DIRECT) != 0)
            refuse("--storage_enable_direct: %s does not offer O_DIRECT",
                   *flags->filenames ? flags->filenames : flags->filepath);
        struct kvf_desc whole = {.device = (uint64_t)store.files[i]};
        require(kvf_memory_register(agent, KVF_MEM_FILE, &whole, 1, NULL), "register a file");
    }
    return store;
}

void store_close(struct store *store)
{
    for (uint64_t i = 0; store->files && i < store->flags->num_files; i++)
        close(store->files[i]);
    free(store->files);
}

struct kvf_desc store_block(const struct store *store, const struct row *row, uint64_t number)
{
    const struct flags *flags = store->flags;
    if (!store->files)
        return (struct kvf_desc){0, row->block_size, number};
    uint64_t offset = number / flags->num_files * row->block_size;
    if (flags->randomness == RANDOM_BYTES) {
        uint64_t last = (block_count(flags, row->batch_size) - 1) / flags->num_files;
        offset = seeded_random(flags->randomize_location_mode_seed, number) %
                 (larger(last, 1) * row->block_size);
    }
    return (struct kvf_desc){offset, row->block_size,
                             (uint64_t)store->files[number % flags->num_files]};
}
