#include "pci_hosts.h"

#include "testing.h"

#include <errno.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#define CLASS_NIC "0x020000"
#define CLASS_GPU "0x030200"
#define PATH_BYTES 512

static struct pci_host host;
static char root[64], names[MAX_HOST_NICS][16];

/* Returns the path within the tree, whose folders then exist, until the next call. */
__attribute__((format(printf, 1, 2))) static const char *place(const char *format, ...)
{
    static char path[PATH_BYTES];
    int used = snprintf(path, sizeof path, "%s/", root);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + used, sizeof path - (size_t)used, format, arguments);
    va_end(arguments);
    for (char *slash = path + used; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        require(mkdir(path, 0700) == 0 || errno == EEXIST);
    }
    return path;
}

static void write_line(const char *path, const char *line)
{
    FILE *file = fopen(path, "we");
    require(file && fprintf(file, "%s\n", line) > 0 && fclose(file) == 0);
}

static void link_to_device(const char *link, const char *device)
{
    char target[PATH_BYTES];
    snprintf(target, sizeof target, "../../../devices/%s", device);
    require(symlink(target, link) == 0);
}

/* Returns the bus id. The first four GPUs and their NICs are on node 0 in all of these hosts. */
static const char *add_device(const char *device, const char *class, unsigned gpu)
{
    const char *bus_id = strrchr(device, '/') + 1;
    write_line(place("devices/%s/class", device), class);
    write_line(place("devices/%s/numa_node", device), gpu < HOST_GPUS / 2 ? "0" : "1");
    link_to_device(place("bus/pci/devices/%s", bus_id), device);
    return bus_id;
}

static void add_gpu(const char *device, unsigned gpu)
{
    snprintf(host.gpus[gpu], sizeof host.gpus[gpu], "%s", add_device(device, CLASS_GPU, gpu));
}

static void add_nic(const char *device, unsigned gpu, const char *driver, const char *name)
{
    const char *bus_id = add_device(device, CLASS_NIC, gpu);
    place("bus/pci/drivers/%s/%s/", driver, bus_id);
    link_to_device(place("class/infiniband/%s/device", name), device);
    snprintf(names[host.nic_count], sizeof names[0], "%s", name);
    host.nics[host.nic_count] = names[host.nic_count];
    host.nic_count++;
}

static void begin(void)
{
    pci_host_remove();
    snprintf(root, sizeof root, "/tmp/kvferry-sysfs-XXXXXX");
    require(mkdtemp(root) && setenv("KVFERRY_SYSFS", root, 1) == 0);
}

void pci_host_remove(void)
{
    if (*root) {
        empty_folder(root);
        rmdir(root);
    }
    *root = '\0';
    host = (struct pci_host){0};
    unsetenv("KVFERRY_SYSFS");
}

/* No recording. NVIDIA's user guide gives the name, bus, GPU and CPU of the eight NICs that serve
 * GPUs. The bridges, the GPUs' buses and the places of the two dual-port cards are made up. */
const struct pci_host *pci_host_dgx_h100(void)
{
    static const struct {
        unsigned number, bus;
    } nics[HOST_GPUS] = {{0, 0x18}, {3, 0x40}, {4, 0x4f},  {5, 0x5e},
                         {6, 0x9a}, {9, 0xc0}, {10, 0xce}, {11, 0xdc}};
    begin();
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        char bridge[64];
        char device[PATH_BYTES / 2];
        char name[16];
        unsigned bus = nics[gpu].bus;
        snprintf(bridge, sizeof bridge, "pci0000:%02x/0000:%02x:01.0/0000:%02x:00.0", bus - 3,
                 bus - 3, bus - 2);
        snprintf(device, sizeof device, "%s/0000:%02x:00.0/0000:%02x:00.0", bridge, bus - 1, bus);
        snprintf(name, sizeof name, "mlx5_%u", nics[gpu].number);
        add_nic(device, gpu, "mlx5_core", name);
        snprintf(device, sizeof device,
                 "%s/0000:%02x:02.0/0000:%02x:00.0/0000:%02x:00.0/0000:%02x:00.0", bridge, bus - 1,
                 bus + 1, bus + 2, bus + 3);
        add_gpu(device, gpu);
        for (unsigned port = 0; gpu % 4 == 0 && port < 2; port++) {
            snprintf(device, sizeof device, "pci0000:%02x/0000:%02x:01.0/0000:%02x:00.%u", bus + 15,
                     bus + 15, bus + 16, port);
            snprintf(name, sizeof name, "mlx5_%u", nics[gpu].number + 1 + port);
            add_nic(device, gpu, "mlx5_core", name);
        }
    }
    return &host;
}

/* Amazon's p5.48xlarge, with every path and name as in the hwloc recording among NIXL's tests. */
const struct pci_host *pci_host_p5(void)
{
    begin();
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        unsigned bus = 0x44 + 0x11 * gpu;
        for (unsigned port = 0; port <= 4; port++) {
            char device[PATH_BYTES / 2];
            char name[16];
            snprintf(device, sizeof device,
                     "pci0000:%02x/0000:%02x:00.0/0000:%02x:00.0/0000:%02x:01.%u/0000:%02x:00.0",
                     bus, bus, bus + 1, bus + 2, port, bus + 11 + port);
            snprintf(name, sizeof name, "rdmap%us0", bus + 11 + port);
            if (port < 4)
                add_nic(device, gpu, "efa", name);
            else
                add_gpu(device, gpu);
        }
    }
    return &host;
}

/* Amazon's p4d.24xlarge, from the same source. Its hypervisor shows no switches. */
const struct pci_host *pci_host_p4d(void)
{
    static const unsigned buses[] = {0x10, 0x20, 0x90, 0xa0};
    begin();
    for (unsigned gpu = 0; gpu < HOST_GPUS; gpu++) {
        char device[PATH_BYTES / 2];
        char name[16];
        unsigned bus = buses[gpu / 2];
        snprintf(device, sizeof device, "pci0000:%02x/0000:%02x:%x.0", bus, bus, 0x1c + gpu % 2);
        add_gpu(device, gpu);
        snprintf(device, sizeof device, "pci0000:%02x/0000:%02x:1b.0", bus, bus);
        snprintf(name, sizeof name, "rdmap%us27", bus);
        if (gpu % 2 == 0)
            add_nic(device, gpu, "efa", name);
    }
    return &host;
}
