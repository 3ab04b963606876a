/* What metadata exchange needs from the core, beyond the public calls. */
#ifndef KVF_METADATA_PEERS_H
#define KVF_METADATA_PEERS_H

#include <kvferry/backend.h>

/* As kvf_peer_remove(), but a namesake from another process gives KVF_ERR_NOT_FOUND and stays.
 * `instance` is the one in the peer's blob; zero matches any. */
kvf_status agent_remove_instance(kvf_agent *agent, const char *name, uint64_t instance);

/* An agent's start tells it from its namesakes. Unlike its instance, that gives no access to it. */
uint64_t agent_started_ns(const kvf_agent *agent);
kvf_status agent_remove_started(kvf_agent *agent, const char *name, uint64_t started_ns);

/* As kvf_peer_add(), but gives KVF_IN_PROGRESS, and changes nothing, where that would wait. */
kvf_status agent_add_peer_at_once(kvf_agent *agent, struct kvf_bytes blob);

/* Whether the blob is sound, and describes another agent that answers. Waits up to two seconds. */
bool agent_probe_blob(kvf_agent *agent, struct kvf_bytes blob);

#endif
