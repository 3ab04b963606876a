/* Loads the host's libfabric on demand, for the LIBFABRIC backend and for SPRAY's wire. The rest of
 * its interface is inline functions, which call through the objects that these return. */
#ifndef KVF_BACKENDS_COMMON_LIBFABRIC_H
#define KVF_BACKENDS_COMMON_LIBFABRIC_H

#include <kvferry/backend.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>

#if FI_VERSION_LT(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), FI_VERSION(1, 18))
/* What later releases added, so that a build against 1.17 can use them. */
#define FI_OPT_CUDA_API_PERMITTED (FI_OPT_XPU_TRIGGER + 1)
#define FI_OPT_EFA_EMULATED_READ (FI_OPT_EFA_RNR_RETRY + 1)
#define FI_OPT_EFA_EMULATED_WRITE (FI_OPT_EFA_RNR_RETRY + 2)
#endif
#ifndef FI_MR_DMABUF
#define FI_MR_DMABUF (1ULL << 40)
struct fi_mr_dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};
#endif

struct libfabric_api {
    uint32_t api_version; /* for getinfo */
    char release[16];     /* as in "1.17" */
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo; /* of NULL, it allocates hints */
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
};

/* Valid once libfabric_load() has succeeded. */
extern struct libfabric_api libfabric;

/* Fails with KVF_ERR_NOT_FOUND, and the cure, where the host has no usable libfabric. */
kvf_status libfabric_load(void);
/* As that, but only looks for the file. Loading can take a third of a second. */
kvf_status libfabric_find(void);

/* Writes the providers in the list, each once, with commas. */
void libfabric_name_providers(const struct fi_info *list, char *text, size_t size);

/* EFA's domains add a suffix to the device's name. */
static inline const char *libfabric_nic_name(const struct fi_info *info)
{
    const struct fi_device_attr *device = info->nic ? info->nic->device_attr : NULL;
    return device && device->name ? device->name : info->domain_attr->name;
}

#endif
