#include "doctor/verbs.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The start of ibv_port_attr, and room for the rest. */
struct port_attributes {
    int state, largest_mtu, active_mtu; /* 1 stands for 256 bytes, and 5 for 4096 */
    char rest[244];
};

static bool find_call(void *library, const char *name, void *call_out)
{
    void *symbol = dlsym(library, name);
    memcpy(call_out, (const void *)&symbol, sizeof symbol);
    return symbol;
}

unsigned verbs_active_mtu(const char *card, unsigned port)
{
    void **(*list_devices)(int *);
    void (*free_list)(void **);
    const char *(*name_of)(void *);
    void *(*open_device)(void *);
    int (*close_device)(void *);
    int (*query_port)(void *, uint8_t, struct port_attributes *);
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library || !find_call(library, "ibv_get_device_list", (void *)&list_devices) ||
        !find_call(library, "ibv_free_device_list", (void *)&free_list) ||
        !find_call(library, "ibv_get_device_name", (void *)&name_of) ||
        !find_call(library, "ibv_open_device", (void *)&open_device) ||
        !find_call(library, "ibv_close_device", (void *)&close_device) ||
        !find_call(library, "ibv_query_port", (void *)&query_port))
        return 0;

    struct port_attributes attributes = {0};
    void **devices = list_devices(NULL);
    for (size_t i = 0; devices && devices[i]; i++) {
        void *context = strcmp(name_of(devices[i]), card) == 0 ? open_device(devices[i]) : NULL;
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
