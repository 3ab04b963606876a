#include "list.h"

#include "arguments.h"
#include "rows.h"
#include "xfer_make.h"

PyTypeObject *list_type;

static PyObject *list_wrap(struct agent *agent, kvf_list *handle, PyObject *backends)
{
    struct list *list = PyObject_New(struct list, list_type);
    if (!list) {
        kvf_list_destroy(handle);
        return NULL;
    }
    Py_INCREF(&agent->base);
    list->agent = agent;
    list->handle = handle;
    list->backends = Py_NewRef(backends);
    list->length = kvf_list_length(handle);
    guard_init(&list->guard);
    return &list->base;
}

PyObject *list_prepare(struct agent *agent, PyObject *args)
{
    PyObject *name = NULL;
    int type = 0;
    PyObject *rows_object = NULL;
    int strided = 0;
    PyObject *backends = Py_None;
    struct text peer = {0};
    if (!agent_check_usable(agent) ||
        !PyArg_ParseTuple(args, "OiOp|O", &name, &type, &rows_object, &strided, &backends) ||
        (name != Py_None && !text_read(name, "a peer's name", &peer))) {
        return NULL;
    }
    struct rows rows;
    size_t row_bytes = strided ? sizeof(struct kvf_strided_desc) : sizeof(struct kvf_desc);
    if (!rows_read(rows_object, row_bytes, &rows)) {
        text_release(&peer);
        return NULL;
    }
    kvf_list *handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    kvf_status status =
        strided ? kvf_list_prepare_strided(agent->handle, peer.chars, (kvf_mem_type)type,
                                           rows.view.buf, rows.count, &handle)
                : kvf_list_prepare(agent->handle, peer.chars, (kvf_mem_type)type, rows.view.buf,
                                   rows.count, &handle);
    PyEval_RestoreThread(thread);
    rows_release(&rows);
    text_release(&peer);
    return status == KVF_OK ? list_wrap(agent, handle, backends) : agent_raise_last(agent, status);
}

static void destroy(struct list *list)
{
    if (agent_is_inherited(list->agent) || !guard_lock(&list->guard)) {
        return;
    }
    PyThreadState *thread = PyEval_SaveThread();
    while (guard_in_use(&list->guard)) {
        guard_backoff();
    }
    kvf_list_destroy(list->handle);
    guard_unlock(&list->guard, true);
    PyEval_RestoreThread(thread);
}

PyObject *list_release(struct list *list, PyObject *Py_UNUSED(unused))
{
    destroy(list);
    Py_RETURN_NONE;
}

static void list_dealloc(struct list *list)
{
    destroy(list);
    Py_DECREF(list->backends);
    Py_DECREF(&list->agent->base);
    object_free(&list->base);
}

static PyObject *list_length(struct list *list, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(list->length);
}

static PyMethodDef methods[] = {
    {"pick", AS_METHOD(xfer_pick), METH_FASTCALL, NULL},
    {"length", AS_METHOD(list_length), METH_NOARGS, NULL},
    {"release", AS_METHOD(list_release), METH_NOARGS, NULL},
    {0},
};

bool list_type_add(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, AS_SLOT(list_dealloc)},
        {Py_tp_methods, methods},
        {0},
    };
    PyType_Spec spec = {
        .name = "kvferry._core.List",
        .basicsize = sizeof(struct list),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    list_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return list_type && PyModule_AddType(module, list_type) == 0;
}
