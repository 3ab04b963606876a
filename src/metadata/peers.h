/* What metadata exchange needs from the core, beyond the public calls. */
#ifndef KVF_METADATA_PEERS_H
#define KVF_METADATA_PEERS_H

#include <kvferry/kvferry.h>

/* As kvf_peer_remove(), but a namesake from another process gives KVF_ERR_NOT_FOUND and stays.
 * `instance` is the one in the peer's blob; zero matches any. */
kvf_status agent_remove_instance(kvf_agent *agent, const char *name, uint64_t instance);

#endif
