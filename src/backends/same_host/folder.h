/* Sockets in KVFERRY_SOCKET_DIR, for peers that have another network namespace. Only a socket's
 * name travels, so each side may mount the folder where it likes. */
#ifndef KVF_SAME_HOST_FOLDER_H
#define KVF_SAME_HOST_FOLDER_H

#include "sys/listener.h"

#include <inttypes.h>

#define SOCKET_PREFIX "kvferry-"
#define SOCKET_NAME_FORMAT SOCKET_PREFIX "%016" PRIx64

/* These two return zero or an errno value. Listening first deletes the sockets of the dead. */
int folder_listen(const char *folder, uint64_t name, struct listener *listener);
int folder_connect(const char *folder, uint64_t name, int socket);
void folder_unlink(const char *folder, uint64_t name);

#endif
