/* _core.List: a prepared list. */
#ifndef KVFERRY_PYTHON_LIST_H
#define KVFERRY_PYTHON_LIST_H

#include "agent.h"
#include "guard.h"

struct list {
    PyObject base;
    struct agent *agent;
    kvf_list *handle;
    PyObject *backends; /* for requests that name none: str or None */
    uint64_t length;
    struct guard guard;
};

extern PyTypeObject *list_type;

bool list_type_add(PyObject *module);
PyObject *list_prepare(struct agent *agent, PyObject *args);
PyObject *list_release(struct list *list, PyObject *unused);

#endif
