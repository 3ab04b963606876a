/* `kvferry doctor`: runs the sections in order, and sums up. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "doctor/checks.h"
#include "doctor/findings.h"
#include "doctor/flags.h"
#include "doctor/isolate.h"
#include "fail.h"
#include "gpu.h"

static const char section_names[] = "settings,ucx,install,rdma,gpu,cpu,network,limits,routes";

static const struct section {
    const char *name, *title;
    void (*check)(void);
} sections[] = {
    {"settings", "Settings", check_settings},
    {"ucx", "UCX", check_ucx},
    {"install", "Installation", check_install},
    {"rdma", "RDMA NICs", check_rdma},
    {"gpu", "GPUs", check_gpus},
    {"cpu", "Cores and NUMA", check_cpus},
    {"network", "Network", check_network},
    {"limits", "Limits", check_limits},
};

/* Shared, because only a child may load what tells the backends and the GPU. */
static struct plan *plan;

static void run_section(const void *section)
{
    ((const struct section *)section)->check();
}

static void add_backend(const char *name)
{
    size_t used = strlen(plan->backends);
    snprintf(plan->backends + used, sizeof plan->backends - used, "%s%s", used ? "," : "", name);
}

/* Agents take the lowest first. */
static int rank_of(const struct kvf_backend_info *backend)
{
    if (backend->is_preferred)
        return 0;
    return strcmp(backend->name, "UCX") == 0 ? 1 : 2;
}

static void find_backends(const void *unused)
{
    (void)unused;
    const uint32_t storage = 1U << KVF_MEM_BLOCK | 1U << KVF_MEM_OBJECT | 1U << KVF_MEM_FILE;
    for (int rank = 0; rank <= 2; rank++) {
        struct kvf_backend_info backend;
        for (size_t i = 0; describe_backend(i, &backend); i++) {
            /* UCCL is another name for SPRAY. */
            if (rank_of(&backend) == rank && !backend.unavailable &&
                !(backend.mem_types & storage) && strcmp(backend.name, "UCCL") != 0)
                add_backend(backend.name);
        }
    }
}

static void find_gpu(const void *unused)
{
    (void)unused;
    plan->has_gpu = !gpu_start();
}

/* The tests must not show up in a running server's metrics. */
static void silence_telemetry(void)
{
    setenv("NIXL_TELEMETRY_ENABLE", "n", 1);
}

static void find_gpu_and_nic(const void *unused)
{
    (void)unused;
    plan->has_gpu = count_active_nics() && !gpu_start();
    struct kvf_backend_info backend;
    for (size_t i = 0; plan->has_gpu && describe_backend(i, &backend); i++) {
        if (backend.is_preferred)
            snprintf(plan->rdma_backend, sizeof plan->rdma_backend, "%s", backend.name);
    }
}

static void check_gpudirect(double limit_s)
{
    if (*plan->backends && !list_has(plan->backends, "UCX") &&
        !list_has(plan->backends, "LIBFABRIC"))
        return;
    silence_telemetry();
    snprintf(plan->rdma_backend, sizeof plan->rdma_backend, "UCX");
    isolate("starting the CUDA driver", limit_s, find_gpu_and_nic, NULL);
    if (*plan->backends && !list_has(plan->backends, plan->rdma_backend))
        snprintf(plan->rdma_backend, sizeof plan->rdma_backend, "%s",
                 list_has(plan->backends, "UCX") ? "UCX" : "LIBFABRIC");
    if (plan->has_gpu)
        try_gpudirect(plan);
}

static void try_routes(double limit_s)
{
    bool meets = plan->listens || plan->host;
    findings_heading(meets ? "Routes to the other host" : "Routes on this host");
    silence_telemetry();
    if (!*plan->backends)
        isolate("loading the backends", limit_s, find_backends, NULL);
    if (!*plan->backends)
        add_backend("TCP");
    isolate("starting the CUDA driver", limit_s, find_gpu, NULL);
    if (meets)
        try_other_host(plan);
    else
        try_local_routes(plan);
}

/* The library's warnings are findings. */
static void hear_warnings(void)
{
    const char *level = getenv("KVFERRY_LOG_LEVEL");
    if (!level || !*level)
        level = getenv("NIXL_LOG_LEVEL");
    if (level && list_has("ERROR,FATAL", level)) {
        unsetenv("KVFERRY_LOG_LEVEL");
        unsetenv("NIXL_LOG_LEVEL");
    }
}

void doctor_command(int argc, char **argv)
{
    struct doctor_flags flags = doctor_flags_parse(argc, argv, section_names);
    if (flags.help) {
        doctor_flags_print_help(section_names);
        return;
    }
    printf("kvferry %s\n", kvf_version());
    flush_output();
    findings_open();
    hear_warnings();
    plan = allocate_shared(sizeof *plan);
    *plan = flags.plan;

    /* Without its persistence daemon, a driver takes seconds to start each GPU. */
    double limit_s = 6.0 * plan->timeout_s;
    for (const struct section *one = sections; one < sections + sizeof sections / sizeof *one;
         one++) {
        if (flags.only && !list_has(flags.only, one->name))
            continue;
        findings_heading(one->title);
        isolate("this check", limit_s, run_section, one);
        if (one->check == check_gpus)
            check_gpudirect(limit_s);
    }
    if (!flags.only || list_has(flags.only, "routes"))
        try_routes(limit_s);

    unsigned failures = findings_count(FAILURE);
    unsigned warnings = findings_count(WARNING);
    printf("\n%u failure%s, %u warning%s\n", failures, failures == 1 ? "" : "s", warnings,
           warnings == 1 ? "" : "s");
    flush_output();
    if (failures || (flags.strict && warnings))
        exit(EXIT_FAILURE);
}
