/* The agent's methods for notifications. */
#ifndef KVFERRY_PYTHON_NOTIFICATIONS_H
#define KVFERRY_PYTHON_NOTIFICATIONS_H

#include "agent.h"

PyObject *notification_send(struct agent *agent, PyObject *args);
PyObject *notification_flush(struct agent *agent, PyObject *args);
PyObject *notification_losses(struct agent *agent, void *unused);
PyObject *notification_receive(struct agent *agent, PyObject *timeout);
PyObject *notification_drain(struct agent *agent, PyObject *unused);

#endif
