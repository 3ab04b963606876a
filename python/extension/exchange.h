/* The agent's methods for passing metadata through a listener or a store. */
#ifndef KVFERRY_PYTHON_EXCHANGE_H
#define KVFERRY_PYTHON_EXCHANGE_H

#include "agent.h"

PyObject *exchange_start(struct agent *agent, PyObject *args);
PyObject *exchange_send(struct agent *agent, PyObject *args);
PyObject *exchange_fetch(struct agent *agent, PyObject *args);
PyObject *exchange_wait(struct agent *agent, PyObject *args);
PyObject *exchange_invalidate(struct agent *agent, PyObject *args);

/* Waits for calls that are under way, and destroys the exchange, if there is one. */
void exchange_stop(struct agent *agent);

#endif
