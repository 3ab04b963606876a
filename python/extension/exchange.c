#include "exchange.h"

#include "arguments.h"
#include "deadline.h"
#include "regions.h"

/* Gives up the GIL and protects the exchange until end_call(). NULL with an exception set. */
static PyThreadState *begin_call(struct agent *agent)
{
    if (!agent_check_usable(agent)) {
        return NULL;
    }
    if (!guard_enter(&agent->exchange_guard)) {
        agent_raise(agent, KVF_ERR_CLOSED, "the agent has been closed");
        return NULL;
    }
    return PyEval_SaveThread();
}

static void end_call(struct agent *agent, PyThreadState *thread)
{
    guard_leave(&agent->exchange_guard);
    PyEval_RestoreThread(thread);
}

PyObject *exchange_start(struct agent *agent, PyObject *args)
{
    struct kvf_exchange_opts opts = {.size = sizeof(opts)};
    int listen = 0;
    int port = 0;
    if (!PyArg_ParseTuple(args, "psi", &listen, &opts.listen_address, &port)) {
        return NULL;
    }
    opts.flags = listen ? KVF_EXCHANGE_LISTEN : 0;
    opts.listen_port = port;
    PyThreadState *thread = begin_call(agent);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_exchange_create(agent->handle, &opts, &agent->exchange);
    port = status == KVF_OK ? kvf_exchange_port(agent->exchange) : 0;
    end_call(agent, thread);
    return status == KVF_OK ? PyLong_FromLong(port) : agent_raise_last(agent, status);
}

void exchange_stop(struct agent *agent)
{
    if (!guard_lock(&agent->exchange_guard)) {
        return;
    }
    PyThreadState *thread = PyEval_SaveThread();
    while (guard_in_use(&agent->exchange_guard)) {
        guard_backoff();
    }
    kvf_exchange_destroy(agent->exchange);
    guard_unlock(&agent->exchange_guard, true);
    PyEval_RestoreThread(thread);
}

PyObject *exchange_send(struct agent *agent, PyObject *args)
{
    const char *host = NULL;
    int port = 0;
    const char *label = NULL;
    PyObject *selection_args = NULL;
    struct selection selection;
    if (!PyArg_ParseTuple(args, "sisO!", &host, &port, &label, &PyTuple_Type, &selection_args) ||
        !selection_read(selection_args, &selection)) {
        return NULL;
    }
    PyObject *result = NULL;
    PyThreadState *thread = begin_call(agent);
    if (thread) {
        kvf_status status = kvf_exchange_send(agent->exchange, host, port, label, &selection.opts);
        end_call(agent, thread);
        result = agent_result(agent, status);
    }
    rows_release(&selection.rows);
    return result;
}

PyObject *exchange_fetch(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    const char *host = NULL;
    int port = 0;
    const char *label = NULL;
    PyObject *timeout = Py_None;
    struct text peer;
    if (!PyArg_ParseTuple(args, "Osis|O", &name, &host, &port, &label, &timeout)) {
        return NULL;
    }
    int64_t timeout_ms = timeout == Py_None ? 0 : PyLong_AsLongLong(timeout);
    if (PyErr_Occurred() || !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    PyObject *result = NULL;
    PyThreadState *thread = begin_call(agent);
    if (thread) {
        kvf_status status = timeout == Py_None
                                ? kvf_exchange_fetch(agent->exchange, peer.chars, host, port, label)
                                : kvf_exchange_fetch_within(agent->exchange, peer.chars, host, port,
                                                            label, timeout_ms);
        end_call(agent, thread);
        result = agent_result(agent, status);
    }
    text_release(&peer);
    return result;
}

static PyObject *wait_for(struct agent *agent, const char *peer, struct deadline *deadline)
{
    do {
        int64_t slice_ms = deadline_slice_ms(deadline);
        PyThreadState *thread = begin_call(agent);
        if (!thread) {
            return NULL;
        }
        kvf_status status = kvf_exchange_wait(agent->exchange, peer, slice_ms);
        end_call(agent, thread);
        if (status < KVF_OK) {
            return agent_raise_last(agent, status);
        }
        if (status == KVF_OK || slice_ms == 0) {
            return PyBool_FromLong(status == KVF_OK);
        }
    } while (PyErr_CheckSignals() == 0);
    return NULL;
}

PyObject *exchange_wait(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    PyObject *timeout = NULL;
    struct deadline deadline;
    struct text peer;
    if (!PyArg_ParseTuple(args, "OO", &name, &timeout) || !deadline_read(timeout, &deadline) ||
        !text_read(name, "a peer's name", &peer)) {
        return NULL;
    }
    PyObject *result = wait_for(agent, peer.chars, &deadline);
    text_release(&peer);
    return result;
}

PyObject *exchange_invalidate(struct agent *agent, PyObject *args)
{
    const char *host = NULL;
    int port = 0;
    if (!PyArg_ParseTuple(args, "si", &host, &port)) {
        return NULL;
    }
    PyThreadState *thread = begin_call(agent);
    if (!thread) {
        return NULL;
    }
    kvf_status status = kvf_exchange_invalidate(agent->exchange, host, port);
    end_call(agent, thread);
    return agent_result(agent, status);
}
