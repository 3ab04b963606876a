/* What metadata exchange needs from the core, beyond the public calls. */
#ifndef KVF_METADATA_PEERS_H
#define KVF_METADATA_PEERS_H

#include <kvferry/backend.h>

/* As kvf_peer_remove(), but a namesake from another process gives KVF_ERR_NOT_FOUND and stays.
 * `instance` is the one in the peer's blob; zero matches any. */
kvf_status agent_remove_instance(kvf_agent *agent, const char *name, uint64_t instance);
/* agent_remove_instance() in two steps. Only the second waits, for up to a second; afterwards the
 * peer's bytes land only if it is still alive. */
kvf_status agent_forget_instance(kvf_agent *agent, const char *name, uint64_t instance);
void agent_fence_peer(kvf_agent *agent, const char *peer);

/* An agent's start tells it from its namesakes. Unlike its instance, that gives no access to it. */
uint64_t agent_started_ns(const kvf_agent *agent);
kvf_status agent_remove_started(kvf_agent *agent, const char *name, uint64_t started_ns);

/* As kvf_peer_add(), but gives KVF_IN_PROGRESS, and changes nothing, where that would wait. */
kvf_status agent_add_peer_at_once(kvf_agent *agent, struct kvf_bytes blob);

/* As kvf_metadata_export(), but gives KVF_IN_PROGRESS where that would wait for a deregistration,
 * and so for peers. */
kvf_status agent_export_at_once(kvf_agent *agent, void **blob_out, size_t *length_out);

/* Whether the blob is sound, and describes another agent that answers. Waits up to two seconds.
 * Fails if this process lacks the means to find out. */
kvf_status agent_probe_blob(kvf_agent *agent, struct kvf_bytes blob, bool *is_alive_out);

/* Has the service listen on the interfaces that the agent may use, and on loopback, also as
 * backends are added. Release it before it is destroyed; one that was never confined is ignored. */
struct service;
kvf_status agent_confine_service(kvf_agent *agent, struct service *service);
void agent_release_service(kvf_agent *agent, const struct service *service);

#endif
