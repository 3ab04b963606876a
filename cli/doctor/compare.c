#include "doctor/compare.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/checks.h"
#include "doctor/endpoint.h"
#include "doctor/link_speed.h"

#define VALUE_BYTES 256

void describe_this_host(char *host_info, const char *dialled)
{
    char name[VALUE_BYTES] = "";
    gethostname(name, sizeof name - 1);
    host_info_add(host_info, "host", "%s", name);
    host_info_add(host_info, "kvferry", "%s", kvf_version());
    struct kvf_backend_info backend;
    for (size_t i = 0; describe_backend(i, &backend); i++) {
        if (strcmp(backend.name, "UCX") == 0 && !backend.unavailable)
            host_info_add(host_info, "UCX", "%.*s", (int)strcspn(backend.version, " "),
                          backend.version);
    }
    host_info_add(host_info, "nics", "%zu", count_active_nics());

    struct interface route;
    char address[INET6_ADDRSTRLEN];
    if (dialled && find_route(dialled, &route, address)) {
        host_info_add(host_info, "dialled_from", "%s", route.address);
        host_info_add(host_info, "dialled", "%s", address);
    }
    struct interface interfaces[MAX_INTERFACES];
    size_t count = list_interfaces(interfaces);
    for (const struct interface *one = interfaces; one < interfaces + count; one++) {
        if (one->has_carrier)
            host_info_add(host_info, "interface", "%s %s %d", one->address, one->name, one->mtu);
    }
    link_describe_host(host_info);
}

static void compare_versions(const char *ours, const char *theirs, const char *part)
{
    char here[VALUE_BYTES];
    char there[VALUE_BYTES];
    if (!host_info_find(ours, part, 0, here, sizeof here) ||
        !host_info_find(theirs, part, 0, there, sizeof there))
        return;
    if (strcmp(here, there) == 0) {
        report(FINE, "both hosts have %s %s", part, here);
    } else {
        report(WARNING, "this host has %s %s, and the other %s", part, here, there);
        advise("Install the same on both");
    }
}

static bool host_info_says(const char *host_info, const char *key, const char *expected)
{
    char value[VALUE_BYTES];
    return host_info_find(host_info, key, 0, value, sizeof value) && strcmp(value, expected) == 0;
}

static bool is_beside_us(const char *address)
{
    struct interface interfaces[MAX_INTERFACES];
    for (size_t i = list_interfaces(interfaces); i--;) {
        if (is_neighbour(&interfaces[i], address))
            return true;
    }
    return false;
}

/* Of the other host's addresses, those on our subnets count, and the one that the call used. */
static void compare_mtus(const char *ours, const char *theirs)
{
    char line[VALUE_BYTES];
    for (size_t i = 0; host_info_find(theirs, "interface", i, line, sizeof line); i++) {
        char *rest = line;
        const char *address = strsep(&rest, " ");
        const char *name = strsep(&rest, " ");
        long mtu = rest ? strtol(rest, NULL, 10) : 0;
        /* Only numeric addresses count, so the other host cannot make us look a name up. */
        bool is_numeric =
            !address[strspn(address, strchr(address, ':') ? "0123456789abcdef:." : "0123456789.")];
        struct interface route;
        char resolved[INET6_ADDRSTRLEN];
        if (mtu <= 0 || !is_numeric ||
            !(is_beside_us(address) || host_info_says(ours, "dialled", address) ||
              host_info_says(theirs, "dialled_from", address)) ||
            !find_route(address, &route, resolved))
            continue;
        if (route.mtu == mtu) {
            report(FINE, "the MTU is %ld at both ends, from %s to %s", mtu, route.name, address);
            continue;
        }
        report(WARNING, "the MTU is %d from %s to %s, but %ld on its %s", route.mtu, route.name,
               address, mtu, name);
        advise("Give both ends the same, and every switch between them as much. TCP and SPRAY "
               "adapt to the smaller, but RoCE may not");
    }
}

void compare_hosts(const char *ours, const char *theirs)
{
    compare_versions(ours, theirs, "kvferry");
    compare_versions(ours, theirs, "UCX");
    bool only_theirs = host_info_says(ours, "nics", "0");
    if (only_theirs != host_info_says(theirs, "nics", "0")) {
        report(WARNING, "only %s host has an active RDMA NIC", only_theirs ? "the other" : "this");
        advise("RDMA needs one on both; see the section on RDMA NICs of the host without");
    }
    compare_mtus(ours, theirs);
}
