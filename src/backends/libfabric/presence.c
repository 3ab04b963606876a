/* shm and rxd never report a dead peer. Within a network namespace, a socket that is named after
 * the peer's port does. */
#include "backends/libfabric/backend.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/un.h>

static socklen_t presence_address(uint64_t token, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1,
                          "kvferry-libfabric-%016" PRIx64, token);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

kvf_status show_presence(struct port *port)
{
    struct sockaddr_un address;
    socklen_t length = presence_address(port->token, &address);
    port->presence_fd = kvf_socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    if (port->presence_fd < 0 || bind(port->presence_fd, (struct sockaddr *)&address, length) ||
        shutdown(port->presence_fd, SHUT_RD))
        return FAIL_ERRNO(KVF_ERR_BACKEND, "LIBFABRIC cannot open a local socket");
    return KVF_OK;
}

bool port_is_gone(const struct port *port, uint64_t token)
{
    struct sockaddr_un address;
    socklen_t length = presence_address(token, &address);
    /* One that is there gives EPIPE, since it receives nothing. */
    return sendto(port->presence_fd, "", 0, MSG_NOSIGNAL, (struct sockaddr *)&address, length) <
               0 &&
           errno == ECONNREFUSED;
}
