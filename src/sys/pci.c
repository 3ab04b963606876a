#include "sys/pci.h"

#include "base/text_file.h"
#include "sys/cpus.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#define SAMPLED_PAGES 17 /* a prime, so that the sample is out of step with interleaved pages */

static const char *sysfs(void)
{
    const char *folder = getenv("KVFERRY_SYSFS");
    return folder && *folder ? folder : "/sys";
}

/* Finds the first folder with a name like pci0000:15. Under Hyper-V others come before it. */
static const char *find_host_bridge(const char *path)
{
    for (const char *at = path; (at = strstr(at, "/pci")); at++) {
        size_t digits = strspn(at + strlen("/pci"), "0123456789abcdef");
        if (digits >= 4 && at[strlen("/pci") + digits] == ':')
            return at + 1;
    }
    return NULL;
}

static struct pci_location locate(const char *folder, const char *name, const char *link)
{
    struct pci_location location = pci_locate_node(NO_NODE);
    char path[PATH_MAX];
    char resolved[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s/%s", sysfs(), folder, name, link);
    const char *bridge = *name && realpath(path, resolved) ? find_host_bridge(resolved) : NULL;
    if (!bridge)
        return location;
    snprintf(location.path, sizeof location.path, "%s", bridge);
    /* A scalable function has no node of its own, and lies within its PCI device. */
    for (char *slash = strchr(resolved, '\0'); slash > bridge; slash = strrchr(resolved, '/')) {
        char node[16];
        *slash = '\0';
        if (read_text_file(node, sizeof node, "%s/numa_node", resolved) > 0) {
            location.node = (int)strtol(node, NULL, 10);
            break;
        }
    }
    return location;
}

struct pci_location pci_locate(const char *bus_id)
{
    return locate("bus/pci/devices", bus_id, "");
}

struct pci_location pci_locate_nic(const char *name)
{
    return locate("class/infiniband", name, "device");
}

struct pci_location pci_locate_node(int node)
{
    return (struct pci_location){.node = node};
}

struct pci_location pci_locate_memory(const struct kvf_memory *memory)
{
    if (memory->type == KVF_MEM_VRAM)
        return pci_locate(memory->pci_bus_id ? memory->pci_bus_id : "");
    uintptr_t pages[SAMPLED_PAGES];
    int nodes[SAMPLED_PAGES];
    for (size_t i = 0; i < SAMPLED_PAGES; i++)
        pages[i] = memory->desc.address + i * (memory->desc.length / SAMPLED_PAGES);
    bool has_one_node = syscall(SYS_move_pages, 0, SAMPLED_PAGES, pages, NULL, nodes, 0) == 0;
    for (size_t i = 0; has_one_node && i < SAMPLED_PAGES; i++)
        has_one_node = nodes[i] >= 0 && nodes[i] == nodes[0];
    return pci_locate_node(has_one_node ? nodes[0] : NO_NODE);
}

static unsigned count_folders(const char *path)
{
    unsigned count = *path != '\0';
    for (; *path; path++)
        count += *path == '/';
    return count;
}

static unsigned count_common_folders(const char *a, const char *b)
{
    unsigned count = 0;
    for (size_t length; (length = strcspn(a, "/")); count++) {
        if (strcspn(b, "/") != length || strncmp(a, b, length) != 0)
            break;
        a += length + (a[length] == '/');
        b += length + (b[length] == '/');
    }
    return count;
}

/* A path is a host bridge, a root port, an upstream and a downstream port for each switch, and the
 * device. */
enum pci_distance pci_distance(const struct pci_location *a, const struct pci_location *b)
{
    bool knows_nodes = a->node >= 0 && b->node >= 0;
    /* A virtual machine may show the devices of several nodes under one host bridge. */
    if (knows_nodes && a->node != b->node)
        return PCI_SYSTEM;
    unsigned common = count_common_folders(a->path, b->path);
    if (common == 0)
        return knows_nodes ? PCI_NODE : PCI_SYSTEM;
    if (common == 1)
        return PCI_HOST_BRIDGE;
    bool one_switch = count_folders(a->path) <= common + 2 && count_folders(b->path) <= common + 2;
    return one_switch ? PCI_ONE_SWITCH : PCI_SWITCHES;
}

uint64_t pci_nearest(const struct pci_location *from, const struct pci_location *candidates,
                     size_t count)
{
    enum pci_distance least = PCI_SYSTEM;
    uint64_t nearest = 0;
    for (size_t i = 0; i < count && i < PCI_MAX_CANDIDATES; i++) {
        enum pci_distance distance = pci_distance(from, &candidates[i]);
        if (distance < least) {
            least = distance;
            nearest = 0;
        }
        nearest |= (uint64_t)(distance == least) << i;
    }
    return nearest;
}

/* The PCI class of a 3D controller, of a display controller of another kind, or of an accelerator.
 * A VGA controller is more often the management card's. */
static bool is_gpu(const char *folder)
{
    char class[16];
    read_text_file(class, sizeof class, "%s/class", folder);
    unsigned long code = strtoul(class, NULL, 16) >> 8;
    return code == 0x0302 || code == 0x0380 || code == 0x1200;
}

uint64_t pci_beside_gpus(const struct pci_location *candidates, size_t count)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/bus/pci/devices/*", sysfs());
    glob_t devices = {0};
    uint64_t beside = 0;
    bool listed = glob(pattern, 0, NULL, &devices) == 0;
    for (size_t i = 0; listed && i < devices.gl_pathc; i++) {
        if (!is_gpu(devices.gl_pathv[i]))
            continue;
        const struct pci_location gpu = pci_locate(strrchr(devices.gl_pathv[i], '/') + 1);
        for (size_t j = 0; j < count && j < PCI_MAX_CANDIDATES; j++)
            beside |= (uint64_t)(pci_distance(&gpu, &candidates[j]) <= PCI_SWITCHES) << j;
    }
    globfree(&devices);
    return beside;
}

bool host_has_efa(void)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/bus/pci/drivers/efa/*:*", sysfs());
    glob_t devices = {0};
    bool found = glob(pattern, 0, NULL, &devices) == 0;
    globfree(&devices);
    return found;
}
