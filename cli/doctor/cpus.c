/* The cores that this process may use, and how near they are to the NICs and GPUs. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text_file.h"
#include "doctor/checks.h"
#include "doctor/findings.h"
#include "doctor/kernel.h"

#define NODES "/sys/devices/system/node"

struct quota {
    double cores; /* 0: none */
    char folder[PATH_MAX];
};

static double quota_in(const char *folder)
{
    struct line unified = read_line("%s/cpu.max", folder);
    char *end;
    double time = strtod(unified.text, &end);
    double period = strtod(end, NULL);
    if (!*unified.text) {
        time = (double)read_number("%s/cpu.cfs_quota_us", folder);
        period = (double)read_number("%s/cpu.cfs_period_us", folder);
    }
    return time > 0 && period > 0 ? time / period : 0;
}

/* Every group above ours limits it too. In a container only the top one may be visible. */
static void walk_groups(const char *root, const char *group, struct quota *least)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", root, group);
    for (char *slash = folder + strlen(folder); slash;
         slash = strrchr(folder + strlen(root), '/')) {
        *slash = '\0';
        double cores = quota_in(folder);
        if (cores > 0 && (least->cores == 0 || cores < least->cores)) {
            least->cores = cores;
            memcpy(least->folder, folder, sizeof folder);
        }
    }
}

static void find_quota(struct quota *least)
{
    char groups[4 * PATH_MAX];
    read_text_file(groups, sizeof groups, "/proc/self/cgroup");
    for (char *rest = groups, *group; (group = strsep(&rest, "\n"));) {
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group)
            continue;
        if (!*controllers)
            walk_groups("/sys/fs/cgroup", group, least);
        else if (list_has(controllers, "cpu"))
            walk_groups("/sys/fs/cgroup/cpu", group, least);
    }
}

static double statistic(const char *folder, const char *key)
{
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/cpu.stat", folder);
    struct line value = read_field(key, path);
    return strtod(value.text, NULL);
}

static void check_quota(void)
{
    struct quota quota = {0};
    find_quota(&quota);
    if (quota.cores == 0) {
        report(FINE, "no CPU quota");
        return;
    }
    double periods = statistic(quota.folder, "nr_periods ");
    double throttled = periods > 0 ? statistic(quota.folder, "nr_throttled ") / periods : 0;
    bool hurts = quota.cores < 2 || throttled > 0.05;
    report(hurts ? WARNING : FINE,
           "the cgroup's quota is %g cores, and it ran out in %.0f%% of "
           "the periods so far",
           quota.cores, 100 * throttled);
    if (hurts)
        advise("Raise or remove the CPU limit. When it runs out, every transfer stops until the "
               "next period");
}

/* The list is as in "0-15,32-47". */
static bool node_has_any(long long node, const cpu_set_t *allowed)
{
    struct line list = read_line(NODES "/node%lld/cpulist", node);
    for (char *at = list.text; *at >= '0' && *at <= '9'; at += *at == ',') {
        unsigned long cpu = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : cpu;
        for (; cpu <= last && cpu < CPU_SETSIZE; cpu++) {
            if (CPU_ISSET(cpu, allowed))
                return true;
        }
    }
    return false;
}

static void check_distance(const char *kind, const char *folder, long long node,
                           const cpu_set_t *allowed)
{
    if (node < 0)
        return;
    if (node_has_any(node, allowed)) {
        report(FINE, "%s %s is on NUMA node %lld", kind, basename(folder), node);
        return;
    }
    report(WARNING, "%s %s is on NUMA node %lld, where this process may use no core", kind,
           basename(folder), node);
    advise("If you use it, run under `numactl --cpunodebind=%lld --preferred=%lld`, or widen the "
           "container's cpuset",
           node, node);
}

static void check_numa(const cpu_set_t *allowed)
{
    glob_t nics = find_active_nics();
    glob_t gpus = find_gpus();
    glob_t interfaces = find_paths("/sys/class/net/*");
    for (size_t i = 0; i < nics.gl_pathc; i++) {
        const char *nic = nics.gl_pathv[i];
        check_distance("NIC", nic, read_number("%s/device/numa_node", nic), allowed);
    }
    for (size_t i = 0; !nics.gl_pathc && i < interfaces.gl_pathc; i++) {
        const char *interface = interfaces.gl_pathv[i];
        if (read_number("%s/carrier", interface) == 1)
            check_distance("interface", interface, read_number("%s/device/numa_node", interface),
                           allowed);
    }
    for (size_t i = 0; i < gpus.gl_pathc; i++) {
        long long node = read_number("%s/numa_node", gpus.gl_pathv[i]);
        check_distance("GPU", gpus.gl_pathv[i], node, allowed);
        bool is_served = node < 0 || !nics.gl_pathc;
        for (size_t j = 0; !is_served && j < nics.gl_pathc; j++) {
            long long nic_node = read_number("%s/device/numa_node", nics.gl_pathv[j]);
            is_served = nic_node < 0 || nic_node == node;
        }
        if (!is_served) {
            report(WARNING, "GPU %s has no active RDMA NIC on its NUMA node",
                   basename(gpus.gl_pathv[i]));
            advise("Its data crosses between the sockets. Prefer the GPUs that `nvidia-smi topo "
                   "-m` shows beside a NIC");
        }
    }
    globfree(&interfaces);
    globfree(&gpus);
    globfree(&nics);
}

void check_cpus(void)
{
    cpu_set_t allowed;
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    /* The call fails where the kernel has more CPUs than a set holds. */
    bool is_known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    long usable = is_known ? CPU_COUNT(&allowed) : online;
    report(usable < 2 ? WARNING : FINE, "this process may use %ld of %ld cores", usable, online);
    if (usable < 2)
        advise("Allow two or more, so that transfers do not take turns with their caller");
    check_quota();

    glob_t nodes = find_paths(NODES "/node[0-9]*");
    if (nodes.gl_pathc < 2)
        report(FINE, "one NUMA node");
    else if (is_known)
        check_numa(&allowed);
    globfree(&nodes);
}
