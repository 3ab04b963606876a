#include "notifications.h"

#include "arguments.h"
#include "deadline.h"
#include "peers.h"

enum {
    /* Taking the GIL back can cost milliseconds, so it is done once for this many. */
    DRAIN_BATCH = 512,
    /* A peer that never stops sending must not hold the caller for ever. */
    DRAIN_LIMIT = 128 * DRAIN_BATCH,
};

PyObject *notification_send(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    PyObject *message_object = NULL;
    const char *backends = NULL;
    struct text peer;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "OOz", &name, &message_object, &backends) ||
        !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    Py_buffer message;
    if (!message_read(message_object, &message)) {
        text_release(&peer);
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_notification_send(agent->handle, peer.chars, message.buf,
                                              (size_t)message.len, backends);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&message);
    text_release(&peer);
    return agent_result(agent, status);
}

PyObject *notification_flush(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    PyObject *timeout = NULL;
    struct deadline deadline;
    struct text peer = {0};
    if (!agent_check_usable(agent) || !PyArg_ParseTuple(args, "OO", &name, &timeout) ||
        !deadline_read(timeout, &deadline) ||
        (name != Py_None && !text_read(name, "a peer's name", &peer))) {
        return NULL;
    }
    PyObject *result = NULL;
    kvf_status status;
    if (peer_wait(agent, kvf_notification_flush, peer.chars, &deadline, KVF_IN_PROGRESS, &status)) {
        result =
            status < KVF_OK ? agent_raise_last(agent, status) : PyBool_FromLong(status == KVF_OK);
    }
    text_release(&peer);
    return result;
}

PyObject *notification_losses(struct agent *agent, void *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(kvf_notification_losses(agent->handle));
}

static PyObject *to_tuple(const struct kvf_notification *notification)
{
    return Py_BuildValue(
        "NNs", text_to_str(notification->sender),
        PyBytes_FromStringAndSize(notification->message, (Py_ssize_t)notification->length),
        notification->backend);
}

PyObject *notification_receive(struct agent *agent, PyObject *timeout)
{
    struct deadline deadline;
    if (!agent_check_usable(agent) || !deadline_read(timeout, &deadline)) {
        return NULL;
    }
    struct kvf_notification *notification = NULL;
    kvf_status status = KVF_IN_PROGRESS;
    while (status == KVF_IN_PROGRESS) {
        if (PyErr_CheckSignals() < 0) {
            return NULL;
        }
        int64_t slice_ms = deadline_slice_ms(&deadline);
        PyThreadState *thread = PyEval_SaveThread();
        status = kvf_notification_receive(agent->handle, slice_ms, &notification);
        PyEval_RestoreThread(thread);
        if (status == KVF_IN_PROGRESS && slice_ms == 0) {
            Py_RETURN_NONE;
        }
    }
    if (status != KVF_OK) {
        return agent_raise_last(agent, status);
    }
    PyObject *result = to_tuple(notification);
    kvf_free(notification);
    return result;
}

/* Frees the whole batch, on failure too. */
static bool append_batch(PyObject *list, struct kvf_notification **batch, size_t count)
{
    bool ok = list != NULL;
    for (size_t i = 0; i < count; i++) {
        if (ok) {
            PyObject *item = to_tuple(batch[i]);
            ok = item && PyList_Append(list, item) == 0;
            Py_XDECREF(item);
        }
        kvf_free(batch[i]);
    }
    return ok;
}

static size_t take_batch(struct agent *agent, struct kvf_notification **batch, kvf_status *status)
{
    size_t count = 0;
    PyThreadState *thread = PyEval_SaveThread();
    do {
        *status = kvf_notification_receive(agent->handle, 0, &batch[count]);
    } while (*status == KVF_OK && ++count < DRAIN_BATCH);
    PyEval_RestoreThread(thread);
    return count;
}

PyObject *notification_drain(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    if (!agent_check_usable(agent)) {
        return NULL;
    }
    struct kvf_notification *batch[DRAIN_BATCH];
    kvf_status status = KVF_OK;
    size_t count = take_batch(agent, batch, &status);
    if (count == 0) {
        /* The empty tuple is shared, so an idle poll allocates nothing. */
        return status == KVF_IN_PROGRESS ? PyTuple_New(0) : agent_raise_last(agent, status);
    }
    PyObject *list = PyList_New(0);
    while (append_batch(list, batch, count)) {
        if (status != KVF_OK || PyList_Size(list) >= DRAIN_LIMIT) {
            return list;
        }
        count = take_batch(agent, batch, &status);
    }
    Py_XDECREF(list);
    return NULL;
}
