#include "agent.h"

#include "arguments.h"
#include "exchange.h"
#include "list.h"
#include "notifications.h"
#include "peers.h"
#include "pins.h"
#include "regions.h"
#include "storage.h"
#include "xfer_make.h"

#include <string.h>

PyTypeObject *agent_type;

/* Every agent that has not been deallocated, for closing at exit. The GIL guards the list. */
static struct agent *agents;

PyObject *agent_raise(const struct agent *agent, kvf_status status, const char *text)
{
    /* The text is decoded first: running Python code may call the library, which overwrites its
     * last error. */
    PyObject *reason = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
    if (!reason) {
        return NULL;
    }
    PyObject *error = PyObject_CallFunction(agent->make_error, "iN", (int)status, reason);
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

PyObject *agent_raise_last(const struct agent *agent, kvf_status status)
{
    return agent_raise(agent, status, kvf_last_error());
}

PyObject *agent_result(const struct agent *agent, kvf_status status)
{
    return status == KVF_OK ? Py_NewRef(Py_None) : agent_raise_last(agent, status);
}

static void enlist(struct agent *agent)
{
    agent->next = agents;
    if (agents) {
        agents->previous = agent;
    }
    agents = agent;
}

static void delist(struct agent *agent)
{
    *(agent->previous ? &agent->previous->next : &agents) = agent->next;
    if (agent->next) {
        agent->next->previous = agent->previous;
    }
}

static bool start(struct agent *agent, PyObject *name_object, const struct kvf_agent_opts *opts)
{
    struct text name;
    if (!text_read(name_object, "an agent's name", &name)) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_agent_create(name.chars, opts, &agent->handle);
    PyEval_RestoreThread(thread);
    text_release(&name);
    if (status != KVF_OK) {
        agent_raise_last(agent, status);
        return false;
    }
    enlist(agent);
    return true;
}

static PyObject *agent_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *name = NULL;
    PyObject *make_error = NULL;
    int default_backends = 0;
    long long stall_timeout_ms = 0;
    int telemetry = 0;
    int clamps = 0;
    if (!PyArg_ParseTuple(args, "OOpLp|p", &name, &make_error, &default_backends, &stall_timeout_ms,
                          &telemetry, &clamps)) {
        return NULL;
    }
    struct agent *agent = (struct agent *)PyType_GenericAlloc(type, 0);
    if (!agent) {
        return NULL;
    }
    agent->make_error = Py_NewRef(make_error);
    guard_init(&agent->exchange_guard);
    agent->pinned = PyDict_New();
    struct kvf_agent_opts opts = {
        .size = sizeof(opts),
        .flags = (default_backends ? 0 : KVF_AGENT_NO_BACKENDS) |
                 (telemetry ? KVF_AGENT_TELEMETRY : 0) | (clamps ? KVF_AGENT_CLAMP_OPTIONS : 0),
        .stall_timeout_ms = stall_timeout_ms,
    };
    if (!agent->pinned || !start(agent, name, &opts)) {
        Py_DECREF(&agent->base);
        return NULL;
    }
    return &agent->base;
}

static void agent_dealloc(struct agent *agent)
{
    if (agent->handle) {
        delist(agent);
        if (!agent_is_inherited(agent)) {
            exchange_stop(agent);
            if (!agent->closed) {
                pins_deregister_gpu(agent);
            }
            PyThreadState *thread = PyEval_SaveThread();
            kvf_agent_destroy(agent->handle);
            PyEval_RestoreThread(thread);
        }
    }
    Py_XDECREF(agent->pinned);
    Py_DECREF(agent->make_error);
    object_free(&agent->base);
}

static void stop(struct agent *agent)
{
    if (agent_is_inherited(agent)) {
        return;
    }
    bool first = !agent->closed;
    agent->closed = true;
    exchange_stop(agent);
    if (first) {
        pins_deregister_gpu(agent);
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_agent_close(agent->handle);
    PyEval_RestoreThread(thread);
    /* Only the caller that closed the agent knows that peers have stopped using the buffers. */
    if (first) {
        PyDict_Clear(agent->pinned);
    }
}

static PyObject *agent_close(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    stop(agent);
    Py_RETURN_NONE;
}

static struct agent *first_open_agent(void)
{
    struct agent *agent = agents;
    while (agent && (agent->closed || agent_is_inherited(agent))) {
        agent = agent->next;
    }
    return agent;
}

PyObject *agent_close_all(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    /* Each search starts afresh, because the list may change while the GIL is released. */
    for (struct agent *agent = first_open_agent(); agent; agent = first_open_agent()) {
        Py_INCREF(&agent->base);
        stop(agent);
        Py_DECREF(&agent->base);
    }
    Py_RETURN_NONE;
}

static bool params_read(PyObject *pairs, struct kvf_param *params, Py_ssize_t count)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "ss;backend options must be strings",
                              &params[i].name, &params[i].value)) {
            return false;
        }
    }
    return true;
}

static PyObject *agent_add_backend(struct agent *agent, PyObject *args)
{
    const char *backend = NULL;
    PyObject *pairs = NULL;
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "sO!", &backend, &PyTuple_Type, &pairs)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_Size(pairs);
    struct kvf_param *params = PyMem_Calloc((size_t)count, sizeof(*params));
    if (!params) {
        return PyErr_NoMemory();
    }
    PyObject *result = NULL;
    if (params_read(pairs, params, count)) {
        PyThreadState *thread = PyEval_SaveThread();
        kvf_status status = kvf_agent_add_backend(agent->handle, backend, params, (size_t)count);
        PyEval_RestoreThread(thread);
        result = agent_result(agent, status);
    }
    PyMem_Free(params);
    return result;
}

