/* _core.Xfer: a request. */
#ifndef KVFERRY_PYTHON_XFER_H
#define KVFERRY_PYTHON_XFER_H

#include "agent.h"

bool xfer_type_add(PyObject *module);

/* Making or freeing a request of this many takes less time than handing the GIL over. */
#define FEW_PAIRS 32

static inline PyThreadState *release_gil_unless(bool is_brief)
{
    return is_brief ? NULL : PyEval_SaveThread();
}

static inline void restore_gil(PyThreadState *thread)
{
    if (thread) {
        PyEval_RestoreThread(thread);
    }
}

/* Takes over the handle, on failure too. */
PyObject *xfer_wrap(struct agent *agent, kvf_xfer *handle, size_t pairs);

struct xfer;
extern PyTypeObject *xfer_type;

PyObject *xfer_post(struct xfer *xfer, PyObject *message_object);
PyObject *xfer_test(struct xfer *xfer, PyObject *unused);
PyObject *xfer_release(struct xfer *xfer, PyObject *unused);

/* Whether the request is running, and has not been polled since its post. This counts as a poll. */
bool xfer_runs_unpolled(struct xfer *xfer);

/* For deallocators: neither raises. */
bool xfer_is_running(struct xfer *xfer);
void xfer_warn_dropped(void);

#endif
