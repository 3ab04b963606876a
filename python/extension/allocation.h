/* _core.Allocation: memory from kvf_memory_allocate(), as a buffer. */
#ifndef KVFERRY_PYTHON_ALLOCATION_H
#define KVFERRY_PYTHON_ALLOCATION_H

#include "limited_api.h"

bool allocation_type_add(PyObject *module);
PyObject *allocation_new(PyObject *module, PyObject *args);

#endif
