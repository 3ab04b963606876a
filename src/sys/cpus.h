/* The CPUs that this process may use, and which of them are near some memory or device. */
#ifndef KVF_SYS_CPUS_H
#define KVF_SYS_CPUS_H

#include <kvferry/kvferry.h>

#include <sched.h>
#include <stdbool.h>

#define NO_NODE (-1)

/* The CPUs of the process, whatever the calling thread is pinned to. */
void process_cpus(cpu_set_t *cpus);

/* How many CPUs the process can keep busy, within its cgroup's quota. */
unsigned process_cpu_count(void);

/* How many CPUs to plan threads for: KVFERRY_CPUS, else process_cpu_count(). */
kvf_status planned_cpu_count(unsigned *count);

bool has_numa_nodes(void);

/* Where the calling thread is running, or NO_NODE. */
int current_node(void);

/* NO_NODE where the page is not there yet, or the system does not tell. Any address will do. */
int node_of_memory(const void *address);

/* The one node of the network interfaces and RDMA NICs in a list with commas, or of all the host's
 * where the list is empty. Virtual devices do not count. */
int node_of_devices(const char *names);

/* Keeps the calling thread to the process's CPUs on that node. False where it has none there. */
bool move_to_node(int node);

#endif
