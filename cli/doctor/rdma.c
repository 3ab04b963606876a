/* RDMA NICs and their ports. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "doctor/checks.h"
#include "doctor/findings.h"
#include "doctor/kernel.h"
#include "doctor/verbs.h"

#define NICS "/sys/class/infiniband"
#define MELLANOX 0x15b3
#define BEST_MTU 4096
#define ROCE_HEADER_BYTES 96 /* what the kernel sets aside of an interface's MTU */

struct port {
    const char *folder, *nic;
    unsigned number;
    char name[96]; /* as in mlx5_0:1 */
};

static bool is_active(const char *port_folder)
{
    struct line state = read_line("%s/state", port_folder);
    return strstr(state.text, "ACTIVE");
}

glob_t find_active_nics(void)
{
    glob_t nics = find_paths(NICS "/*");
    size_t kept = 0;
    for (size_t i = 0; i < nics.gl_pathc; i++) {
        glob_t ports = find_paths("%s/ports/*", nics.gl_pathv[i]);
        bool active = false;
        for (size_t j = 0; j < ports.gl_pathc; j++)
            active |= is_active(ports.gl_pathv[j]);
        globfree(&ports);
        if (active)
            nics.gl_pathv[kept++] = nics.gl_pathv[i];
        else
            free(nics.gl_pathv[i]);
    }
    nics.gl_pathc = kept;
    return nics;
}

size_t count_active_nics(void)
{
    glob_t nics = find_active_nics();
    size_t count = nics.gl_pathc;
    globfree(&nics);
    return count;
}

static void check_device_file(const char *nic)
{
    glob_t files = find_paths("/sys/class/infiniband_verbs/uverbs*");
    char path[128] = "";
    for (size_t i = 0; i < files.gl_pathc; i++) {
        struct line owner = read_line("%s/ibdev", files.gl_pathv[i]);
        if (strcmp(owner.text, nic) == 0)
            snprintf(path, sizeof path, "/dev/infiniband/%s", basename(files.gl_pathv[i]));
    }
    globfree(&files);
    if (!*path) {
        report(WARNING, "%s has no verbs device, so no program can use it", nic);
        advise("On the host, run `modprobe ib_uverbs`");
    } else if (access(path, R_OK | W_OK) != 0) {
        int error = errno;
        report(WARNING, "%s cannot be used: %s: %s", nic, path, strerror(error));
        if (error == ENOENT)
            advise("Give the container the NIC: `--device /dev/infiniband` in Docker, or a "
                   "resource of an RDMA device plugin in Kubernetes");
        else
            advise("Let this user read and write it, as rdma-core's udev rules do");
    }
}

/* Empty for an entry of the table that is unused, or belongs to another network namespace. */
static struct line read_gid(const struct port *port, const char *index)
{
    struct line gid = read_line("%s/gids/%s", port->folder, index);
    return strspn(gid.text, "0:") == strlen(gid.text) ? (struct line){""} : gid;
}

/* Returns the interface of the best GID: RoCE v2, with an address that can be routed. */
static struct line check_roce_gids(const struct port *port)
{
    glob_t entries = find_paths("%s/gids/*", port->folder);
    const char *best = NULL;
    int best_rank = -1;
    for (size_t i = 0; i < entries.gl_pathc; i++) {
        const char *index = basename(entries.gl_pathv[i]);
        struct line gid = read_gid(port, index);
        struct line type = read_line("%s/gid_attrs/types/%s", port->folder, index);
        int rank = strstr(type.text, "v2") ? 1 + (strncmp(gid.text, "fe80", 4) != 0) : 0;
        if (*gid.text && rank > best_rank) {
            best = index;
            best_rank = rank;
        }
    }

    struct line interface = {""};
    if (best)
        interface = read_line("%s/gid_attrs/ndevs/%s", port->folder, best);
    if (best_rank == 2) {
        struct line gid = read_gid(port, best);
        report(FINE, "%s has RoCE v2 on %s, at GID %s: %s", port->name, interface.text, best,
               gid.text);
    } else if (best) {
        report(WARNING, "%s has no RoCE v2 GID with an IP address, so it crosses no router",
               port->name);
        advise("Give %s an IP address", *interface.text ? interface.text : "its interface");
    } else {
        report(WARNING, "%s has no GID here, so it can reach no peer", port->name);
        advise("Give its interface an IP address. A container needs that interface, or the "
               "host's network");
    }
    globfree(&entries);
    return interface;
}

static void check_chosen_gids(const struct port *port)
{
    static const char *const variables[] = {"UCX_IB_GID_INDEX", "KVFERRY_SPRAY_GID_INDEX"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *index = getenv(variables[i]);
        if (!index || !*index || strspn(index, "0123456789") < strlen(index) ||
            strcmp(index, "255") == 0)
            continue;
        struct line gid = read_gid(port, index);
        if (!*gid.text) {
            report(WARNING, "%s is %s, and %s has no such GID", variables[i], index, port->name);
            advise("Unset it, and a GID is chosen for each port");
        }
    }
}

