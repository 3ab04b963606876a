/* _core.HandleTable, the base of nixlAgent. It numbers lists and requests, as NIXL's low-level
 * interface does, and has the four calls that every request makes, so that they run no Python. */
#ifndef KVFERRY_PYTHON_NIXL_TABLE_H
#define KVFERRY_PYTHON_NIXL_TABLE_H

#include "limited_api.h"

bool table_type_add(PyObject *module);

/* Whether `object` is a table, and `number` is one of its requests that is running. */
bool table_is_running(PyObject *object, PyObject *number);

#endif
