/* The agent's methods for its peers. */
#ifndef KVFERRY_PYTHON_PEERS_H
#define KVFERRY_PYTHON_PEERS_H

#include "agent.h"
#include "deadline.h"

PyObject *peer_add(struct agent *agent, PyObject *args);
PyObject *peer_remove(struct agent *agent, PyObject *name);
PyObject *peer_revoke(struct agent *agent, PyObject *args);
PyObject *peer_admit(struct agent *agent, PyObject *name);
PyObject *peer_check(struct agent *agent, PyObject *args);
PyObject *peer_connect(struct agent *agent, PyObject *args);

/* Repeats `call` without the GIL while it gives `pending`, until the deadline. Returns false if a
 * signal handler raised. */
bool peer_wait(struct agent *agent, kvf_status (*call)(kvf_agent *, const char *, int64_t),
               const char *peer, const struct deadline *deadline, kvf_status pending,
               kvf_status *status_out);

#endif
