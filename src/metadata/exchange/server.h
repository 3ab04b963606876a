/* The listener: one thread that serves all clients, and waits for none of them. */
#ifndef KVF_EXCHANGE_SERVER_H
#define KVF_EXCHANGE_SERVER_H

#include <kvferry/kvferry.h>

struct server;

/* `addresses` is a list with commas; an empty one means the agent's interfaces and loopback. Port 0
 * picks one. `secret` may be NULL, and must outlive the server. */
kvf_status server_start(kvf_agent *agent, const char *secret, const char *addresses, int port,
                        struct server **server_out);
int server_port(const struct server *server);
void server_stop(struct server *server);

#endif
