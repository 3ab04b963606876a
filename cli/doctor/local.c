/* The routes within this host. Each trial has two new processes. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/isolate.h"
#include "doctor/routes.h"
#include "doctor/trial.h"
#include "fail.h"

#define INITIATOR "doctor-initiator"
#define TARGET "doctor-target"
#define LONGEST_BLOB ((size_t)1 << 20)

struct local_trial {
    const struct plan *plan;
    const char *title, *backend;
    kvf_route expected; /* KVF_ROUTE_NONE: the backend's network */
    bool on_gpu;
};

static bool open_for(const struct local_trial *local, const char *name, struct station *station)
{
    return station_open(station, name, local->backend, local->on_gpu, local->plan->timeout_s) &&
           (station->gpu_own || !local->on_gpu);
}

static _Noreturn void be_target(const struct local_trial *local, FILE *to_initiator)
{
    struct station station;
    if (!open_for(local, TARGET, &station))
        _exit(EXIT_SUCCESS);
    void *blob;
    size_t length;
    require(kvf_metadata_export(station.agent, NULL, &blob, &length), "export the metadata");
    fwrite(blob, 1, length, to_initiator);
    fclose(to_initiator);
    for (;;)
        pause();
}

/* Returns the length of its metadata, or 0 if it could not start. */
static size_t start_target(const struct local_trial *local, void *blob)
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
    size_t length = fread(blob, 1, LONGEST_BLOB, stream);
    fclose(stream);
    findings_take_log();
    if (!length && findings_count(FAILURE) == failures)
        fail("%s: the second process died while starting", local->title);
    return length;
}

static void run_local_trial(const void *argument)
{
    const struct local_trial *local = argument;
    if (local->expected == KVF_ROUTE_NONE)
        setenv("KVFERRY_SAME_HOST", "0", 1);
    bool is_alone = local->expected == KVF_ROUTE_SELF;
    static char blob[LONGEST_BLOB];
    size_t length = is_alone ? 0 : start_target(local, blob);
    struct station station;
    if ((!is_alone && !length) || !open_for(local, INITIATOR, &station))
        return;
    if (!is_alone)
        require(kvf_peer_add(station.agent, blob, length, NULL), "add the second process");

    struct trial trial = {.station = &station,
                          .peer = is_alone ? INITIATOR : TARGET,
                          .backend = local->backend,
                          .title = local->title,
                          .expected = local->expected};
    trial.arena = station_find_arena(&station, trial.peer);
    if (local->on_gpu) {
        char card[CARD_BYTES];
        if (!trial_read_text(&trial, offsetof(struct arena, card), card, sizeof card))
            fail("%s: the second process cannot be reached", local->title);
        trial.gpu_inbox = trial_gpu_inbox(&trial, card);
    }
    trial_run(&trial);
}

static void try_route(struct local_trial local)
{
    char what[128];
    snprintf(what, sizeof what, "the trial \"%s\"", local.title);
    isolate(what, trial_limit_s(local.plan->timeout_s), run_local_trial, &local);
}

void try_local_routes(const struct plan *plan)
{
    char names[sizeof plan->backends];
    memcpy(names, plan->backends, sizeof names);
    char *rest;
    const char *backend = strtok_r(names, ",", &rest);
    if (!backend)
        return;

    /* These take the backend that agents prefer, since its settings can forbid them. */
    try_route((struct local_trial){plan, "within an agent", backend, KVF_ROUTE_SELF, false});
    try_route(
        (struct local_trial){plan, "between processes", backend, KVF_ROUTE_SHARED_MEMORY, false});
    if (plan->has_gpu)
        try_route((struct local_trial){plan, "between processes, GPU memory", backend,
                                       KVF_ROUTE_CUDA_IPC, true});
    for (; backend; backend = strtok_r(NULL, ",", &rest)) {
        char title[64];
        snprintf(title, sizeof title, "%s to this host", backend);
        try_route((struct local_trial){plan, title, backend, KVF_ROUTE_NONE, false});
    }
}
