/* Metadata blobs with a right checksum, and the backends' addresses in them. */
#include "fuzz.h"

static const char *const backends[] = {"TCP", "SPRAY"};
static char memory[4 * KIB];
static const struct kvf_desc regions[] = {
    {(uintptr_t)memory, 2 * KIB, 0}, {(uintptr_t)memory, 4 * KIB, 0}, {(uintptr_t)memory, KIB, 1}};
static struct kvf_bytes genuine;

static kvf_agent *make_full_agent(const char *name)
{
    kvf_agent *agent = make_agent(name, NULL, NULL, 0);
    for (size_t i = 0; i < COUNT_OF(backends); i++)
        require(kvf_agent_add_backend(agent, backends[i], NULL, 0) == KVF_OK);
    require(kvf_memory_register(agent, KVF_MEM_DRAM, regions, COUNT_OF(regions), NULL) == KVF_OK);
    return agent;
}

/* The blob's author is gone, so every connection is refused and nothing waits for it. */
void fuzz_prepare(void)
{
    setenv("KVFERRY_SPRAY_WIRE", "udp", 1);
    setenv("KVFERRY_STALL_TIMEOUT_MS", "1", 1); /* which also bounds the wait for a namesake */
    setenv("KVFERRY_SPRAY_PATHS", "1", 1);
    kvf_agent *author = make_full_agent("author");
    void *blob = NULL;
    require(kvf_metadata_export(author, NULL, &blob, &genuine.length) == KVF_OK);
    genuine.data = blob;
    kvf_agent_destroy(author);
}

static bool use(kvf_agent *agent, const char *peer, const char *backend)
{
    const struct kvf_xfer_opts opts = {.size = sizeof opts, .backends = backend};
    kvf_xfer *xfer = NULL;
    if (!went_well(kvf_xfer_create(agent, KVF_READ, KVF_MEM_DRAM, regions, peer, KVF_MEM_DRAM,
                                   regions, COUNT_OF(regions), &opts, &xfer)))
        return false;
    went_well(kvf_xfer_post(xfer));
    kvf_agent_progress(agent);
    require(kvf_xfer_destroy(xfer) == KVF_OK);
    return true;
}

static bool load(kvf_agent *agent, struct tamperer *tamperer, char **name_out)
{
    struct writer blob = tamper(tamperer, genuine);
    reseal_metadata(&blob);
    bool loaded = went_well(kvf_peer_add(agent, blob.data, blob.length, name_out));
    free(blob.data);
    return loaded;
}

/* The second blob updates or replaces the first. */
bool fuzz_succeeds(struct kvf_bytes input)
{
    static kvf_agent *agent;
    if (!agent)
        agent = make_full_agent("reader");
    struct tamperer tamperer = tamperer_from(input);
    char *names[2] = {NULL, NULL};
    bool succeeded = true;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        succeeded &= load(agent, &tamperer, &names[i]);
        for (size_t backend = 0; names[i] && backend < COUNT_OF(backends); backend++)
            succeeded &= use(agent, names[i], backends[backend]);
    }
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (names[i])
            went_well(kvf_peer_remove(agent, names[i]));
        kvf_free(names[i]);
    }
    kvf_agent_progress(agent);
    return succeeded;
}
