#include "doctor/verbs.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "sys/dynlib.h"

/* The start of ibv_port_attr, and room for the rest. */
struct port_attributes {
    int state, largest_mtu, active_mtu; /* 1 stands for 256 bytes, and 5 for 4096 */
    char rest[244];
};

unsigned verbs_active_mtu(const char *nic, unsigned port)
{
    void **(*list_devices)(int *);
    void (*free_list)(void **);
    const char *(*name_of)(void *);
    void *(*open_device)(void *);
    int (*close_device)(void *);
    int (*query_port)(void *, uint8_t, struct port_attributes *);
    const struct dynlib_symbol symbols[] = {
        {"ibv_get_device_list", (void *)&list_devices, false},
        {"ibv_free_device_list", (void *)&free_list, false},
        {"ibv_get_device_name", (void *)&name_of, false},
        {"ibv_open_device", (void *)&open_device, false},
        {"ibv_close_device", (void *)&close_device, false},
        {"ibv_query_port", (void *)&query_port, false},
    };
    if (dynlib_load("libibverbs.so.1", RTLD_NOW, symbols, sizeof symbols / sizeof *symbols))
        return 0;

    struct port_attributes attributes = {0};
    void **devices = list_devices(NULL);
    for (size_t i = 0; devices && devices[i]; i++) {
        void *context = strcmp(name_of(devices[i]), nic) == 0 ? open_device(devices[i]) : NULL;
        if (context) {
            query_port(context, (uint8_t)port, &attributes);
            close_device(context);
        }
    }
    if (devices)
        free_list(devices);
    bool is_known = attributes.active_mtu >= 1 && attributes.active_mtu <= 5;
    return is_known ? 128U << attributes.active_mtu : 0;
}
