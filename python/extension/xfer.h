/* _core.Xfer: a request. */
#ifndef KVFERRY_PYTHON_XFER_H
#define KVFERRY_PYTHON_XFER_H

#include "agent.h"

bool xfer_type_add(PyObject *module);

/* Takes over the handle, on failure too. */
PyObject *xfer_wrap(struct agent *agent, kvf_xfer *handle);

#endif
