#include "sys/cpus.h"

#include "base/text.h"
#include "base/text_file.h"
#include "base/util.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NODES "/sys/devices/system/node"
#define CGROUPS "/sys/fs/cgroup"
#define TEXT_BYTES 1024
#define SEVERAL_NODES (-2)

static cpu_set_t cpus_at_load;

/* Callers often pin themselves later, the main thread included. */
__attribute__((constructor)) static void remember_cpus(void)
{
    sched_getaffinity(0, sizeof cpus_at_load, &cpus_at_load);
}

void process_cpus(cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    sched_getaffinity(getpid(), sizeof *cpus, cpus);
    CPU_OR(cpus, cpus, &cpus_at_load);
    /* A single CPU is a pin, not a budget. The kernel still applies the cpuset. */
    if (CPU_COUNT(cpus) <= 1)
        memset(cpus, 0xFF, sizeof *cpus);
}

static uint64_t cpus_for(const char *quota_text, const char *period_text)
{
    long long quota = strtoll(quota_text, NULL, 10);
    long long period = strtoll(period_text, NULL, 10);
    return quota > 0 && period > 0 ? (uint64_t)((quota + period - 1) / period) : UINT64_MAX;
}

/* The lowest quota of our cgroup and its ancestors. Version 1 is read only as containers show it.
 */
static uint64_t quota_in_cpus(void)
{
    char quota[64];
    char period[64];
    read_text_file(quota, sizeof quota, CGROUPS "/cpu/cpu.cfs_quota_us");
    read_text_file(period, sizeof period, CGROUPS "/cpu/cpu.cfs_period_us");
    uint64_t cpus = cpus_for(quota, period);

    char groups[TEXT_BYTES];
    read_text_file(groups, sizeof groups, "/proc/self/cgroup");
    char *line = strstr(groups, "0::/");
    char *group = line ? line + strlen("0::") : groups + strlen(groups);
    group[strcspn(group, "\n")] = '\0';
    for (char *slash = group; slash;) {
        read_text_file(quota, sizeof quota, CGROUPS "%s/cpu.max", group);
        cpus = min_u64(cpus, cpus_for(quota, strchrnul(quota, ' ')));
        slash = strrchr(group, '/');
        if (slash)
            *slash = '\0';
    }
    return cpus;
}

unsigned process_cpu_count(void)
{
    cpu_set_t cpus;
    process_cpus(&cpus);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t count = online > 0 && online < CPU_COUNT(&cpus) ? online : CPU_COUNT(&cpus);
    return (unsigned)min_u64(count, quota_in_cpus());
}

kvf_status planned_cpu_count(unsigned *count)
{
    uint64_t given = 0;
    kvf_status status = kvf_setting_number("KVFERRY_CPUS", &given);
    *count = given ? (unsigned)given : process_cpu_count();
    return status;
}

bool has_numa_nodes(void)
{
    char text[TEXT_BYTES];
    return read_text_file(text, sizeof text, NODES "/online") > 0 && strpbrk(text, "-,");
}

int current_node(void)
{
    unsigned node = 0;
    return syscall(SYS_getcpu, NULL, &node, NULL) ? NO_NODE : (int)node;
}

int node_of_memory(const void *address)
{
    int node = NO_NODE;
    if (syscall(SYS_move_pages, 0, 1, &address, NULL, &node, 0))
        return NO_NODE;
    return node < 0 ? NO_NODE : node;
}

static void add_device(int *node, const char *class, struct word name)
{
    char text[TEXT_BYTES];
    const char *port = memchr(name.text, ':', (size_t)name.length);
    read_text_file(text, sizeof text, "/sys/class/%s/%.*s/device/numa_node", class,
                   port ? (int)(port - name.text) : name.length, name.text);
    int theirs = *text ? (int)strtol(text, NULL, 10) : NO_NODE;
    if (theirs >= 0)
        *node = *node == NO_NODE || *node == theirs ? theirs : SEVERAL_NODES;
}

static void add_all_interfaces(int *node)
{
    struct dirent **entries = NULL;
    int count = scandir("/sys/class/net", &entries, NULL, NULL);
    for (int i = 0; i < count; i++) {
        add_device(node, "net", (struct word){entries[i]->d_name, (int)strlen(entries[i]->d_name)});
        free(entries[i]);
    }
    free(entries);
}

int node_of_devices(const char *names)
{
    int node = NO_NODE;
    if (!*names)
        add_all_interfaces(&node);
    for (struct word name; next_word(&names, ',', &name);) {
        add_device(&node, "net", name);
        add_device(&node, "infiniband", name);
    }
    return node < 0 ? NO_NODE : node;
}

bool move_to_node(int node)
{
    char text[TEXT_BYTES];
    cpu_set_t near;
    CPU_ZERO(&near);
    read_text_file(text, sizeof text, NODES "/node%d/cpulist", node);
    const char *ranges = text;
    for (struct word range; next_word(&ranges, ',', &range);) {
        char *end;
        unsigned long first = strtoul(range.text, &end, 10);
        if (end == range.text)
            continue;
        unsigned long last = *end == '-' ? strtoul(end + 1, NULL, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, &near);
    }
    cpu_set_t allowed;
    process_cpus(&allowed);
    CPU_AND(&near, &near, &allowed);
    return CPU_COUNT(&near) && sched_setaffinity(0, sizeof near, &near) == 0;
}
