#include "nixl_handle.h"

#include "nixl_table.h"
#include "xfer.h"

#include <structmember.h>

struct handle {
    PyObject base;
    PyObject *agent; /* a nixlAgent, or whatever a client has put in its place */
    PyObject *number;
    char released;
};

struct kind {
    PyTypeObject *type;
    PyObject *release_name; /* of the agent's method */
};

static struct kind requests;
static struct kind lists;

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char agent_name[] = "agent";
    static char value_name[] = "value";
    static char *names[] = {agent_name, value_name, NULL};
    PyObject *agent = NULL;
    PyObject *value = NULL;
    if (!keywords && PyTuple_Size(args) == 2) { /* for each request, and parsing is slow */
        agent = PyTuple_GetItem(args, 0);
        value = PyTuple_GetItem(args, 1);
    } else if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO", names, &agent, &value)) {
        return NULL;
    }
    PyObject *number = PyNumber_Long(value);
    struct handle *handle = number ? PyObject_New(struct handle, type) : NULL;
    if (!handle) {
        Py_XDECREF(number);
        return NULL;
    }
    handle->agent = Py_NewRef(agent);
    handle->number = number;
    handle->released = 0;
    return &handle->base;
}

static bool release(struct handle *handle)
{
    const struct kind *kind = Py_TYPE(&handle->base) == requests.type ? &requests : &lists;
    PyObject *status =
        PyObject_CallMethodObjArgs(handle->agent, kind->release_name, handle->number, NULL);
    if (!status) {
        return false;
    }
    Py_DECREF(status);
    handle->released = 1;
    return true;
}

static PyObject *handle_release(struct handle *handle, PyObject *Py_UNUSED(unused))
{
    return handle->released || release(handle) ? Py_NewRef(Py_None) : NULL;
}

/* A request that cannot be released stays in its agent's table, and goes with that. */
static void abandon(struct handle *handle)
{
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    bool running = table_is_running(handle->agent, handle->number);
    if (!release(handle)) {
        PyErr_WriteUnraisable(handle->agent);
    } else if (running) {
        xfer_warn_dropped();
    }
    PyErr_Restore(type, value, traceback);
}

static void handle_dealloc(struct handle *handle)
{
    if (!handle->released) {
        abandon(handle);
    }
    Py_DECREF(handle->number);
    Py_DECREF(handle->agent);
    object_free(&handle->base);
}

static PyObject *handle_repr(struct handle *handle)
{
    PyObject *name = PyType_GetName(Py_TYPE(&handle->base));
    PyObject *number = name ? PyNumber_ToBase(handle->number, 16) : NULL;
    PyObject *text = number ? PyUnicode_FromFormat("%U(%U, released=%s)", name, number,
                                                   handle->released ? "True" : "False")
                            : NULL;
    Py_XDECREF(number);
    Py_XDECREF(name);
    return text;
}

static PyMethodDef methods[] = {
    {"release", AS_METHOD(handle_release), METH_NOARGS,
     "release($self)\n--\n\nMay be repeated. A running request is cancelled, and after success it "
     "no longer touches local memory."},
    {0},
};

static PyMemberDef members[] = {
    {"_agent", T_OBJECT_EX, offsetof(struct handle, agent), READONLY, NULL},
    {"_handle", T_OBJECT_EX, offsetof(struct handle, number), READONLY, NULL},
    {"_released", T_BOOL, offsetof(struct handle, released), 0, NULL},
    {0},
};

static bool kind_add(PyObject *module, const char *name, char *doc, const char *release_name,
                     struct kind *kind)
{
    PyType_Slot slots[] = {
        {Py_tp_new, AS_SLOT(handle_new)},
        {Py_tp_dealloc, AS_SLOT(handle_dealloc)},
        {Py_tp_repr, AS_SLOT(handle_repr)},
        {Py_tp_methods, methods},
        {Py_tp_members, members},
        {Py_tp_doc, doc},
        {0},
    };
    PyType_Spec spec = {
        .name = name,
        .basicsize = sizeof(struct handle),
        .flags = Py_TPFLAGS_DEFAULT,
        .slots = slots,
    };
    kind->release_name = PyUnicode_InternFromString(release_name);
    kind->type = kind->release_name ? (PyTypeObject *)PyType_FromSpec(&spec) : NULL;
    return kind->type && PyModule_AddType(module, kind->type) == 0;
}

bool handle_types_add(PyObject *module)
{
    static char request_doc[] = "nixl_xfer_handle(agent, value)\n--\n\nA request.";
    static char list_doc[] = "nixl_prepped_dlist_handle(agent, value)\n--\n\nA prepared list.";
    return kind_add(module, "kvferry.nixl._api.nixl_xfer_handle", request_doc, "releaseXferReq",
                    &requests) &&
           kind_add(module, "kvferry.nixl._api.nixl_prepped_dlist_handle", list_doc,
                    "releasedDlistH", &lists);
}
