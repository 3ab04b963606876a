#include "doctor/link_speed.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "doctor/checks.h"
#include "doctor/endpoint.h"
#include "doctor/isolate.h"
#include "doctor/kernel.h"

#define MBIT (1e6 / 8)
#define LEAST_ANYWHERE 5e6 /* bytes a second; no load excuses less */
#define ASSUMED_LINK (1000 * MBIT)
#define LEAST_SHARE_OF_LINK 0.25
/* One request of a few MiB at a time, on one core, need not fill a fast link. */
#define ENOUGH_BY_CPU 200e6
#define ENOUGH_BY_RDMA 2000e6

static double lesser(double a, double b)
{
    return a < b ? a : b;
}

static double thread_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

/* How much of a core a busy thread gets. It spins for a period of a cgroup's quota. */
static double measure_cpu_share(void)
{
    double used_s = thread_seconds();
    double start_s = seconds_now();
    while (seconds_now() < start_s + 0.1) {
    }
    return lesser((thread_seconds() - used_s) / (seconds_now() - start_s), 1);
}

static long long carried_bytes(const struct interface *interface)
{
    return read_number("/sys/class/net/%s/statistics/rx_bytes", interface->name) +
           read_number("/sys/class/net/%s/statistics/tx_bytes", interface->name);
}

void link_marks_take(struct link_marks *marks)
{
    marks->count = list_interfaces(marks->interfaces);
    for (size_t i = 0; i < marks->count; i++)
        marks->bytes[i] = carried_bytes(&marks->interfaces[i]);
}

/* A line for each active RDMA port: its Mbit/s, and its name as in mlx5_0:1. */
static void describe_ports(char *host_info)
{
    glob_t nics = find_active_nics();
    for (size_t i = 0; i < nics.gl_pathc; i++) {
        glob_t ports = find_paths("%s/ports/*", nics.gl_pathv[i]);
        for (size_t j = 0; j < ports.gl_pathc; j++) {
            struct line state = read_line("%s/state", ports.gl_pathv[j]);
            struct line rate = read_line("%s/rate", ports.gl_pathv[j]);
            if (strstr(state.text, "ACTIVE"))
                host_info_add(host_info, "port", "%.0f %s:%s", strtod(rate.text, NULL) * 1000,
                              basename(nics.gl_pathv[i]), basename(ports.gl_pathv[j]));
        }
        globfree(&ports);
    }
    globfree(&nics);
}

void link_describe_host(char *host_info)
{
    host_info_add(host_info, "cpu_share", "%.3f", measure_cpu_share());
    describe_ports(host_info);
    struct interface interfaces[MAX_INTERFACES];
    for (size_t i = list_interfaces(interfaces); i--;) {
        if (interfaces[i].mbits > 0)
            host_info_add(host_info, "speed", "%lld %s %s", interfaces[i].mbits, interfaces[i].name,
                          interfaces[i].address);
    }
}

/* One end of a link, from a line of host_info. */
struct end {
    char line[256];
    double mbits;
    const char *name, *address;
};

static bool read_end(const char *host_info, const char *key, size_t index, struct end *end)
{
    if (!host_info_find(host_info, key, index, end->line, sizeof end->line))
        return false;
    char *rest;
    end->mbits = (double)strtoll(end->line, &rest, 10);
    rest += *rest == ' ';
    end->name = strsep(&rest, " ");
    end->address = rest ? rest : "";
    return true;
}

static void take_if_slower(struct link *link, const char *whose, const char *name, double mbits)
{
    if (mbits <= 0 || (link->bytes_per_s > 0 && link->bytes_per_s <= mbits * MBIT))
        return;
    link->bytes_per_s = mbits * MBIT;
    snprintf(link->name, sizeof link->name, "%s%.64s", whose, name);
}

/* Whether the reason has that device, as in "on eth0,", "on mlx5_0:1" or "on mlx5_0+mlx5_1". */
static bool names_device(const char *reason, const char *name)
{
    for (const char *at = strstr(reason, name); at && *name; at = strstr(at + 1, name)) {
        if (at > reason && strchr(" +", at[-1]) && strchr(",;+ ", at[strlen(name)]))
            return true;
    }
    return false;
}

