/* Where devices sit in the PCIe tree, and which NICs are nearest some memory. It needs nothing else
 * of the library, so plugins compile it in. KVFERRY_SYSFS names a folder to read in place of /sys.
 */
#ifndef KVF_SYS_PCI_H
#define KVF_SYS_PCI_H

#include <kvferry/backend.h>

#define PCI_MAX_CANDIDATES 64

struct pci_location {
    char path[256]; /* the device's folder, from its host bridge on. Empty: on no PCI bus */
    int node;       /* NUMA node; negative: unknown */
};

/* Nearest first, with the names that `nvidia-smi topo -m` gives them. */
enum pci_distance {
    PCI_ONE_SWITCH,  /* PIX */
    PCI_SWITCHES,    /* PXB */
    PCI_HOST_BRIDGE, /* PHB */
    PCI_NODE,        /* NODE */
    PCI_SYSTEM,      /* SYS, or unknown */
};

/* A device that sysfs does not show is at PCI_SYSTEM from everything. */
struct pci_location pci_locate(const char *bus_id);   /* as in 0000:1b:00.0 */
struct pci_location pci_locate_nic(const char *name); /* an RDMA NIC, as in mlx5_0 */
struct pci_location pci_locate_node(int node);
/* The GPU that holds the memory. For host memory, the node of its pages, if they exist and a sample
 * of them has only one. */
struct pci_location pci_locate_memory(const struct kvf_memory *memory);

enum pci_distance pci_distance(const struct pci_location *a, const struct pci_location *b);

/* Bit N is set if candidate N is among the nearest, so all are where nothing is known. There may be
 * up to PCI_MAX_CANDIDATES. */
uint64_t pci_nearest(const struct pci_location *from, const struct pci_location *candidates,
                     size_t count);

/* Bit N is set if candidate N shares a PCIe switch with any of the host's GPUs. */
uint64_t pci_beside_gpus(const struct pci_location *candidates, size_t count);

bool host_has_efa(void);

#endif
