/* Creates requests, from prepared lists or from descriptors. */
#ifndef KVFERRY_PYTHON_XFER_MAKE_H
#define KVFERRY_PYTHON_XFER_MAKE_H

#include "agent.h"
#include "list.h"

enum pick_argument {
    PICK_OP,
    PICK_LOCAL_INDICES,
    PICK_REMOTE,
    PICK_REMOTE_INDICES,
    PICK_MESSAGE,
    PICK_BACKENDS,
    PICK_NO_MERGE,
    PICK_PRIORITY,
    PICK_ARGUMENTS,
};

PyObject *xfer_pick(struct list *local, PyObject *const *args, Py_ssize_t arg_count);
PyObject *xfer_create(struct agent *agent, PyObject *args);

#endif
