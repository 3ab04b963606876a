/* The names of files and objects, and queries about them. */
#ifndef KVFERRY_PYTHON_STORAGE_H
#define KVFERRY_PYTHON_STORAGE_H

#include "agent.h"

/* C strings for a tuple of bytes, which they point into. Free them with PyMem_Free().
 * NULL with an exception set. */
const char **names_read(const struct agent *agent, PyObject *tuple, size_t count);

PyObject *storage_query(struct agent *agent, PyObject *args);

#endif
