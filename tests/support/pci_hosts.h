/* The sysfs trees of hosts with eight GPUs, as far as sys/pci.c reads them. */
#ifndef KVF_TESTS_SUPPORT_PCI_HOSTS_H
#define KVF_TESTS_SUPPORT_PCI_HOSTS_H

#define HOST_GPUS 8
#define MAX_HOST_NICS 32

struct pci_host {
    char gpus[HOST_GPUS][16];            /* bus ids */
    const char *nics[MAX_HOST_NICS + 1]; /* names, which end with NULL */
    unsigned nic_count;
};

/* Each writes its tree to a new folder, and points KVFERRY_SYSFS there until pci_host_remove(). */
const struct pci_host *pci_host_dgx_h100(void);
const struct pci_host *pci_host_p5(void);
const struct pci_host *pci_host_p4d(void);
void pci_host_remove(void);

#endif
