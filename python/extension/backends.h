/* What the library says about its backends, before any agent exists. */
#ifndef KVFERRY_PYTHON_BACKENDS_H
#define KVFERRY_PYTHON_BACKENDS_H

#include "limited_api.h"

/* Both return None past the end. */
PyObject *backend_describe(PyObject *module, PyObject *args);
PyObject *backend_option(PyObject *module, PyObject *args);

#endif
