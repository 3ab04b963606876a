/* The routes within this host. Each test has two new processes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/isolate.h"
#include "doctor/route_test.h"
#include "doctor/routes.h"
#include "fail.h"

#define INITIATOR "doctor-initiator"
#define TARGET "doctor-target"
#define MAX_BLOB_BYTES ((size_t)1 << 20)

struct local_test {
    const struct plan *plan;
    const char *title, *backend;
    kvf_route expected; /* KVF_ROUTE_NONE: the backend's network */
    bool on_gpu;
};

static bool open_for(const struct local_test *local, const char *name,
                     struct test_endpoint *endpoint)
{
    return endpoint_open(endpoint, name, local->backend, local->on_gpu, local->plan->timeout_s) &&
           (endpoint->gpu_own || !local->on_gpu);
}

static _Noreturn void be_target(const struct local_test *local, FILE *to_initiator)
{
    struct test_endpoint endpoint;
    if (!open_for(local, TARGET, &endpoint))
        _exit(EXIT_SUCCESS);
    void *blob;
    size_t length;
    require(kvf_metadata_export(endpoint.agent, NULL, &blob, &length), "export the metadata");
    fwrite(blob, 1, length, to_initiator);
    fclose(to_initiator);
    for (;;)
        pause();
}

/* Returns the length of the target's metadata, or 0 if it could not start. */
static size_t start_target(const struct local_test *local, void *blob)
{
    int ends[2];
    if (pipe(ends) != 0)
        fail("cannot make a pipe: %s", strerror(errno));
    bool is_target = fork_dependent() == 0;
    close(ends[!is_target]);
    FILE *stream = fdopen(ends[is_target], is_target ? "w" : "r");
    if (!stream)
        fail("cannot open a pipe: %s", strerror(errno));
    if (is_target)
        be_target(local, stream);

    unsigned failures = findings_count(FAILURE);
    size_t length = fread(blob, 1, MAX_BLOB_BYTES, stream);
    fclose(stream);
    findings_take_log();
    if (!length && findings_count(FAILURE) == failures)
        fail("%s: the second process died while starting", local->title);
    return length;
}

static void run_local_test(const void *argument)
{
    const struct local_test *local = argument;
    if (local->expected == KVF_ROUTE_NONE || local->expected == KVF_ROUTE_DIRECT) {
        setenv("KVFERRY_SAME_HOST", "0", 1);
        setenv("KVFERRY_CUDA_IPC", "0", 1);
    }
    bool is_alone = local->expected == KVF_ROUTE_SELF;
    if (!is_alone) { /* the range may have room for one agent, and these two cross no firewall */
        setenv("KVFERRY_PORT_RANGE", "", 1);
        setenv("KVFERRY_ADVERTISE_ADDRESS", "", 1);
    }
    static char blob[MAX_BLOB_BYTES];
    size_t length = is_alone ? 0 : start_target(local, blob);
    struct test_endpoint endpoint;
    if ((!is_alone && !length) || !open_for(local, INITIATOR, &endpoint))
        return;
    if (!is_alone)
        require(kvf_peer_add(endpoint.agent, blob, length, NULL), "add the second process");

    struct route_test test = {.endpoint = &endpoint,
                              .peer = is_alone ? INITIATOR : TARGET,
                              .backend = local->backend,
                              .title = local->title,
                              .expected = local->expected};
    test.arena = endpoint_find_arena(&endpoint, test.peer);
    if (local->on_gpu) {
        char host_info[HOST_INFO_BYTES];
        if (!route_test_read_text(&test, offsetof(struct arena, host_info), host_info,
                                  sizeof host_info))
            fail("%s: the second process cannot be reached", local->title);
        test.gpu_inbox = route_test_gpu_inbox(&test, host_info);
    }
    route_test_run(&test);
}

static void try_route(struct local_test local)
{
    char what[128];
    snprintf(what, sizeof what, "the test \"%s\"", local.title);
    isolate(what, route_test_limit_s(local.plan->timeout_s), run_local_test, &local);
}

void try_gpudirect(const struct plan *plan)
{
    try_route(
        (struct local_test){plan, "GPUDirect RDMA", plan->rdma_backend, KVF_ROUTE_DIRECT, true});
}

void try_local_routes(const struct plan *plan)
{
    char names[sizeof plan->backends];
    memcpy(names, plan->backends, sizeof names);
    char *rest;
    const char *backend = strtok_r(names, ",", &rest);
    if (!backend)
        return;

    /* Same-host tests take the backend that agents prefer, since its settings can forbid them. */
    try_route((struct local_test){plan, "within an agent", backend, KVF_ROUTE_SELF, false});
    try_route(
        (struct local_test){plan, "between processes", backend, KVF_ROUTE_SHARED_MEMORY, false});
    if (plan->has_gpu)
        try_route((struct local_test){plan, "between processes, GPU memory", backend,
                                      KVF_ROUTE_CUDA_IPC, true});
    for (; backend; backend = strtok_r(NULL, ",", &rest)) {
        char title[64];
        snprintf(title, sizeof title, "%s to this host", backend);
        try_route((struct local_test){plan, title, backend, KVF_ROUTE_NONE, false});
    }
}