static PyObject *agent_backend(struct agent *agent, PyObject *position)
{
    size_t index = PyLong_AsSize_t(position);
    if (PyErr_Occurred() || !agent_check_usable(agent)) {
        return NULL;
    }
    return Py_BuildValue("z", kvf_agent_backend(agent->handle, index));
}

static PyObject *agent_port(struct agent *agent, PyObject *position)
{
    size_t index = PyLong_AsSize_t(position);
    if (PyErr_Occurred() || !agent_check_usable(agent)) {
        return NULL;
    }
    struct kvf_port_info info = {.size = sizeof(info)};
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status = kvf_agent_port(agent->handle, index, &info);
    PyEval_RestoreThread(thread);
    if (status == KVF_ERR_NOT_FOUND) {
        return Py_NewRef(Py_None);
    }
    return status == KVF_OK ? Py_BuildValue("Iss", info.number, info.protocol, info.address)
                            : agent_raise_last(agent, status);
}

static PyObject *agent_fileno(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    if (!agent_check_usable(agent)) {
        return NULL;
    }
    int fd = -1;
    kvf_status status = kvf_agent_fd(agent->handle, &fd);
    return status == KVF_OK ? PyLong_FromLong(fd) : agent_raise_last(agent, status);
}

static PyObject *agent_take_ended(struct agent *agent, PyObject *Py_UNUSED(unused))
{
    if (!agent_check_usable(agent)) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    kvf_agent_progress(agent->handle);
    PyEval_RestoreThread(thread);
    PyObject *tags = PyList_New(0);
    for (uint64_t tag = 0; tags && kvf_agent_take_ended(agent->handle, &tag, 1);) {
        PyObject *item = PyLong_FromUnsignedLongLong(tag);
        if (!item || PyList_Append(tags, item) != 0) {
            Py_CLEAR(tags);
        }
        Py_XDECREF(item);
    }
    return tags;
}

static PyObject *agent_closed(struct agent *agent, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(agent->closed);
}

static PyObject *agent_telemetry(struct agent *agent, void *Py_UNUSED(closure))
{
    return PyBool_FromLong((kvf_agent_flags(agent->handle) & KVF_AGENT_TELEMETRY) != 0);
}

static PyMethodDef methods[] = {
    {"add_backend", AS_METHOD(agent_add_backend), METH_VARARGS, NULL},
    {"backend", AS_METHOD(agent_backend), METH_O, NULL},
    {"port", AS_METHOD(agent_port), METH_O, NULL},
    {"fileno", AS_METHOD(agent_fileno), METH_NOARGS, NULL},
    {"take_ended", AS_METHOD(agent_take_ended), METH_NOARGS, NULL},
    {"close", AS_METHOD(agent_close), METH_NOARGS, NULL},
    {"register", AS_METHOD(regions_register), METH_VARARGS, NULL},
    {"deregister", AS_METHOD(regions_deregister), METH_VARARGS, NULL},
    {"query", AS_METHOD(storage_query), METH_VARARGS, NULL},
    {"export_metadata", AS_METHOD(regions_export_metadata), METH_VARARGS, NULL},
    {"add_peer", AS_METHOD(peer_add), METH_VARARGS, NULL},
    {"remove_peer", AS_METHOD(peer_remove), METH_O, NULL},
    {"revoke_peer", AS_METHOD(peer_revoke), METH_VARARGS, NULL},
    {"admit_peer", AS_METHOD(peer_admit), METH_O, NULL},
    {"check_peer", AS_METHOD(peer_check), METH_VARARGS, NULL},
    {"connect", AS_METHOD(peer_connect), METH_VARARGS, NULL},
    {"exchange_start", AS_METHOD(exchange_start), METH_VARARGS, NULL},
    {"exchange_send", AS_METHOD(exchange_send), METH_VARARGS, NULL},
    {"exchange_fetch", AS_METHOD(exchange_fetch), METH_VARARGS, NULL},
    {"exchange_wait", AS_METHOD(exchange_wait), METH_VARARGS, NULL},
    {"exchange_invalidate", AS_METHOD(exchange_invalidate), METH_VARARGS, NULL},
    {"prepare", AS_METHOD(list_prepare), METH_VARARGS, NULL},
    {"create_xfer", AS_METHOD(xfer_create), METH_VARARGS, NULL},
    {"send", AS_METHOD(notification_send), METH_VARARGS, NULL},
    {"flush", AS_METHOD(notification_flush), METH_VARARGS, NULL},
    {"receive", AS_METHOD(notification_receive), METH_O, NULL},
    {"drain", AS_METHOD(notification_drain), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"telemetry", (getter)agent_telemetry, NULL, NULL, NULL},
    {"lost_notifications", (getter)notification_losses, NULL, NULL, NULL},
    {"closed", (getter)agent_closed, NULL, NULL, NULL},
    {0},
};

/* The type is not tracked by the collector, which would otherwise clear `pinned` before the agent
 * closed. */
bool agent_type_add(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_new, AS_SLOT(agent_new)},
        {Py_tp_dealloc, AS_SLOT(agent_dealloc)},
        {Py_tp_methods, methods},
        {Py_tp_getset, attributes},
        {0},
    };
    PyType_Spec spec = {
        .name = "kvferry._core.Agent",
        .basicsize = sizeof(struct agent),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
        .slots = slots,
    };
    agent_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return agent_type && PyModule_AddType(module, agent_type) == 0;
}
