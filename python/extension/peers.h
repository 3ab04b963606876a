/* The agent's methods for its peers. */
#ifndef KVFERRY_PYTHON_PEERS_H
#define KVFERRY_PYTHON_PEERS_H

#include "agent.h"

PyObject *peer_add(struct agent *agent, PyObject *args);
PyObject *peer_remove(struct agent *agent, PyObject *name);
PyObject *peer_revoke(struct agent *agent, PyObject *args);
PyObject *peer_admit(struct agent *agent, PyObject *name);
PyObject *peer_check(struct agent *agent, PyObject *args);
PyObject *peer_connect(struct agent *agent, PyObject *args);

#endif
