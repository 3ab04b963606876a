#ifndef KVF_CORE_REVOCATION_H
#define KVF_CORE_REVOCATION_H

#include "core/agent.h"

/* For a peer that has left the table. Afterwards its bytes land only if it is still alive. */
void agent_fence_peer(kvf_agent *agent, const char *peer);

#endif
