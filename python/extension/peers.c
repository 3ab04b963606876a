#include "peers.h"

#include "arguments.h"
#include "rows.h"

PyObject *peer_add(struct agent *agent, PyObject *args)
{
    Py_buffer blob;
    if (!agent_check_usable(agent) || !PyArg_ParseTuple(args, "y*", &blob)) {
        return NULL;
    }
    char *name = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_peer_add(agent->handle, blob.buf, (size_t)blob.len, &name);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&blob);
    if (status != KVF_OK) {
        return agent_raise_last(agent, status);
    }
    PyObject *result = text_to_str(name);
    kvf_free(name);
    return result;
}

PyObject *peer_remove(struct agent *agent, PyObject *name)
{
    struct text peer;
    if (!agent_check_usable(agent) || !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_peer_remove(agent->handle, peer.chars);
    PyEval_RestoreThread(thread);
    text_release(&peer);
    return agent_result(agent, status);
}

bool peer_wait(struct agent *agent, kvf_status (*call)(kvf_agent *, const char *, int64_t),
               const char *peer, const struct deadline *deadline, kvf_status pending,
               kvf_status *status_out)
{
    do {
        int64_t slice_ms = deadline_slice_ms(deadline);
        PyThreadState *thread = PyEval_SaveThread();
        *status_out = call(agent->handle, peer, slice_ms);
        PyEval_RestoreThread(thread);
        if (*status_out != pending || slice_ms == 0) {
            return true;
        }
    } while (PyErr_CheckSignals() == 0);
    return false;
}

PyObject *peer_revoke(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    PyObject *timeout = NULL;
    struct deadline deadline;
    struct text peer;
    if (!agent_check_usable(agent) || !PyArg_ParseTuple(args, "OO", &name, &timeout) ||
        !deadline_read(timeout, &deadline) || !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    PyObject *result = NULL;
    kvf_status status;
    if (peer_wait(agent, kvf_peer_revoke, peer.chars, &deadline, KVF_ERR_BUSY, &status)) {
        result = agent_result(agent, status);
    }
    text_release(&peer);
    return result;
}

PyObject *peer_admit(struct agent *agent, PyObject *name)
{
    struct text peer;
    if (!agent_check_usable(agent) || !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    kvf_status status = kvf_peer_admit(agent->handle, peer.chars);
    text_release(&peer);
    return agent_result(agent, status);
}

PyObject *peer_check(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    int type = 0;
    PyObject *rows_object = NULL;
    struct text peer;
    if (!agent_check_usable(agent) || !PyArg_ParseTuple(args, "OiO", &name, &type, &rows_object) ||
        !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    struct rows rows;
    if (!rows_read(rows_object, sizeof(struct kvf_desc), &rows)) {
        text_release(&peer);
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status =
        kvf_peer_check(agent->handle, peer.chars, (kvf_mem_type)type, rows.view.buf, rows.count);
    PyEval_RestoreThread(thread);
    rows_release(&rows);
    text_release(&peer);
    if (status == KVF_OK || status == KVF_ERR_NOT_FOUND || status == KVF_ERR_DISCONNECTED) {
        return PyBool_FromLong(status == KVF_OK);
    }
    return agent_raise_last(agent, status);
}

PyObject *peer_connect(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    const char *backends = NULL;
    struct text peer;
    if (!agent_check_usable(agent) || !PyArg_ParseTuple(args, "Oz", &name, &backends) ||
        !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_peer_connect(agent->handle, peer.chars, backends);
    PyEval_RestoreThread(thread);
    text_release(&peer);
    return agent_result(agent, status);
}