/* Where the NIC cannot be asked, RoCE's MTU follows from its interface's. */
static void check_mtu(const struct port *port, const char *interface)
{
    unsigned mtu = verbs_active_mtu(port->nic, port->number);
    long long room = read_number("/sys/class/net/%s/mtu", interface) - ROCE_HEADER_BYTES;
    for (unsigned size = BEST_MTU; !mtu && size >= 256; size /= 2)
        mtu = size <= room ? size : 0;
    if (!mtu)
        return;
    report(mtu < BEST_MTU ? WARNING : FINE, "%s has an active MTU of %u", port->name, mtu);
    if (mtu < BEST_MTU && *interface)
        advise("For %d, raise the MTU of %s to 4200 or more, on every host and switch", BEST_MTU,
               interface);
    else if (mtu < BEST_MTU)
        advise("Raise it to %d in the subnet manager", BEST_MTU);
}

static void report_inactive(const struct port *port, bool others_work)
{
    struct line state = read_line("%s/state", port->folder);
    struct line physical = read_line("%s/phys_state", port->folder);
    bool has_link = strstr(physical.text, "LinkUp");
    /* Many NICs have a second port with no cable. */
    report(others_work && !has_link ? NOTE : WARNING, "%s is not active (%s; %s)", port->name,
           state.text, physical.text);
    if (strstr(state.text, "INIT"))
        advise("Start a subnet manager, such as opensm, on the fabric");
    else
        advise("To use it, check its cable and switch port, and bring its interface up");
}

/* Returns the port's rate in Gbit/s, or 0 if it is not active. */
static double check_port(const char *nic, const char *folder, bool any_works)
{
    struct port port = {folder, nic, (unsigned)strtoul(basename(folder), NULL, 10), ""};
    snprintf(port.name, sizeof port.name, "%s:%u", nic, port.number);
    if (!is_active(folder)) {
        report_inactive(&port, any_works);
        return 0;
    }
    struct line layer = read_line("%s/link_layer", folder);
    struct line rate = read_line("%s/rate", folder);
    report(FINE, "%s is active: %s, %s", port.name, layer.text, rate.text);
    struct line interface = {""};
    bool is_roce = strcmp(layer.text, "Ethernet") == 0;
    if (is_roce)
        interface = check_roce_gids(&port);
    check_chosen_gids(&port);
    if (is_roce || strcmp(layer.text, "InfiniBand") == 0)
        check_mtu(&port, interface.text);
    return strtod(rate.text, NULL);
}

static void report_no_nics(void)
{
    glob_t devices = find_paths("/sys/bus/pci/devices/*");
    const char *unserved = NULL;
    for (size_t i = 0; i < devices.gl_pathc; i++) {
        const char *device = devices.gl_pathv[i];
        if (read_number("%s/vendor", device) == MELLANOX &&
            read_number("%s/class", device) >> 16 == 2)
            unserved = basename(device);
    }
    if (unserved) {
        report(WARNING, "the Mellanox NIC at %s has no RDMA device here", unserved);
        advise("On the host, run `modprobe mlx5_ib`. If `rdma system` says exclusive, move the "
               "device into this network namespace");
    } else {
        report(NOTE, "no RDMA NIC, so the CPU moves the data between hosts");
    }
    globfree(&devices);
}

void check_rdma(void)
{
    glob_t nics = find_paths(NICS "/*");
    if (!nics.gl_pathc)
        report_no_nics();
    bool any_works = count_active_nics() > 0;
    double slowest = 0;
    double fastest = 0;
    for (size_t i = 0; i < nics.gl_pathc; i++) {
        const char *nic = basename(nics.gl_pathv[i]);
        glob_t ports = find_paths("%s/ports/*", nics.gl_pathv[i]);
        bool works = false;
        for (size_t j = 0; j < ports.gl_pathc; j++) {
            double rate = check_port(nic, ports.gl_pathv[j], any_works);
            works |= rate > 0;
            slowest = rate > 0 && (slowest == 0 || rate < slowest) ? rate : slowest;
            fastest = rate > fastest ? rate : fastest;
        }
        globfree(&ports);
        if (works) {
            char device[128];
            snprintf(device, sizeof device, NICS "/%s/device", nic);
            check_device_file(nic);
            check_pcie_link(nic, device);
        }
    }
    globfree(&nics);
    if (slowest < fastest) {
        report(NOTE, "the active ports' rates differ, from %g to %g Gbit/s", slowest, fastest);
        advise("Check the slow ones' cables, or name only the fast ones in UCX_NET_DEVICES");
    }
}