/* Nothing tells which of its ports the other host took, so its slowest counts. */
static void find_ports(struct link *link, const char *reason, const char *theirs)
{
    char ours[HOST_INFO_BYTES] = "";
    describe_ports(ours);
    struct end end;
    for (size_t i = 0; read_end(ours, "port", i, &end); i++) {
        char nic[sizeof end.line];
        snprintf(nic, sizeof nic, "%.*s", (int)strcspn(end.name, ":"), end.name);
        if (names_device(reason, end.name) || names_device(reason, nic)) {
            link->is_rdma = true;
            take_if_slower(link, "", end.name, end.mbits);
        }
    }
    for (size_t i = 0; link->is_rdma && read_end(theirs, "port", i, &end); i++)
        take_if_slower(link, "the other host's ", end.name, end.mbits);
}

/* As in "TCP to 10.0.0.1:5000" or "UDP to [fd00::1]:5000". Empty if it names none. */
static void find_address(const char *reason, char address[INET6_ADDRSTRLEN])
{
    const char *at = strstr(reason, "TCP to ");
    at = at ? at : strstr(reason, "UDP to ");
    at = at ? at + strlen("TCP to ") : "";
    bool is_v6 = *at == '[';
    snprintf(address, INET6_ADDRSTRLEN, "%.*s", (int)strcspn(at + is_v6, is_v6 ? "]" : ":,; "),
             at + is_v6);
}

/* A backend may bind to another interface than the kernel would choose, so of those that the
 * reason allows, the busiest is the one. */
static const struct interface *find_interface(const char *reason, const char *address,
                                              const struct link_marks *marks)
{
    struct interface route = {0};
    char resolved[INET6_ADDRSTRLEN];
    if (*address && !find_route(address, &route, resolved))
        return NULL;
    const struct interface *busiest = NULL;
    long long most = 0;
    for (size_t i = 0; i < marks->count; i++) {
        const struct interface *one = &marks->interfaces[i];
        bool fits = *address ? is_neighbour(one, address) || strcmp(one->name, route.name) == 0
                             : names_device(reason, one->name);
        long long carried = fits ? carried_bytes(one) - marks->bytes[i] : 0;
        if (carried > most) {
            most = carried;
            busiest = one;
        }
    }
    return busiest;
}

static void find_interfaces(struct link *link, const char *reason, const struct link_marks *marks,
                            const char *theirs)
{
    char address[INET6_ADDRSTRLEN];
    find_address(reason, address);
    const struct interface *ours = find_interface(reason, address, marks);
    if (!ours)
        return;
    snprintf(link->name, sizeof link->name, "%s", ours->name);
    take_if_slower(link, "", ours->name, (double)ours->mbits);
    struct end end;
    for (size_t i = 0; read_end(theirs, "speed", i, &end); i++) {
        if (*address ? strcmp(end.address, address) == 0 : is_neighbour(ours, end.address))
            take_if_slower(link, "the other host's ", end.name, end.mbits);
    }
}

struct link link_find(const char *route_reason, const struct link_marks *marks, const char *theirs)
{
    struct link link = {0};
    if (!theirs)
        return link;
    find_ports(&link, route_reason, theirs);
    if (!link.is_rdma)
        find_interfaces(&link, route_reason, marks, theirs);
    char share[16] = "1";
    host_info_find(theirs, "cpu_share", 0, share, sizeof share);
    link.cpu_share = measure_cpu_share() * lesser(strtod(share, NULL), 1);
    return link;
}

double link_least_bytes_per_s(const struct link *link)
{
    double speed = link->bytes_per_s > 0 ? link->bytes_per_s : ASSUMED_LINK;
    double enough = link->is_rdma ? ENOUGH_BY_RDMA : ENOUGH_BY_CPU;
    double least = lesser(speed * LEAST_SHARE_OF_LINK, enough * link->cpu_share);
    return least > LEAST_ANYWHERE ? least : LEAST_ANYWHERE;
}

double link_least_mean_bytes_per_s(const struct link *link)
{
    double least = link_least_bytes_per_s(link) / 4;
    return least > LEAST_ANYWHERE ? least : LEAST_ANYWHERE;
}

bool link_is_slow_itself(const struct link *link)
{
    return link->bytes_per_s > 0 && link->bytes_per_s < LEAST_ANYWHERE;
}
