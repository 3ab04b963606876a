#include "bench/store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fail.h"

/* It loses its name at once, so that it goes however the run ends. */
static int make_file(const struct flags *flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kvferry-bench-XXXXXX", flags->filepath);
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0 || unlink(path) != 0)
        refuse("cannot make a file in --filepath %s: %s", flags->filepath, strerror(errno));
    if (flags->storage_enable_direct && fcntl(file, F_SETFL, O_DIRECT) != 0)
        refuse("--storage_enable_direct: %s does not offer O_DIRECT", flags->filepath);
    return file;
}

static void register_objects(const struct flags *flags, kvf_agent *agent)
{
    for (uint64_t id = 0; id < flags->num_threads * sweep_largest_batch(flags); id++) {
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
    if (flags->target_type == KVF_MEM_OBJECT) {
        register_objects(flags, agent);
        return store;
    }
    store.files = allocate(flags->num_files, sizeof *store.files);
    for (uint64_t i = 0; i < flags->num_files; i++) {
        store.files[i] = make_file(flags);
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

struct kvf_desc store_block(const struct store *store, const struct row *row, uint64_t thread,
                            uint64_t block)
{
    uint64_t number = thread * row->batch_size + block;
    if (!store->files)
        return (struct kvf_desc){0, row->block_size, number};
    uint64_t files = store->flags->num_files;
    return (struct kvf_desc){number / files * row->block_size, row->block_size,
                             (uint64_t)store->files[number % files]};
}
