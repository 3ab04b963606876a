/* libnvidia-ml.so.1, as far as UCX and the library use it. It reads FAKE_CUDA_DEVICES and
 * FAKE_CUDA_FABRIC as the driver does, and FAKE_CUDA_NVLINKS (18), without which UCX makes no gets.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    SUCCESS = 0,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    UNSIGNED_VALUE = 1,
    FABRIC_COMPLETED = 3,
    NVLINK_COUNT = 91,
};

struct pci {
    char short_name[16];
    unsigned domain, bus, slot, product, subsystem;
    char name[32];
};

struct field {
    unsigned id, scope;
    long long timestamp, latency;
    unsigned type, status;
    unsigned long long value;
};

struct fabric {
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
};

struct versioned_fabric {
    unsigned version;
    struct fabric fabric;
    unsigned health;
};

static unsigned setting(const char *variable, unsigned otherwise)
{
    const char *text = getenv(variable);
    return text ? (unsigned)strtoul(text, NULL, 10) : otherwise;
}

/* NOLINTBEGIN(misc-use-internal-linkage): these are the exports. */
unsigned nvmlInit_v2(void)
{
    return SUCCESS;
}

unsigned nvmlShutdown(void)
{
    return SUCCESS;
}

const char *nvmlErrorString(unsigned result)
{
    return result ? "refused by the fake driver" : "Success";
}

unsigned nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = setting("FAKE_CUDA_DEVICES", 2);
    return SUCCESS;
}

/* A handle is the device's PCI bus, as the driver gives it: its number plus one. */
unsigned nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device)
{
    *device = index + 1;
    return index < setting("FAKE_CUDA_DEVICES", 2) ? SUCCESS : INVALID_ARGUMENT;
}

unsigned nvmlDeviceGetPciInfo_v3(uintptr_t device, struct pci *pci)
{
    *pci = (struct pci){.bus = (unsigned char)device};
    snprintf(pci->short_name, sizeof pci->short_name, "0000:%02X:00.0", pci->bus);
    snprintf(pci->name, sizeof pci->name, "00000000:%02X:00.0", pci->bus);
    return SUCCESS;
}

unsigned nvmlDeviceGetNvLinkRemotePciInfo_v2(uintptr_t device, unsigned link, struct pci *pci)
{
    (void)link;
    return nvmlDeviceGetPciInfo_v3(device, pci);
}

unsigned nvmlDeviceGetFieldValues(uintptr_t device, int count, struct field *fields)
{
    (void)device;
    for (struct field *field = fields; field < fields + count; field++) {
        field->status = field->id == NVLINK_COUNT ? SUCCESS : NOT_SUPPORTED;
        field->type = UNSIGNED_VALUE;
        field->value = setting("FAKE_CUDA_NVLINKS", 18);
    }
    return SUCCESS;
}

/* A cluster of all zeros is none. */
unsigned nvmlDeviceGetGpuFabricInfo(uintptr_t device, struct fabric *fabric)
{
    (void)device;
    *fabric = (struct fabric){.cluster = {(unsigned char)setting("FAKE_CUDA_FABRIC", 0)},
                              .state = FABRIC_COMPLETED};
    return SUCCESS;
}

unsigned nvmlDeviceGetGpuFabricInfoV(uintptr_t device, struct versioned_fabric *about)
{
    about->health = 0;
    return nvmlDeviceGetGpuFabricInfo(device, &about->fabric);
}
/* NOLINTEND(misc-use-internal-linkage) */
