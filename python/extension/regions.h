/* The agent's methods for its own memory. */
#ifndef KVFERRY_PYTHON_REGIONS_H
#define KVFERRY_PYTHON_REGIONS_H

#include "agent.h"

PyObject *regions_register(struct agent *agent, PyObject *args);
PyObject *regions_deregister(struct agent *agent, PyObject *args);
PyObject *regions_export_metadata(struct agent *agent, PyObject *args);

#endif
