/* What tests can ask of the fake EFA provider. To it, each process is a host with NICs of its own.
 *
 * FAKE_EFA lists what is unlike a p5 host with libfabric 2.6, and is read as a domain opens:
 *
 *   no_write    puts are emulated, as on p4d
 *   no_read     so are gets
 *   no_dmabuf   the NICs take no dma-buf
 *   no_peermem  nor GPU memory by address. With both, libfabric would copy it, by a key of its own
 *   no_cuda     libfabric was built without it
 *   mr_cache    registering a range again gives the same key
 *   offsets     RMA addresses are offsets, and the application chooses the keys
 *
 * FAKE_EFA_SEED decides the order in which operations are done. */
#ifndef KVF_TESTS_FAKE_EFA_HOST_H
#define KVF_TESTS_FAKE_EFA_HOST_H

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

#define EFA_BUSES 256

enum efa_fault {
    EFA_HEALTHY,
    EFA_LOUD,     /* operations to and from it fail */
    EFA_SILENT,   /* they wait, and go on if it recovers */
    EFA_GARBLING, /* it sends a damaged copy before each message */
    EFA_UNUSABLE, /* as EFA_LOUD, and it opens no endpoint */
};

struct efa_nic {
    _Atomic enum efa_fault fault;
    _Atomic uint64_t fails_at; /* the fault begins when the two counts below add up to this */
    _Atomic uint64_t message_bytes, rma_bytes; /* in both directions */
    _Atomic uint64_t endpoints;                /* opened so far */
};

struct efa_host {
    struct efa_nic nics[EFA_BUSES];                   /* by efa_bus() */
    _Atomic uint64_t dmabuf_regions, peermem_regions; /* registered so far */
    _Atomic pid_t copiers[16]; /* threads that are within a put or get to this host */
};

/* Maps the host's file in the folder KVFERRY_SYSFS. */
struct efa_host *efa_host_open(pid_t pid);
void efa_host_close(struct efa_host *host);

/* From a name such as rdmap79s0. */
unsigned efa_bus(const char *nic_name);

#endif
