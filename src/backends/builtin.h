/* The backends that need nothing but the C library, and so live inside libkvferry. */
#ifndef KVF_BACKENDS_BUILTIN_H
#define KVF_BACKENDS_BUILTIN_H

#include "sys/interfaces.h"
#include "sys/poller.h"

extern const struct kvf_backend_ops tcp_backend, spray_backend;

/* Lets the library narrow a backend's interfaces to those that another backend was given. */
struct interface_ops {
    struct interfaces *(*of_backend)(void *backend);
    /* Closes the sockets on all other interfaces, and returns the port's new address. */
    struct kvf_bytes (*confine_port)(void *state);
};
extern const struct interface_ops tcp_interface_ops, spray_interface_ops;

/* Opens TCP to carry another backend's frames. `devices` narrows the interfaces, and `port_range`
 * replaces UCX_TCP_PORT_RANGE. Close it with tcp_backend.close(). */
kvf_status tcp_open_for(const char *backend, const struct interface_filter *devices,
                        const char *port_range, void **state_out);
/* Before a TCP backend opens its ports: has it use an earlier one's listening sockets, if they are
 * where it would listen. The earlier one must then keep its ports open until the agent closes. */
void tcp_share_listener(void *state, void *earlier_state);

/* The shared-memory transport is no backend: it runs beside each network backend's own. In place of
 * a backend it takes NULL or the folder below, which must outlive its ports. */
extern const struct kvf_carrier_ops same_host_transport;
/* Checks KVFERRY_SOCKET_DIR. Leaves *folder_out alone where that is not set. The caller frees it.
 */
kvf_status same_host_read_folder(char **folder_out);

static inline struct kvf_link_info link_info(const kvf_link *conn)
{
    struct kvf_link_info info = {.size = sizeof info};
    (void)kvf_link_describe(conn, &info); /* fails only for a wrong size */
    return info;
}

/* Ends the watch and closes its descriptor, if it has one. */
static inline void watch_close(kvf_port *port, struct kvf_watch *watch)
{
    kvf_port_watch(port, watch, 0);
    close_fd(&watch->fd);
}

#endif
