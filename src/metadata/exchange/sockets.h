/* The listener's addresses, and where a client comes from. */
#ifndef KVF_EXCHANGE_SOCKETS_H
#define KVF_EXCHANGE_SOCKETS_H

#include "base/text.h"
#include "sys/service.h"

/* Adds each address of the host, an IP address or a name, that this machine has. */
kvf_status listen_on_host(struct service *service, struct word host);

/* Whether an accepted connection comes from this network namespace. False if it cannot tell. */
bool socket_is_from_this_host(int fd);

#endif
