/* The agent's methods for its own memory. */
#ifndef KVFERRY_PYTHON_REGIONS_H
#define KVFERRY_PYTHON_REGIONS_H

#include "agent.h"
#include "rows.h"

/* What goes into metadata. */
struct selection {
    struct kvf_metadata_opts opts;
    struct rows rows;
};

/* Reads the arguments of export_metadata(). The caller releases the rows. */
bool selection_read(PyObject *args, struct selection *selection);

PyObject *regions_register(struct agent *agent, PyObject *args);
PyObject *regions_deregister(struct agent *agent, PyObject *args);
PyObject *regions_export_metadata(struct agent *agent, PyObject *args);

#endif
